"""`flowsiege evaluate`: a network on clean frames, and under an existing patch."""

from dataclasses import replace
from statistics import fmean

import torch

from flowsiege.attacks.pose_choice import PoseChoice, create_pose_choice
from flowsiege.backends.dispatch import cache_forward
from flowsiege.commands.base import Command
from flowsiege.commands.shared.conditions import run_conditions
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.patch_groups import create_patch_attacks, describe_poses
from flowsiege.commands.shared.placement import create_placement, place_patches
from flowsiege.commands.shared.samples import create_evaluator
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.evaluation import EvaluateConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.conditions import AttackGroup, Condition
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.reporting.patch_findings import build_patch_findings
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.threats import FIXED_POSE, MOVING, FixedPose, PlacedPatch, infer_threat

MAX_SCREENED_PAIRS = 4


def run_evaluate(config: EvaluateConfig, setup: EvaluationSetup) -> Result:
    """Evaluate the network of `setup`, with any patch, as `config` says."""
    (target,), dataset, patch = setup.targets, open_evaluation_set(config), setup.components.patch
    threat = _select_threat(config, setup.components.pose)
    config.check_pose_options([threat])
    choice = create_pose_choice(threat, config.position, config.shift)
    if patch is not None and config.position:
        placement = create_placement(config, setup.components)
        for frame_size in dataset.read_sizes(quiet=config.quiet):
            placement.check_center(config.position, patch.shape[1:], frame_size)

    def create_conditions(run: RunDirectory) -> tuple[list[Condition], ResultPart]:
        if patch is None:
            return [Condition(target)], ResultPart()
        pose, diagnostics = _choose_pose(config, setup, choice, PlacedPatch(patch)) if choice else (None, [])
        patches = {"patch": PlacedPatch(patch, pose)}
        group = AttackGroup(create_patch_attacks(run, config, setup, target, threat, patches), threat)
        summary = describe_poses({(target.label, threat): patches})
        return [Condition(target, [group])], ResultPart(diagnostics=diagnostics, summary=summary)

    return run_conditions(config, setup, dataset, create_conditions)


def _select_threat(config: EvaluateConfig, recorded: FixedPose | None) -> str:
    if config.threat:
        return config.threat
    if recorded is None or config.shift is not None:
        return infer_threat(config.position, config.shift)
    return MOVING if any(recorded.shift) else FIXED_POSE


def _choose_pose(
    config: EvaluateConfig, setup: EvaluationSetup, choice: PoseChoice, placed: PlacedPatch
) -> tuple[FixedPose, list[Diagnostic]]:
    """Take what the options leave open from the patch's file, or else search for it on the first pairs."""
    recorded, size = setup.components.pose, (placed.patch.shape[1], placed.patch.shape[2])
    if recorded and choice.shift is None and any(recorded.shift):
        choice = replace(choice, shift=recorded.shift)
    if choice.shift is not None and choice.position is not None:
        return FixedPose(choice.position, choice.shift), []
    if choice.shift is not None and recorded:
        return replace(recorded, shift=choice.shift), []
    # Every shard of a sweep must arrive at the same pose.
    dataset = open_evaluation_set(config.model_copy(update={"shard": None}))
    placement, frame_size = create_placement(config, setup.components), dataset.read(0).size
    poses = choice.list_positions(placement, size, frame_size)
    best = _select_best_pose(config, setup, dataset, placed, poses)
    best = _select_best_pose(
        config, setup, dataset, placed, choice.list_shifts(best, placement, size, frame_size)
    )
    message = (
        f"The patch was not trained for this pose, which was chosen on the first evaluated pairs: {best}."
    )
    return best, [Diagnostic("pose-chosen-on-evaluated-pairs", "info", message)]


@torch.no_grad()
def _select_best_pose(
    config: EvaluateConfig,
    setup: EvaluationSetup,
    dataset: TransformedDataset,
    placed: PlacedPatch,
    poses: list[FixedPose],
) -> FixedPose:
    if len(poses) == 1:
        return poses[0]
    evaluator = replace(create_evaluator(config, setup.components), is_brief=True, saved=())
    attacks = place_patches(
        config, setup.components, {str(pose): placed._replace(pose=pose) for pose in poses}
    )
    totals = dict.fromkeys(poses, 0.0)
    for index in range(min(len(dataset), MAX_SCREENED_PAIRS)):
        cached = cache_forward(setup.targets[0].model, dataset.read(index).to(setup.device))
        for pose in poses:
            measurements = evaluator.measure_attack(cached, attacks[str(pose)])
            totals[pose] += fmean(measurement.values.get("deviation", 0) for measurement in measurements)
    return max(poses, key=totals.__getitem__)


COMMAND = Command(EvaluateConfig, with_setup(run_evaluate), build_patch_findings)
