"""Moving, realistic, repeated and translucent patches."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import QUICK_OPTIONS, create_frames, write_kitti_directory
from hypothesis import given
from hypothesis import strategies as st

import flowsiege
from flowsiege import Batch, InputError
from flowsiege._utils.seeding import create_generator
from flowsiege.datasets.cameras import attach_cameras
from flowsiege.datasets.transforms import crop_batch, resize_batch
from flowsiege.io.patches import add_disc_alpha
from flowsiege.ops.warp import warp_image
from flowsiege.structures.box import Box
from flowsiege.structures.camera import CameraGeometry
from flowsiege.threat_models import PatchPlacement

SIZE = (160, 240)
RAMP = torch.linspace(0, 1, 48).expand(48, -1)
SMOOTH = add_disc_alpha(torch.stack([RAMP, RAMP.T, 1 - RAMP]))  # so that sampling twice changes nothing
MOUNT = np.array([[0, -1, 0, -0.3], [0, 0, -1, 0.7], [1, 0, 0, -1.1], [0, 0, 0, 1]])


def render_patch(placement, clean, seed=0, patch=SMOOTH):
    parameters = placement.sample_parameters(create_generator(seed), patch.shape[1:], clean)
    return placement(patch[None], clean, parameters)


def assert_warp_matches_on_the_patch(attacked):
    flow = attacked.patch_flow
    inner = torch.from_numpy(
        cv2.erode((~attacked.mask[0]).byte().numpy(), np.ones((9, 9)), borderValue=0)
    ).bool()
    inner &= warp_image(torch.ones_like(flow), flow, "zeros")[0, 0] > 0.9999
    assert inner.sum() > 300
    assert (warp_image(attacked.frame2, flow, "zeros") - attacked.frame1)[0][:, inner].abs().max() < 1e-3


@given(st.integers(0, 1000))
def test_frame_2_warped_by_a_moving_patchs_flow_is_frame_1(seed):
    clean = Batch(*create_frames(size=SIZE))
    attacked = render_patch(PatchPlacement(motion="random"), clean, seed)
    assert_warp_matches_on_the_patch(attacked)
    outside = attacked.frame2 - clean.frame2
    outside[0, :, attacked.footprint[0]] = 0
    assert not outside.any()


def create_yaw_matrix(angle, forward=0.0):
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0, forward], [sin, cos, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def compute_displacement(homography, x, y):
    x2, y2, w = homography @ (x, y, 1)
    return x2 / w - x, y2 / w - y


def test_the_published_geometrys_worked_example():
    intrinsics = np.array([[720, 0, 640], [0, 720, 190], [0, 0, 1]])
    camera = CameraGeometry(
        intrinsics,
        MOUNT @ np.linalg.inv(create_yaw_matrix(0.005, 0.5)) @ np.linalg.inv(MOUNT),
        np.zeros((384, 1280)),
    )
    assert compute_displacement(camera.compute_homography(1 / 20.5), 920, 270) == pytest.approx(
        (11.401, 2.171), abs=1e-3
    )
    halved = camera.crop_to(Box(10, 40, 370, 1240)).resize_to((180, 600))
    assert compute_displacement(halved.compute_homography(1 / 20.5), 439.75, 129.75) == pytest.approx(
        (5.7005, 1.0855), abs=1e-3
    )


@pytest.fixture
def wall_flow(tmp_path):
    """Write KITTI's files for a car that heads north-east at a wall; return the wall's true flow."""
    focal, depth, heading, rotation, distance, latitude = 200.0, 12.0, 0.8, 0.01, 0.9, 49.0
    root, date = write_kitti_directory(tmp_path / "kitti", 2, SIZE), tmp_path / "raw/2011_09_26"
    (records := date / "2011_09_26_drive_0005_sync/oxts/data").mkdir(parents=True)
    for frame, (meters, angle) in enumerate([(0, heading), (distance, heading + rotation)], 7):
        north, east = np.degrees(meters * np.array([np.sin(heading), np.cos(heading)]) / 6378137)
        record = [latitude + north, 8.4 + east / np.cos(np.radians(latitude)), 110, 0, 0, angle, *[0] * 24]
        (records / f"{frame:010d}.txt").write_text(" ".join(f"{value:.14f}" for value in record) + "\n")
    cameras = [
        f"P_rect_0{n}: {focal} 0 120 {x} 0 {focal} 80 0 0 0 1 0" for n, x in ((0, 0), (2, 10), (3, -98))
    ]
    (date / "calib_cam_to_cam.txt").write_text(
        "\n".join(["calib_time: 13:57:47", "R_rect_00: 1 0 0 0 1 0 0 0 1", *cameras])
    )
    (date / "calib_velo_to_cam.txt").write_text("R: 0 -1 0 0 0 -1 1 0 0\nT: -0.3 0.7 0\n")
    (date / "calib_imu_to_velo.txt").write_text("R: 1 0 0 0 1 0 0 0 1\nT: -1.1 0 0\n")
    (root / "training/disp_occ_0").mkdir()
    cv2.imwrite(str(root / "training/disp_occ_0/000001_10.png"), np.full(SIZE, 108 / depth * 256, np.uint16))
    (root / "devkit/mapping").mkdir(parents=True)
    (root / "devkit/mapping/train_mapping.txt").write_text(
        "\n2011_09_26 2011_09_26_drive_0005_sync 0000000007\n"
    )

    y, x = np.indices(SIZE)
    points = np.stack([(x - 120) * depth / focal, (y - 80) * depth / focal, 0 * x + depth, 0 * x + 1], -1)
    later = points @ (MOUNT @ np.linalg.inv(create_yaw_matrix(rotation, distance)) @ np.linalg.inv(MOUNT)).T
    flow = focal * later[..., :2] / later[..., 2:3] + (120, 80) - np.stack([x, y], -1)
    return torch.from_numpy(flow).permute(2, 0, 1).float()


@pytest.mark.parametrize("seed", range(3))
def test_a_realistic_patch_moves_as_the_wall_that_it_is_on(wall_flow, seed):
    pairs = attach_cameras(flowsiege.open_data("kitti"), Path("raw"), None)
    assert "1 scene(s) have no raw drive" in pairs.notes[-1]
    labeled = Batch(
        *create_frames(size=SIZE), ("a",), wall_flow[None], torch.ones(1, *SIZE).bool(), pairs.read(0).camera
    )
    for clean in labeled, crop_batch(labeled, Box(8, 20, 150, 200)), resize_batch(labeled, (240, 300)):
        attacked = render_patch(PatchPlacement(motion="realistic"), clean, seed)
        assert (attacked.patch_flow - clean.truth)[0][:, ~attacked.mask[0]].abs().max() < 0.08
        assert_warp_matches_on_the_patch(attacked)


@pytest.mark.parametrize(
    "convert_text", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", " \r\n")]
)
def test_calibration_as_windows_saves_it_gives_the_same_metrics(wall_flow, convert_text):
    settings = {
        "data": "kitti",
        "raw_data": "raw",
        "motion": "realistic",
        "patch": "noise:size=30",
        "placements": 1,
    }
    before = flowsiege.evaluate(out="before", **settings)
    for file in Path().rglob("*.txt"):
        file.write_bytes(convert_text(file.read_text()).encode())
    assert flowsiege.evaluate(out="after", **settings).rows == before.rows
    Path("raw/2011_09_26/calib_imu_to_velo.txt").write_text("R: 1 0 0 0 1 0 0 0 1\nT: -1,1 0 0\n")
    with pytest.raises(InputError, match=r"calib_imu_to_velo\.txt: T must be 3 numbers"):
        flowsiege.evaluate(**settings)


def test_copies_keep_apart_and_opacity_blends():
    clean = Batch(torch.zeros(1, 3, *SIZE), torch.zeros(1, 3, *SIZE))
    attacked = render_patch(
        PatchPlacement(copies=3, opacity=0.25), clean, patch=add_disc_alpha(torch.ones(3, 20, 20))
    )
    assert cv2.connectedComponents((~attacked.mask[0]).byte().numpy())[0] == 1 + 3
    assert attacked.frame1.max() == pytest.approx(0.25)


def test_moving_repeated_translucent_patches_can_be_trained():
    result = flowsiege.patch(motion="random", copies=2, opacity=0.5, patch_area="scored", **QUICK_OPTIONS)
    assert result.row(attack="patch").deviation > 0
    assert result.samples[-1].pixels == 64 * 128


def test_poses_span_the_ranges_of_lis_2022():
    generator = np.random.default_rng(0)
    clean, placement = Batch(torch.zeros(1, 3, 30, 50), torch.zeros(1, 3, 30, 50)), PatchPlacement()
    draws = [placement.sample_parameters(generator, (20, 20), clean)["poses"] for _ in range(2000)]
    poses = torch.cat(draws)[:, 0, 0]
    left, top = (poses[:, :2] @ torch.tensor([9.5, 9.5, 1]) - 9.5).round().T
    cos, sin = poses[:, 0, 0], poses[:, 1, 0]
    drawn = torch.stack([top, left, sin.atan2(cos).rad2deg(), sin.hypot(cos)], 1).numpy()
    assert drawn.min(0) == pytest.approx([0, 0, -10, 0.95], rel=0.005)
    assert drawn.max(0) == pytest.approx([10, 30, 10, 1.05], rel=0.005)


@given(st.integers(0, 1000), st.sampled_from(["static", "random"]), st.sampled_from([0, 2, 30]))
def test_a_patch_stays_inside_its_region(seed, motion, margin):
    region = torch.zeros(SIZE, dtype=torch.bool)
    region[10 : 30 + margin, 50 : 90 + margin] = region[100 : 120 + margin, 150 : 190 + margin] = True
    clean = Batch(torch.zeros(1, 3, *SIZE), torch.zeros(1, 3, *SIZE))
    attacked = render_patch(PatchPlacement(motion=motion, region=region), clean, seed, torch.ones(4, 20, 40))
    for frames in attacked.frame1, attacked.frame2:
        assert frames[0, 0, region].sum() > 0.88 * 20 * 40
        assert not frames[0, 0, ~region].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": (0, 0, 40, 200)}, "48x48 does not fit inside region"),
        ({"region": (0, 0, 161, 200)}, "inside frames of 160x240"),
        ({"region": torch.ones(10, 10)}, "but the frames are 160x240"),
        ({"position": (136, 0)}, "center is outside the frames"),
        ({"position": (0, 0), "region": (1, 0, 100, 100)}, "top 0, left 0 does not fit .* inside region"),
        ({"position": (0, 0), "copies": 2}, "copies must be 1"),
    ],
)
def test_an_impossible_placement_raises(options, message):
    with pytest.raises(InputError, match=message):
        render_patch(PatchPlacement(**options), Batch(torch.zeros(1, 3, *SIZE), torch.zeros(1, 3, *SIZE)))
