"""Training patches inside a run: progress, checkpoints, the choice among seeds and rates, curves and cost."""

from dataclasses import astuple, replace
from math import exp
from typing import Any, NamedTuple

from torch import Tensor

from flowsiege._utils.progress import track_progress
from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.patch_search import PatchSearch, SearchOutcome, count_compared_crops
from flowsiege.attacks.recipes import PatchRecipe
from flowsiege.commands.shared.images import create_patch_panel
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.training_runs import describe_training_data
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.io.training_records import attach_training_record
from flowsiege.runs.charts import Chart
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.optimization_log import OptimizationLog
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Cost
from flowsiege.structures.threats import FixedPose, PlacedPatch
from flowsiege.threat_models.placement import adapt_pose

MAX_SNAPSHOTS = 10


class _Candidate(NamedTuple):
    label: str
    outcome: SearchOutcome
    snapshots: dict[int, Tensor]


class PatchTrainer:
    """Trains the patches of a run, each for all pairs.

    Args:
        plan: What they are trained on.
        run: Keeps the checkpoints and the images.

    Attributes:
        recorded: The curves, charts, diagnostics and cost of all patches so far.
    """

    def __init__(self, plan: PatchPlan, run: RunDirectory):
        self.plan, self.run, self.recorded = plan, run, ResultPart()

    def train_patch(self, request: PatchRequest) -> PlacedPatch:
        """Return the finished patch of `request`, with the record of its training frames."""
        plan, recipe = self.plan, request.select_recipe(self.plan)
        sampler, validation_sampler = plan.get_samplers(request.threat)
        problem, name = request.create_problem(plan, sampler.size), request.format_name(recipe)
        distinct = dict.fromkeys(
            (offset, None if recipe.optimizer is None else rate) for offset, rate in plan.seeds_and_rates
        )
        count, candidates = min(len(distinct), recipe.steps), []
        for index, (offset, rate) in enumerate(list(distinct)[:count]):
            shortened = recipe.override_fields(learning_rate=rate, steps=(recipe.steps + index) // count)
            seed = plan.config.seed * plan.config.seeds + offset
            label = f"{name} (seed {seed}, rate {shortened.learning_rate:g})" if count > 1 else name
            checkpoint = f"patch-{request.slug}" + (f"-{index}" if count > 1 else "")
            candidates.append(
                self._run_search(
                    checkpoint,
                    label,
                    problem,
                    shortened,
                    replace(sampler, seed=seed),
                    request,
                )
            )
        best = self._select_candidate(problem, recipe, validation_sampler, candidates)
        self.recorded += request.describe_outcome(plan, best.outcome)
        if recipe.optimizer is not None or plan.config.recipe == "blind":
            self.recorded += ResultPart(charts=[_create_growth_chart(self.run, request.slug, best)])
        self.recorded += describe_training_data(sampler)
        record = sampler.build_training_record() | validation_sampler.build_training_record()
        patch, pose = best.outcome.placed
        pose = request.pose or (pose and adapt_pose(pose, plan.size, plan.frame_size))
        return PlacedPatch(attach_training_record(patch.clone(), record), pose)

    def _run_search(
        self,
        checkpoint: str,
        label: str,
        problem: PatchProblem,
        recipe: PatchRecipe,
        sampler: RandomCropSampler,
        request: PatchRequest,
    ) -> _Candidate:
        run, config = self.run, self.plan.config
        stored = run.load_checkpoint(checkpoint)
        log = OptimizationLog(**stored["log"] if stored else {})
        search = PatchSearch(problem, recipe, [sampler], earlier_patches=request.earlier_patches)
        outcome = None
        if stored:
            search.load_state_dict(stored["search"])
        if stored and stored["outcome"]:
            patch, pose, *checks = stored["outcome"]
            outcome = SearchOutcome(
                PlacedPatch(patch.to(problem.device), FixedPose.from_values(pose)), *checks
            )

        def get_checkpoint() -> dict[str, Any]:
            values = None
            if outcome:
                (patch, pose), *checks = outcome
                values = [patch, pose and astuple(pose), *checks]
            return {"search": search.state_dict(), "log": log.state_dict(), "outcome": values}

        if outcome is None:
            completed = (
                search.completed_steps + log.comparison_steps + log.validation_passes // config.batch_size
            )
            with track_progress(
                f"Training the {label}", search.total_steps, completed, quiet=config.quiet
            ) as advance:

                def record_comparison(batch_count: int) -> None:
                    log.add_comparison(
                        batch_count, config.batch_size, counts_as_steps=recipe.counts_comparisons
                    )
                    for _ in range(batch_count):
                        advance()

                search.on_comparison = record_comparison
                for step in search.run_steps():
                    log.add_step(step)
                    run.save_checkpoint(checkpoint, get_checkpoint)
                    advance()
                (outcome,) = search.select_outcomes()
            run.save_checkpoint(checkpoint, get_checkpoint, now=True)
        self.recorded += request.summarize_log(log, label, recipe)
        snapshots = {step: patches[0] for step, patches in search.get_snapshots().items()}
        return _Candidate(label, outcome, snapshots)

    def _select_candidate(
        self,
        problem: PatchProblem,
        recipe: PatchRecipe,
        sampler: RandomCropSampler,
        candidates: list[_Candidate],
    ) -> _Candidate:
        if len(candidates) == 1:
            return candidates[0]
        crops, patches = range(count_compared_crops(recipe.steps)), [c.outcome.placed for c in candidates]
        scores = problem.score_candidates(recipe.loss, sampler, patches, crops)
        is_deviation = not callable(recipe.loss) and problem.target is None
        values = {
            c.label: exp(score) if is_deviation else -score
            for c, score in zip(candidates, scores, strict=True)
        }
        self.recorded += ResultPart(
            summary={"validation_deviation" if is_deviation else "validation_loss": values},
            cost=Cost(validation_passes=len(crops) * len(candidates) * sampler.batch_size),
        )
        return candidates[scores.index(max(scores))]


def _create_growth_chart(run: RunDirectory, slug: str, candidate: _Candidate) -> Chart:
    first, *later = candidate.snapshots
    steps = [first, *later[2 - MAX_SNAPSHOTS :]]
    panels = [create_patch_panel(run, f"Step {step:,}", candidate.snapshots[step]) for step in steps]
    if not candidate.outcome.placed.patch.cpu().equal(candidate.snapshots[steps[-1]].cpu()):
        panels.append(create_patch_panel(run, "Kept instead", candidate.outcome.placed.patch))
    return Chart(
        name=f"growth-{slug}", title=f"Growth of the {candidate.label}", columns=MAX_SNAPSHOTS, panels=panels
    )
