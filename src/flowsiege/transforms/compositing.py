"""Warping a patch and blending it into both frames (Lis 2022, equations 3.31 and 3.32)."""

import torch
from torch import Tensor

from flowsiege.ops.warp import sample_bilinear
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.transforms.poses import check_patch_size

MIN_ALPHA = 1e-4  # less is the sampler's rounding


def composite_patches(
    patches: Tensor, frame1: Tensor, frame2: Tensor, poses: Tensor, canvas_size: tuple[int, int] | None = None
) -> AttackedBatch:
    """Blend a patch into each pair; what overhangs is cut off. Shapes do not depend on the poses.

    Args:
        patches: (N,4,h,w) RGBA in [0,1].
        frame1: (N,3,H,W) RGB in [0,1].
        frame2: Likewise.
        poses: (N,copies,frames,3,3), as from `create_pose`. `frames` is 1 for a static patch, or 2.
        canvas_size: A height and width that hold the patch at every pose. Default: those of the frames.
    """
    height, width = frame1.shape[-2:]
    check_patch_size(patches.shape[2:], (height, width))
    rows, columns = map(min, canvas_size or (height, width), (height, width))
    # Premultiplied, so that the colors of transparent pixels cannot bleed in.
    premultiplied = torch.cat([patches[:, :3] * patches[:, 3:], patches[:, 3:]], 1)
    is_moving = poses.shape[2] == 2
    covered = torch.zeros_like(frame1[:, :1], dtype=torch.bool)
    footprint = covered.clone() if is_moving else covered
    patch_flow = torch.zeros_like(frame1[:, :2]) if is_moving else None
    frame1, frame2 = frame1.clone(), frame2.clone()
    for copy_poses in poses.to(patches.dtype).unbind(1):
        first = second = _Canvas(premultiplied, copy_poses[:, 0], (rows, columns), (height, width))
        covered[first.pixels] |= first.is_covered
        if patch_flow is not None:
            second = _Canvas(premultiplied, copy_poses[:, 1], (rows, columns), (height, width))
            flow = first.compute_flow(copy_poses[:, 1])
            patch_flow[first.pixels] = torch.where(first.is_covered, flow, patch_flow[first.pixels])
            for canvas in first, second:
                footprint[canvas.pixels] |= canvas.is_covered
        first.blend_into(frame1)
        second.blend_into(frame2)
    return AttackedBatch(frame1, frame2, ~covered[:, 0], footprint[:, 0], patch_flow)


class _Canvas:
    """The warped patch of each sample, in a rectangle of fixed size that lies inside the frame."""

    def __init__(self, patches: Tensor, poses: Tensor, size: tuple[int, int], frame_size: tuple[int, int]):
        (height, width), device = patches.shape[2:], patches.device
        center_x, center_y = _transform_points(poses, (width - 1) / 2, (height - 1) / 2)
        top, left = (
            (center - (side - 1) / 2).round().clamp(0, frame_side - side).long()
            for center, side, frame_side in zip((center_y, center_x), size, frame_size, strict=True)
        )
        self.rows = top + torch.arange(size[0], device=device)[:, None]
        self.columns = left + torch.arange(size[1], device=device)
        samples = torch.arange(len(poses), device=device)[:, None, None]
        self.pixels = samples, slice(None), self.rows, self.columns  # indexes as (N,rows,columns,C)
        self.patch_coordinates = _transform_points(_invert_matrices(poses), self.columns, self.rows)
        warped = sample_bilinear(patches, *self.patch_coordinates).permute(0, 2, 3, 1)
        self.is_covered = warped[..., 3:] > MIN_ALPHA
        self.warped = warped * self.is_covered

    def blend_into(self, frames: Tensor) -> None:
        frames[self.pixels] = self.warped[..., :3] + (1 - self.warped[..., 3:]) * frames[self.pixels]

    def compute_flow(self, next_poses: Tensor) -> Tensor:
        x, y = _transform_points(next_poses, *self.patch_coordinates)
        return torch.stack([x - self.columns, y - self.rows], -1)


def _transform_points(matrices: Tensor, x: Tensor | float, y: Tensor | float) -> tuple[Tensor, Tensor]:
    """Apply (N,3,3) homographies to coordinates that broadcast to (N,rows,columns)."""
    new_x, new_y, depth = (
        row[:, 0] * x + (row[:, 1] * y + row[:, 2]) for row in matrices[..., None, None].unbind(1)
    )
    depth = depth.clamp(min=1e-6)
    return new_x / depth, new_y / depth


def _invert_matrices(matrices: Tensor) -> Tensor:
    """Invert (N,3,3) by the adjugate, since `torch.linalg.inv` synchronizes with the host."""
    cofactors = torch.linalg.cross(matrices.roll(-1, 1), matrices.roll(-2, 1))
    return cofactors.mT / (matrices[:, 0] * cofactors[:, 0]).sum(1)[:, None, None]
