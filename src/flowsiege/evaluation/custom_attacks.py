"""Calling a user's attack function, and checking what it returns."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege._utils.seeding import seed_torch
from flowsiege.attacks.result import AttackResult
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import Components
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import use_evaluation_mode
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch, check_frames
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.transforms.shapes import create_area_mask

POSITIONAL_KINDS = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
OPTIONS = ("seed", "epsilon")


def takes_dataset(attack: Callable[..., Any]) -> bool:
    """Return whether `attack` is called as (model, data), and not as (model, frame1, frame2)."""
    parameters = inspect.signature(attack).parameters.values()
    return (
        sum(p.kind in POSITIONAL_KINDS and p.default is p.empty and p.name not in OPTIONS for p in parameters)
        == 2
    )


def select_accepted_options(attack: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not None, for which `attack` has a parameter that is still free."""
    parameters = inspect.signature(attack).parameters
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    bound = attack.keywords if isinstance(attack, partial) else {}
    return {
        key: value
        for key, value in options.items()
        if value is not None and key not in bound and (accepts_any or key in parameters)
    }


def diagnose_unused_options(
    name: str, attack: Callable[..., Any], components: Components
) -> list[Diagnostic]:
    """Return a diagnostic if `attack`, called `name`, is evaluated under `components` that it cannot take."""
    given = {key: value for key, value in components.get_attack_options().items() if value is not None}
    if unused := [key for key in given if key not in select_accepted_options(attack, given)]:
        message = (
            f"The attack {name} is evaluated with the run's {' and '.join(unused)}, but has no free "
            "parameter of that name. It optimizes something else, so a stronger attack probably exists."
        )
        return [Diagnostic("attack-option-unused", "warning", message)]
    return []


def call_attack(
    name: str,
    attack: Callable[..., Any],
    model: FlowModel,
    *arguments: Any,
    seed: int,
    device: torch.device,
    **options: Any,
) -> AttackResult:
    """Call an attack with gradients enabled and torch's generators seeded, and restore the model's mode.

    Args:
        name: Of the attack, for messages.
        attack: Returns an `AttackResult`, two frames, or a patch.
        model: Its first argument.
        *arguments: Two frames, or a dataset.
        seed: Passed on, as are `options`, where `select_accepted_options` allows.
        device: The model's.
        **options: Further keyword arguments.
    """
    keywords = select_accepted_options(attack, options | {"seed": seed})
    with (
        torch.enable_grad(),
        seed_torch(seed, device),
        use_evaluation_mode(model),
        convert_exceptions(f"The attack {name} failed"),
    ):
        result = attack(model, *arguments, **keywords)
    if isinstance(result, Tensor):
        return AttackResult(patch=result)
    if isinstance(result, tuple | list) and len(result) == 2:
        return AttackResult(*result)
    if not isinstance(result, AttackResult):
        raise InputError(f"The attack {name} must return an AttackResult, got {type(result).__name__}.")
    return result


def convert_frames(name: str, result: AttackResult, clean: Batch) -> AttackedBatch:
    """Return the frames in the `result` of the attack `name` on the pair `clean`, after checking them."""
    if result.frame1 is None or result.frame2 is None:
        raise InputError(f"The attack {name} gets two frames, so it must return frame1 and frame2.")
    try:
        check_frames(clean.frame1, result.frame1, result.frame2)
    except InputError as error:
        raise InputError(f"The attack {name} must return frames like those that it gets. {error}") from None
    frame1, frame2 = (frame.detach().to(clean.frame1).clamp(0, 1) for frame in (result.frame1, result.frame2))
    if result.mask is None:
        return AttackedBatch(frame1, frame2)
    mask = create_area_mask(result.mask, clean.size, f"The mask of {name}")
    return AttackedBatch(frame1, frame2, mask.reshape(1, *clean.size).to(frame1.device))


def attack_pair(
    name: str, attack: Callable[..., Any], model: FlowModel, clean: Batch, *, seed: int, **options: Any
) -> AttackResult:
    """Call `attack` on `model` and a copy of the pair `clean`, with `name`, `seed` and `options`."""
    frames = clean.frame1.clone(), clean.frame2.clone()
    return call_attack(name, attack, model, *frames, seed=seed, device=clean.frame1.device, **options)
