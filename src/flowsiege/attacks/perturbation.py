"""What all Lp-bounded attacks on given pairs share: their signature, and the problem that each one solves."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Concatenate, Literal, ParamSpec, get_args

import torch
from torch import Tensor, nn

from flowsiege._utils.seeding import create_generator
from flowsiege.attacks.context import StepRecorder, prepare_model
from flowsiege.attacks.losses import DistanceLoss, resolve_loss
from flowsiege.attacks.objective import Objective, Target
from flowsiege.attacks.optimization import StepCallback, StepResult, optimize, sample_step_parameters
from flowsiege.attacks.result import AttackResult
from flowsiege.backends.base import CachedForward, run_clean_pass
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.io.flows import UNKNOWN_ABOVE
from flowsiege.structures.batch import Batch, check_frames
from flowsiege.structures.flow_inputs import FlowFunction
from flowsiege.threat_models.base import render_attack
from flowsiege.threat_models.perturbation import Frames, Norm, PerturbationThreatModel, sample_uniform_noise
from flowsiege.transforms.base import TransformLike, list_transforms
from flowsiege.transforms.shapes import Area

STEP_SIZE = 0.002  # of Schrodi et al. 2022
NUDGE = 0.1  # of epsilon: at the clean flow, the distance to it has no gradient

P = ParamSpec("P")


@dataclass(frozen=True)
class PerturbationProblem:
    """The resolved arguments of `run_method`. Each pair is an instance; `epsilon` is (B,) on the CPU."""

    cached: CachedForward
    objective: Objective
    epsilon: Tensor
    steps: int
    step_size: float | None
    norm: Norm
    frames: Frames
    parameterization: Literal["clip", "tanh"] | None
    frame_transforms: Sequence[TransformLike]
    seed: int
    recorder: StepRecorder

    def create_threat_model(self, *, is_random: bool) -> PerturbationThreatModel:
        """Return the initial perturbations: uniform in the bound if `is_random`, and otherwise near zero."""
        clean, loss = self.cached.clean, self.objective.loss
        radius = torch.full_like(self.epsilon, 1 if is_random else NUDGE)
        if not is_random and isinstance(loss, DistanceLoss):
            if self.objective.target is not None:
                radius.zero_()
            elif loss.uses_ground_truth and clean.valid is not None:
                radius[clean.valid.flatten(1).any(1).cpu()] = 0
        generators = [create_generator(self.seed, "start", pair_id) for pair_id in clean.ids]
        initial = sample_uniform_noise(
            generators, clean.frame1, radius * self.epsilon, self.norm, self.frames
        )
        return PerturbationThreatModel(
            initial,
            self.epsilon,
            norm=self.norm,
            frames=self.frames,
            pairs=clean,
            frame_transforms=self.frame_transforms,
        )

    def compute_losses(self, threat_model: PerturbationThreatModel, step: int) -> Tensor:
        """Return the (B,) losses of `threat_model`, with the frame transforms' parameters of `step`."""
        clean = self.cached.clean
        parameters = sample_step_parameters(threat_model, clean, [self.seed] * len(clean), step)
        return self.objective.compute_losses(self.cached, render_attack(threat_model, clean, parameters))

    def run_steps(
        self,
        threat_model: PerturbationThreatModel,
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[int], Tensor] | None = None,
        first_step: int = 0,
    ) -> Iterator[StepResult]:
        """Update a threat model, and yield each step.

        Args:
            threat_model: Changed in place.
            optimizer: Of its variables.
            schedule: Maps a step's index to the (B,) step sizes.
            first_step: The index to start at.
        """
        batches = ((step, self.cached) for step in range(first_step, self.steps))
        seeds = [self.seed] * threat_model.instance_count
        for step in optimize(threat_model, self.objective, optimizer, batches, seeds, schedule):
            self.recorder.add_step(step)
            yield step


