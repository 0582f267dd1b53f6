"""The positions and shifts among which an attacker chooses."""

from dataclasses import dataclass, replace

import numpy as np

from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.structures.threats import MOVING, PATCH_THREATS, RANDOM_POSE, FixedPose
from flowsiege.threat_models.placement import PatchPlacement

# A patch is tuned to its alignment with a network's strides, which a translation by a multiple of this keeps.
POSITION_STRIDE = 64
MAX_POSITIONS = 12
# Multiples of 16 give the patch equal features in both frames. None is longer than `MAX_SHIFT`.
SHIFTS = (0, 48), (48, 0), (0, -48), (-48, 0), (32, 32), (-32, -32), (32, -32), (-32, 32)
SHIFT_FRACTIONS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 0  # tried in turn, until the patch fits


@dataclass(frozen=True)
class PoseChoice:
    """What is left to the attacker under `fixed-pose` and `moving`.

    Attributes:
        position: Top and left in frame 1. Default: the attacker's choice.
        shift: Rows and columns to frame 2, so (0, 0) for a still patch. Default: the attacker's choice.
    """

    position: tuple[int, int] | None = None
    shift: tuple[int, int] | None = None

    def list_positions(
        self, placement: PatchPlacement, patch_size: tuple[int, int], frame_size: tuple[int, int]
    ) -> list[FixedPose]:
        """Return poses with any given shift: the central one, then those that are farthest from earlier ones.

        Args:
            placement: Gives the region.
            patch_size: Height and width in pixels.
            frame_size: Likewise.
        """
        shift = self.shift or (0, 0)
        if self.position is not None:
            pose = FixedPose(self.position, shift)
            placement.check_pose(pose, patch_size, frame_size)
            return [pose]
        positions = placement.list_positions(patch_size, frame_size, shift)
        if not len(positions):
            area = "frames of {}x{}".format(*frame_size) if placement.region is None else "region"
            motion = f" that shifts by {shift[0]}, {shift[1]}" if any(shift) else ""
            raise InputError(
                f"A patch of {patch_size[0]}x{patch_size[1]}{motion} does not fit inside {area}."
            )
        chosen = [_find_nearest(positions, positions.mean(0))]
        aligned = positions[((positions - chosen[0]) % POSITION_STRIDE == 0).all(1)]
        # The outermost positions waste half of the patch's range, so each counts as less distant.
        margins = np.minimum(aligned + POSITION_STRIDE, positions.max(0) + POSITION_STRIDE - aligned).min(1)
        distances = 2.0 * margins
        while len(chosen) < min(MAX_POSITIONS, len(aligned)):
            distances = np.minimum(distances, np.hypot(*(aligned - chosen[-1]).T))
            chosen.append(aligned[distances.argmax()])
        return [FixedPose((int(top), int(left)), shift, frame_size) for top, left in chosen]

    def list_shifts(
        self,
        pose: FixedPose,
        placement: PatchPlacement,
        patch_size: tuple[int, int],
        frame_size: tuple[int, int],
    ) -> list[FixedPose]:
        """Return a pose with each shift that the attacker considers, moved or shortened until it fits.

        Args:
            pose: One of `list_positions`.
            placement: Gives the region.
            patch_size: Height and width in pixels.
            frame_size: Likewise.
        """
        if self.shift is not None:
            return [pose]
        poses = []
        for down, right in SHIFTS:
            shortened = (replace(pose, shift=(int(down * f), int(right * f))) for f in SHIFT_FRACTIONS)
            fitted = (self._fit_pose(candidate, placement, patch_size, frame_size) for candidate in shortened)
            poses.append(next(filter(None, fitted)))
        return [moved for moved in dict.fromkeys(poses) if any(moved.shift)] or [pose]

    def _fit_pose(
        self,
        pose: FixedPose,
        placement: PatchPlacement,
        patch_size: tuple[int, int],
        frame_size: tuple[int, int],
    ) -> FixedPose | None:
        """Return the nearest allowed pose with the shift of `pose`, or None."""
        if placement.contains_pose(pose, patch_size, frame_size):
            return pose
        if self.position is not None:
            return None
        positions = placement.list_positions(patch_size, frame_size, pose.shift)
        if not len(positions):
            return None
        top, left = _find_nearest(positions, np.array(pose.position)).tolist()
        return replace(pose, position=(top, left))

    def restrict_pose(self, pose: FixedPose | None, default: FixedPose) -> FixedPose:
        """Return `pose` if it has any given position and shift, and otherwise `default`."""
        if pose is None or self.position not in (None, pose.position) or self.shift not in (None, pose.shift):
            return default
        return pose


def _find_nearest(positions: np.ndarray, reference: np.ndarray) -> np.ndarray:
    return positions[np.square(positions - reference).sum(1).argmin()]


def create_pose_choice(
    threat: str, position: tuple[int, int] | None, shift: tuple[int, int] | None
) -> PoseChoice | None:
    """Return what a threat model leaves to the attacker, or None if its poses are random.

    Args:
        threat: A key of `PATCH_THREATS`.
        position: As in `PoseChoice`; None for `random-pose`.
        shift: Likewise; None but for `moving`.
    """
    if threat not in PATCH_THREATS:
        raise create_unknown_name_error("threat", threat, PATCH_THREATS)
    if (shift is not None and threat != MOVING) or (position is not None and threat == RANDOM_POSE):
        raise InputError(f"threat='{threat}' takes no {'position' if shift is None else 'shift'}.")
    if threat == RANDOM_POSE:
        return None
    position, shift = (None if pair is None else (int(pair[0]), int(pair[1])) for pair in (position, shift))
    return PoseChoice(position, shift if threat == MOVING else (0, 0))
