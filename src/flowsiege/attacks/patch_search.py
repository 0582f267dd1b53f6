"""Dividing the steps among screening, trials and updates, and keeping the best patch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from math import ceil, exp
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowsiege.attacks.context import iterate_batches
from flowsiege.attacks.halving import PASSES_PER_CANDIDATE, Round, count_passes, plan_halving_rounds
from flowsiege.attacks.initialization import create_gray_colors
from flowsiege.attacks.optimization import StepResult
from flowsiege.attacks.patch_problem import NONFINITE_LOSS, PatchProblem
from flowsiege.attacks.recipes import PatchRecipe
from flowsiege.attacks.screening import Screening, Start
from flowsiege.attacks.trials import Trial, step_trials
from flowsiege.backends.base import CachedForward
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.metrics.attack_rows import OUTPERFORMED_RATIO
from flowsiege.structures.threats import FixedPose, PlacedPatch

# By whether the attacker chooses the pose: the fraction of the steps, and the trials to make room for.
TRIAL_BUDGETS = {True: (0.3, 2), False: (0.2, 3)}
MAX_TRIAL_PASSES = 300
MIN_STEPS_PER_ROUND, PREFERRED_STEPS_PER_ROUND = 2, 8
# Of a trial's steps in a round, only the later ones rank it.
RANKED_FRACTION = 0.5
STEPS_PER_COMPARED_CROP, MAX_COMPARED_CROPS = 60, 48
MIN_STEPS_TO_COMPARE = 16  # fewer steps go to updates alone
FIRST_SNAPSHOT_STEP = 4


class SearchOutcome(NamedTuple):
    """The patch to keep, and how far to trust it.

    Attributes:
        placed: The patch, rounded to 8 bits, and its pose.
        growth: The ratio by which the objective improved in the second half of the updates.
        gain: Likewise, of the best optimized patch over the initialization, or over a better earlier patch.
        is_checked: Whether there were enough steps to measure the two.
    """

    placed: PlacedPatch
    growth: float = 1.0
    gain: float = 1.0
    is_checked: bool = True


def count_compared_crops(step_count: int) -> int:
    """Return on how many crops patches are compared within `step_count` steps."""
    return min(MAX_COMPARED_CROPS, ceil(step_count / STEPS_PER_COMPARED_CROP))


def _plan_trial_rounds(problem: PatchProblem, step_count: int, trial_count: int) -> list[Round]:
    fraction, min_trial_count = TRIAL_BUDGETS[problem.pose_choice is not None]
    pass_count = min(MAX_TRIAL_PASSES, int(fraction * step_count))
    affordable = pass_count // (PASSES_PER_CANDIDATE * min_trial_count)
    steps_per_round = max(MIN_STEPS_PER_ROUND, min(affordable, PREFERRED_STEPS_PER_ROUND))
    return plan_halving_rounds(trial_count, pass_count, steps_per_round)


@dataclass
class _Instance:
    """One seed's search. `trial` is the best one, made from the recipe at `trial_index`."""

    sampler: RandomCropSampler
    recipes: list[PatchRecipe]
    initial_colors: Tensor | None
    start: Start = field(init=False)
    trial_index: int = field(init=False)
    trial: Trial = field(init=False)
    halfway: Tensor | None = None


