"""Training a patch on a dataset, and putting one into frames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flowsiege._utils.memory import create_placeholder_frames
from flowsiege.attacks.context import DEFAULT_CROP, StepRecorder, get_device, open_training_set, prepare_model
from flowsiege.attacks.losses import resolve_loss
from flowsiege.attacks.objective import Objective, Target
from flowsiege.attacks.optimization import StepCallback
from flowsiege.attacks.optimizers import OptimizerFactory, OptimizerName
from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.patch_search import PatchSearch
from flowsiege.attacks.pose_choice import create_pose_choice
from flowsiege.attacks.recipes import DEFAULT_SIZES, PatchRecipe, RecipeName, select_recipe
from flowsiege.attacks.result import AttackResult
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.defenses.defended import Defended
from flowsiege.errors import InputError
from flowsiege.io.patches import add_disc_alpha
from flowsiege.io.training_records import attach_training_record
from flowsiege.structures.batch import check_frames
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.structures.threats import PatchThreat, infer_threat
from flowsiege.threat_models.placement import Motion, PatchPlacement
from flowsiege.transforms.base import TransformLike, list_transforms
from flowsiege.transforms.compositing import composite_patches
from flowsiege.transforms.poses import compute_canvas_size, create_pose
from flowsiege.transforms.shapes import Area, Shape, create_alpha


def train_patch(
    model: nn.Module,
    data: Any,
    *,
    size: int | tuple[int, int] | None = None,
    shape: Shape | Tensor | None = None,
    steps: int | None = None,
    recipe: RecipeName | PatchRecipe = "auto",
    loss: str | FlowFunction | None = None,
    target: Target | None = None,
    mask: Area | None = None,
    region: Area | None = None,
    threat: PatchThreat | None = None,
    position: tuple[int, int] | None = None,
    shift: tuple[int, int] | None = None,
    motion: Motion = "static",
    copies: int = 1,
    opacity: float = 1.0,
    patch_transforms: Iterable[TransformLike] = (),
    frame_transforms: Iterable[TransformLike] = (),
    initial_patch: Tensor | None = None,
    optimizer: OptimizerName | OptimizerFactory | None = None,
    learning_rate: float | Sequence[float] | None = None,
    crop: tuple[int, int] | None = None,
    batch_size: int = 1,
    seed: int | Sequence[int] = 0,
    callback: StepCallback | None = None,
) -> AttackResult:
    """Train one patch for all pairs. The model, its gradients and the global random state are kept.

    K values of `seed`, `learning_rate` or `initial_patch` train K independent patches in one batch.

    Args:
        model: Maps two (B,3,H,W) frames to (B,2,H,W) flow in pixels. A `Defended` gets an adaptive attack.
        data: A path, the result of `open_data`, or a `Dataset` or list of (frame1, frame2[, flow[, valid]]).
        size: The diameter, or height and width, in pixels. Default: 100; for the thesis recipe, 50.
        shape: `disc`, `rectangle`, or an (h,w) alpha. Default: a disc for one `size`, a rectangle for two.
        steps: The passes of one batch, those that compare patches included. Default: the recipe's.
        recipe: `auto`, `thesis`, `blind`, or a `PatchRecipe`.
        loss: A name in `LOSSES`, or a function (flow, inputs) -> (N,) to minimize. Default: the recipe's.
        target: Move toward `zero`, the `negated` clean flow, or (2,H,W) flow with NaN where it is free.
        mask: The pixels that count: (H,W), or top, left, bottom and right. The patch's own never count.
        region: Where the patch may lie, in the same forms. Default: anywhere.
        threat: `random-pose`, `fixed-pose` or `moving`. Default: inferred from `position` and `shift`.
        position: Top and left in frame 1, under the last two. Default: the attacker chooses.
        shift: Rows down and columns to the right that a `moving` patch shifts by. Default: likewise.
        motion: `static`, or `random` for a `random-pose` patch that moves between the frames.
        copies: The copies in each frame.
        opacity: Below 1, the scene shows through.
        patch_transforms: Applied to the patch's colors in each step, with new random parameters.
        frame_transforms: Likewise, to the attacked frames and to the clean reference.
        initial_patch: (3 or 4,h,w), or K of them, instead of the recipe's initialization and of `size`.
        optimizer: As in `create_optimizer`. Default: the recipe's.
        learning_rate: Default: the recipe's.
        crop: Height and width of the training crops. Default: random crops of up to 320x512; with a `mask`,
            a `region`, a `target` tensor or a chosen pose, the whole frames. The pose refers to it.
        batch_size: Pairs per step and patch.
        seed: Of all randomness.
        callback: Gets the `StepResult` of each update.

    Returns:
        An `AttackResult` with `patch`, rounded to 8 bits, any chosen `pose`, `threat_model` and `losses`.
    """
    with prepare_model(model) as network:
        pairs = open_training_set(data)
        threat = threat or infer_threat(position, shift)
        pose_choice = create_pose_choice(threat, position, shift)
        if pose_choice and (copies > 1 or motion != "static"):
            raise InputError(f"A {threat} patch needs copies=1 and motion='static'.")
        if size is None:
            size = DEFAULT_SIZES.get(recipe if isinstance(recipe, str) else "auto", DEFAULT_SIZES["auto"])
        if not isinstance(recipe, PatchRecipe):
            name = "blind" if recipe == "auto" and not network.has_gradient else recipe
            recipe = select_recipe(
                name, network.preprocessing if isinstance(network, Defended) else None, threat
            )
        recipe = recipe.override_fields(steps=steps, loss=loss, optimizer=optimizer)
        if recipe.steps < 1 or batch_size < 1:
            raise InputError(f"steps and batch_size must be 1 or more, got {recipe.steps} and {batch_size}.")
        seeds, rates, initial, has_instances = _broadcast_instances(seed, learning_rate, initial_patch)
        if initial is not None:
            size = initial.shape[2], initial.shape[3]
            shape = _select_initial_shape(initial, shape)
        placement = PatchPlacement(
            motion=motion,
            copies=copies,
            opacity=opacity,
            region=region,
            patch_transforms=patch_transforms,
        )
        alpha = create_alpha(size, shape)
        device = get_device(network, pairs)
        problem = PatchProblem(
            network, alpha, device, placement, target, mask, list_transforms(frame_transforms), pose_choice
        )
        sampler = RandomCropSampler(
            pairs,
            DEFAULT_CROP,
            batch_size,
            is_centered=problem.is_anchored or pose_choice is not None,
            keeps_ground_truth=callable(recipe.loss),
        )
        sampler.size = crop or _choose_crop(problem, pairs.read(0).size)
        network.check_input(
            create_placeholder_frames(sampler.size, device), gradient=recipe.optimizer is not None
        )
        search = PatchSearch(
            problem,
            recipe,
            [replace(sampler, seed=value) for value in seeds],
            learning_rates=rates,
            initial_colors=None if initial is None else initial[:, :3],
        )
        recorder = StepRecorder(callback)
        for step in search.run_steps():
            recorder.add_step(step)
        placed = [outcome.placed for outcome in search.select_outcomes()]
        patches = torch.stack([patch for patch, _ in placed])
        poses = [pose for _, pose in placed if pose]
        return AttackResult(
            patch=attach_training_record(
                patches if has_instances else patches[0], sampler.build_training_record()
            ),
            pose=(poses if has_instances else poses[0]) if poses else None,
            threat_model=problem.create_threat_model(patches, placed[0].pose)
            if len(set(poses)) < 2
            else None,
            losses=recorder.collect_losses(),
            is_targeted=Objective(resolve_loss(recipe.loss), target).is_targeted,
        )


def apply_patch(
    patch: Tensor,
    frame1: Tensor,
    frame2: Tensor,
    position: Sequence[float] | Tensor,
    *,
    angle: float = 0.0,
    scale: float = 1.0,
    shift: Sequence[float] = (0, 0),
) -> tuple[Tensor, Tensor]:
    """Return both frames with a patch blended in, differentiably. What overhangs is cut off.

    Args:
        patch: (4,h,w) RGBA in [0,1], or (B,4,h,w) with one for each pair. Without alpha it is a disc.
        frame1: (B,3,H,W) RGB in [0,1].
        frame2: Likewise.
        position: Top and left of the upright patch in pixels, or (B,2) with one for each pair.
        angle: A clockwise rotation about the patch's center, in degrees.
        scale: A scaling about its center.
        shift: Its motion from frame 1 to frame 2: rows down and columns to the right.
    """
    check_frames(frame1, frame2)
    patches = _check_patches(patch, "patch").to(frame1)
    if patches.shape[1] == 3:
        patches = torch.stack([add_disc_alpha(colors) for colors in patches])
    positions = torch.as_tensor(position).detach().cpu().double()
    if positions.shape not in ((2,), (1, 2), (len(frame1), 2)) or len(patches) not in (1, len(frame1)):
        raise InputError(
            f"Give one patch and one position (top, left), or one for each of the {len(frame1)} pairs."
        )
    size = patches.shape[2:]
    offsets = [(0, 0), shift] if any(shift) else [(0, 0)]
    poses = [
        [[create_pose(size, top + down, left + right, angle, scale) for down, right in offsets]]
        for top, left in positions.expand(len(frame1), 2).tolist()
    ]
    attacked = composite_patches(
        patches.expand(len(frame1), -1, -1, -1),
        frame1,
        frame2,
        torch.from_numpy(np.array(poses)).to(frame1),
        compute_canvas_size(size, angle, scale),
    )
    return attacked.frame1, attacked.frame2


def choose_random_crop(patch_size: Sequence[int], frame_size: Sequence[int]) -> tuple[int, int]:
    """Return the default size of the training crops, for a `patch_size` and a `frame_size` in pixels."""
    height, width = np.minimum(np.maximum(DEFAULT_CROP, 2 * np.array(patch_size)), frame_size).tolist()
    return height, width


def _choose_crop(problem: PatchProblem, frame_size: tuple[int, int]) -> tuple[int, int]:
    return (
        frame_size
        if problem.is_anchored or problem.pose_choice
        else choose_random_crop(problem.size, frame_size)
    )


def _select_initial_shape(initial: Tensor, shape: Shape | Tensor | None) -> Shape | Tensor:
    """Return the one shape that all of the (K,3 or 4,h,w) `initial` patches get."""
    if isinstance(shape, Tensor) and shape.shape[-2:] != initial.shape[2:]:
        raise InputError(
            f"shape has size {tuple(shape.shape[-2:])}, but initial_patch has {tuple(initial.shape[2:])}."
        )
    if shape is not None:
        return shape
    if initial.shape[1] == 3:
        return "disc"
    if not (initial[:, 3] == initial[0, 3]).all():
        raise InputError("The patches in initial_patch must have the same alpha. Give one as shape.")
    return initial[0, 3]


def _check_patches(patch: Tensor, name: str) -> Tensor:
    """Return one patch or several as (K,3 or 4,h,w)."""
    if not isinstance(patch, Tensor) or patch.ndim not in (3, 4) or patch.shape[-3] not in (3, 4):
        found = f"shape {tuple(patch.shape)}" if isinstance(patch, Tensor) else type(patch).__name__
        raise InputError(f"{name} must be a tensor of shape (3 or 4,h,w), got {found}.")
    patches = patch.reshape(-1, *patch.shape[-3:])
    check_frames(patches[:, :3], patches[:, -3:])
    return patches


def _broadcast_instances(
    seed: int | Sequence[int], learning_rate: float | Sequence[float] | None, initial_patch: Tensor | None
) -> tuple[list[int], list[float | None], Tensor | None, bool]:
    """Return the three for each instance, and whether any was given per instance."""
    initial = (
        None if initial_patch is None else _check_patches(initial_patch, "initial_patch").detach().float()
    )
    shapes = [
        np.shape(seed),
        np.array(learning_rate).shape,
        () if initial_patch is None else initial_patch.shape[:-3],
    ]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(
            f"seed, learning_rate and initial_patch must have one length, got shapes {shapes}."
        ) from None
    if len(shape) > 1 or shape == (0,):
        raise InputError(f"seed and learning_rate must be numbers or nonempty lists, got shapes {shapes}.")
    count = shape[0] if shape else 1
    seeds, rates = (
        np.broadcast_to(seed, count).tolist(),
        np.broadcast_to(np.array(learning_rate), count).tolist(),
    )
    return seeds, rates, None if initial is None else initial.expand(count, -1, -1, -1), bool(shape)
