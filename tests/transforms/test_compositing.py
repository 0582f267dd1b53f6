from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import create_frames
from hypothesis import given
from hypothesis import strategies as st

from flowsiege import Batch, InputError
from flowsiege.io.patches import add_disc_alpha
from flowsiege.transforms import composite_patches, create_pose
from flowsiege.transforms.poses import compute_canvas_size


class Pose(NamedTuple):
    top: int
    left: int
    angle: float = 0.0
    scale: float = 1.0


def composite_at_poses(patch, clean, poses):
    size = patch.shape[1:]
    matrices = torch.from_numpy(np.stack([create_pose(size, *pose) for pose in poses]))[:, None, None]
    canvas_size = compute_canvas_size(size, max(abs(p.angle) for p in poses), max(p.scale for p in poses))
    patches = patch.expand(len(poses), -1, -1, -1)
    return composite_patches(patches, clean.frame1, clean.frame2, matrices, canvas_size)


CLEAN = Batch(*create_frames(), ("a",))
POSES = st.builds(Pose, st.integers(-30, 70), st.integers(-30, 100), st.floats(-180, 180), st.floats(0.5, 2))


def test_an_upright_patch_is_alpha_blended_into_both_frames():
    patch = torch.rand(4, 10, 14)
    attacked = composite_at_poses(patch, CLEAN, [Pose(5, 7)])
    for before, after in (CLEAN.frame1, attacked.frame1), (CLEAN.frame2, attacked.frame2):
        expected = before.clone()
        expected[0, :, 5:15, 7:21] = patch[3] * patch[:3] + (1 - patch[3]) * before[0, :, 5:15, 7:21]
        torch.testing.assert_close(after, expected)
    assert (~attacked.mask).sum() == 140


def test_a_rotation_by_90_degrees_is_clockwise():
    patch = torch.cat([torch.rand(3, 9, 9), torch.ones(1, 9, 9)])
    rotated = composite_at_poses(patch, CLEAN, [Pose(5, 7, angle=90)]).frame1[0, :, 5:14, 7:16]
    torch.testing.assert_close(rotated, patch[:3].rot90(-1, (1, 2)))


def test_a_patch_at_the_edge_is_clipped():
    patch = torch.cat([torch.rand(3, 10, 10), torch.ones(1, 10, 10)])
    attacked = composite_at_poses(patch, CLEAN, [Pose(-4, 90)])
    torch.testing.assert_close(attacked.frame1[0, :, :6, 90:], patch[:3, 4:, :6])
    assert (~attacked.mask).sum() == 36


def test_a_patch_larger_than_the_frame_raises():
    with pytest.raises(InputError, match="65x65 is larger than the frames of 64x96"):
        composite_at_poses(torch.rand(4, 65, 65), CLEAN, [Pose(0, 0)])


@given(POSES, POSES)
def test_every_change_is_masked_and_inside_the_footprint_and_batches_do_not_matter(first, second):
    patch = add_disc_alpha(torch.rand(3, 20, 20))
    both = composite_at_poses(patch, Batch.concatenate_batches([CLEAN, CLEAN]), [first, second])
    for n, pose in enumerate([first, second]):
        torch.testing.assert_close(both.frame1[n], composite_at_poses(patch, CLEAN, [pose]).frame1[0])
        assert torch.equal(both.frame1[n][:, both.mask[n]], CLEAN.frame1[0][:, both.mask[n]])
        assert torch.equal(both.footprint[n], ~both.mask[n])


@given(st.floats(-180, 180), st.floats(0.5, 2))
def test_the_whole_patch_is_drawn_at_any_rotation_and_scale(angle, scale):
    black = Batch(torch.zeros(1, 3, 80, 80), torch.zeros(1, 3, 80, 80))
    area = composite_at_poses(torch.ones(4, 16, 24), black, [Pose(32, 28, angle, scale)]).frame1[0, 0].sum()
    assert area == pytest.approx(16 * 24 * scale**2, rel=0.03)
