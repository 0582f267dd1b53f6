"""Selection of the state dict that fits a network, among the containers and key prefixes of a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from flowsiege.errors import InputError
from flowsiege.io.weights import Container
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import Foreign
from flowsiege.models.key_mappings import MappedState, State
from flowsiege.structures.diagnostic import Diagnostic

# Key components that torch.compile, activation checkpointing and FSDP insert.
WRAPPER_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
DATA_PARALLEL_ATTRIBUTE = "module"
DEFAULT_CONTAINERS = {"state_dict", "model_state_dict", "model"}
EMA_WORDS = {"ema", "emamodel", "swa", "shadow", "average", "averaged", "polyak"}
# Words in the names of modules and buffers that exist for training only.
TRAINING_WORDS = {
    *EMA_WORDS,
    *("loss", "losses", "criterion", "criteria", "lpips", "perceptual", "discriminator"),
    *("metric", "metrics", "epe", "train", "val", "valid", "validation", "test", "best"),
    *("epoch", "step", "initted", "teacher", "student"),
}
PROFILER_BUFFERS = ("total_ops", "total_params")  # thop registers these in every module
OPTIONAL_BUFFERS = ("num_batches_tracked", *PROFILER_BUFFERS)

Builder = Callable[[dict[str, Any]], FlowModel]  # takes the options that a state dict implies


@dataclass(frozen=True)
class Candidate:
    """The tensors under one key prefix of one container, compared with a network.

    Attributes:
        container: The path of dictionary keys to the state dict.
        prefix: The removed key prefix, with its final dot.
        source_keys: The keys of the container that `state` comes from.
        model: The network that `state` is compared with.
        state: The tensors that have a counterpart in `get_weights_module(model)`, under its keys.
        mismatch: The first difference from the network, or None if `state` fits.
        is_ema: Whether the names mark the weights as a moving average.
    """

    container: Container
    prefix: str
    source_keys: frozenset[str]
    model: FlowModel
    state: State
    mismatch: str | None
    is_ema: bool

    @property
    def location(self) -> str:
        """The subscripts that select the weights in the checkpoint, for messages."""
        subscripts = "".join(f"[{key!r}]" for key in self.container)
        if self.prefix:
            return f"{subscripts}['{self.prefix}*']"
        return subscripts or "the top level"


@dataclass(frozen=True)
class KeyLayout:
    """The names under which a checkpoint may store a network's tensors.

    Attributes:
        model: The network.
        prefix: The prefix that the network's keys have and the names lack, as in a user's wrapper module.
        keys: The network's state-dict key for each name.
        tensors: The network's tensor for each name.
        children: The first components of the names.
    """

    model: FlowModel
    prefix: str
    keys: dict[str, str]
    tensors: State
    children: frozenset[str]


def get_weights_module(model: FlowModel) -> nn.Module:
    """Return the module whose state dict a checkpoint of `model` holds."""
    return model.module if isinstance(model, Foreign) else model


def find_candidates(
    state_dicts: Mapping[Container, State], read: Callable[[State], MappedState], build: Builder
) -> list[Candidate]:
    """Return every candidate that fits; if none does, only the one with the most matching keys.

    Args:
        state_dicts: The tensors of a checkpoint, by container.
        read: Maps a state dict to the network's layer names and the options that it implies.
        build: Builds the network. It is called once for each distinct set of implied options.
    """
    layouts: dict[str, list[KeyLayout]] = {}
    fitting: list[Candidate] = []
    closest: Candidate | None = None
    for container, state_dict in state_dicts.items():
        matched_keys: set[str] = set()
        for prefix, keys in _group_by_prefix(state_dict).items():
            if matched_keys.issuperset(keys):
                continue
            names = dict(zip(keys, _remove_wrappers([key.removeprefix(prefix) for key in keys]), strict=True))
            stored, options = read({name: state_dict[key] for key, name in names.items()})
            if repr(options) not in layouts:
                layouts[repr(options)] = _list_layouts(build(options))
            for layout in layouts[repr(options)]:
                if layout.prefix and f".{_remove_wrappers([prefix])[0]}".endswith(f".{layout.prefix}"):
                    continue  # removing the same prefix on both sides would only hide unexpected keys
                candidate = _create_candidate(container, prefix, names, stored, layout)
                if candidate.mismatch is None:
                    fitting.append(candidate)
                    matched_keys |= candidate.source_keys
                    break
                if closest is None or len(candidate.state) > len(closest.state):
                    closest = candidate
    return fitting or ([closest] if closest else [])


def select_candidate(candidates: list[Candidate], path: Path) -> Candidate:
    """Return the candidate to load. Regular weights take precedence over EMA weights.

    Args:
        candidates: The result of `find_candidates`.
        path: The checkpoint, for messages.

    Raises:
        InputError: If several candidates with different values have the same precedence.
    """
    preferred = [candidate for candidate in candidates if not candidate.is_ema] or candidates
    defaults = [candidate for candidate in preferred if DEFAULT_CONTAINERS.issuperset(candidate.container)]
    first, *others = defaults or preferred
    if all(_has_equal_values(first, other) for other in others):
        return first
    locations = ", ".join(candidate.location for candidate in (first, *others))
    raise InputError(
        f"{path} holds several sets of weights that fit the network: {locations}. "
        "Save the state dict to evaluate in a separate file, and give that as --weights."
    )


def describe_selection(
    selected: Candidate, candidates: list[Candidate], state_dicts: Mapping[Container, State], path: Path
) -> list[Diagnostic]:
    """Return diagnostics on the weights of a checkpoint that are not loaded.

    Args:
        selected: The candidate that is loaded.
        candidates: All candidates, including `selected`.
        state_dicts: The tensors of the checkpoint, by container.
        path: The checkpoint, for messages.
    """
    alternatives = [candidate for candidate in candidates if candidate is not selected]
    matched = {(candidate.container, key) for candidate in candidates for key in candidate.source_keys}
    unmatched = [
        (container, key)
        for container, state_dict in state_dicts.items()
        for key, tensor in state_dict.items()
        if tensor.ndim > 1 and (container, key) not in matched
    ]
    # EMA libraries also store lists of parameters, which fit no network.
    unmatched_ema = any(_split_words(*container, key) & EMA_WORDS for container, key in unmatched)
    other_weights = [
        f"{'EMA weights' if other.is_ema else 'weights'} in {other.location}"
        for other in alternatives
        if other.is_ema or selected.is_ema or not _has_equal_values(selected, other)
    ]
    if not other_weights and unmatched and (selected.is_ema or unmatched_ema):
        other_weights = ["other weights" if selected.is_ema else "EMA weights"]
    diagnostics = []
    if other_weights:
        message = (
            f"Loaded the {'EMA' if selected.is_ema else 'non-EMA'} weights in {selected.location} of "
            f"{path.name}, which also holds {' and '.join(other_weights)}. To evaluate those, save them as "
            "a state dict in a separate file."
        )
        diagnostics.append(Diagnostic("weights-selection", "info", message))
    unused_layers = [
        key
        for container, key in unmatched
        if container == selected.container
        and key.endswith(".weight")
        and not _split_words(key) & TRAINING_WORDS
    ]
    if unused_layers:
        message = (
            f"Loaded the weights in {selected.location} of {path.name}. {len(unused_layers)} other layer(s), "
            f"such as {unused_layers[0]}, are not loaded. If they affect the flow, give the whole network "
            "as --model FILE.py:NAME."
        )
        diagnostics.append(Diagnostic("unused-weights", "warning", message))
    return diagnostics


def _group_by_prefix(keys: Collection[str]) -> dict[str, list[str]]:
    """Return the keys under each dotted prefix. A prefix precedes its extensions, so "" is first."""
    groups = defaultdict(list)
    for key in keys:
        groups[""].append(key)
        for dot in re.finditer(r"\.", key):
            groups[key[: dot.end()]].append(key)
    return groups


def _list_layouts(model: FlowModel) -> list[KeyLayout]:
    """Return the layout of the network, then that of each submodule that holds all of its tensors."""
    state = get_weights_module(model).state_dict()
    unwrapped = dict(zip(_remove_wrappers(list(state)), state, strict=True))
    layouts = []
    for prefix in _list_common_prefixes(unwrapped):
        keys = {name.removeprefix(prefix): key for name, key in unwrapped.items()}
        tensors = {name: state[key] for name, key in keys.items()}
        children = frozenset(name.partition(".")[0] for name in keys)
        layouts.append(KeyLayout(model, prefix, keys, tensors, children))
    return layouts


def _create_candidate(
    container: Container, prefix: str, names: dict[str, str], stored: State, layout: KeyLayout
) -> Candidate:
    """Compare `stored` with `layout`. `names` maps the container's keys to those keys without `prefix`."""
    relevant = {name: tensor for name, tensor in stored.items() if not _is_auxiliary(name, layout.children)}
    mismatch = _find_mismatch(relevant, layout.tensors) if relevant else "it holds only training state"
    return Candidate(
        container=container,
        prefix=prefix,
        source_keys=frozenset(key for key, name in names.items() if not _is_auxiliary(name, layout.children)),
        model=layout.model,
        state={layout.keys[name]: tensor for name, tensor in stored.items() if name in layout.keys},
        mismatch=mismatch,
        # torch.optim.swa_utils.AveragedModel stores `n_averaged` beside `module`.
        is_ema=bool(_split_words(*container, prefix) & EMA_WORDS) or "n_averaged" in stored,
    )


