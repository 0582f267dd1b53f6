"""How a patch appears in a pair: its poses, its copies, its opacity and its motion between the frames."""

import copy
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.box import Box
from flowsiege.structures.threats import MAX_SHIFT, FixedPose
from flowsiege.threat_models.region import Region
from flowsiege.transforms.base import Compose, Parameters, TransformLike
from flowsiege.transforms.compositing import composite_patches
from flowsiege.transforms.poses import check_patch_size, compute_canvas_size, create_pose
from flowsiege.transforms.shapes import Area, create_area_mask

MAX_ANGLE = 10.0  # degrees
MAX_SCALE_CHANGE = 0.05
MAX_ATTEMPTS = 20

Motion = Literal["static", "random", "realistic"]


class _Similarity(NamedTuple):
    top: int
    left: int
    angle: float = 0.0
    scale: float = 1.0

    def get_upright_box(self, patch_size: Sequence[int]) -> Box:
        return Box(self.top, self.left, self.top + patch_size[0], self.left + patch_size[1])


class PatchPlacement(nn.Module):
    """Draws poses and renders patches at them: uniform positions, ±10° and ±5 % of scale.

    Args:
        motion: `static`; `random`, with any rotation and a shift of up to 50 px in frame 2; or
            `realistic`, as a plane in the scene, for pairs with a camera geometry.
        copies: The copies in each frame. They do not overlap where there is room.
        opacity: Multiplies the patch's alpha.
        region: Where the patch may lie: an (H,W) mask, or top, left, bottom and right. Default: anywhere.
        position: Top and left of one upright pose, instead of random ones.
        shift: With a `position`: rows down and columns to the right, from frame 1 to frame 2.
        patch_transforms: Applied to the patch's colors before it is warped.
    """

    def __init__(
        self,
        *,
        motion: Motion = "static",
        copies: int = 1,
        opacity: float = 1.0,
        region: Area | None = None,
        position: tuple[int, int] | None = None,
        shift: tuple[int, int] | None = None,
        patch_transforms: Iterable[TransformLike] = (),
    ):
        super().__init__()
        if motion not in get_args(Motion):
            raise create_unknown_name_error("motion", motion, get_args(Motion))
        if copies < 1 or not 0 < opacity <= 1:
            raise InputError(f"copies must be 1 or more and opacity in (0,1], got {copies} and {opacity}.")
        if position is not None and copies > 1:
            raise InputError(f"copies must be 1 with a position, got {copies}.")
        if shift is not None and (position is None or motion != "static"):
            raise InputError("shift needs a position, and motion='static'.")
        self.motion = motion
        self.copies = copies
        self.opacity = opacity
        self.pose = None if position is None else FixedPose(position, shift or (0, 0))
        self.region = region
        self._regions: dict[tuple[int, int], Region] = {}
        self.patch_transforms = Compose(patch_transforms, "patch_transform")

    def fix_pose(self, pose: FixedPose | None) -> "PatchPlacement":
        """Return this placement with one copy at `pose` and no random motion; for None, unchanged."""
        if pose is None:
            return self
        placement = copy.copy(self)
        placement.pose, placement.copies, placement.motion = pose, 1, "static"
        return placement

    def contains_pose(self, pose: FixedPose, patch_size: Sequence[int], frame_size: tuple[int, int]) -> bool:
        """Return whether the patch lies inside both frames and inside the region.

        Args:
            pose: Its position is taken as it is.
            patch_size: Height and width in pixels.
            frame_size: Likewise.
        """
        corners = np.array([pose.position, np.add(pose.position, pose.shift)])
        if (corners < 0).any() or (corners + patch_size > frame_size).any():
            return False
        region = self._get_region(frame_size)
        return region is None or all(
            region.contains_patch(create_pose(patch_size, *corner), patch_size) for corner in corners
        )

    def list_positions(
        self, patch_size: Sequence[int], frame_size: tuple[int, int], shift: tuple[int, int]
    ) -> np.ndarray:
        """Return (count,2): top and left of every pose for which `contains_pose` holds.

        Args:
            patch_size: Height and width in pixels.
            frame_size: Likewise.
            shift: That of the poses.
        """
        region = self._get_region(frame_size) or Region(torch.ones(frame_size))
        positions = region.list_positions(create_pose(patch_size, 0, 0), patch_size)
        as_integer = 2**20, 1
        return positions[np.isin((positions + shift) @ as_integer, positions @ as_integer)]

    def check_pose(self, pose: FixedPose, patch_size: Sequence[int], frame_size: tuple[int, int]) -> None:
        """Raise InputError unless `contains_pose` holds for `pose`, `patch_size` and `frame_size`."""
        if not self.contains_pose(pose, patch_size, frame_size):
            area = "" if self.region is None else " and inside region"
            raise InputError(
                f"A patch of {patch_size[0]}x{patch_size[1]} {pose} does not fit inside "
                f"frames of {frame_size[0]}x{frame_size[1]}{area}."
            )

    def check_center(
        self, position: tuple[int, int], patch_size: Sequence[int], frame_size: tuple[int, int]
    ) -> None:
        """Raise InputError unless the patch is inside any region, and its center inside the frames.

        Args:
            position: Top and left in pixels.
            patch_size: Height and width in pixels.
            frame_size: Likewise.
        """
        center = np.add(position, np.divide(patch_size, 2))
        if self.region is not None:
            self.check_pose(FixedPose(position), patch_size, frame_size)
        elif (center < 0).any() or (center >= frame_size).any():
            raise InputError(f"At {position} the patch's center is outside the frames. Give top, then left.")

    def sample_parameters(
        self,
        generator: np.random.Generator,
        patch_size: Sequence[int],
        batch: Batch,
        quantiles: Sequence[float] | None = None,
    ) -> Parameters:
        """Return `poses` of shape (1,copies,frames,3,3), and the parameters of the patch transforms.

        Args:
            generator: The only source of randomness.
            patch_size: Height and width in pixels.
            batch: The one pair.
            quantiles: The first copy's position along y and x, in [0,1). Default: random.
        """
        check_patch_size(patch_size, batch.size)
        if self.pose is not None:
            return self._sample_fixed_parameters(generator, self.pose, patch_size, batch)
        placed: list[_Similarity] = []
        poses = []
        while len(placed) < self.copies:
            for _ in range(MAX_ATTEMPTS):
                similarity = self._sample_similarity(
                    generator, patch_size, batch, None if placed else quantiles
                )
                box = similarity.get_upright_box(patch_size)
                if not any((box & other.get_upright_box(patch_size)).area for other in placed):
                    break
            placed.append(similarity)
            poses.append(self._add_motion(generator, similarity, patch_size, batch))
        return self._collect_parameters(generator, poses, batch)

    def sample_parameters_at(
        self, generator: np.random.Generator, patch_size: Sequence[int], batch: Batch, top: int, left: int
    ) -> Parameters:
        """Return the parameters of one copy that is upright in frame 1.

        Args:
            generator: The source of its motion and of the patch transforms.
            patch_size: Height and width in pixels.
            batch: The one pair.
            top: The row of the patch's first pixel.
            left: The column of that pixel.
        """
        poses = self._add_motion(generator, _Similarity(top, left), patch_size, batch)
        return self._collect_parameters(generator, [poses], batch)

    def forward(self, patches: Tensor, batch: Batch, parameters: Parameters) -> AttackedBatch:
        """Render patches into pairs.

        Args:
            patches: (K,4,h,w) RGBA in [0,1].
            batch: N pairs, N/K consecutive ones for each patch.
            parameters: From `sample_parameters`, concatenated over the N pairs.
        """
        patches = patches[:, None].expand(-1, len(batch) // len(patches), -1, -1, -1).flatten(0, 1)
        if self.patch_transforms or self.opacity < 1:
            colors = self.patch_transforms(patches[:, :3].clone(), parameters)
            patches = torch.cat([colors, self.opacity * patches[:, 3:]], 1)
        poses = parameters["poses"]
        max_angle = 180 if self.motion == "random" else MAX_ANGLE
        has_perspective = self.motion == "realistic" and poses.shape[2] == 2
        canvas_size = compute_canvas_size(patches.shape[2:], max_angle, 1 + MAX_SCALE_CHANGE)
        return composite_patches(
            patches, batch.frame1, batch.frame2, poses, None if has_perspective else canvas_size
        )

    def _sample_fixed_parameters(
        self, generator: np.random.Generator, pose: FixedPose, patch_size: Sequence[int], batch: Batch
    ) -> Parameters:
        pose = adapt_pose(pose, patch_size, batch.size) if self.region is None else pose
        self.check_center(pose.position, patch_size, batch.size)
        if self.motion != "static":
            return self.sample_parameters_at(generator, patch_size, batch, *pose.position)
        # A still patch has two poses too, so that it can share a batch with one that moves.
        corners = pose.position, np.add(pose.position, pose.shift)
        poses = np.stack([create_pose(patch_size, *corner) for corner in corners])
        return self._collect_parameters(generator, [poses], batch)

    def _get_region(self, frame_size: tuple[int, int]) -> Region | None:
        if self.region is not None and frame_size not in self._regions:
            mask = create_area_mask(self.region, frame_size, "region")
            self._regions[frame_size] = Region(mask.reshape(frame_size))
        return self._regions.get(frame_size)

    def _collect_parameters(
        self, generator: np.random.Generator, poses: list[np.ndarray], batch: Batch
    ) -> Parameters:
        parameters = self.patch_transforms.sample_parameters(generator, batch)
        return parameters | {"poses": torch.from_numpy(np.stack(poses)[None]).float()}

    def _sample_similarity(
        self,
        generator: np.random.Generator,
        patch_size: Sequence[int],
        batch: Batch,
        quantiles: Sequence[float] | None,
    ) -> _Similarity:
        free_space = np.subtract(batch.size, patch_size)
        top, left = generator.integers(0, free_space, endpoint=True).tolist()
        rotation, zoom = generator.uniform(-1, 1, 2).tolist()
        angle, scale = rotation * MAX_ANGLE, 1 + zoom * MAX_SCALE_CHANGE
        if (region := self._get_region(batch.size)) is None:
            if quantiles is not None:
                top, left = np.multiply(quantiles, free_space + 1).astype(int).tolist()
            return _Similarity(top, left, angle, scale)
        # A region that is too tight for the rotation and scaling still takes the upright patch.
        for jitter in (angle, scale), (0.0, 1.0):
            positions = region.list_positions(create_pose(patch_size, 0, 0, *jitter), patch_size)
            if len(positions):
                quantile = generator.random() if quantiles is None else quantiles[0]
                top, left = positions[int(quantile * len(positions))].tolist()
                return _Similarity(top, left, *jitter)
        raise InputError(f"A patch of {patch_size[0]}x{patch_size[1]} does not fit inside region.")

    def _add_motion(
        self, generator: np.random.Generator, first: _Similarity, patch_size: Sequence[int], batch: Batch
    ) -> np.ndarray:
        """Return (frames,3,3): the pose in frame 1 and, if the patch moves, in frame 2."""
        pose = create_pose(patch_size, *first)
        if self.motion == "random":
            region = self._get_region(batch.size)
            for _ in range(MAX_ATTEMPTS):
                moved = create_pose(patch_size, *_sample_random_motion(generator, first, patch_size, batch))
                if region is None or region.contains_patch(moved, patch_size):
                    return np.stack([pose, moved])
            return np.stack([pose, pose])
        if self.motion == "realistic" and batch.camera:
            # A plane that faces the camera, between the farthest covered point and the nearest in view.
            covered = batch.camera.inverse_depth[first.get_upright_box(patch_size).slices]
            farthest = covered[covered > 0].min() if covered.any() else 0
            inverse_depth = generator.uniform(farthest, batch.camera.inverse_depth.max())
            return np.stack([pose, batch.camera.compute_homography(inverse_depth) @ pose])
        return pose[None]


def adapt_pose(pose: FixedPose, patch_size: Sequence[int], frame_size: tuple[int, int]) -> FixedPose:
    """Return a pose for frames of another size than its `frame_size`, as near as the patch fits.

    Args:
        pose: It is returned as it is if it has no `frame_size`.
        patch_size: Height and width in pixels.
        frame_size: Likewise.
    """
    if pose.frame_size is None:
        return pose
    free_space = np.subtract(frame_size, patch_size)
    shift = np.clip(pose.shift, -free_space, free_space)
    offset = (np.add(frame_size, 1) // 2) - (np.add(pose.frame_size, 1) // 2)
    top, left = (
        (pose.position + offset).clip(np.maximum(-shift, 0), free_space - np.maximum(shift, 0)).tolist()
    )
    down, right = shift.tolist()
    return FixedPose((top, left), (down, right), frame_size)


def _sample_random_motion(
    generator: np.random.Generator, first: _Similarity, patch_size: Sequence[int], batch: Batch
) -> _Similarity:
    shifted = generator.integers(-MAX_SHIFT, MAX_SHIFT, 2, endpoint=True) + np.array([first.top, first.left])
    top, left = shifted.clip(0, np.subtract(batch.size, patch_size)).tolist()
    angle, scale_change = generator.uniform(-180, 180), generator.uniform(-MAX_SCALE_CHANGE, MAX_SCALE_CHANGE)
    return _Similarity(top, left, angle, 1 + scale_change)
