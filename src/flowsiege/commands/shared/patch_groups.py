"""From trained patches to the attacks that are evaluated, with their noise controls and their files."""

from collections.abc import Mapping
from typing import Any

from flowsiege.commands.shared.placement import place_patches
from flowsiege.config.evaluation import PoseConfig
from flowsiege.evaluation.conditions import Attacks
from flowsiege.evaluation.controls import create_noise_patch
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.io.patches import encode_patch_file
from flowsiege.runs.directory import RunDirectory
from flowsiege.structures.threats import RANDOM_POSE, PlacedPatch, format_attack_key

Patches = Mapping[str, PlacedPatch]  # by the name of their rows; the optimized one is last
PatchSets = dict[tuple[str, str], Patches]  # by the label of the defense, and by the threat model


def create_patch_attacks(
    run: RunDirectory,
    config: PoseConfig,
    setup: EvaluationSetup,
    target: DefendedModel,
    threat: str,
    patches: Patches,
) -> Attacks:
    """Store patches, and return them as attacks, after a noise control at the pose of the optimized one.

    Args:
        run: Keeps the patch files.
        config: Gives the placement and the seed.
        setup: Gives the region and the transforms.
        target: The model that they are evaluated on.
        threat: Their built-in threat model.
        patches: The patches.
    """
    *_, (optimized, pose) = patches.values()
    patches = {"noise": PlacedPatch(create_noise_patch(optimized, config.seed), pose), **patches}
    for attack, placed in patches.items():
        key = format_attack_key(attack, threat)
        is_shared = attack == "patch" or (threat == RANDOM_POSE and attack in ("noise", "stripes"))
        stem = key.replace("/", "-") + ("" if is_shared else f"-{target.slug}")
        run.write_artifact(f"patch/{target.label}/{key}", f"patches/{stem}.png", encode_patch_file(*placed))
    return place_patches(config, setup.components, patches)


def select_searched_attack(config: PoseConfig, target: DefendedModel, threat: str) -> str | None:
    """Return the attack on `target` under `threat` whose worst position `config` asks for, or None."""
    # Positions are searched for one static patch that may lie anywhere.
    is_movable = config.copies == 1 and config.motion == "static" and getattr(config, "region", None) is None
    if getattr(config, "skip_worst", True) or threat != RANDOM_POSE or not is_movable:
        return None
    return "adaptive" if target.defense else "patch"


def describe_poses(patch_sets: PatchSets) -> dict[str, Any]:
    """Return the entry of a result's summary that lists the poses in `patch_sets`, if there are any."""
    poses = [
        {
            "defense": defense,
            "threat": threat,
            "attack": attack,
            "position": [*pose.position],
            "shift": [*pose.shift],
        }
        for (defense, threat), patches in patch_sets.items()
        for attack, (_, pose) in patches.items()
        if pose is not None
    ]
    return {"poses": poses} if poses else {}
