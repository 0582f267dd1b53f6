"""From a name and a checkpoint to a network that is ready to run."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flowsiege._utils.devices import select_device
from flowsiege._utils.options import format_options, split_options, split_reference
from flowsiege._utils.plugins import list_entry_points
from flowsiege._utils.settings import DEFAULT_MODEL, Settings
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.io.weights import Container, collect_state_dicts, read_tensors, read_training_metadata
from flowsiege.models import adapters
from flowsiege.models.base import FlowModel
from flowsiege.models.checkpoints import (
    Builder,
    describe_selection,
    find_candidates,
    get_weights_module,
    select_candidate,
)
from flowsiege.models.key_mappings import State
from flowsiege.models.published import WEIGHTS, Published, get_published_options, list_published_weights
from flowsiege.models.registry import NETWORKS, Network
from flowsiege.models.spynet import read_layer_files
from flowsiege.structures.diagnostic import Diagnostic

BUNDLED = Path(__file__).parent / "bundled"


def load_model(
    name: str = DEFAULT_MODEL,
    weights: str | Path | None = None,
    *,
    device: str = "cpu",
    quiet: bool = False,
    **options: Any,
) -> FlowModel:
    """Return a frozen network in evaluation mode.

    Args:
        name: A name from `flowsiege list`, `FILE.py:NAME`, `MODULE:NAME` or `ptlflow:NAME`. Options may
            follow after a colon, as in `raft:iterations=24`.
        weights: A checkpoint, the name of published weights, or `random`. Default: the network's default.
        device: The device to move the network to.
        quiet: Whether to suppress the messages of a download.
        **options: The network's options, which override those in `name`.
    """
    name, network, published, inline_options = _resolve_network(name)
    options = inline_options | options
    settings = network.options.from_values(**options)
    target_device = select_device(device)

    def build_from_file(file: Path | None) -> FlowModel:
        if file is None:
            return _build_seeded(name, network, options, {})
        is_layer_directory = name == "spynet" and file.is_dir()
        content: Any = (
            read_layer_files(file, vars(settings)["variant"]) if is_layer_directory else read_tensors(file)
        )
        stored_options = _get_stored_options(name, file, settings)
        model = _load_checkpoint(
            network,
            content,
            file,
            lambda implied: _build_seeded(name, network, options, implied | stored_options),
        )
        model.trained_on = read_training_metadata(file)[1]
        if isinstance(model, adapters.Ptlflow) and isinstance(content, Mapping):
            model.apply_hyperparameters(content.get("hyper_parameters", {}))
        return model

    if weights == "random":
        model = build_from_file(None)
        message = "The weights are random, so this run is good for timing only."
        model.caveats.append(Diagnostic("random-weights", "error", message))
    else:
        if weights is None and (variant := vars(settings).get("variant")):
            weights = list(published)["FCK34".index(variant)]
        elif vars(settings).get("variant") and not Path(str(weights)).expanduser().is_dir():
            raise InputError(
                f"variant selects files in a directory, but {weights} is not one. Omit variant or --weights."
            )
        source = _resolve_weights(name, network, published, weights)
        model = build_from_file(
            source.fetch_file(build_from_file, quiet=quiet) if isinstance(source, Published) else source
        )
    model.eval().requires_grad_(False).to(target_device)
    # External code may take views that need the contiguous layout.
    return model.to(memory_format=torch.channels_last) if name in NETWORKS else model  # type: ignore[call-overload]


def create_untrained_model(text: str) -> FlowModel:
    """Return the network that `text` names, initialized from torch's current random state."""
    name, network, _, options = _resolve_network(text)
    return _build_model(name, network, options, {})


def _build_model(name: str, network: Network, explicit: dict[str, Any], implied: dict[str, Any]) -> FlowModel:
    """Build `network`. The `explicit` options override those `implied` by the weights."""
    settings = network.options.from_values(**implied | explicit)
    model = network.build(**settings.model_dump())
    # A default that overrides an implied option stays in the name, so that the name loads the same network.
    overrides = {key for key in explicit.keys() & implied.keys() if str(explicit[key]) != str(implied[key])}
    named_options = settings.model_dump(exclude_defaults=True) | settings.model_dump(include=overrides)
    model.name = format_options(name, named_options)
    return model


def _build_seeded(
    name: str, network: Network, explicit: dict[str, Any], implied: dict[str, Any]
) -> FlowModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _build_model(name, network, explicit, implied)


