"""Training a patch on each evaluated pair, for that pair alone."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch

from flowsiege.attacks.patch_search import PatchSearch, SearchOutcome
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.runs.optimization_log import OptimizationLog
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Cost
from flowsiege.structures.batch import Batch
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.threats import PlacedPatch


@dataclass(kw_only=True)
class _PairSampler(RandomCropSampler):
    """Every batch repeats `pair`."""

    pair: Batch

    def sample_batch(self, *key: str | int) -> Batch:
        return self.pair.repeat_pair(self.batch_size)


class PerPairTrainer:
    """Trains the patches of a run, one pair at a time.

    Args:
        plan: Gives the recipes and the problems.

    Attributes:
        state: What the searches recorded, by patch and by pair. It is checkpointed with the samples.
    """

    def __init__(self, plan: PatchPlan):
        self.plan = plan
        self.state: dict[str, Any] = {}
        self.requests: dict[str, PatchRequest] = {}

    @torch.enable_grad()
    def train_patch(self, clean: Batch, request: PatchRequest) -> PlacedPatch:
        """Return the patch of `request` for the one pair `clean`."""
        plan, config = self.plan, self.plan.config
        recipe = request.select_recipe(plan)
        recipe = replace(recipe, steps_per_pair=recipe.steps)
        log = OptimizationLog()
        search = PatchSearch(
            request.create_problem(plan, clean.size),
            recipe,
            [_PairSampler(plan.sampler.pairs, clean.size, config.batch_size, config.seed, pair=clean)],
            earlier_patches=request.earlier_patches,
            on_comparison=partial(
                log.add_comparison, batch_size=config.batch_size, counts_as_steps=recipe.counts_comparisons
            ),
        )
        for step in search.run_steps():
            log.add_step(step)
        (outcome,) = search.select_outcomes()
        logged = request.summarize_log(log, request.format_name(recipe), recipe)
        self.requests[request.slug] = request
        self.state.setdefault(request.slug, {})[clean.ids[0]] = {
            "checks": outcome[1:],
            "summary": logged.summary,
            "cost": logged.cost.model_dump(),
            "diagnostics": [asdict(diagnostic) for diagnostic in logged.diagnostics],
        }
        return outcome.placed

    def summarize_searches(self) -> ResultPart:
        """Return the cost and the diagnostics. A patch is weak if it is so on the median pair."""
        part = ResultPart()
        for slug, request in self.requests.items():
            entries = self.state[slug].values()
            for entry in entries:
                diagnostics = [Diagnostic(**fields) for fields in entry["diagnostics"]]
                part += ResultPart(
                    cost=Cost(**entry["cost"]), diagnostics=diagnostics, summary=entry["summary"]
                )
            growth, gain, is_checked = map(median, zip(*(entry["checks"] for entry in entries), strict=True))
            outcome = SearchOutcome(PlacedPatch(torch.empty(0)), growth, gain, bool(is_checked))
            part += request.describe_outcome(self.plan, outcome)
        return part
