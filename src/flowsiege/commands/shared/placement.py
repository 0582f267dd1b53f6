"""How a config places a patch."""

from collections.abc import Mapping

from torch import Tensor

from flowsiege.config.evaluation import MotionConfig
from flowsiege.evaluation.setup import Components
from flowsiege.structures.threats import PlacedPatch
from flowsiege.threat_models.patch import PatchThreatModel
from flowsiege.threat_models.placement import PatchPlacement


def create_placement(config: MotionConfig, components: Components) -> PatchPlacement:
    """Return the placement that `config` and its `components` describe."""
    return PatchPlacement(
        motion=config.motion,
        copies=getattr(config, "copies", 1),
        opacity=getattr(config, "opacity", 1.0),
        region=components.region,
        patch_transforms=components.patch_transforms,
    )


def place_patches(
    config: MotionConfig, components: Components, patches: Mapping[str, Tensor | PlacedPatch]
) -> dict[str, PatchThreatModel]:
    """Return the threat model of each of the `patches`, at any pose, by `config` and `components`."""
    placement = create_placement(config, components)
    placed = {name: PlacedPatch(item) if isinstance(item, Tensor) else item for name, item in patches.items()}
    return {
        name: PatchThreatModel(
            patch[None], placement=placement.fix_pose(pose), frame_transforms=components.frame_transforms
        )
        for name, (patch, pose) in placed.items()
    }