@dataclass(frozen=True)
class PerturbationMethod:
    """One Lp-bounded attack.

    Attributes:
        name: Of its public function.
        summary: The first line of that function's documentation.
        solve: Returns the final perturbations of a problem.
        epsilon: The default bound.
        steps: The default step count.
        targeted_steps: The default step count when the caller gives a target.
        norm: The default norm.
        target: The default target.
        is_batched: Whether `solve` keeps several pairs independent. Otherwise it gets one at a time.
        is_weighted: Whether the named losses weight their pixels as CosPGD does.
    """

    name: str
    summary: str
    solve: Callable[[PerturbationProblem], PerturbationThreatModel]
    epsilon: float = 0.02
    steps: int = 40
    targeted_steps: int = 100
    norm: Norm = "linf"
    target: Literal["zero", "negated"] | None = None
    is_batched: bool = True
    is_weighted: bool = False


def run_method(
    method: PerturbationMethod,
    model: nn.Module,
    frame1: Tensor,
    frame2: Tensor,
    *,
    epsilon: float | Sequence[float] | Tensor | None = None,
    steps: int | None = None,
    step_size: float | None = None,
    norm: Norm | None = None,
    frames: Frames = "both",
    loss: str | FlowFunction | None = None,
    target: Target | Literal["none"] | None = None,
    mask: Area | None = None,
    ground_truth: Tensor | None = None,
    valid: Tensor | None = None,
    frame_transforms: Iterable[TransformLike] = (),
    parameterization: Literal["clip", "tanh"] | None = None,
    seed: int = 0,
    sample_ids: Sequence[str] | None = None,
    clean_flow: Tensor | None = None,
    callback: StepCallback | None = None,
) -> AttackResult:
    """Each pair is attacked independently. The model, its gradients and the global random state are kept.

    Args:
        model: Maps two (B,3,H,W) frames to (B,2,H,W) flow in pixels. It is run in evaluation mode.
        frame1: (B,3,H,W) RGB in [0,1], on the model's device.
        frame2: Likewise.
        epsilon: The bound on the scale of [0,1], or one for each pair. Default: 0.02; for pcfa, 0.005.
        steps: Default: 40, or 100 with a target; for fgsm, 1; for pcfa, 20.
        step_size: Of the sign steps. Default: 0.002, or shrinking steps where that cannot cross the bound.
        norm: `linf`; or `l2`, the root mean square over the frames that change. Default: linf; for pcfa, l2.
        frames: Which change: `both`, `first`, `second`, or `shared` for one perturbation in both.
        loss: The distance `l2` (default), `l1` or `cosine`; or a function (flow, inputs) -> (B,) to minimize.
        target: Move toward `zero`, the `negated` clean flow, or (2,H,W) or (B,2,H,W) flow with NaN where it
            is free; or `none`, to move away. Default: none; for pcfa with its default loss, zero.
        mask: The pixels that count: (H,W) or (B,H,W), or top, left, bottom and right. Default: all.
        ground_truth: (B,2,H,W) in pixels, to move away from. Default: the clean flow.
        valid: (B,H,W): where `ground_truth` is known. Default: where it is finite.
        frame_transforms: Applied in each step with new random parameters, but not to the result.
        parameterization: How pcfa keeps the frames in [0,1]: `tanh` (default), or `clip`.
        seed: Of all randomness.
        sample_ids: With `seed`, they decide each pair's randomness. Default: a hash of its frames.
        clean_flow: The model's (B,2,H,W) flow for these frames, which saves computing it.
        callback: Gets the `StepResult` of each step.

    Returns:
        An `AttackResult` with `frame1`, `frame2` and `losses`.
    """
    check_frames(frame1, frame2)
    _check_pair_count("target", target, 4, len(frame1))
    _check_pair_count("mask", mask, 3, len(frame1))
    default_steps = method.steps if target is None else method.targeted_steps
    steps = default_steps if steps is None else steps
    norm = norm or method.norm
    check_options(steps, norm, frames, step_size)
    if parameterization not in (None, "clip", "tanh"):
        raise create_unknown_name_error("parameterization", str(parameterization), ("clip", "tanh"))
    epsilons = convert_epsilon(method.epsilon if epsilon is None else epsilon, len(frame1))
    if target is None and not callable(loss):
        target = method.target
    function = resolve_loss(loss or "l2")
    if isinstance(function, DistanceLoss) and not callable(loss):
        function = replace(function, uses_ground_truth=True, is_weighted=method.is_weighted)
    with prepare_model(model) as network:
        objective = Objective(
            function, None if isinstance(target, str) and target == "none" else target, mask
        )
        clean = _create_batch(frame1, frame2, ground_truth, valid, sample_ids)
        network.check_input(clean.frame1, gradient=True)
        if clean_flow is None:
            clean_flow = run_clean_pass(network, clean).clean_flow
        elif clean_flow.shape != (expected := (len(clean), 2, *clean.size)):
            raise InputError(f"clean_flow must have shape {expected}, got {tuple(clean_flow.shape)}.")
        problem = PerturbationProblem(
            CachedForward(network, clean, clean_flow.detach().clone()),
            objective,
            epsilons,
            steps,
            step_size,
            norm,
            frames,
            parameterization,
            list_transforms(frame_transforms),
            seed,
            StepRecorder(callback),
        )
        problems = [problem] if method.is_batched else _split_problem(problem)
        threat_models = [method.solve(part) for part in problems]
        with torch.no_grad():
            attacked = [
                solved(part.cached.clean, {}) for solved, part in zip(threat_models, problems, strict=True)
            ]
        # With an epsilon of zero, a zero gradient is expected.
        collected = [part.recorder.collect_losses(part.epsilon > 0) for part in problems]
        losses = [values for values in collected if values is not None]
        return AttackResult(
            torch.cat([part.frame1 for part in attacked]).to(frame1.dtype),
            torch.cat([part.frame2 for part in attacked]).to(frame2.dtype),
            losses=torch.cat(losses, 1) if len(losses) == len(problems) else None,
            is_targeted=objective.is_targeted,
        )


