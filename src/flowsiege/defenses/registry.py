"""Defenses by name."""

import re
from collections.abc import Callable
from pkgutil import resolve_name

from torch import nn

from flowsiege._utils.options import format_options, split_options, split_reference
from flowsiege._utils.plugins import build_module, call_with_options, import_plugin, list_entry_points
from flowsiege._utils.seeding import seed_torch
from flowsiege.defenses.base import Preprocessing
from flowsiege.defenses.chain import Chain, as_preprocessing
from flowsiege.errors import create_unknown_name_error
from flowsiege.models.foreign import unpack_exported_program

# One line for each defense. Its keyword arguments are its settings, and each needs a default.
DEFENSES: dict[str, Callable[..., nn.Module]] = {
    "lgs": resolve_name("flowsiege.defenses.lgs:LGS"),
    "ilp": resolve_name("flowsiege.defenses.ilp:ILP"),
    "guard": resolve_name("flowsiege.defenses.guard:Guard"),
    "jpeg": resolve_name("flowsiege.defenses.smoothing:JPEG"),
    "tv": resolve_name("flowsiege.defenses.smoothing:TV"),
}


def load_defense(defense: str | nn.Module | None) -> Preprocessing | None:
    """Return a defense as a `Preprocessing`, or None for no defense.

    Args:
        defense: A module, None, or text such as `none`, `lgs:threshold=0.1`, `lgs+ilp` or `FILE.py:NAME`.
    """
    if not isinstance(defense, str | None):
        return as_preprocessing(unpack_exported_program(defense))
    texts = re.split(r"\+(?=\s*[a-zA-Z])", "none" if defense is None else defense)
    stages = [stage for text in texts if (stage := _build_stage(text)) is not None]
    return Chain(*stages) if len(stages) > 1 else next(iter(stages), None)


def _build_stage(text: str) -> Preprocessing | None:
    reference, options = split_reference(text)
    if reference and reference.partition(":")[0].lower() not in DEFENSES:
        return _build_custom_defense(reference, reference, options)
    name, options = split_options(text)
    if name == "none" and not options:
        return None
    if name in DEFENSES:
        return as_preprocessing(call_with_options(name, DEFENSES[name], options))
    if name in (plugins := list_entry_points("defenses")):
        return _build_custom_defense(name, plugins[name], options)
    raise create_unknown_name_error(
        "defense", name if name != "none" else text, ["none", *DEFENSES, *plugins]
    )


def _build_custom_defense(name: str, reference: str, options: dict[str, str]) -> Preprocessing:
    with seed_torch(0):  # so that randomly initialized layers repeat between processes
        module = build_module(reference, import_plugin(reference), options)
    defense = module if isinstance(module, Preprocessing) else as_preprocessing(module)
    defense.name = format_options(name, options)
    return as_preprocessing(defense)
