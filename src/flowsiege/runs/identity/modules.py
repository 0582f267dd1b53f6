"""The entries of a cache key that identify networks and defenses without running them."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import packages_distributions, version
from typing import Any

import torch
from torch import nn

from flowsiege._utils.custom_code import is_built_in
from flowsiege._utils.plugins import ORIGINS
from flowsiege._utils.source_files import Imports
from flowsiege.metrics.base import Metric
from flowsiege.runs.cache_key import hash_json
from flowsiege.runs.identity.attributes import describe_class, describe_module_attributes, describe_value
from flowsiege.runs.identity.shared_variables import list_shared_variables


@dataclass(frozen=True)
class ModuleIdentity:
    """SHA-256 digests of one network or defense; each is empty where it does not apply.

    Attributes:
        weights: Of its state dict.
        source: Of the files that were imported for a FILE.py:NAME or MODULE:NAME.
        code: By name: of its classes, hooks, attributes, global variables and package versions.
    """

    weights: str
    source: str
    code: dict[str, str]


def identify_module(
    module: nn.Module, *, is_python_object: bool = False, is_unused: bool = False
) -> ModuleIdentity:
    """Return the identity of a network or defense. A built-in one that was given by name has weights only.

    Args:
        module: The network or defense.
        is_python_object: Whether the caller passed it as an object, and so may have changed it.
        is_unused: Whether it was never called, so that all its arrays are settings and none is a cache.
    """
    origins = [ORIGINS[part] for part in module.modules() if part in ORIGINS]
    values: dict[str, list[Any]] = defaultdict(list)
    if is_custom(module) or is_python_object:
        for part in module.modules():
            for name, value in describe_module_attributes(part, is_unused=is_unused).items():
                values[name].append(value)
        packages = {type(part).__module__.partition(".")[0] for part in module.modules()}
        if libraries := packages - {"flowsiege", "torch", "__main__", "<run_path>"}:
            values["packages"].append(_list_versions(libraries))
    for origin in origins:
        values["packages"].append(_list_versions(origin.imports.packages))
    file_hashes = [hash_files(origin.imports) for origin in origins]
    code = {name: hash_json(value) for name, value in values.items()}
    return ModuleIdentity(hash_weights(module), hash_json(file_hashes) if origins else "", code)


def hash_component(component: Any, imports: Imports | None) -> str:
    """Return the SHA-256 of a `component`, such as a loss or an attack, and of its source's `imports`."""
    function = component.function if isinstance(component, Metric) else component
    if isinstance(function, nn.Module):
        identity = identify_module(function, is_python_object=True, is_unused=True)
        description = [identity.weights, identity.code]
    else:
        parts = [function, list_shared_variables([function])]
        description = [describe_value(parts, hashes_arrays=True), describe_class(type(function))]
    if isinstance(component, Metric):
        description.append(describe_value([v for v in vars(component).values() if v is not function]))
    sources = imports and [hash_files(imports), _list_versions(imports.packages)]
    return hash_json([description, sources])


def hash_files(imports: Imports) -> list[str]:
    """Return the sorted SHA-256 of each source file in `imports`."""
    return sorted(hashlib.sha256(content).hexdigest() for content in imports.files.values())


def is_custom(module: nn.Module) -> bool:
    """Return whether any part of `module` comes from code other than flowsiege's and torch's."""
    return not is_built_in(module) or any(part in ORIGINS for part in module.modules())


def combine_identities(
    identities: Sequence[ModuleIdentity], ignored_names: Collection[str] = ()
) -> dict[str, str]:
    """Return entries for a cache key.

    Args:
        identities: That of the evaluated network, then those of other networks and of the defenses.
        ignored_names: Keys of `ModuleIdentity.code` that hold state and not settings.
    """
    network, *others = identities
    code = [{k: v for k, v in identity.code.items() if k not in ignored_names} for identity in identities]
    digests: dict[str, list[Any]] = {
        "other_weights_sha256": [identity.weights for identity in others if identity.weights],
        "source_sha256": [identity.source for identity in identities if identity.source],
        "code_sha256": [[names, i.source] for names, i in zip(code, identities, strict=True) if names],
    }
    return {"weights_sha256": network.weights} | {k: hash_json(v) for k, v in digests.items() if v}


def hash_weights(module: nn.Module) -> str:
    """Return the SHA-256 of the tensors in the state dict of `module`; empty if there are none."""
    tensors = [
        tensor
        for _, tensor in sorted(module.state_dict().items())
        if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor)
    ]
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest() if tensors else ""


def _list_versions(packages: set[str]) -> list[str]:
    distributions = {name for package in packages for name in _map_packages().get(package, ())}
    return [f"{name} {version(name)}" for name in sorted(distributions)]


_map_packages = cache(packages_distributions)
