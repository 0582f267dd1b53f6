import numpy as np
import pytest
import torch
from helpers import TinyNet, create_frames, create_scene, save_image

import flowsiege
from flowsiege._utils.seeding import create_generator
from flowsiege.io.photographs import read_photograph
from flowsiege.transforms.corruptions import CORRUPTIONS, apply_corruption

PHOTO = read_photograph("coffee.png")[100:292, 150:406]
GRAY = np.full((200, 300, 3), 128, np.uint8)


def corrupt_image(frame, name, severity, seed=0):
    return apply_corruption(frame, name, severity, create_generator(seed))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_corruption_is_seeded_grows_with_severity_and_takes_any_size(name):
    changes = [
        np.abs(corrupt_image(PHOTO, name, severity).astype(int) - PHOTO).mean() for severity in (1, 3, 5)
    ]
    assert 0.3 < changes[0] < changes[1] < changes[2]
    assert np.array_equal(corrupt_image(PHOTO, name, 3), corrupt_image(PHOTO, name, 3))
    for frame in PHOTO[:1, :1], PHOTO[:17, :131], GRAY * 0:
        with np.errstate(all="raise", under="ignore"):
            assert corrupt_image(frame, name, 5).shape == frame.shape


def test_closed_forms():
    assert corrupt_image(GRAY, "gaussian-noise", 1).std() / 255 == pytest.approx(0.08, rel=0.01)
    assert corrupt_image(GRAY, "shot-noise", 1).std() / 255 == pytest.approx((0.502 / 60) ** 0.5, rel=0.01)
    assert [(corrupt_image(GRAY, "impulse-noise", 5) == v).mean() for v in (0, 255)] == pytest.approx(
        [0.135] * 2, rel=0.03
    )
    assert (corrupt_image(GRAY, "brightness", 2) == 128 + 51).all()
    assert corrupt_image(PHOTO, "contrast", 1).std((0, 1)) == pytest.approx(0.4 * PHOTO.std((0, 1)), rel=0.01)
    assert len(np.unique(corrupt_image(PHOTO, "pixelate", 5), axis=0)) == len(PHOTO) // 4


@pytest.mark.parametrize(
    "name", ["defocus-blur", "glass-blur", "motion-blur", "zoom-blur", "elastic", "jpeg"]
)
def test_blurs_leave_a_flat_frame_flat(name):
    assert (corrupt_image(GRAY, name, 5) == 128).all()


@pytest.mark.parametrize("consistent", [False, True])
def test_frames_share_their_draw_only_if_asked(tmp_path, consistent):
    class Difference(TinyNet):
        def forward(self, frame1, frame2):
            return (frame1 - frame2)[:, :2]

    for name in "12":
        save_image(tmp_path / f"still/{name}.png", create_scene()[0])
    result = flowsiege.corrupt(
        Difference(), data="still", corruptions=["snow", "fog"], severities=[2], consistent=consistent
    )
    assert [row.deviation < 1e-9 for row in result.rows[1:]] == [consistent] * 2


def test_the_summary_is_the_mean_over_all_conditions():
    result = flowsiege.corrupt(crop="64x64", limit=1, severities=[1, 5])
    assert len(result.rows) == 1 + 15 * 2
    assert result.summary["mean_epe"] == pytest.approx(np.mean([row.epe for row in result.rows[1:]]))
    assert (result.folder / "figures/corruptions.pdf").exists()


def test_corrupt_frames_is_seeded_and_independent_of_the_batch():
    frames = create_frames(count=2)[0]
    both = flowsiege.transforms.corrupt_frames(frames, "snow", 3)
    assert torch.equal(both[1:], flowsiege.transforms.corrupt_frames(frames[1:], "snow", 3))
    assert not torch.equal(both, flowsiege.transforms.corrupt_frames(frames, "snow", 3, seed=1))
    with pytest.raises(flowsiege.InputError, match="severity must be from 1 to 5, got 0"):
        flowsiege.transforms.corrupt_frames(frames, "snow", 0)