def _remove_wrappers(keys: list[str]) -> list[str]:
    """Remove the components that wrapper modules insert at any depth, as far as the keys stay distinct."""
    for wrappers in WRAPPER_ATTRIBUTES | {DATA_PARALLEL_ATTRIBUTE}, WRAPPER_ATTRIBUTES:
        names = [".".join(part for part in key.split(".") if part not in wrappers) for key in keys]
        if len(set(names)) == len(keys):
            return names
    return keys


def _list_common_prefixes(keys: Collection[str]) -> list[str]:
    """Return "" and each prefix of all `keys` that leaves a layer name in at least one."""
    return [""] + [
        prefix
        for prefix, group in _group_by_prefix(keys).items()
        if prefix and len(group) == len(keys) and any("." in key.removeprefix(prefix) for key in group)
    ]


def _is_auxiliary(name: str, children: Collection[str]) -> bool:
    """Return whether the key `name` is training state, given the network's top-level attribute names."""
    attribute = name.partition(".")[0]
    is_training_state = attribute not in children and bool(_split_words(attribute) & TRAINING_WORDS)
    return is_training_state or name.endswith(PROFILER_BUFFERS)


def _find_mismatch(stored: State, expected: State) -> str | None:
    for name, value in expected.items():
        if name not in stored:
            if not name.endswith(OPTIONAL_BUFFERS):
                return f"it lacks {name}"
        elif stored[name].shape != value.shape:
            return f"{name} has shape {tuple(stored[name].shape)}, not {tuple(value.shape)}"
    unexpected = next((name for name in stored if name not in expected), None)
    return None if unexpected is None else f"it also holds {unexpected}"


def _has_equal_values(first: Candidate, second: Candidate) -> bool:
    return first.state.keys() == second.state.keys() and all(
        tensor.equal(second.state[key]) for key, tensor in first.state.items()
    )


def _split_words(*names: str) -> set[str]:
    """Return the lowercase words of dotted, snake-case and camel-case names."""
    return {word.lower() for name in names for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}
