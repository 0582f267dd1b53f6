"""The benchmarks' layouts, each written as its makers describe it."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import create_scene, save_image, write_frame_directory

from flowsiege import InputError, open_data, write_flow
from flowsiege.commands.shared.data import open_training_and_evaluation_sets
from flowsiege.commands.train.data import open_training_sets
from flowsiege.commands.train.stages import resolve_stages
from flowsiege.config.attacks import PatchConfig
from flowsiege.config.training import TrainConfig

SIZE = (32, 48)
# kind: frames and ground truth by number, the numbers, the directories that must give the same pairs
LAYOUTS = {
    "Sintel final": (
        "training/final/cave/frame_{:04d}.png",
        "training/flow/cave/frame_{:04d}.flo",
        (1, 2, 3),
        ["training", "training/final", "training/final/cave"],
    ),
    "FlyingThings3D": (
        "frames_cleanpass/TEST/A/0007/left/{:04d}.png",
        "optical_flow/TEST/A/0007/into_future/left/OpticalFlowIntoFuture_{:04d}_L.pfm",
        (8, 9, 10),
        ["frames_cleanpass", "frames_cleanpass/TEST", "frames_cleanpass/TEST/A/0007"],
    ),
    "Middlebury": (
        "other-data/Venus/frame{}.png",
        "other-gt-flow/Venus/flow{}.flo",
        (10, 11),
        ["other-data", "other-data/Venus"],
    ),
    "HD1K": (
        "hd1k_input/image_2/000003_{:04d}.png",
        "hd1k_flow_gt/flow_occ/000003_{:04d}.png",
        (9, 10, 11),
        ["hd1k_input", "hd1k_input/image_2"],
    ),
    "Spring": (
        "train/0002/frame_left/frame_left_{:04d}.png",
        "train/0002/flow_FW_left/flow_FW_left_{:04d}.flo5",
        (1, 2, 3),
        ["train", "train/0002"],
    ),
    "KITTI 2015": (
        "training/image_2/000000_{}.png",
        "training/flow_occ/000000_{}.png",
        (10, 11),
        ["training/image_2"],
    ),
}


def write_layout(root, kind):
    frame, truth, numbers, _ = LAYOUTS[kind]
    for number in numbers:
        save_image(root / frame.format(number), create_scene(number, SIZE)[0])
    for number in numbers[:-1]:
        factor = 2 if kind == "Spring" else 1
        write_flow(root / truth.format(number), torch.full((2, factor * SIZE[0], factor * SIZE[1]), number))
    return root


@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_entry_directory_gives_each_frame_its_own_ground_truth(tmp_path, kind):
    root, (_, _, numbers, inside) = write_layout(tmp_path / "unzipped/set", kind), LAYOUTS[kind]
    for directory in root, root.parent, *(root / part for part in inside):
        pairs = open_data(directory)
        assert (pairs.name, pairs.notes) == (kind, ())
        truths = [pairs.read(index).truth for index in range(len(pairs))]
        assert [truth.unique().item() for truth in truths] == list(numbers[:-1])
        assert truths[0].shape == (1, 2, *SIZE)


def test_hd1k_is_paired_only_within_a_sequence(tmp_path):
    write_frame_directory(
        tmp_path / "hd1k_input/image_2", [f"00000{s}_000{n}.png" for s in "01" for n in "01"]
    )
    assert [pair.id for pair in open_data(tmp_path).items] == ["000000_0000", "000001_0000"]


def test_of_two_passes_the_clean_one_is_used_and_the_other_named(tmp_path):
    write_frame_directory(
        write_layout(tmp_path, "Sintel final") / "training/clean/cave", [f"frame_000{n}.png" for n in "123"]
    )
    assert open_data(tmp_path).name == "Sintel clean"
    assert str(tmp_path / "training/final") in open_data(tmp_path).notes[0]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_chairs_are_evaluated_on_the_validation_part(tmp_path, encoding):
    write_frame_directory(tmp_path / "data", [f"0000{n}_img{k}.ppm" for n in "123" for k in "12"])
    assert len(open_data(tmp_path)) == 3
    Path("FlyingChairs_train_val.txt").write_text("1\r\n2\r\n1\r\n", encoding)
    assert [pair.id for pair in open_data(tmp_path).items] == ["00002"]
    assert [pair.id for pair in open_data(tmp_path, None).items] == ["00001", "00003"]
    Path("FlyingChairs_train_val.txt").write_text("")
    with pytest.raises(InputError, match="names no pair"):
        open_data(tmp_path)


def test_prepared_raw_drives_are_not_paired_across_gaps(tmp_path):
    drive = write_frame_directory(
        tmp_path / "2011_09_26_drive_0001_sync_02", [f"{n:010d}.jpg" for n in (0, 4, 5)]
    )
    (drive / "cam.txt").write_text("1,0,0")
    pairs = open_data(tmp_path)
    assert [pair.id for pair in pairs.items] == [f"{drive.name}/0000000004"]
    assert f"1 pair(s) lack a frame and are excluded: {drive.name}/0000000000" in pairs.notes[0]


def test_a_chairs_root_as_both_kinds_of_data_keeps_the_published_split(tmp_path):
    write_frame_directory(tmp_path / "data", [f"0000{n}_img{k}.ppm" for n in "1234" for k in "12"])
    Path("FlyingChairs_train_val.txt").write_text("1\n2\n1\n2\n")
    parts = open_training_and_evaluation_sets(PatchConfig(data=tmp_path, train_data=tmp_path), None)
    assert [[pair.id[-1] for pair in part.pairs.items] for part in parts] == [["1", "3"], ["2", "4"]]


def test_pairs_whose_ground_truth_is_there_without_their_frames_are_named():
    write_frame_directory(Path("training/clean/alley"), [f"frame_000{n}.png" for n in (2, 3, 5)])
    for number in range(1, 6):
        write_flow(f"training/flow/alley/frame_000{number}.flo", torch.zeros(2, 64, 96))
    pairs = open_data(Path())
    assert (len(pairs), "4 pair(s) lack a frame" in pairs.notes[0]) == (1, True)


@pytest.mark.parametrize(
    ("kind", "scene_name", "other_name"),
    [
        ("Sintel final", "cave", "market"),
        ("FlyingThings3D", "0007", "0008"),
        ("Middlebury", "Venus", "Urban"),
    ],
)
def test_missing_and_unreadable_scenes_are_named(tmp_path, monkeypatch, kind, scene_name, other_name):
    root = write_layout(tmp_path / "set", kind)
    expected = open_data(root).items
    for path in list(root.rglob(scene_name)):
        shutil.copytree(path, path.with_name(other_name))
    scene_directory = next(path for path in expected[0].first.parents if path.name == scene_name)
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda path, _: path.exists() and path.name != other_name)
        with pytest.raises(InputError, match=f"Cannot read .*{other_name}"):
            open_data(root)
    shutil.rmtree(scene_directory.with_name(other_name))
    pairs = open_data(root)
    assert pairs.items == expected
    assert other_name in pairs.notes[0]
    assert open_data(scene_directory).notes == ()


@pytest.mark.parametrize("kind", ["Sintel final", "FlyingThings3D", "HD1K", "Spring"])
def test_broken_links_and_masks_in_a_dataset_are_excluded(tmp_path, kind):
    first_pair, second_pair = open_data(write_layout(tmp_path, kind)).items
    write_frame_directory(first_pair.first.parent, [f"{path.stem}_mask.png" for path in first_pair.files[:2]])
    second_pair.second.unlink()
    second_pair.second.symlink_to("absent.png")
    pairs = open_data(tmp_path)
    assert pairs.items == [first_pair]
    assert second_pair.id in pairs.notes[0]
    assert f"{first_pair.first.stem}_mask.png" in pairs.notes[1]


@pytest.mark.parametrize(
    ("kind", "old_name"),
    [
        ("Sintel final", "training/final"),
        ("FlyingThings3D", "frames_cleanpass"),
        ("Middlebury", "other-data"),
        ("HD1K", "hd1k_input"),
        ("KITTI 2015", "training/image_2"),
    ],
)
def test_ground_truth_of_a_renamed_layout_is_named(tmp_path, kind, old_name):
    pair = open_data(write_layout(tmp_path, kind)).items[0]
    renamed = (tmp_path / old_name).rename((tmp_path / old_name).with_name("renamed"))
    (note,) = open_data(renamed / pair.first.parent.relative_to(tmp_path / old_name)).notes
    assert str(pair.truth) in note


def test_unrectified_drives_are_used_only_alone(tmp_path):
    names = ["0000000000.png", "0000000001.png"]
    write_frame_directory(tmp_path / "2011_09_26_drive_0001_extract/image_02/data", names)
    assert (len(open_data(tmp_path)), open_data(tmp_path).notes) == (1, ())
    write_frame_directory(tmp_path / "2011_09_26_drive_0001_sync/image_02/data", names)
    pairs = open_data(tmp_path)
    assert [pair.id for pair in pairs.items] == ["2011_09_26_drive_0001_sync/image_02/0000000000"]
    assert "2011_09_26_drive_0001_extract" in pairs.notes[0]


def test_chairs_sdhom_pairs_t0_with_t1(tmp_path):
    for name in "t0", "t1":
        write_frame_directory(tmp_path / "train" / name, ["00000.png", "00001.png"])
    write_flow(tmp_path / "train/flow/00000.pfm", torch.zeros(2, *SIZE))
    for path in tmp_path, tmp_path / "train/t0":
        pairs = open_data(path)
        assert [pair.second for pair in pairs.items] == [tmp_path / f"train/t1/0000{n}.png" for n in "01"]
        assert "00000.pfm" in pairs.notes[0]


def test_only_supervised_training_reads_into_past(tmp_path):
    root = write_layout(tmp_path / "things", "FlyingThings3D")
    for number in 8, 9, 10:
        path = root / f"optical_flow/TEST/A/0007/into_past/left/OpticalFlowIntoPast_{number:04d}_L.pfm"
        write_flow(path, torch.full((2, *SIZE), -number))
    spec = TrainConfig(stages=[f"things:data={root}"])
    (training_set,) = open_training_sets(spec, resolve_stages(spec)).sets.values()
    actual = [
        (int(pair.first.stem), int(pair.second.stem), pair.read().truth.unique().item())
        for pair in training_set.pairs.items
    ]
    assert actual == [(8, 9, 8), (9, 10, 9), (9, 8, -9), (10, 9, -10)]
    assert len(open_data(root)) == len(open_data(root, None)) == 2
