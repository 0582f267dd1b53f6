"""The choices that forward passes alone can make: the initialization, the evasion and the pose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from math import log

import numpy as np
import torch
from torch import Tensor

from flowsiege.attacks.halving import Round, count_passes, plan_halving_rounds, select_by_halving
from flowsiege.attacks.initialization import EVASIONS, create_decoy, create_initial_colors
from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.patterns import create_noise
from flowsiege.attacks.pose_choice import POSITION_STRIDE, SHIFTS
from flowsiege.attacks.recipes import PatchRecipe
from flowsiege.io.patches import round_to_8_bits
from flowsiege.structures.threats import FixedPose, PlacedPatch

# Fractions of the steps, and the most passes.
STRIPE_BUDGET = 0.14, 220
EVASION_BUDGET = 0.06, 80
POSITION_BUDGET = 0.03, 24
SHIFT_BUDGET = 0.05, 48
RELOCATION_BUDGET = 0.08, 100
# In log deviation. An untrained patch leaves the center only if a defense suppresses it there.
CENTER_ADVANTAGE = log(10)
CURRENT_POSITION_ADVANTAGE = log(1.1)
CROPS_PER_STAGE = 10_000  # so that no stage uses the crops of another

ScorePatches = Callable[[Sequence[PlacedPatch], range], list[float]]  # higher is better


@dataclass(frozen=True)
class Start:
    """The (3,h,w) `colors` that a patch starts from, with the `decoy` of a recipe and its `pose`."""

    colors: Tensor
    decoy: int | None = None
    pose: FixedPose | None = None

    def render_patch(self, problem: PatchProblem) -> PlacedPatch:
        """Return it as a patch of `problem`."""
        colors = self.colors
        if self.decoy:
            overlay = create_decoy(problem.size, self.decoy).to(colors)
            colors = torch.lerp(colors, overlay[:3], overlay[3:])
        return PlacedPatch(round_to_8_bits(problem.add_alpha(colors)), self.pose)


class Screening:
    """Plans and runs those choices, each by successive halving.

    Args:
        problem: What to attack.
        recipe: Gives the steps and the initialization.
        frame_size: Height and width of the training crops.
        earlier_colors: Each (3,h,w): those of earlier patches, which compete with the stripes.
        has_trials: Whether trials follow, which then choose the shift.
    """

    def __init__(
        self,
        problem: PatchProblem,
        recipe: PatchRecipe,
        frame_size: tuple[int, int],
        earlier_colors: Sequence[Tensor],
        *,
        has_trials: bool,
    ):
        self.problem, self.recipe, self.frame_size = problem, recipe, frame_size
        self.earlier_colors = earlier_colors
        choice = problem.pose_choice
        self.poses = choice.list_positions(problem.placement, problem.size, frame_size) if choice else []
        is_screened = recipe.initialization == "screened"
        stripe_count = len(self._list_colors(widens_stripes=False))
        shift_count = len(SHIFTS) if choice and choice.shift is None else 0
        probed_count = min(len(self.poses), self._count_passes(POSITION_BUDGET))
        self.rounds = {
            # One round, since it only has to find where a defense suppresses the patch.
            "position": [Round(probed_count, 1)] if probed_count > 1 else [],
            "shift": self._plan_rounds(0 if has_trials else shift_count, SHIFT_BUDGET),
            "evasion": self._plan_rounds(len(EVASIONS) if is_screened else 0, EVASION_BUDGET),
            "stripes": self._plan_rounds(stripe_count if is_screened else 0, STRIPE_BUDGET),
            "relocation": self._plan_rounds(len(self.poses) + max(0, shift_count - 1), RELOCATION_BUDGET),
        }

    @property
    def pass_count(self) -> int:
        """The passes of all choices for one patch."""
        return sum(map(count_passes, self.rounds.values()))

    def select_start(self, score_patches: ScorePatches) -> Start:
        """Return the best pose and, for a screened initialization, the best colors by `score_patches`."""

        def select_start_index(stage: str, starts: list[Start], advantage: float = 0) -> int:
            patches = [start.render_patch(self.problem) for start in starts]
            return self._select_index(stage, patches, score_patches, advantage)

        start = Start(self._list_colors(widens_stripes=False)[0])
        if self.poses:
            starts = [replace(start, pose=pose) for pose in self.poses]
            start = starts[select_start_index("position", starts, CENTER_ADVANTAGE)]
            starts = [replace(start, pose=pose) for pose in self.list_shifts(start.pose)]
            start = starts[select_start_index("shift", starts)]
        starts = [
            replace(start, colors=self._list_colors(widens)[0], decoy=decoy) for widens, decoy in EVASIONS
        ]
        evasion = EVASIONS[select_start_index("evasion", starts)]
        starts = [
            replace(start, colors=c, decoy=evasion.decoy) for c in self._list_colors(evasion.widens_stripes)
        ]
        return starts[select_start_index("stripes", starts)]

    def list_shifts(self, pose: FixedPose | None) -> Sequence[FixedPose | None]:
        """Return `pose` with each shift that the attacker considers."""
        problem = self.problem
        if problem.pose_choice is None or pose is None:
            return [None]
        return problem.pose_choice.list_shifts(pose, problem.placement, problem.size, self.frame_size)

    def select_pose(self, trained: PlacedPatch, score_patches: ScorePatches) -> FixedPose | None:
        """Return the pose at which the `trained` patch does best by `score_patches`."""
        if trained.pose is None:
            return None
        placement, size = self.problem.placement, self.problem.size
        center = np.array(self.poses[0].position)
        offset = (
            trained.pose.position - center + POSITION_STRIDE // 2
        ) % POSITION_STRIDE - POSITION_STRIDE // 2
        moved = (
            replace(trained.pose, position=tuple((pose.position + offset).tolist())) for pose in self.poses
        )
        fitting = [pose for pose in moved if placement.contains_pose(pose, size, self.frame_size)]
        alternatives = zip_longest(fitting, self.list_shifts(trained.pose))
        poses = dict.fromkeys([trained.pose, *filter(None, chain.from_iterable(alternatives))])
        patches = [trained._replace(pose=pose) for pose in poses]
        return patches[
            self._select_index("relocation", patches, score_patches, CURRENT_POSITION_ADVANTAGE)
        ].pose

    def _select_index(
        self, stage: str, patches: Sequence[PlacedPatch], score_patches: ScorePatches, advantage: float
    ) -> int:
        """Where fewer patches fit than were planned for, they repeat, so that the passes are as planned."""
        best_index = select_by_halving(
            self.rounds[stage],
            lambda indices, crops: score_patches([patches[index % len(patches)] for index in indices], crops),
            CROPS_PER_STAGE * (1 + list(self.rounds).index(stage)),
            0 if callable(self.recipe.loss) else advantage,  # a custom loss has no known scale
        )
        return best_index % len(patches)

    def _plan_rounds(self, candidate_count: int, budget: tuple[float, int]) -> list[Round]:
        return plan_halving_rounds(candidate_count, self._count_passes(budget))

    def _count_passes(self, budget: tuple[float, int]) -> int:
        fraction, max_passes = budget
        return min(max_passes, int(fraction * self.recipe.steps))

    def _list_colors(self, widens_stripes: bool) -> list[Tensor]:
        has_rings = self.problem.placement.motion == "random" and self.problem.pose_choice is None
        first, *others = create_initial_colors(
            self.problem.size, has_rings=has_rings, widens_stripes=widens_stripes
        )
        noise = create_noise(*self.problem.size, 0)
        return [first, *self.earlier_colors, *others[:3], noise, *others[3:]]
