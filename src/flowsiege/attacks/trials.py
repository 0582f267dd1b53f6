"""Optimizing patches with different recipes and poses in one batch."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from flowsiege.attacks.initialization import create_decoy
from flowsiege.attacks.losses import resolve_loss
from flowsiege.attacks.objective import Objective
from flowsiege.attacks.optimization import StepResult, optimize
from flowsiege.attacks.optimizers import create_optimizer
from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.random_search import RandomSearch
from flowsiege.attacks.recipes import PatchRecipe
from flowsiege.attacks.warm_up import WarmUpObjective, compute_warm_up_radius
from flowsiege.backends.base import CachedForward
from flowsiege.backends.joint import JointForward
from flowsiege.errors import InputError
from flowsiege.io.patches import round_to_8_bits
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.threats import FixedPose, PlacedPatch
from flowsiege.threat_models.base import ThreatModel
from flowsiege.threat_models.patch import PatchThreatModel
from flowsiege.transforms.base import Parameters

WARM_UP_FRACTION, MAX_WARM_UP_STEPS = 0.3, 80  # of the updates
MAX_BATCHED_PIXELS = 2**20  # a GPU takes trials together up to this; a CPU gains nothing from it


class Trial:
    """One patch with its recipe, its pose and its optimizer.

    Args:
        problem: What to attack.
        recipe: How, without further trials.
        colors: (3,h,w): the initialization.
        pose: Default: random poses.
        seed: Of its random draws.
        update_count: The updates that it gets if it continues to the end.
    """

    def __init__(
        self,
        problem: PatchProblem,
        recipe: PatchRecipe,
        colors: Tensor,
        pose: FixedPose | None,
        seed: int,
        update_count: int,
    ):
        self.recipe, self.colors, self.seed, self.update_count = recipe, colors, seed, update_count
        self.threat_model = problem.create_threat_model(
            problem.add_alpha(colors)[None],
            pose,
            parameterization=recipe.parameterization,
            levels=recipe.levels,
            smoothness=recipe.smoothness,
            derivative_order=recipe.derivative_order,
            overlay=create_decoy(problem.size, recipe.decoy) if recipe.decoy else None,
        )
        variables = self.threat_model.list_variables()
        self.optimizer: torch.optim.Optimizer
        if recipe.optimizer is None:
            self.optimizer = RandomSearch(variables, update_count, [seed], is_aligned=pose is not None)
        else:
            self.optimizer = create_optimizer(recipe.optimizer, variables, recipe.learning_rate, recipe.clip)

    @property
    def pose(self) -> FixedPose | None:
        """Its present pose, or None for random poses."""
        return self.threat_model.placement.pose

    def move_to(self, pose: FixedPose | None) -> None:
        """Continue at `pose`."""
        self.threat_model.placement = self.threat_model.placement.fix_pose(pose)

    def round_patch(self) -> PlacedPatch:
        """Return the present patch, rounded to 8 bits."""
        return PlacedPatch(round_to_8_bits(self.threat_model.compute_patches()[0]), self.pose)

    def get_warm_up_settings(self, step: int) -> tuple[float, float, float]:
        """Return a row of `WarmUpObjective.settings` for the update `step`."""
        if self.recipe.warm_up is None:
            return 0, 0, 0
        step_count = min(MAX_WARM_UP_STEPS, WARM_UP_FRACTION * self.update_count)
        return *self.recipe.warm_up, compute_warm_up_radius((step + 1) / step_count)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` resumes from."""
        return {
            "pose": self.pose and astuple(self.pose),
            "variables": self.threat_model.list_variables(),
            "optimizer": self.optimizer.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, as `state_dict` returned it."""
        self.move_to(FixedPose.from_values(state["pose"]))
        for variable, stored in zip(self.threat_model.list_variables(), state["variables"], strict=True):
            variable.copy_(stored)
        self.optimizer.load_state_dict(state["optimizer"])


def step_trials(
    problem: PatchProblem,
    trials: Sequence[Trial],
    batches: Sequence[CachedForward],
    step: int,
    *,
    is_ranking: bool = False,
) -> StepResult:
    """Update each trial once, and return the result with a value for each.

    Args:
        problem: What they attack.
        trials: With one loss.
        batches: The pairs of each trial. Trials that compete share theirs.
        step: The update's index.
        is_ranking: As in `WarmUpObjective`.
    """
    order: list[int] = []
    results: list[StepResult] = []
    for indices in _group_trials(trials, batches):
        group = [trials[index] for index in indices]
        for trial in group:
            rate = trial.recipe.compute_learning_rate(trial.recipe.learning_rate, trial.update_count, step)
            trial.optimizer.param_groups[0]["lr"] = rate
        cached = JointForward([batches[index] for index in indices], group[0].recipe.surrogate)
        objective = _create_objective(problem, group, cached.clean, step, is_ranking)
        stack = _PatchStack([trial.threat_model for trial in group])
        optimizer = group[0].optimizer if len(group) == 1 else _OptimizerStack(group)
        results += optimize(stack, objective, optimizer, [(step, cached)], [trial.seed for trial in group])
        order += indices
    losses, max_gradients = (
        torch.stack([value for _, value in sorted(zip(order, torch.cat(values), strict=True))])
        for values in ([r.losses for r in results], [r.max_gradients for r in results])
    )
    return StepResult(step, losses, max_gradients, sum(result.pass_count for result in results))


def _group_trials(trials: Sequence[Trial], batches: Sequence[CachedForward]) -> Iterator[list[int]]:
    """Yield the indices that share a batch: one surrogate, and optimizers that evaluate once per step."""
    max_size = len(set(batches))  # one trial of each instance, which the caller has checked
    if len(trials) > max_size and not batches[0].clean.frame1.is_cpu:
        max_size = max(max_size, _count_fitting_trials(batches[0]))
    groups = defaultdict(list)
    for index, trial in enumerate(trials):
        groups[trial.recipe.surrogate if isinstance(trial.recipe.optimizer, str) else index].append(index)
    for indices in groups.values():
        for start in range(0, len(indices), max_size):
            yield indices[start : start + max_size]


def _count_fitting_trials(cached: CachedForward) -> int:
    frames = cached.clean.frame1
    for count in range(MAX_BATCHED_PIXELS // math.prod(frames[:, 0].shape), 1, -1):
        with suppress(InputError):
            cached.model.check_input(frames[:1].expand(count * len(frames), -1, -1, -1), gradient=True)
            return count
    return 1


def _create_objective(
    problem: PatchProblem, trials: Sequence[Trial], clean: Batch, step: int, is_ranking: bool
) -> Objective:
    loss = trials[0].recipe.loss
    settings = [trial.get_warm_up_settings(step) for trial in trials]
    maximizes_deviation = loss == PatchRecipe.loss and problem.target is None and problem.mask is None
    is_warming_up = is_ranking or any(radius for *_, radius in settings)
    if not (problem.pose_choice and maximizes_deviation and is_warming_up):
        return Objective(resolve_loss(loss), problem.target, problem.mask)
    by_sample = torch.tensor(settings).repeat_interleave(len(clean) // len(trials), 0)
    return WarmUpObjective(resolve_loss(loss), settings=by_sample.to(clean.frame1), is_ranking=is_ranking)


class _PatchStack(ThreatModel):
    """Patches that differ in their parameterization and pose, as the instances of one threat model."""

    def __init__(self, members: Sequence[PatchThreatModel]):
        super().__init__(len(members))
        self.members = list(members)
        self.frame_transforms = members[0].frame_transforms

    def get_instance(self, index: int) -> ThreatModel:
        return self.members[index]

    def forward(self, batch: Batch, parameters: Parameters) -> AttackedBatch:
        patches = torch.cat([member.compute_patches() for member in self.members])
        return self.members[0].placement(patches, batch, parameters)

    def compute_regularization(self) -> Tensor | None:
        terms = [member.compute_regularization() for member in self.members]
        return None if terms[0] is None else torch.cat(terms)  # type: ignore[arg-type]

    def project_(self) -> None:
        for member in self.members:
            member.project_()

    def list_variables(self) -> list[nn.Parameter]:
        return [variable for member in self.members for variable in member.list_variables()]

    def find_max_magnitudes(self, gradients: Sequence[Tensor]) -> Tensor:
        remaining = iter(gradients)
        return torch.cat(
            [m.find_max_magnitudes(list(islice(remaining, len(m.list_variables())))) for m in self.members]
        )


class _OptimizerStack(torch.optim.Optimizer):
    """Steps the optimizers of `trials` on one evaluation of the closure."""

    def __init__(self, trials: Sequence[Trial]):
        super().__init__([v for trial in trials for v in trial.threat_model.list_variables()], {})
        self.optimizers = [trial.optimizer for trial in trials]

    def step(self, closure: Any = None) -> Any:
        losses = closure()
        for optimizer in self.optimizers:
            optimizer.step(lambda: losses)
        return losses
