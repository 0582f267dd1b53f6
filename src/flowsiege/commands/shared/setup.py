"""Loading the networks, defenses and components that a config names."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flowsiege._utils.custom_code import convert_exceptions, is_built_in
from flowsiege._utils.devices import select_device, use_float32_precision
from flowsiege._utils.memory import create_placeholder_frames, report_allocation_failures
from flowsiege._utils.module_state import replace_inference_tensors
from flowsiege._utils.torch_modes import use_default_modes
from flowsiege.commands.shared.components import load_components
from flowsiege.config.evaluation import EvaluationConfig, NetworkConfig
from flowsiege.config.fields import is_plain
from flowsiege.datasets.discovery import open_data
from flowsiege.defenses.base import Preprocessing
from flowsiege.defenses.custom import ForeignPreprocessing
from flowsiege.defenses.defended import Defended
from flowsiege.defenses.registry import load_defense
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import as_flow_model, use_evaluation_mode
from flowsiege.models.loading import load_model
from flowsiege.ops.cpu.frozen import assume_constant_weights

Config = TypeVar("Config", bound=NetworkConfig)
Returned = TypeVar("Returned")


def with_setup(run: Callable[[Config, EvaluationSetup], Returned]) -> Callable[[Config], Returned]:
    """Return a function of a config that calls `run` inside `open_setup`, with the loaded parts' names."""

    def run_in_setup(config: Config) -> Returned:
        with open_setup(config) as setup:
            descriptions = [target.description for target in setup.targets]
            other_names = [other.name for other in setup.others]
            names = {
                "model": setup.network.name,
                "models": [setup.network.name, *other_names],
                "train_models": other_names,
                "defense": descriptions[0],
                "defenses": descriptions[1:],
            }
            update: dict[str, Any] = {name: value for name, value in names.items() if name in vars(config)}
            for name in "data", "train_data":
                if not is_plain(data := vars(config).get(name)):
                    update[name] = open_data(data)
            return run(config.model_copy(update=update), setup)

    return run_in_setup


@contextmanager
def open_setup(config: NetworkConfig) -> Iterator[EvaluationSetup]:
    """Load what `config` names. The caller's own modules are restored on exit."""
    with use_default_modes():
        defenses, device = (
            [load_defense(text) for text in config.list_defenses()],
            select_device(config.device),
        )
        network = _load_network(config.model, config.weights, config.quiet)
        others = [_load_other_network(other, config.quiet) for other in config.list_other_models()]
        if config.device is None and _get_device(network).type != "cpu":
            device = _get_device(network)
        _check_requested_size(config, [network, *others], device)
        components = load_components(config, device)
        modules = [network, *others, *filter(None, defenses)]
        # A custom attack gets the network, and may write to its weights.
        has_constant_weights = all(map(is_built_in, modules)) and not components.attacks
        with (
            _convert_failures(modules),
            report_allocation_failures(),
            _configure_modules(modules, device),
            _configure_modules(components.list_modules(), device),
            use_float32_precision(device, tf32=config.tf32),
            assume_constant_weights() if has_constant_weights else nullcontext(),
        ):
            targets = _create_targets(network, defenses)
            yield EvaluationSetup(network, targets, device, others, _has_python_objects(config), components)


def _has_python_objects(config: NetworkConfig) -> bool:
    """Data and tensors are identified by their content, and so do not count."""
    values = [value for name, value in vars(config).items() if name not in ("data", "train_data")]
    return not all(is_plain(value) or isinstance(value, Tensor | dict) for value in values)


def _load_network(model: str | nn.Module, weights: str | None, quiet: bool) -> FlowModel:
    if isinstance(model, str):
        return load_model(model, weights, quiet=quiet)
    if weights:
        raise InputError("weights must be None when model is an nn.Module.")
    return as_flow_model(model)


def _load_other_network(model: str | nn.Module, quiet: bool) -> FlowModel:
    return _load_network(*split_weights(model), quiet)


def split_weights(model: Any) -> tuple[Any, str | None]:
    """Return the two parts of a `model` of the form NAME@WEIGHTS; any other has no weights."""
    if not isinstance(model, str):
        return model, None
    name, _, weights = model.partition("@")
    return name, weights or None


def _get_device(module: nn.Module) -> torch.device:
    return next(iter([*module.parameters(), *module.buffers()]), torch.empty(0)).device


@contextmanager
def _configure_modules(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    """Put `modules` on `device` in evaluation mode. Undo that, and the checks' choice of BPDA, on exit."""
    with replace_inference_tensors(*modules), use_evaluation_mode(*modules), ExitStack() as stack:
        for module in modules:
            stack.callback(module.to, _get_device(module))
            module.to(device)
            for part in module.modules():
                if isinstance(part, ForeignPreprocessing):
                    stack.callback(setattr, part, "straight_through", part.straight_through)
        yield


@contextmanager
def _convert_failures(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Raise `InputError` for users' code that fails outside an adapter.

    That is code in hooks, in subclasses of `FlowModel`, and in backward passes.
    """
    try:
        yield
    except Exception as error:
        called = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        is_backward = not called.isdisjoint([torch.autograd.grad.__code__, torch.autograd.backward.__code__])
        names = [str(module.name) for module in modules if not is_built_in(module)]
        if not names or not (is_backward or FlowModel.compute_flow.__code__ in called):
            raise
        direction = "backward" if is_backward else "forward"
        with convert_exceptions(f"The {direction} pass of {' or '.join(names)} failed"):
            raise


def _check_requested_size(config: NetworkConfig, networks: list[FlowModel], device: torch.device) -> None:
    """Raise InputError if the frame size that `config` requests exceeds the memory, before any allocation."""
    size = config.resize_size
    if size is None and isinstance(config, EvaluationConfig) and config.data is None:
        size = config.crop_size  # scenes are generated at the size of the crop
    if size:
        for network in networks:
            network.check_input(create_placeholder_frames(size, device), gradient=False)


def _create_targets(network: FlowModel, defenses: list[Preprocessing | None]) -> list[DefendedModel]:
    """Label each defense by its name; by its settings or its index only where names repeat."""

    def identify_defense(defense: Preprocessing) -> tuple[str, str, int | None]:
        return defense.name, defense.format_settings(), None if defense.is_described else id(defense)

    distinct = {identify_defense(defense) if defense else None: defense for defense in defenses}.values()
    name_counts = Counter(defense.name for defense in distinct if defense)
    targets = []
    for index, defense in enumerate(distinct):
        if defense is None:
            targets.append(DefendedModel("none", "none", network, None))
            continue
        label = defense.name
        if name_counts[label] > 1 or label == "none":
            label = defense.format_settings() if defense.is_described else f"{label} {index}"
        slug = label if label.isalnum() and label.islower() else f"defense-{index}"
        targets.append(DefendedModel(label, slug, Defended(network, defense), defense))
    return targets
