"""EPE on real frames, against those of the reference implementations."""

import pytest
import torch
from helpers import QUICK_OPTIONS, convert_to_frames, get_shared_path
from skimage.data import stereo_motorcycle

import flowsiege

WEIGHTS = {"raft-small": "data/weights/raft/raft-small.pth", "spynet": "data/weights/spynet"}
# pair: (zero flow, RAFT-small, SPyNet)
KITTI = {
    "kitti2015": {
        "000002": (12.1585, 0.7730, 1.2763),
        "000003": (13.0925, 1.5658, 2.4967),
        "000007": (20.0849, 1.5995, 6.6878),
    },
    "kitti2012": {
        "000027": (35.3777, 7.4554, 7.4896),
        "000074": (30.5186, 9.3984, 23.0243),
        "000110": (27.4517, 1.0243, 2.3399),
    },
}


def evaluate_epes(data, crop="320x1216", **settings):
    result = flowsiege.evaluate(data=get_shared_path(f"data/{data}"), crop=crop, quiet=True, **settings)
    return {sample.id: sample.epe for sample in result.samples if sample.epe is not None}


@pytest.mark.parametrize("data", KITTI)
@pytest.mark.parametrize(("column", "model"), [(1, "raft-small"), (2, "spynet")])
def test_published_weights_give_the_reference_epe(data, column, model):
    expected = {name: values[column] for name, values in KITTI[data].items()}
    assert evaluate_epes(data, model=model, weights=get_shared_path(WEIGHTS[model])) == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize(
    ("data", "crop", "pair", "expected"),
    [
        ("sintel", "384x1024", "alley_1/frame_0001", {"raft-small": 0.2425, "spynet": 0.1724}),
        ("middlebury", "384x576", "RubberWhale", {"raft-small": 0.3143, "spynet": 0.1503}),
    ],
)
@pytest.mark.parametrize("model", WEIGHTS)
def test_published_weights_give_the_reference_epe_on_dense_ground_truth(data, crop, pair, expected, model):
    actual = evaluate_epes(data, crop, model=model, weights=get_shared_path(WEIGHTS[model]), limit=1)
    assert actual == pytest.approx({pair: expected[model]}, abs=0.01)


@pytest.mark.parametrize(
    ("data", "kind", "count"),
    [
        ("kitti2015", "KITTI 2015", 4),
        ("kitti2012", "KITTI 2012", 7),
        ("kitti_raw", "KITTI raw", 46),
        ("sintel", "Sintel clean", 3),
        ("middlebury", "Middlebury", 3),
        ("chairs", "FlyingChairs", 3),
        ("hd1k", "HD1K", 1),
        ("video", "video", 1564),
    ],
)
def test_every_real_dataset_can_be_attacked(data, kind, count):
    directory = get_shared_path(f"data/{data}")
    assert (flowsiege.open_data(directory).name, len(flowsiege.open_data(directory))) == (kind, count)
    assert (
        flowsiege.patch(data=directory, **QUICK_OPTIONS | {"steps": 1, "limit": 1})
        .row(attack="patch")
        .deviation
        > 0
    )


@pytest.mark.parametrize("defense", ["none", "lgs", "ilp"])
def test_published_patches_can_be_evaluated(defense):
    result = flowsiege.evaluate(
        "spynet",
        weights=get_shared_path(WEIGHTS["spynet"]),
        data=get_shared_path("data/kitti2015"),
        defense=defense,
        limit=1,
        patch=get_shared_path(f"data/patches/detection_defenses/SpyNet_{defense}.png"),
        crop="160x256",
        placements=1,
    )
    assert result.row(defense, "patch").deviation > 0


@pytest.mark.parametrize("data", KITTI)
def test_bundled_network_beats_zero_flow_on_kitti(data):
    assert sum(evaluate_epes(data).values()) <= 0.55 * sum(values[0] for values in KITTI[data].values())


def test_bundled_network_beats_zero_flow_on_a_real_stereo_pair(compact):
    left, right, disparity = stereo_motorcycle()
    ground_truth = torch.stack([-torch.tensor(disparity), torch.zeros(disparity.shape)])
    valid = ground_truth[0].isfinite()
    epe = (compact(convert_to_frames(left), convert_to_frames(right))[0] - ground_truth).norm(dim=0)
    assert epe[valid].mean() <= 0.55 * ground_truth[0][valid].abs().mean()