def _get_stored_options(name: str, file: Path, explicit: Settings) -> dict[str, str]:
    """Return the options that `file` was trained with and that its tensor shapes do not determine."""
    stored = read_training_metadata(file)[0]
    if name not in NETWORKS or stored.partition(":")[0] != name:
        return get_published_options(name, file)
    options = split_options(stored)[1]
    if "dilation" in explicit.model_fields_set and vars(explicit)["dilation"] != int(
        options.get("dilation", 1)
    ):
        raise InputError(f"{file} was trained as {stored}. For another dilation, run 'flowsiege train'.")
    return options


def _resolve_network(text: str) -> tuple[str, Network, dict[str, Published], dict[str, str]]:
    """Return the name, the network, its published weights and the options in `text`."""
    reference, options = split_reference(text)
    if reference and reference.lower().startswith("ptlflow:"):
        return (
            reference.lower(),
            *adapters.create_ptlflow_network(reference.lower().partition(":")[2]),
            options,
        )
    if reference and reference.partition(":")[0].lower() not in NETWORKS:
        return reference, adapters.create_callable_network(reference), {}, options
    if text.endswith(".py"):
        raise InputError(f"Add the class or function that builds the network, as in {text}:Net.")
    name, options = split_options(text)
    if name in NETWORKS:
        return name, NETWORKS[name], list_published_weights(name), options
    if name in (plugins := list_entry_points("networks")):
        return name, adapters.create_callable_network(plugins[name]), {}, options
    raise create_unknown_name_error("network", name, [*NETWORKS, *plugins, "ptlflow:NAME", "MODULE:CALLABLE"])


def _resolve_weights(
    name: str, network: Network, published: dict[str, Published], weights: str | Path | None
) -> Path | Published | None:
    if weights in (None, "", "bundled") and (bundled := BUNDLED / f"{name}.safetensors").exists():
        return bundled
    if not weights:
        if network.needs_weights and not published:
            raise InputError(f"{name} has no published weights. Give --weights.")
        default = next((record for record in published.values() if record.allows_default), None)
        if published and default is None:
            raise InputError(
                f"{name} has no 'things' checkpoint, and the others may be fine-tuned on the evaluation "
                f"data. Give --weights as one of: {', '.join(published)}."
            )
        return default
    path, text = Path(weights).expanduser(), str(weights)
    if path.is_file() or (path.is_dir() and name == "spynet"):
        return path
    for key, record in published.items():
        if text in (key, key.removeprefix(f"{name}-"), record.file):
            return record
    if text in WEIGHTS:
        raise InputError(f"The weights {text} are not for {name}. Give --model {WEIGHTS[text].network}.")
    if published and re.fullmatch(r"[\w-]+", text) and not path.exists():
        raise create_unknown_name_error("weights", text, published)
    return path


def _load_checkpoint(network: Network, content: Any, path: Path, build: Builder) -> FlowModel:
    """Return the model with the weights in `content`, which was read from `path`."""
    state_dicts = collect_state_dicts(content)
    if not state_dicts:
        raise InputError(f"{path} holds no network's weights. Give a saved state_dict.")
    candidates = find_candidates(state_dicts, network.read, build)
    selected = select_candidate(candidates, path)
    model = selected.model
    if selected.mismatch:
        other_name = _identify_network(state_dicts)
        hint = f"It fits --model {other_name}." if other_name else "Check --model and --weights."
        raise InputError(f"{path} is not a checkpoint of {model.name}: {selected.mismatch}. {hint}")
    if not all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in selected.state.values()):
        raise InputError(f"{path} holds NaN or infinite weights. Use an earlier checkpoint.")
    diagnostics = describe_selection(selected, candidates, state_dicts, path)
    # FlowNet2 contains a FlowNetC, which is not the published FlowNetC.
    has_unused_weights = any(diagnostic.code == "unused-weights" for diagnostic in diagnostics)
    if has_unused_weights and (other_name := _identify_network(state_dicts, len(selected.state) + 1)):
        raise InputError(f"{path} is not a checkpoint of {model.name}. It fits --model {other_name}.")
    module = get_weights_module(model)
    module.load_state_dict(module.state_dict() | selected.state)
    model.caveats += diagnostics
    return model


def _identify_network(state_dicts: Mapping[Container, State], min_tensor_count: int = 0) -> str | None:
    """Return the name of the built-in network that fits the most tensors, and at least `min_tensor_count`."""
    tensor_counts = {}
    for name, network in NETWORKS.items():
        if network.needs_weights:
            with torch.device("meta"):
                candidate = find_candidates(
                    state_dicts, network.read, partial(_build_model, name, network, {})
                )[0]
            if candidate.mismatch is None and len(candidate.state) >= min_tensor_count:
                tensor_counts[name] = len(candidate.state)
    return max(tensor_counts, key=tensor_counts.__getitem__, default=None)