class PatchSearch:
    """Screens the initializations, tries the recipe's trials, and gives the remaining updates to the best.

    K instances share each batch. An instance's initialization, its state of halfway or an earlier patch is
    kept if it ends no better.

    Args:
        problem: What to attack.
        recipe: How.
        samplers: One for each instance, with its seed.
        learning_rates: One for each instance. Default: the recipe's.
        initial_colors: (K,3,h,w), instead of the recipe's initialization.
        earlier_patches: Those that were trained without the defense, or for a weaker threat model.
        on_comparison: Gets the number of passes of each comparison, those of the trials included.
    """

    def __init__(
        self,
        problem: PatchProblem,
        recipe: PatchRecipe,
        samplers: Sequence[RandomCropSampler],
        *,
        learning_rates: Sequence[float | None] | None = None,
        initial_colors: Tensor | None = None,
        earlier_patches: Sequence[PlacedPatch] = (),
        on_comparison: Callable[[int], None] = lambda _: None,
    ):
        is_adaptive = recipe.initialization != "black" and initial_colors is None
        if initial_colors is not None:
            recipe = recipe.override_fields(initialization="black", decoy=0)
        self.problem, self.recipe, self.on_comparison = problem, recipe, on_comparison
        stretch = 1 if problem.pose_choice else recipe.stretch
        self.instances = [
            _Instance(
                replace(sampler, stretch=stretch),
                recipe.override_fields(learning_rate=learning_rates and learning_rates[index]).list_trials(),
                None if initial_colors is None else initial_colors[index],
            )
            for index, sampler in enumerate(samplers)
        ]
        self.earlier_patches = list(earlier_patches) if is_adaptive else []
        compares = not recipe.counts_comparisons or recipe.steps >= MIN_STEPS_TO_COMPARE
        self.compared_crops = range(count_compared_crops(recipe.steps) if compares else 0)
        self.trial_rounds = _plan_trial_rounds(problem, recipe.steps, len(self.instances[0].recipes))
        earlier_colors = [placed.patch[:3] for placed in self.earlier_patches]
        self.screening = Screening(
            problem, recipe, samplers[0].size, earlier_colors, has_trials=bool(self.trial_rounds)
        )
        comparison_passes = self.screening.pass_count + count_passes(self.trial_rounds)
        comparison_passes += (3 + len(self.earlier_patches)) * len(self.compared_crops)
        # The best trial has made `first_update` updates, and `update_count` follow.
        self.first_update = sum(step_count for _, step_count in self.trial_rounds)
        self.update_count = recipe.steps - (comparison_passes if recipe.counts_comparisons else 0)
        self.total_steps = self.update_count + comparison_passes  # of one instance
        self.completed_steps = 0
        self._snapshots: dict[int, Tensor] = {}

    def run_steps(self) -> Iterator[StepResult]:
        """Make the updates that are left after the trials, and yield after each."""
        if not self.completed_steps:
            self._run_trials()
        steps = range(self.first_update + self.completed_steps, self.first_update + self.update_count)
        for step, batches in self._iterate_batches(steps):
            result = step_trials(self.problem, [instance.trial for instance in self.instances], batches, step)
            self.completed_steps += 1
            if self.completed_steps >= max(FIRST_SNAPSHOT_STEP, 2 * max(self._snapshots)):
                self._snapshots[self.completed_steps] = self._round_patches()
            if self.completed_steps == ceil(self.update_count / 2):
                for instance in self.instances:
                    trained, score_patches = (
                        instance.trial.round_patch(),
                        partial(self._score_patches, instance),
                    )
                    instance.halfway = trained.patch
                    instance.trial.move_to(self.screening.select_pose(trained, score_patches))
            yield replace(result, step=self.completed_steps - 1)

    def select_outcomes(self) -> list[SearchOutcome]:
        """Return the best patch of each instance."""
        return [self._select_outcome(instance) for instance in self.instances]

    def get_snapshots(self) -> dict[int, Tensor]:
        """Return the (K,4,h,w) patches by their number of updates after the trials, ever further apart."""
        return self._snapshots | {self.completed_steps: self._round_patches()}

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` resumes from. At least one update must be complete."""
        instances = [
            {
                "start": (item.start.colors, item.start.decoy, item.start.pose and astuple(item.start.pose)),
                "trial_index": item.trial_index,
                "trial": item.trial.state_dict(),
                "halfway": item.halfway,
                "sampler": item.sampler.state_dict(),
            }
            for item in self.instances
        ]
        return {"completed_steps": self.completed_steps, "instances": instances, "snapshots": self._snapshots}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, as `state_dict` returned it."""
        self.completed_steps, self._snapshots = state["completed_steps"], state["snapshots"]
        for instance, stored in zip(self.instances, state["instances"], strict=True):
            colors, decoy, pose = stored["start"]
            instance.start = Start(colors, decoy, FixedPose.from_values(pose))
            instance.trial_index, instance.halfway = stored["trial_index"], stored["halfway"]
            instance.trial = self._create_trial(instance, instance.trial_index)
            instance.trial.load_state_dict(stored["trial"])
            instance.sampler.load_state_dict(stored["sampler"])

    def _run_trials(self) -> None:
        trial_count = self.trial_rounds[0].candidate_count if self.trial_rounds else 1
        rankings = []
        for instance in self.instances:
            instance.start = self.screening.select_start(partial(self._score_patches, instance))
            rankings.append([(index, self._create_trial(instance, index)) for index in range(trial_count)])
        first_step = 0
        for count, step_count in self.trial_rounds:
            rankings = [ranking[:count] for ranking in rankings]
            trials = [trial for ranking in rankings for _, trial in ranking]
            losses = []
            for step, batches in self._iterate_batches(range(first_step, first_step + step_count)):
                repeated = [cached for cached in batches for _ in range(count)]
                losses.append(step_trials(self.problem, trials, repeated, step, is_ranking=True).losses)
                self.on_comparison(len(trials))
            ranked = torch.stack(losses[-ceil(RANKED_FRACTION * step_count) :])
            means = ranked.nan_to_num(NONFINITE_LOSS, NONFINITE_LOSS, NONFINITE_LOSS).mean(0).view(-1, count)
            orders = means.argsort(dim=1, stable=True).tolist()
            rankings = [[ranking[i] for i in order] for ranking, order in zip(rankings, orders, strict=True)]
            first_step += step_count
        for instance, ranking in zip(self.instances, rankings, strict=True):
            instance.trial_index, instance.trial = ranking[0]
        self._snapshots = {0: self._round_patches()}

    def _create_trial(self, instance: _Instance, index: int) -> Trial:
        problem, recipe, start = self.problem, instance.recipes[index], instance.start
        if instance.initial_colors is not None:
            colors = instance.initial_colors
        elif recipe.initialization == "gray":
            colors = create_gray_colors(problem.size, instance.sampler.seed, index)
        elif recipe.initialization == "black":
            colors = torch.zeros(3, *problem.size)
        else:
            colors = start.colors
            recipe = replace(recipe, decoy=recipe.decoy or start.decoy)
        poses = self.screening.list_shifts(start.pose) if self.trial_rounds else [start.pose]
        update_count = self.first_update + self.update_count
        return Trial(problem, recipe, colors, poses[index % len(poses)], instance.sampler.seed, update_count)

    def _select_outcome(self, instance: _Instance) -> SearchOutcome:
        trial = instance.trial
        trained = trial.round_patch()
        if not self.compared_crops or instance.halfway is None:
            return SearchOutcome(trained, is_checked=False)
        patches = [
            trained,
            trained._replace(patch=instance.halfway.to(trained.patch)),
            Start(trial.colors, trial.recipe.decoy, trial.pose).render_patch(self.problem),
            *(
                placed._replace(pose=self._restrict_pose(placed.pose, trial.pose))
                for placed in self.earlier_patches
            ),
        ]
        last, halfway, initial, *earlier = scores = self._score_patches(
            instance, patches, self.compared_crops
        )
        growth = self._compute_ratio(last, halfway)
        gain, *gains_over_earlier = (self._compute_ratio(max(last, halfway), s) for s in (initial, *earlier))
        if self.recipe.initialization != "screened":  # reaching their score independently shows convergence
            gains_over_earlier = [ratio for ratio in gains_over_earlier if ratio < 1 / OUTPERFORMED_RATIO]
        gain = min([gain, *gains_over_earlier])
        return SearchOutcome(patches[scores.index(max(scores))], growth, gain)

    def _restrict_pose(self, pose: FixedPose | None, default: FixedPose | None) -> FixedPose | None:
        choice = self.problem.pose_choice
        return None if choice is None or default is None else choice.restrict_pose(pose, default)

    def _iterate_batches(self, steps: range) -> Iterator[tuple[int, list[CachedForward]]]:
        model, device, steps_per_pair = self.problem.model, self.problem.device, self.recipe.steps_per_pair
        streams = [iterate_batches(model, [i.sampler], steps, steps_per_pair, device) for i in self.instances]
        for step, *items in zip(steps, *streams, strict=True):
            yield step, [cached for _, cached in items]

    def _round_patches(self) -> Tensor:
        return torch.stack([instance.trial.round_patch().patch for instance in self.instances])

    def _score_patches(
        self, instance: _Instance, patches: Sequence[PlacedPatch], crops: range
    ) -> list[float]:
        scores = self.problem.score_candidates(self.recipe.loss, instance.sampler, patches, crops)
        self.on_comparison(len(patches) * len(crops))
        return scores

    def _compute_ratio(self, score: float, reference: float) -> float:
        """Built-in scores are logarithms. A custom loss has no known scale, so its change is relative."""
        if callable(self.recipe.loss):
            return 1 + (score - reference) / max(abs(score), abs(reference), 1e-12)
        return exp(min(score - reference, 50))
