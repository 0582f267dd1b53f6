"""Pairing the frames of a plain directory, and the notes on what is excluded."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import save_image

from flowsiege import InputError, open_data, write_flow


def write_images(directory, stems):
    rng = np.random.default_rng(0)
    for stem in stems:
        save_image(directory / f"{stem}.png", rng.integers(0, 256, (16, 16, 3), np.uint8))
    return directory


def get_stem_pairs(pairs):
    return [(pair.first.stem, pair.second.stem) for pair in pairs.items]


def format_names(template, *runs):
    return [[template.format(value) for value in run] for run in runs]


@pytest.mark.parametrize(
    "stems",
    [
        "frame_0000 frame_0005 frame_0010 frame_0015",
        "000 005 010 015 016",
        "00 02 05 07 10",
        "frame-8 frame-9 frame-10",
        "a b c",
        "scene00001 scene00002 scene00003",
        "video_1 video_2 video_3",
        "0001_cam0 0002_cam0 0003_cam0",
        "f1_1080p f2_1080p f3_1080p",
        "flow_001 flow_002 flow_003",
        "001_start 002_turn 003_stop",
        "0001_0.5 0002_-0.25 0003_0.5 0004_0.1",
        "take1.8 take1.9 take1.10 take1.11",
        "9.9 9.95 10 10.05 10.1",
        "-0.2 -0.1 0.0 0.1",
        "t-0.2 t-0.1 t0.0 t0.1",
        "t_-2 t_-1 t_0 t_1",
        "0.0 5e-05 0.0001 0.00015",
        "9.0e-01 9.5e-01 1.0e+00 1.05e+00",
        "1305031102.175304 1305031102.211214 1305031102.243211 1305031102.275326",
        "1403636579_900000000 1403636579_950000000 1403636580_000000000",
        "1532402927612460 1532402927662460 1532402927762460 1532402927862460",
        "IMG_20231231_235958 IMG_20231231_235959 IMG_20240101_000000",
        "2024-05-01T10-00-59.500000 2024-05-01T10-01-00 2024-05-01T10-01-00.500000",
        "20240501_100059_800 20240501_100059_900 20240501_100100_000",
        "20240501100058 20240501100059 20240501100100",
        "10-00-58 10-00-59 10-01-00",
        "100058 100059 100100",
        "2024-05-01_1058 2024-05-01_1059 2024-05-01_1100",
        "-3 -2 -1",
        "clip_-001 clip_-002 clip_-003",
        "帧-1 帧-2 帧-3",
    ],
)
def test_one_sequence_is_paired_in_temporal_order_without_notes(tmp_path, stems):
    pairs = open_data(write_images(tmp_path, stems.split()))
    assert get_stem_pairs(pairs) == list(pairwise(stems.split()))
    assert pairs.notes == ()


@pytest.mark.parametrize(
    "runs",
    [
        format_names("frame_{:04d}", (0, 1, 2), (4, 5)),
        format_names("{}", (7, 8, 9), (11, 12)),
        format_names("{:03d}", (0, 5, 10), (20, 25)),
        format_names("{:03d}", (0, 1), (3,), (5,), (7, 8)),
        format_names("1305031102.{}", (175304, 211214, 243211), (311267, 343233)),
        format_names("1403636579{}555584", (763, 813, 863), (963,)),
        [["1_1700000000100", "2_1700000000200"], ["3_1700000000400", "4_1700000000500"]],
        format_names("20240501_10{}", ("0058", "0059", "0100"), ("0130", "0131")),
        format_names("ulm_{}_leftImg8bit", ("000001_000018", "000001_000019"), ("000002_000020",)),
        format_names("{}", ("000000_10", "000000_11"), ("000001_10",), ("000002_10", "000002_11")),
        *(
            [[template.format(camera=camera, index=index) for index in (1, 2, 3)] for camera in cameras]
            for cameras in (("left", "right"), ("cam0", "cam1"), ("L", "R"), ("scene1", "scene2"))
            for template in ("{camera}_{index:04d}", "{index:04d}_{camera}", "a1_{index}_{camera}_8bit")
        ),
        [[f"15324029276{time}0000_{camera}" for time in (10, 20, 30)] for camera in (1, 2)],
        [
            [f"n015-2018-07-24-11-22-45+0800__CAM_{camera}__1532402927{time}2460" for time in (61, 71, 81)]
            for camera in ("BACK", "FRONT")
        ],
        [[f"{video}-000000{n}" for n in (1, 2)] for video in ("b1c66a42-6f7d68ca", "b1c81e03-3df1764e")],
        [["01_prev", "01_next"], ["02_prev", "02_next"]],
        [["01_a", "02_a"], ["01_b", "02_b"]],
        [["bear_00000", "bear_00001"], ["traffic_flow_00002", "traffic_flow_00003"]],
    ],
    ids=lambda runs: runs[-1][0],
)
def test_no_pair_spans_a_gap_scene_or_camera(tmp_path, runs):
    pairs = open_data(write_images(tmp_path, [stem for run in runs for stem in run]))
    assert get_stem_pairs(pairs) == [pair for run in runs for pair in pairwise(run)]
    assert pairs.notes


@pytest.mark.parametrize(
    "stems",
    [
        "left right",
        "0001_left 0001_right",
        "0001_cam0 0001_cam1",
        "scene1_cam0 scene1_cam1 scene2_cam0 scene2_cam1",
        "000000_10 000001_10 000002_10",
        "ulm_000000_000019_leftImg8bit ulm_000001_000019_leftImg8bit",
        "ulm_000000_000294_leftImg8bit ulm_000000_000576_leftImg8bit",
        "bear_00000 camel_00000",
        "b1c66a42-6f7d68ca b1c81faa-3df17267",
        "frame_1 frame_1_mask",
    ],
)
def test_single_frames_of_scenes_or_cameras_give_no_pair(tmp_path, stems):
    with pytest.raises(InputError, match="no pair of frames"):
        open_data(write_images(tmp_path, stems.split()))


@pytest.mark.parametrize("template", ["{time:03d}_{view}", "{view:03d}_{time}"])
def test_content_decides_which_unlabeled_number_is_the_time(tmp_path, template):
    for view in 0, 1:
        image = np.random.default_rng(view).integers(0, 200, (16, 16, 3), np.uint8)
        for time in 0, 1, 2:
            save_image(tmp_path / f"{template.format(time=time, view=view)}.png", image + time)
    runs = [[template.format(time=time, view=view) for time in (0, 1, 2)] for view in (0, 1)]
    assert get_stem_pairs(open_data(tmp_path)) == [pair for run in runs for pair in pairwise(run)]


def test_broken_links_are_missing_frames_and_not_a_stride(tmp_path):
    write_images(tmp_path, ["0", "2", "4", "5"])
    for name in "1.png", "3.png":
        (tmp_path / name).symlink_to("absent.png")
    pairs = open_data(tmp_path)
    assert get_stem_pairs(pairs) == [("4", "5")]
    assert pairs.notes[-1] == "2 link(s) are broken and are excluded: 1.png, 3.png."


@pytest.mark.parametrize(
    "template", ["frame_{}_mask", "depth_{}", "frame_{}.disp", "{}-occ_01", "flow_{}", "frame_{}_gtFine"]
)
def test_annotations_are_excluded_by_name(tmp_path, template):
    write_images(tmp_path, [name.format(n) for n in (1, 2, 3) for name in ("frame_{}", template)])
    pairs = open_data(tmp_path)
    assert get_stem_pairs(pairs) == [("frame_1", "frame_2"), ("frame_2", "frame_3")]
    (note,) = pairs.notes
    assert note.startswith("3 image(s)")
    assert template.format(1) in note


def test_annotations_are_excluded_by_content(tmp_path):
    write_images(tmp_path, ["1", "2"])
    for number in 1, 2:
        save_image(tmp_path / f"{number}_m.png", np.eye(16, dtype=np.uint8)[..., None].repeat(3, 2) * 255)
        write_flow(tmp_path / f"{number}_uv.png", torch.arange(512.0).view(2, 16, 16))
    pairs = open_data(tmp_path)
    assert get_stem_pairs(pairs) == [("1", "2")]
    assert "1_m.png, 1_uv.png, 2_m.png, 2_uv.png" in pairs.notes[0]


def test_annotations_without_frames_are_reported(tmp_path):
    (note,) = open_data(write_images(tmp_path, ["1_depth", "2_depth"])).notes
    assert "named like annotations: 1_depth" in note


def test_directories_of_annotations_are_skipped(tmp_path):
    for name in "rgb", "depth":
        write_images(tmp_path / name, ["1", "2"])
    pairs = open_data(tmp_path)
    assert pairs.items[0].first == tmp_path / "rgb/1.png"
    assert pairs.notes == ("1 directory(ies) of annotations are excluded: depth.",)


@pytest.mark.parametrize(
    "name",
    [
        "clip/1.flo",
        "clip/1.pfm",
        "clip/flow_1.npy",
        "clip/1_flow.png",
        "clip/uv/1.flo",
        "flow/1.png",
        "gt/1.npy",
    ],
)
def test_unused_ground_truth_is_named_if_it_is_needed(tmp_path, name):
    directory = write_images(tmp_path / "clip", ["1", "2"])
    write_flow(tmp_path / name, torch.zeros(2, 16, 16))
    for path in tmp_path, directory:
        assert open_data(path).notes[-1].startswith("1 flow file(s)")
        assert name.removeprefix("clip/") in open_data(path).notes[-1]
    assert not any("ground truth" in note for note in open_data(directory, None).notes)


def test_unrelated_flow_files_and_visualizations_are_not_named(tmp_path):
    directory = write_images(tmp_path / "clip", ["1", "2"])
    write_images(tmp_path / "flows", ["1"])
    for name in "other_clip/1.flo", "flow/other_clip/1.flo", "gt/77.flo", "out.flo":
        write_flow(tmp_path / name, torch.zeros(2, 16, 16))
    assert open_data(directory).notes == ()


def test_unrelated_unreadable_subdirectory_is_named(tmp_path, monkeypatch):
    (write_images(tmp_path, ["1", "2"]) / "private").mkdir()
    # File modes do not restrict the superuser.
    monkeypatch.setattr("os.access", lambda path, _: path.name != "private")
    pairs = open_data(tmp_path)
    assert len(pairs) == 1
    assert pairs.notes == ("1 subdirectory(ies) cannot be read and are excluded: private.",)
