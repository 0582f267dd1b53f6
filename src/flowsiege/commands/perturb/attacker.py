"""Attacking and evaluating the pairs of `flowsiege perturb`, one at a time."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flowsiege._utils.progress import track_progress
from flowsiege.attacks.dataset_training import optimize_on_pair
from flowsiege.attacks.losses import LOSSES
from flowsiege.attacks.objective import Objective
from flowsiege.attacks.optimization import StepCallback, StepResult
from flowsiege.attacks.recipes import PatchRecipe
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.backends.base import CachedForward, run_clean_pass
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.samples import SAMPLES_CHECKPOINT, create_evaluator, evaluate_pairs
from flowsiege.commands.shared.tensor_options import convert_to_target
from flowsiege.commands.shared.training_runs import describe_loss
from flowsiege.config.perturbations import PerturbConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.datasets.transforms import resize_batch
from flowsiege.errors import InputError
from flowsiege.evaluation.controls import create_randomized_copy, sample_bounded_noise
from flowsiege.evaluation.custom_attacks import attack_pair, convert_frames, takes_dataset
from flowsiege.evaluation.evaluator import Evaluator, Measurement, create_sample
from flowsiege.evaluation.setup import Components, EvaluationSetup
from flowsiege.io.patches import round_to_8_bits
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.optimization_log import OptimizationLog
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.records import Sample
from flowsiege.threat_models.base import FixedFrames, ThreatModel, apply_threat_model, concatenate_parameters
from flowsiege.threat_models.perturbation import VARIABLE_INDICES, PerturbationThreatModel

BOUND_TOLERANCE = 1e-6
THREAT_LEARNING_RATE = 0.015


class PairAttacker:
    """Runs the attack of a config on each pair, and measures it beside its noise control.

    Args:
        config: With its defaults resolved.
        setup: What `config` names.

    Attributes:
        universal: The (2,3,H,W) perturbations by bound. If there are any, no pair is attacked by itself.
    """

    def __init__(self, config: PerturbConfig, setup: EvaluationSetup):
        self.config, self.components, self.target = config, setup.components, setup.targets[0]
        self.device, self.evaluator = setup.device, create_evaluator(config, setup.components)
        self.universal: dict[float, Tensor] = {}
        custom = self.components.attacks | self.components.threat_models
        self.name = next(iter(custom), config.attack)
        self.attack = custom.get(self.name) or PERTURBATION_ATTACKS.get(self.name)
        if self.components.attacks and takes_dataset(self.components.attacks[self.name]):
            raise InputError(
                f"{self.name} must take (model, frame1, frame2). An attack on a dataset goes in "
                "'flowsiege patch --attacks'."
            )
        self.state: dict[str, Any] = {"pair_count": 0, "logs": {}}
        self.advance: Callable[[], None] = lambda: None
        self.next_pairs = None
        if isinstance(config.target, str) and config.target == "next":
            self.next_pairs = open_evaluation_set(
                config.model_copy(update={"limit": config.limit and config.limit + 1})
            )
            if len(self.next_pairs) < 2 or config.attack == "universal":
                raise InputError(
                    "--target next needs two or more pairs, and an attack on each. Give a flow file."
                )

    def evaluate_dataset(self, run: RunDirectory, dataset: TransformedDataset) -> ResultPart:
        """Return the samples of `dataset`, with the attacks' curves and cost. `run` keeps the checkpoints."""
        config, stored = self.config, run.load_checkpoint(SAMPLES_CHECKPOINT)
        attack_count = 0 if self.universal else len(list(filter(None, config.epsilon or [1])))
        steps = 0 if self.components.attacks else attack_count * (config.steps or 0)
        completed = steps * stored["pair_count"] if stored else 0
        with track_progress(
            "Attacking", steps * len(dataset), completed, quiet=config.quiet or not steps
        ) as self.advance:
            part = evaluate_pairs(
                run,
                dataset,
                self._evaluate_pair,
                self.device,
                quiet=config.quiet or bool(steps),
                state=self.state,
            )
        quantity = describe_loss(self.components.loss or config.loss)
        for name, log in self.state["logs"].items():
            part += OptimizationLog(**log).summarize_steps(name, quantity, repetitions=len(dataset))
        return part

    def get_example(self) -> Tensor:
        """Return the (2,3,H,W) attacked frames of the first pair, at the largest bound."""
        return self.state["example"][:2].to(self.device)

    def create_objective(self, pair_index: int) -> Objective:
        """Return the loss, the target and the mask for the evaluated pair at `pair_index`."""
        target = partial(self._compute_next_flow, pair_index) if self.next_pairs else self.components.target
        return create_objective(self.config, replace(self.components, target=target))

    def _compute_next_flow(self, pair_index: int, clean: Batch) -> Tensor:
        assert self.next_pairs
        other = resize_batch(self.next_pairs.read((pair_index + 1) % len(self.next_pairs)), clean.size).to(
            self.device
        )
        if other.valid is None or not other.valid.any():
            return run_clean_pass(self.target.model, other).clean_flow
        return convert_to_target(other)

    def _evaluate_pair(self, clean: Batch) -> Iterator[Sample]:
        objective = self.create_objective(self.state["pair_count"])
        if callable(objective.target):
            objective = replace(objective, target=objective.target(clean))
        evaluator, label = replace(self.evaluator, objective=objective), self.target.label
        cached = run_clean_pass(self.target.model, clean)
        # Resized frames are not on the 8-bit grid; what rounding alone does is not the attack's work.
        rounded = replace(clean, frame1=round_to_8_bits(clean.frame1), frame2=round_to_8_bits(clean.frame2))
        rounded_cached = cached if _are_equal(rounded, clean) else run_clean_pass(cached.model, rounded)
        yield create_sample(clean, label, "none", [evaluator.measure_clean(cached).add_values(linf=0.0)])
        for settings, versions in self._create_versions(cached, objective):
            for name, threat_model in versions.items():
                measurements, attacked = self._measure_attack(evaluator, cached, rounded_cached, threat_model)
                size = measurements[0].values[self.config.norm or "linf"]
                if size > settings.get("epsilon", size) + BOUND_TOLERANCE:
                    raise InputError(
                        f"{name} changed pair {clean.ids[0]} by {size:.4g} in {self.config.norm}, beyond "
                        f"the bound of {settings['epsilon']:.4g}. Give it a parameter named epsilon, or "
                        "give a larger --epsilon."
                    )
                yield create_sample(clean, label, name, measurements, **settings)
        self.state.setdefault("example", torch.cat([attacked.frame1, attacked.frame2]).detach())
        self.state["pair_count"] += 1

    def _create_versions(
        self, cached: CachedForward, objective: Objective
    ) -> Iterator[tuple[dict[str, Any], dict[str, ThreatModel]]]:
        """Yield the settings of each row, with its noise control and its attack."""
        config, clean, transforms = self.config, cached.clean, self.components.frame_transforms
        if isinstance(self.attack, ThreatModel):
            threat_model = copy.deepcopy(self.attack)
            threat_model.add_frame_transforms(transforms)
            recipe = PatchRecipe(
                steps=config.steps or 1, learning_rate=config.step_size or THREAT_LEARNING_RATE
            )
            with self._log_steps(f"threat model {self.name}") as callback:
                trained = optimize_on_pair(cached, threat_model, objective, recipe, config.seed, callback)
            yield (
                {"threat": self.name},
                {"noise": create_randomized_copy(trained, config.seed), self.name: trained},
            )
        for epsilon in config.epsilon:
            noise = sample_bounded_noise(clean, epsilon, config.norm or "linf", config.frames, config.seed)
            versions = {"noise": noise, self.name: self._attack_pair(cached, objective, epsilon)}
            yield (
                {"epsilon": epsilon},
                {name: FixedFrames(frames, transforms) for name, frames in versions.items()},
            )

    def _attack_pair(self, cached: CachedForward, objective: Objective, epsilon: float) -> AttackedBatch:
        config, clean = self.config, cached.clean
        if self.universal:
            return PerturbationThreatModel(self.universal[epsilon].split(1), 1.0)(clean, {})
        if not epsilon:
            return AttackedBatch(clean.frame1, clean.frame2)
        assert self.attack
        # This overrides the default target of a built-in attack; a user's one keeps its own default.
        untargeted = (
            "none"
            if config.against and hasattr(getattr(self.attack, "func", self.attack), "method")
            else None
        )
        uses_ground_truth = config.against == "truth" or self.components.loss is not None
        with self._log_steps(f"{self.name} attack of {epsilon:.6g}") as callback:
            result = attack_pair(
                self.name,
                self.attack,
                cached.model,
                clean,
                seed=config.seed,
                epsilon=epsilon,
                steps=config.steps,
                step_size=config.step_size,
                norm=config.norm,
                frames=config.frames,
                loss=self.components.loss or (None if config.loss == "l2" else config.loss),
                target=untargeted if objective.target is None else objective.target,
                mask=objective.mask,
                ground_truth=clean.truth if uses_ground_truth else None,
                valid=clean.valid if uses_ground_truth else None,
                frame_transforms=self.components.frame_transforms or None,
                parameterization=config.variable if self.name == "pcfa" else None,
                sample_ids=clean.ids,
                clean_flow=cached.clean_flow,
                callback=callback,
            )
        attacked = convert_frames(self.name, result, clean)
        frames = zip(
            (attacked.frame1, attacked.frame2),
            (clean.frame1, clean.frame2),
            VARIABLE_INDICES[config.frames],
            strict=True,
        )
        if any(
            index is None and not torch.allclose(frame, original, 0, BOUND_TOLERANCE)
            for frame, original, index in frames
        ):
            raise InputError(f"{self.name} changed both frames, although --frames is {config.frames}.")
        return attacked

    @contextmanager
    def _log_steps(self, name: str) -> Iterator[StepCallback]:
        log = OptimizationLog(**self.state["logs"].get(name, {}))

        def record_step(step: StepResult) -> None:
            log.add_step(step)
            self.advance()

        yield record_step
        self.state["logs"][name] = log.state_dict()

    def _measure_attack(
        self,
        evaluator: Evaluator,
        cached: CachedForward,
        rounded_cached: CachedForward,
        threat_model: ThreatModel,
    ) -> tuple[list[Measurement], AttackedBatch]:
        """Return each draw's measurement, also at 8 bits, and the last draw's frames."""
        clean, rounded_clean, measurements = cached.clean, rounded_cached.clean, []
        rounded_evaluator = replace(evaluator, is_brief=True, custom_metrics=(), saved=())
        for draw in evaluator.sample_draws(threat_model, clean):
            attacked = apply_threat_model(threat_model, clean, concatenate_parameters([draw], self.device))
            rounded = replace(
                attacked, frame1=round_to_8_bits(attacked.frame1), frame2=round_to_8_bits(attacked.frame2)
            )
            changes = torch.cat([attacked.frame1 - clean.frame1, attacked.frame2 - clean.frame2])
            if changes.any() or threat_model.frame_transforms:
                (measurement,) = evaluator.measure_attack(cached, threat_model, [draw])
                rounded_model = FixedFrames(
                    replace(rounded, footprint=None), threat_model.frame_transforms.stages
                )
                (in_8_bits,) = rounded_evaluator.measure_attack(rounded_cached, rounded_model, [draw])
            else:
                measurement, in_8_bits = (
                    evaluator.measure_clean(cached),
                    rounded_evaluator.measure_clean(rounded_cached),
                )
            is_changing = [index is not None for index in VARIABLE_INDICES[self.config.frames]]
            rounded_changes = torch.cat(
                [rounded.frame1 - rounded_clean.frame1, rounded.frame2 - rounded_clean.frame2]
            )
            measurements.append(
                measurement.add_values(
                    linf=float(changes.abs().max()),
                    l2=float(changes[is_changing].square().mean().sqrt()),
                    rounded_linf=float(rounded_changes.abs().max()),
                    **{f"rounded_{k}": v for k, v in in_8_bits.values.items() if k in ("epe", "deviation")},
                )
            )
        return measurements, attacked


def create_objective(config: PerturbConfig, components: Components) -> Objective:
    """Return what the perturbations of `config` and its `components` minimize."""
    loss = components.loss or replace(LOSSES[config.loss], uses_ground_truth=config.against == "truth")
    return Objective(loss, components.target, components.mask)


def _are_equal(first: Batch, second: Batch) -> bool:
    return first.frame1.equal(second.frame1) and first.frame2.equal(second.frame2)
