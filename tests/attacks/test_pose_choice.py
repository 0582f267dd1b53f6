import math

import pytest
import torch
from helpers import create_frames
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flowsiege import Batch, Foreign, InputError, attacks
from flowsiege.attacks.pose_choice import POSITION_STRIDE, PoseChoice
from flowsiege.commands.shared.patch_plan import compute_window_size
from flowsiege.structures.threats import FixedPose
from flowsiege.threat_models import PatchPlacement, render_attack
from flowsiege.threat_models.base import sample_batch_parameters
from flowsiege.threat_models.placement import adapt_pose

SIDES = st.integers(20, 400)


@given(SIDES, SIDES, st.booleans())
def test_every_considered_pose_fits_and_keeps_the_alignment(height, width, has_region):
    top, left = (height - 20) // 3 * has_region, (width - 20) // 2 * has_region
    placement = PatchPlacement(region=(top, left, height, width) if has_region else None)
    choice = PoseChoice()
    poses = choice.list_positions(placement, (20, 20), (height, width))
    assert len(set(poses)) == len(poses)
    assert math.dist(poses[0].position, ((top + height - 20) / 2, (left + width - 20) / 2)) < 1
    for pose in poses:
        assert [(a - b) % POSITION_STRIDE for a, b in zip(pose.position, poses[0].position, strict=True)] == [
            0,
            0,
        ]
        for moved in choice.list_shifts(pose, placement, (20, 20), (height, width)):
            assert math.hypot(*moved.shift) <= 50
            for frame in 0, 1:
                row, column = (a + frame * b for a, b in zip(moved.position, moved.shift, strict=True))
                assert top <= row <= height - 20
                assert left <= column <= width - 20


@pytest.mark.parametrize(
    "size", [(370, 1224), (374, 1238), (376, 1241), compute_window_size((375, 1242), (200, 500))]
)
def test_a_chosen_pose_keeps_its_alignment_in_the_padded_frames(compact, size):
    def find_padded_corner(pose):
        box = compact.get_unpadded_box(torch.empty(1, 3, *pose.frame_size))
        return (pose.position[0] + box.top) % 64, (pose.position[1] + box.left) % 64

    pose = FixedPose((137, 571), (0, 48), (375, 1242))
    assert find_padded_corner(adapt_pose(pose, (100, 100), size)) == find_padded_corner(pose)


def test_the_patch_moves_aside_where_that_allows_the_whole_shift():
    placement, choice = PatchPlacement(region=(100, 500, 200, 650)), PoseChoice()
    center = choice.list_positions(placement, (100, 100), (375, 1242))[0]
    poses = choice.list_shifts(center, placement, (100, 100), (375, 1242))
    assert {(pose.position, pose.shift) for pose in poses} == {((100, 502), (0, 48)), ((100, 548), (0, -48))}


def test_a_moving_patch_has_exact_pixels_in_both_frames():
    frame1, frame2 = create_frames()
    result = attacks.train_patch(
        WindowedNet(slice(None)),
        [(frame1[0], frame2[0])],
        size=(8, 12),
        position=(5, 7),
        shift=(3, -4),
        steps=4,
    )
    clean = Batch(frame1, frame2)
    attacked = render_attack(
        result.threat_model, clean, sample_batch_parameters(result.threat_model, [None], clean)
    )
    assert result.pose == FixedPose((5, 7), (3, -4))
    torch.testing.assert_close(attacked.frame1[0, :, 5:13, 7:19], result.patch[:3], atol=1e-5, rtol=0)
    torch.testing.assert_close(attacked.frame2[0, :, 8:16, 3:15], result.patch[:3], atol=1e-5, rtol=0)
    assert (~attacked.mask).sum() == 8 * 12


class WindowedNet(nn.Module):
    """Its flow is the mean brightness of some columns of frame 2, so that a patch elsewhere does nothing."""

    def __init__(self, columns):
        super().__init__()
        self.columns = columns

    def forward(self, frame1, frame2):
        return 100 * frame2[:, :2, :, self.columns].mean((2, 3), keepdim=True).expand_as(frame1[:, :2])


@pytest.mark.parametrize("recipe", ["auto", "blind"])
def test_the_attacker_finds_the_position_that_the_network_looks_at(recipe):
    frames = [frame[0] for frame in create_frames(size=(32, 208))]
    model = Foreign(WindowedNet(slice(150, 190)))
    result = attacks.train_patch(model, [frames], size=16, threat="fixed-pose", recipe=recipe, steps=110)
    assert result.pose == FixedPose((8, 160), (0, 0), (32, 208))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threat": "random-pose", "position": (0, 0)}, "takes no position"),
        ({"threat": "fixed-pose", "shift": (0, 8)}, "takes no shift"),
        ({"threat": "movng"}, "Did you mean 'moving'"),
        ({"position": (50, 0), "shift": (8, 0)}, "does not fit inside frames of 64x96"),
        ({"threat": "moving", "copies": 2}, "needs copies=1"),
    ],
)
def test_a_pose_that_contradicts_the_threat_model_or_the_frames_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        attacks.train_patch(WindowedNet(slice(None)), [[f[0] for f in create_frames()]], size=12, **options)
