"""`PatchRequest`: one patch of a run, with its name, its problem and its diagnostics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flowsiege.attacks.patch_problem import PatchProblem
from flowsiege.attacks.patch_search import SearchOutcome
from flowsiege.attacks.pose_choice import PoseChoice
from flowsiege.attacks.recipes import PatchRecipe
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.training_runs import describe_loss
from flowsiege.diagnostics.attacks import diagnose_search
from flowsiege.evaluation.setup import DefendedModel
from flowsiege.runs.optimization_log import OptimizationLog
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.threats import CHOSEN_POSE_THREATS, RANDOM_POSE, FixedPose, PlacedPatch
from flowsiege.threat_models.placement import adapt_pose


@dataclass(frozen=True)
class PatchRequest:
    """One patch to train.

    Attributes:
        target: The attacked model. Its slug must be unique for the threat model in the run.
        threat: The built-in threat model.
        recipe: Default: the config's, against the target's defense.
        earlier_patches: As in `PatchSearch`.
        pose: Instead of the attacker's choice.
        suffix: Follows the patch's name in curves and messages.
    """

    target: DefendedModel
    threat: str = RANDOM_POSE
    recipe: PatchRecipe | None = None
    earlier_patches: Sequence[PlacedPatch] = ()
    pose: FixedPose | None = None
    suffix: str = ""

    @property
    def slug(self) -> str:
        """Names its files."""
        return self.target.slug + ("" if self.threat == RANDOM_POSE else f".{self.threat}")

    def select_recipe(self, plan: PatchPlan) -> PatchRecipe:
        """Return its recipe in a run with this `plan`."""
        return self.recipe or plan.create_recipe(self.target.defense, self.threat)

    def create_problem(self, plan: PatchPlan, frame_size: tuple[int, int]) -> PatchProblem:
        """Return its problem in a run with this `plan`, for training frames of `frame_size`."""
        problem = replace(plan.problems[self.threat], model=self.target.model)
        if self.pose is None:
            return problem
        pose = adapt_pose(self.pose, plan.size, frame_size)
        return replace(problem, pose_choice=PoseChoice(pose.position, pose.shift))

    def format_name(self, recipe: PatchRecipe) -> str:
        """Return its name in a sentence, if it is trained with `recipe`."""
        target = self.target
        kind = "adaptive " if target.defense else ""
        if recipe.optimizer is None:
            kind = "blind "
        threat = "" if self.threat == RANDOM_POSE else f"{self.threat} "
        return f"{kind}{threat}patch" + (f" against {target.label}" if target.defense else "") + self.suffix

    def summarize_log(self, log: OptimizationLog, label: str, recipe: PatchRecipe) -> ResultPart:
        """Return the curve, the cost and the diagnostics in the `log` of the search `label` with `recipe`."""
        part = log.summarize_steps(label, describe_loss(recipe.loss))
        is_zero = any(diagnostic.code == "zero-gradient" for diagnostic in part.diagnostics)
        if not (is_zero and self.target.defense and self.threat in CHOSEN_POSE_THREATS):
            return part
        # At one pose, a defense may well erase the whole patch. The other findings then still hold.
        message = (
            f"The gradient of the {label} was zero in every step: the defense removes the patch at that "
            "pose, or hides its gradient. A stronger attack may exist."
        )
        diagnostic = Diagnostic("attack-without-gradient", "warning", message, self.target.label)
        return replace(part, diagnostics=[]) + self._record_weaknesses([diagnostic])

    def describe_outcome(self, plan: PatchPlan, outcome: SearchOutcome) -> ResultPart:
        """Return the signs that `outcome` is weak, in a run with this `plan`."""
        recipe, defense = self.select_recipe(plan), self.target.label
        uses_gradient = recipe.optimizer is not None
        if not uses_gradient and plan.config.recipe != "blind":  # only a check, and short on purpose
            return ResultPart()
        diagnostics = list(
            diagnose_search(self.format_name(recipe), defense, outcome, uses_gradient=uses_gradient)
        )
        return self._record_weaknesses(diagnostics)

    def _record_weaknesses(self, diagnostics: list[Diagnostic]) -> ResultPart:
        entries = [
            {"defense": item.defense, "threat": self.threat, "code": item.code} for item in diagnostics
        ]
        return ResultPart(diagnostics=diagnostics, summary={"weak_attacks": entries} if entries else {})
