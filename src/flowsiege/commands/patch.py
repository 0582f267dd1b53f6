"""`flowsiege patch`: train one patch, through the defense if there is one, and evaluate it."""

from flowsiege.commands.base import Command
from flowsiege.commands.shared.attack_runs import TrainPatch, run_attacks
from flowsiege.commands.shared.patch_groups import PatchSets
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.attacks import PatchConfig
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.reporting.patch_findings import build_patch_findings
from flowsiege.runs.record import Result


def run_patch(config: PatchConfig, setup: EvaluationSetup) -> Result:
    """Train and evaluate the threat model of `config` on the one target of `setup`."""
    (target,) = setup.targets
    attack, attacked = "adaptive" if target.defense else "patch", target.replace_network(setup.source)

    def train_patches(plan: PatchPlan, train_patch: TrainPatch) -> PatchSets:
        return {
            (target.label, threat): {attack: train_patch(PatchRequest(attacked, threat))}
            for threat in plan.problems
        }

    return run_attacks(config, setup, train_patches)


COMMAND = Command(PatchConfig, with_setup(run_patch), build_patch_findings)