def bind_method(
    function: Callable[Concatenate[PerturbationMethod, P], AttackResult], method: PerturbationMethod
) -> Callable[P, AttackResult]:
    """Return the public attack: `function`, which is `run_method`, with `method` as its first argument."""

    def run_attack(*args: P.args, **kwargs: P.kwargs) -> AttackResult:
        return function(method, *args, **kwargs)

    signature = inspect.signature(function)
    run_attack.__name__ = run_attack.__qualname__ = method.name
    run_attack.__module__ = "flowsiege.attacks"
    run_attack.__doc__ = f"{method.summary}\n\n{inspect.getdoc(function)}"
    parameters = list(signature.parameters.values())[1:]
    vars(run_attack).update(method=method, __signature__=signature.replace(parameters=parameters))
    return run_attack


def check_options(steps: int, norm: Norm, frames: Frames, step_size: float | None = None) -> None:
    """Raise InputError for an invalid option.

    Args:
        steps: The step count, 0 or more.
        norm: `linf` or `l2`.
        frames: Which frames change.
        step_size: 0 or more, or None.
    """
    if steps < 0:
        raise InputError(f"steps must be 0 or more, got {steps}.")
    if step_size is not None and not step_size >= 0:
        raise InputError(f"step_size must be 0 or more, got {step_size}.")
    for name, value, known in ("norm", norm, Norm), ("frames", frames, Frames):
        if value not in get_args(known):
            raise create_unknown_name_error(name, str(value), get_args(known))


