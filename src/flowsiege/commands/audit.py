"""`flowsiege audit`: the deviation that a patch causes, without a defense and with each one."""

import math
from dataclasses import replace
from functools import partial

from flowsiege.attacks.recipes import select_recipe
from flowsiege.commands.base import Command
from flowsiege.commands.shared.attack_runs import TrainPatch, run_attacks
from flowsiege.commands.shared.patch_groups import Patches, PatchSets
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.attacks import AuditConfig
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.ops.stripes import create_stripes
from flowsiege.reporting.patch_findings import build_patch_findings
from flowsiege.runs.record import Result
from flowsiege.structures.threats import FixedPose, PlacedPatch

# The black-box patch is a check for masked gradients, and gets a fifth of the steps.
STEPS_PER_BLACK_BOX_STEP, MAX_BLACK_BOX_STEPS = 5, 1000


def run_audit(config: AuditConfig, setup: EvaluationSetup) -> Result:
    """Train and evaluate the threat models of `config` on each target of `setup`."""
    black_box_networks = [setup.network] if setup.others and not config.skip_blind else []
    return run_attacks(config, setup, partial(_train_patches, config, setup), black_box_networks)


def _train_patches(
    config: AuditConfig, setup: EvaluationSetup, plan: PatchPlan, train_patch: TrainPatch
) -> PatchSets:
    patch_sets: PatchSets = {}
    # Each threat model includes the one before, whose patch therefore competes with its own.
    previous: dict[str, list[PlacedPatch]] = {target.label: [] for target in setup.targets}
    has_black_box = not config.skip_blind and (plan.config.recipe != "blind" or bool(setup.others))
    for threat in plan.problems:
        undefended: Patches = {}
        for target in setup.targets:
            if target.defense and target.model.is_no_op:
                # More steps on the same function would look like harm.
                patch_sets[target.label, threat] = {**undefended, "adaptive": undefended["patch"]}
                continue
            nonadaptive = {"patch": undefended["patch"]} if target.defense else {}
            earlier_patches = [*nonadaptive.values(), *previous[target.label]]
            optimized = train_patch(
                PatchRequest(setup.get_attacked_model(target), threat, earlier_patches=earlier_patches)
            )
            patches = {
                "stripes": optimized._replace(patch=plan.problem.add_alpha(create_stripes(*plan.size)))
            }
            if has_black_box:
                patches["blind"] = train_patch(_request_black_box_patch(plan, target, threat, optimized.pose))
            patches |= nonadaptive | {"adaptive" if target.defense else "patch": optimized}
            patch_sets[target.label, threat], previous[target.label] = patches, [optimized]
            undefended = undefended or patches
    return patch_sets


def _request_black_box_patch(
    plan: PatchPlan, target: DefendedModel, threat: str, pose: FixedPose | None
) -> PatchRequest:
    steps = math.ceil(plan.create_recipe(None, threat).steps / STEPS_PER_BLACK_BOX_STEP)
    recipe = select_recipe("blind").override_fields(
        steps=min(MAX_BLACK_BOX_STEPS, steps), loss=plan.components.loss
    )
    return PatchRequest(replace(target, slug=f"{target.slug}-blind"), threat, recipe, pose=pose)


COMMAND = Command(AuditConfig, with_setup(run_audit), build_patch_findings)
