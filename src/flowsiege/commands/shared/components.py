"""Loading the losses, metrics, transforms, attacks and threat models that a config names or holds."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import nn

from flowsiege._utils.options import split_label, split_reference
from flowsiege._utils.plugins import Plugin, call_plugin, import_plugin, parse_literals
from flowsiege._utils.seeding import seed_torch
from flowsiege.attacks.dataset_training import check_threat_model
from flowsiege.attacks.losses import LOSSES, is_custom_loss
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.commands.shared.tensor_options import load_tensor_options
from flowsiege.config.attacks import AttackConfig
from flowsiege.config.evaluation import NetworkConfig
from flowsiege.config.fields import NamedObject, describe_argument
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.evaluation.setup import Components
from flowsiege.metrics.base import Metric
from flowsiege.metrics.registry import METRICS
from flowsiege.runs.cache_key import hash_json
from flowsiege.runs.identity.modules import hash_component, hash_files
from flowsiege.structures.records import Row, Sample
from flowsiege.structures.threats import PATCH_THREATS

RESERVED_ATTACK_NAMES = ("none", "noise", "stripes", "blind", "patch", "adaptive", "all", *PATCH_THREATS)


def load_components(config: NetworkConfig, device: torch.device) -> Components:
    """Return the components of `config`, whichever of those options it has, with tensors on `device`."""
    options, loader = vars(config), _CodeLoader()
    tensors = load_tensor_options(config, device)
    loss = options.get("loss")
    attacks = list(options.get("attacks", ()))
    if isinstance(config, PerturbConfig) and config.attack not in (*PERTURBATION_ATTACKS, "universal"):
        attacks.append(config.attack)
    threats = config.list_threats() if isinstance(config, AttackConfig) else [options.get("threat")]
    custom_threats = [threat for threat in threats if threat not in (None, *PATCH_THREATS)]
    components = replace(
        tensors,
        loss=loader.load_entry("loss", loss, LOSSES)[1] if is_custom_loss(loss) else None,
        patch_transforms=loader.load_transforms(options.get("patch_transforms", ())),
        frame_transforms=loader.load_transforms(options.get("frame_transforms", ())),
        metrics=[
            _create_metric(*entry)
            for entry in loader.load_named("metric", options.get("metrics", ())).items()
        ],
        attacks=loader.load_named("attack", attacks, PERTURBATION_ATTACKS),
        threat_models=loader.load_named("threat", custom_threats, dict.fromkeys(PATCH_THREATS)),
        has_python_attacks=not all(isinstance(attack, str) for attack in attacks),
    )
    for threat_model in components.threat_models.values():
        check_threat_model(threat_model)
    for name in [*components.attacks, *components.threat_models]:
        if name in RESERVED_ATTACK_NAMES or (name in components.attacks and name in components.threat_models):
            raise InputError(
                f"The name {name} is taken by another attack. Give a LABEL=, or a dictionary key."
            )
    digests = {"components_sha256": loader.hashes, "component_sources_sha256": loader.source_hashes}
    hashes = {name: hash_json(values) for name, values in digests.items() if values}
    return replace(components, hashes=tensors.hashes | hashes)


def _create_metric(name: str, function: Any) -> Metric:
    if name in METRICS or name in {*Row.model_fields, *Sample.model_fields, *dir(Sample), "loss"}:
        raise InputError(
            f"The metric name {name} is taken by a built-in field. Give a LABEL=, or a dictionary key."
        )
    return replace(function, name=name) if isinstance(function, Metric) else Metric(name, function)


@dataclass
class _CodeLoader:
    """Imports users' code, and collects a hash of each piece."""

    hashes: list[str] = field(default_factory=list)
    source_hashes: list[str] = field(default_factory=list)  # of files alone, and so equal on every node

    def load_transforms(self, entries: Iterable[Any]) -> list[Any]:
        return [self.load_entry("transform", entry, {})[1] for entry in entries]

    def load_named(
        self, kind: str, entries: Iterable[Any], built_in: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        loaded: dict[str, Any] = {}
        for name, value in (self.load_entry(kind, entry, built_in or {}) for entry in entries):
            if name in loaded:
                raise InputError(f"Two {kind}s are named {name}. Give each a LABEL=, or a dictionary key.")
            loaded[name] = value
        return loaded

    def load_entry(self, kind: str, entry: Any, built_in: Mapping[str, Any]) -> tuple[str, Any]:
        """Return the name and the value of `[LABEL=]FILE.py:NAME`, a key of `built_in`, or an object."""
        label, value, imports = None, entry, None
        if isinstance(entry, NamedObject):
            label, value = entry.name, entry.value
        elif isinstance(entry, str):
            label, value = split_label(entry)
        if isinstance(value, str) and value.strip() in built_in:
            value = built_in[value.strip()]
        elif isinstance(value, str):
            reference, options = split_reference(value)
            if reference is None:
                raise create_unknown_name_error(kind, value, [*built_in, "FILE.py:NAME"])
            plugin = import_plugin(reference)
            with seed_torch(0):  # so that random initial values repeat between processes
                value = _build_component(kind, reference, plugin, options)
            imports = plugin.code.find_imports()
            self.source_hashes += hash_files(imports)
            label = label or (value.name if isinstance(value, Metric) else reference.rpartition(":")[2])
        if not callable(value) or inspect.isclass(value):
            raise InputError(f"A {kind} must be a function or an instance that is callable, got {value!r}.")
        self.hashes.append(hash_component(value, imports))
        return label or describe_argument(value), value


def parse_settings(options: Mapping[str, str]) -> dict[str, Any]:
    """Return `options` with numbers, Booleans and fractions such as 2/255 converted."""
    fractions = {k: float(Fraction(v)) for k, v in options.items() if re.fullmatch(r"\d+/[1-9]\d*", v)}
    return parse_literals(dict(options)) | fractions


def _build_component(kind: str, reference: str, plugin: Plugin, options: dict[str, str]) -> Any:
    """A class or a threat model's factory is called with `options`; other functions are bound to them."""
    target = plugin.target
    if inspect.isclass(target) or (kind == "threat" and not isinstance(target, nn.Module)):
        return call_plugin(reference, plugin, target, parse_settings(options))
    if not options:
        return target
    function = target.function if isinstance(target, Metric) else target
    keywords = parse_settings(options)
    try:
        inspect.signature(function).bind_partial(**keywords)
    except TypeError as error:
        raise InputError(f"Bad settings for {reference}: {error}.") from None
    bound = partial(function, **keywords)
    return replace(target, function=bound) if isinstance(target, Metric) else bound