def convert_epsilon(epsilon: float | Sequence[float] | Tensor, count: int) -> Tensor:
    """Return `epsilon`, which is one bound or `count` of them, as (count,) float64 on the CPU."""
    values = torch.as_tensor(epsilon, dtype=torch.float64).detach().cpu().flatten()
    if len(values) not in (1, count):
        raise InputError(
            f"epsilon must be one number, or one for each of the {count} pairs, got {len(values)}."
        )
    if not ((values >= 0) & (values < 1)).all():
        raise InputError(f"epsilon must be in [0,1), got {epsilon}. For 8 gray levels, give 8 / 255.")
    return values.expand(count).clone()


def compute_step_sizes(epsilon: Tensor, steps: int, step_size: float | None, *, is_random: bool) -> Tensor:
    """Return the (steps,K) sizes of sign steps.

    Args:
        epsilon: The (K,) bounds.
        steps: The step count.
        step_size: A constant size. Default: 0.002, unless that cannot cross the bound; then steps shrink.
        is_random: Whether the initialization may lie anywhere in the bound.
    """
    if step_size is not None:
        return epsilon.new_full((steps, len(epsilon)), step_size)
    if steps == 1:
        return (2 if is_random else 1 + NUDGE) * epsilon[None]  # from any initialization to the boundary
    shrinking = 4 * epsilon * torch.arange(steps, 0, -1)[:, None] / steps**2
    return torch.where(steps * STEP_SIZE < 2 * epsilon, shrinking, STEP_SIZE).minimum(epsilon)


def _check_pair_count(name: str, value: object, batched_ndim: int, pair_count: int) -> None:
    if isinstance(value, Tensor) and value.ndim >= batched_ndim and len(value) not in (1, pair_count):
        raise InputError(f"{name} is for {len(value)} pairs, but the batch has {pair_count}.")


def _create_batch(
    frame1: Tensor,
    frame2: Tensor,
    ground_truth: Tensor | None,
    valid: Tensor | None,
    ids: Sequence[str] | None,
) -> Batch:
    dtype = torch.promote_types(frame1.dtype, torch.float32)
    frame1, frame2 = (frame.detach().to(dtype, copy=True) for frame in (frame1, frame2))
    if ids is None:
        thumbnails = torch.cat([frame1, frame2], 1)[..., ::8, ::8].contiguous().cpu().numpy()
        ids = [f"{zlib.crc32(thumbnail):08x}" for thumbnail in thumbnails]
    if len(ids) != len(frame1):
        raise InputError(f"sample_ids must name each of the {len(frame1)} pairs, got {len(ids)}.")
    if ground_truth is None:
        return Batch(frame1, frame2, tuple(ids))
    if ground_truth.shape != (expected := (len(frame1), 2, *frame1.shape[2:])):
        raise InputError(f"ground_truth must have shape {expected}, got {tuple(ground_truth.shape)}.")
    is_known = (ground_truth.abs() < UNKNOWN_ABOVE).all(1).to(frame1.device)
    if valid is not None:
        is_known = is_known & valid.to(frame1.device).bool().reshape(is_known.shape)
    known_flow = torch.where(is_known[:, None], ground_truth.detach().to(frame1), 0)
    return Batch(frame1, frame2, tuple(ids), known_flow, is_known)


def _split_problem(problem: PerturbationProblem) -> list[PerturbationProblem]:
    cached, objective = problem.cached, problem.objective
    parts = []
    for index, pair in enumerate(cached.clean.split_pairs()):
        rows = slice(index, index + 1)
        target, mask = objective.target, objective.mask
        if isinstance(target, Tensor) and target.ndim == 4 and len(target) > 1:
            target = target[rows]
        if isinstance(mask, Tensor) and mask.ndim > 2 and len(mask) > 1:
            mask = mask[rows]
        part = replace(
            problem,
            cached=CachedForward(cached.model, pair, cached.clean_flow[rows]),
            objective=Objective(objective.loss, target, mask),
            epsilon=problem.epsilon[rows],
            recorder=StepRecorder(problem.recorder.callback),
        )
        parts.append(part)
    return parts
