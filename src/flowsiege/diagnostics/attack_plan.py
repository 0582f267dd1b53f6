"""What an attack is going to require of the networks and defenses, and the input size that it can use."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from flowsiege._utils.custom_code import convert_exceptions, is_built_in
from flowsiege._utils.module_state import preserve_state
from flowsiege.datasets.transforms import resize_batch
from flowsiege.defenses.base import Preprocessing
from flowsiege.defenses.defended import Defended
from flowsiege.diagnostics.probes import compute_output
from flowsiege.errors import InputError
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import use_evaluation_mode
from flowsiege.structures.batch import Batch


@dataclass(frozen=True)
class AttackPlan:
    """The calls that the optimization of an attack makes, which `check_models` tries first.

    Attributes:
        network: The undefended network or `Ensemble` that the attack is optimized on.
        defenses: The defenses that it is optimized through.
        size: Height and width of its frames; None for the evaluated size.
        batch_size: Pairs per step.
        patch_size: Side of the patch in pixels; 0 for an Lp-bounded attack.
        uses_gradient: False for random search.
    """

    network: FlowModel
    defenses: Sequence[Preprocessing] = ()
    size: tuple[int, int] | None = None
    batch_size: int = 1
    patch_size: int = 0
    uses_gradient: bool = True


def resize_frames(pair: Batch, size: tuple[int, int]) -> Batch:
    """Return the frames of `pair` at `size` (height, width), without ground truth."""
    frames = Batch(pair.frame1, pair.frame2, pair.ids)
    return frames if size == pair.size else resize_batch(frames, size)


def check_input_size(model: FlowModel, pair: Batch, size: tuple[int, int]) -> None:
    """Raise `InputError` if users' code in `model` fails on `pair` resized to `size` (height, width).

    A call at the size of `pair` follows, as the evaluation follows the training: state that is kept between
    calls may not survive that change.
    """
    if is_built_in(model):
        return
    with (
        torch.random.fork_rng(devices=[]),
        use_evaluation_mode(model),
        preserve_state(model),
        convert_exceptions(f"{model.name} failed on frames of {size[0]}x{size[1]}"),
    ):
        for probe_size in dict.fromkeys([size, pair.size]):
            compute_output(model.compute_flow, resize_frames(pair, probe_size))


def select_training_size(
    networks: Sequence[FlowModel],
    defenses: Sequence[Preprocessing],
    evaluated_pair: Batch,
    preferred_size: tuple[int, int],
    *,
    is_required: bool,
) -> tuple[int, int]:
    """Return `preferred_size`, or the size of `evaluated_pair` if users' code accepts only that.

    Args:
        networks: The undefended networks that patches are trained on.
        defenses: The defenses that they are trained through.
        evaluated_pair: The first evaluated pair, on the networks' device.
        preferred_size: Height and width of the training crop.
        is_required: Whether the user gave `preferred_size`, so that it must not be replaced.

    Raises:
        InputError: If neither size works, or if a required size does not.
    """
    custom_defenses = [defense for defense in defenses if not is_built_in(defense)]
    models = [*networks, *(Defended(network, defense) for network in networks for defense in custom_defenses)]
    try:
        for model in models:
            check_input_size(model, evaluated_pair, preferred_size)
    except InputError as error:
        for model in models:
            check_input_size(model, evaluated_pair, evaluated_pair.size)
        if is_required:
            height, width = evaluated_pair.size
            raise InputError(
                f"{error} Omit --train-crop to train at the evaluated size, {height}x{width}."
            ) from error
        return evaluated_pair.size
    return preferred_size
