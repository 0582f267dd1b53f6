"""Training any threat model on a dataset: a user's own, or a universal perturbation."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.context import (
    StepRecorder,
    get_device,
    iterate_batches,
    open_training_set,
    prepare_model,
)
from flowsiege.attacks.losses import DistanceLoss, resolve_loss
from flowsiege.attacks.objective import Objective, Target
from flowsiege.attacks.optimization import StepCallback, StepResult, optimize
from flowsiege.attacks.optimizers import OptimizerFactory, OptimizerName, SteepestDescent, create_optimizer
from flowsiege.attacks.perturbation import NUDGE, check_options, compute_step_sizes, convert_epsilon
from flowsiege.attacks.recipes import PatchRecipe, select_recipe
from flowsiege.attacks.result import AttackResult
from flowsiege.backends.base import CachedForward
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.errors import InputError
from flowsiege.io.training_records import attach_training_record
from flowsiege.models.base import FlowModel
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.threat_models.base import ThreatModel
from flowsiege.threat_models.perturbation import Frames, Norm, PerturbationThreatModel, sample_uniform_noise
from flowsiege.transforms.base import TransformLike
from flowsiege.transforms.shapes import Area

UNIVERSAL_STEPS_PER_PAIR = 5  # as in Schrodi et al. 2022, section 10


@dataclass
class ThreatTraining:
    """The resumable state of training one threat model with a single instance.

    Attributes:
        model: The attacked model.
        threat_model: Changed in place; on `device`.
        objective: What to minimize.
        optimizer: Of the threat model's variables.
        schedule: Maps a step's index to its learning rate.
        sampler: The source of the pairs and the seed.
        step_count: The steps in all.
        steps_per_pair: How many steps share one batch.
        device: The model's.
        completed_steps: The steps so far.
    """

    model: FlowModel
    threat_model: ThreatModel
    objective: Objective
    optimizer: torch.optim.Optimizer
    schedule: Callable[[int], float | Tensor]
    sampler: RandomCropSampler
    step_count: int
    steps_per_pair: int
    device: torch.device
    completed_steps: int = 0

    def run_steps(self) -> Iterator[StepResult]:
        """Make the updates that are left, and yield after each."""
        steps = range(self.completed_steps, self.step_count)
        batches = iterate_batches(self.model, [self.sampler], steps, self.steps_per_pair, self.device)
        seeds = [self.sampler.seed]
        for step in optimize(
            self.threat_model, self.objective, self.optimizer, batches, seeds, self.schedule
        ):
            self.completed_steps = step.step + 1
            yield step

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` resumes from."""
        return {
            "completed_steps": self.completed_steps,
            "threat_model": self.threat_model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "sampler": self.sampler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, as `state_dict` returned it."""
        self.completed_steps = state["completed_steps"]
        self.threat_model.load_state_dict(state["threat_model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.sampler.load_state_dict(state["sampler"])


def create_threat_training(
    model: FlowModel,
    threat_model: ThreatModel,
    objective: Objective,
    sampler: RandomCropSampler,
    recipe: PatchRecipe,
    device: torch.device,
) -> ThreatTraining:
    """Return the training of a copy of `threat_model`.

    Args:
        model: The attacked model.
        threat_model: With one instance and at least one variable.
        objective: What to minimize.
        sampler: The source of the pairs and the seed.
        recipe: Gives the optimizer, the learning rate and its annealing, and the steps.
        device: The model's.
    """
    trained, optimizer, schedule = _prepare_optimization(threat_model, recipe, device)
    return ThreatTraining(
        model, trained, objective, optimizer, schedule, sampler, recipe.steps, recipe.steps_per_pair, device
    )


def create_universal_training(
    model: FlowModel,
    objective: Objective,
    sampler: RandomCropSampler,
    device: torch.device,
    *,
    epsilon: float,
    steps: int,
    step_size: float | None,
    norm: Norm,
    frames: Frames,
    frame_transforms: Iterable[TransformLike],
) -> ThreatTraining:
    """Return the training of a universal perturbation.

    Args:
        model: The attacked model.
        objective: What to minimize.
        sampler: The source of the pairs, the size and the seed.
        device: The model's.
        epsilon: As in `train_universal`, and likewise `steps`, `step_size`, `norm`, `frames` and
            `frame_transforms`.
    """
    check_options(steps, norm, frames, step_size)
    epsilons = convert_epsilon(epsilon, 1)
    blank = torch.zeros(1, 3, *sampler.size, device=device)
    # A custom loss may ignore the target, and have no gradient at the clean flow.
    is_targeted = objective.target is not None and isinstance(objective.loss, DistanceLoss)
    radius = 0 if is_targeted else NUDGE * epsilon
    initial = sample_uniform_noise([create_generator(sampler.seed)], blank, radius, norm, frames)
    threat_model = PerturbationThreatModel(
        initial, epsilons, norm=norm, frames=frames, frame_transforms=frame_transforms
    ).to(device)
    return ThreatTraining(
        model,
        threat_model,
        objective,
        SteepestDescent(threat_model.list_variables(), 0, norm=norm),
        compute_step_sizes(epsilons, steps, step_size, is_random=False).to(blank).__getitem__,
        sampler,
        steps if epsilon else 0,
        UNIVERSAL_STEPS_PER_PAIR,
        device,
    )


def train_threat_model(
    model: nn.Module,
    data: Any,
    threat_model: ThreatModel,
    *,
    steps: int = 1000,
    loss: str | FlowFunction = "log-endpoint",
    target: Target | None = None,
    mask: Area | None = None,
    optimizer: OptimizerName | OptimizerFactory = "sign",
    learning_rate: float = 0.015,
    batch_size: int = 1,
    seed: int = 0,
    callback: StepCallback | None = None,
) -> AttackResult:
    """Optimize the variables of a custom threat model, on whole frames.

    Args:
        model: Maps two (B,3,H,W) frames to (B,2,H,W) flow in pixels. It is run in evaluation mode.
        data: A path, the result of `open_data`, or a `Dataset` or list of (frame1, frame2[, flow[, valid]]).
        threat_model: The initial state. A copy is trained.
        steps: The updates.
        loss: A name in `LOSSES`, or a function (flow, inputs) -> (N,) to minimize.
        target: Move toward `zero`, the `negated` clean flow, or (2,H,W) flow with NaN where it is free.
        mask: The pixels that count: (H,W), or top, left, bottom and right. Default: all.
        optimizer: `sign`, `clipped`, `adam`, or a class such as `torch.optim.SGD`.
        learning_rate: It falls to zero over the last 40 % of the steps.
        batch_size: Pairs per step.
        seed: Of all randomness.
        callback: Gets the `StepResult` of each step.

    Returns:
        An `AttackResult` with `threat_model` and `losses`.
    """
    if steps < 0 or batch_size < 1:
        raise InputError(f"steps must be 0 or more and batch_size 1 or more, got {steps} and {batch_size}.")
    recipe = replace(select_recipe("auto"), optimizer=optimizer, learning_rate=learning_rate, steps=steps)
    with prepare_model(model) as network:
        pairs = open_training_set(data)
        objective = Objective(resolve_loss(loss), target, mask)
        sampler = RandomCropSampler(
            pairs, pairs.read(0).size, batch_size, seed, is_centered=True, keeps_ground_truth=True
        )
        training = create_threat_training(
            network, threat_model, objective, sampler, recipe, get_device(network, pairs)
        )
        return _complete_training(training, callback)


def train_universal(
    model: nn.Module,
    data: Any,
    *,
    epsilon: float = 0.02,
    steps: int = 1000,
    step_size: float | None = None,
    norm: Norm = "linf",
    frames: Frames = "both",
    loss: str | FlowFunction = "l2",
    target: Target | None = "negated",
    mask: Area | None = None,
    frame_transforms: Iterable[TransformLike] = (),
    size: tuple[int, int] | None = None,
    seed: int = 0,
    callback: StepCallback | None = None,
) -> AttackResult:
    """Train one perturbation for all pairs.

    Args:
        model: Maps two (B,3,H,W) frames to (B,2,H,W) flow in pixels. It is run in evaluation mode.
        data: A path, the result of `open_data`, or a `Dataset` or list of (frame1, frame2[, flow[, valid]]).
        epsilon: The bound, on the scale of [0,1].
        steps: The sign steps, five on each pair.
        step_size: Default: 0.002, or shrinking steps where that cannot cross the bound.
        norm: `linf`; or `l2`, the root mean square over the frames that change.
        frames: Which change: `both`, `first`, `second`, or `shared` for one perturbation in both.
        loss: The distance `l2`, `l1` or `cosine`; or a function (flow, inputs) -> (N,) to minimize.
        target: Move toward `zero`, the `negated` clean flow, or (2,H,W) flow; None: away from the clean flow.
        mask: The pixels that count: (H,W), or top, left, bottom and right. Default: all.
        frame_transforms: Applied to the frames in each step, with new random parameters.
        size: Height and width of the perturbation. Default: those of the first pair.
        seed: Of all randomness.
        callback: Gets the `StepResult` of each step.

    Returns:
        An `AttackResult` with `perturbation`, `threat_model` and `losses`.
    """
    with prepare_model(model) as network:
        pairs = open_training_set(data)
        objective = Objective(resolve_loss(loss), target, mask)
        sampler = RandomCropSampler(
            pairs,
            size or pairs.read(0).size,
            seed=seed,
            is_centered=objective.is_anchored,
            keeps_ground_truth=True,
        )
        training = create_universal_training(
            network,
            objective,
            sampler,
            get_device(network, pairs),
            epsilon=epsilon,
            steps=steps,
            step_size=step_size,
            norm=norm,
            frames=frames,
            frame_transforms=frame_transforms,
        )
        return replace(_complete_training(training, callback), perturbation=extract_perturbation(training))


def extract_perturbation(training: ThreatTraining) -> Tensor:
    """Return the (2,3,H,W) result of a universal `training`, with the record of its training frames."""
    assert isinstance(training.threat_model, PerturbationThreatModel)
    perturbation = training.threat_model.stack_perturbations()[0]
    return attach_training_record(perturbation, training.sampler.build_training_record())


def optimize_on_pair(
    cached: CachedForward,
    threat_model: ThreatModel,
    objective: Objective,
    recipe: PatchRecipe,
    seed: int,
    callback: StepCallback,
) -> ThreatModel:
    """Return a copy of a threat model that is optimized for one pair.

    Args:
        cached: The model, and the clean pair.
        threat_model: With one instance and at least one variable.
        objective: What to minimize.
        recipe: Gives the optimizer, the learning rate and its annealing, and the steps.
        seed: Of the threat model's random parameters.
        callback: Gets the `StepResult` of each step.
    """
    trained, optimizer, schedule = _prepare_optimization(threat_model, recipe, cached.clean.frame1.device)
    for step in optimize(
        trained, objective, optimizer, ((n, cached) for n in range(recipe.steps)), [seed], schedule
    ):
        callback(step)
    return trained


def _prepare_optimization(
    threat_model: ThreatModel, recipe: PatchRecipe, device: torch.device
) -> tuple[ThreatModel, torch.optim.Optimizer, Callable[[int], float | Tensor]]:
    check_threat_model(threat_model)
    if recipe.optimizer is None:
        raise InputError(
            f"{type(threat_model).__name__} is trained with a gradient, which the blind recipe lacks."
        )
    trained = copy.deepcopy(threat_model).to(device)
    optimizer = create_optimizer(
        recipe.optimizer, trained.list_variables(), recipe.learning_rate, recipe.clip
    )
    return trained, optimizer, partial(recipe.compute_learning_rate, recipe.learning_rate, recipe.steps)


def check_threat_model(threat_model: object) -> None:
    """Raise InputError unless `threat_model` is a `ThreatModel` with one instance and a variable."""
    if not isinstance(threat_model, ThreatModel):
        raise InputError(
            f"A threat model must be an instance of ThreatModel, got {type(threat_model).__name__}."
        )
    if threat_model.instance_count != 1 or not threat_model.list_variables():
        raise InputError(
            f"{type(threat_model).__name__} must have one instance, and an nn.Parameter to optimize."
        )


def _complete_training(training: ThreatTraining, callback: StepCallback | None) -> AttackResult:
    recorder = StepRecorder(callback)
    for step in training.run_steps():
        recorder.add_step(step)
    return AttackResult(
        threat_model=training.threat_model,
        losses=recorder.collect_losses(),
        is_targeted=training.objective.is_targeted,
    )
