"""The built-in threat models of a patch, and the pose that an attacker chooses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PatchThreat = Literal["random-pose", "fixed-pose", "moving"]

RANDOM_POSE: Final = "random-pose"
FIXED_POSE: Final = "fixed-pose"
MOVING: Final = "moving"
CHOSEN_POSE_THREATS = FIXED_POSE, MOVING
MAX_SHIFT = 50  # pixels between the frames, as in Schrodi et al. 2022

# What each threat model stands for.
PATCH_THREATS: dict[str, str] = {
    RANDOM_POSE: "A sticker in the scene, whose position, rotation and scale the attacker does not control.",
    FIXED_POSE: "An overlay in the video feed: exact pixels, at a position that the attacker chooses.",
    MOVING: f"Such an overlay, which the attacker also shifts by up to {MAX_SHIFT} px between the frames.",
}


def infer_threat(position: tuple[int, int] | None, shift: tuple[int, int] | None) -> PatchThreat:
    """Return the threat model that a given `position` and `shift` imply."""
    if shift is not None:
        return MOVING
    return RANDOM_POSE if position is None else FIXED_POSE


def format_attack_key(attack: str, threat: str) -> str:
    """Return the last part of the names of the artifacts that belong to `attack` under `threat`."""
    return f"{attack}/{threat}" if threat in CHOSEN_POSE_THREATS else attack


@dataclass(frozen=True)
class FixedPose:
    """Where an upright patch lies in both frames, in pixels.

    Attributes:
        position: Top and left in frame 1.
        shift: Rows down and columns to the right, from frame 1 to frame 2.
        frame_size: The height and width that `position` refers to. In frames of another size the patch keeps
            its offset from the center, and so its alignment to the strides of a network that pads evenly.
            Default: `position` holds at every size.
    """

    position: tuple[int, int]
    shift: tuple[int, int] = (0, 0)
    frame_size: tuple[int, int] | None = None

    @classmethod
    def from_values(cls, values: Sequence[Any] | None) -> "FixedPose | None":
        """Return the pose of `values`, which `dataclasses.astuple` gave and JSON turned into lists."""
        return None if values is None else cls(*(part and tuple(part) for part in values))

    def __str__(self) -> str:
        position = "at top {}, left {}".format(*self.position)
        return position + (
            ", shifted by {} rows and {} columns".format(*self.shift) if any(self.shift) else ""
        )


class PlacedPatch(NamedTuple):
    """A (4,h,w) RGBA `patch` in [0,1] with its `pose`, which is None for random poses."""

    patch: "Tensor"
    pose: FixedPose | None = None
