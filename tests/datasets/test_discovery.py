import shutil

import pytest
from helpers import create_scene, save_image, write_frame_directory, write_kitti_directory

from flowsiege import InputError, open_data
from flowsiege.datasets import splits


def get_stem_pairs(pairs):
    return [(pair.first.stem, pair.second.stem) for pair in pairs.items]


def test_natural_order_without_system_files(tmp_path):
    directory = write_frame_directory(
        tmp_path / "mes vidéos 東京", ["frame10.png", "frame2.PNG", "frame1.jpg"]
    )
    for file_name in ".DS_Store", "._frame1.png", "Thumbs.db", "notes.txt":
        (directory / file_name).write_text("unrelated")
    assert get_stem_pairs(open_data(directory)) == [("frame1", "frame2"), ("frame2", "frame10")]


def test_frames_are_not_paired_across_sequences(tmp_path):
    write_frame_directory(tmp_path, ["000000_10.png", "000000_11.png", "000001_10.png", "000001_11.png"])
    assert get_stem_pairs(open_data(tmp_path)) == [("000000_10", "000000_11"), ("000001_10", "000001_11")]


def test_frames_with_unrelated_names_are_one_sequence(tmp_path):
    assert get_stem_pairs(open_data(write_frame_directory(tmp_path, ["after.png", "before.png"]))) == [
        ("after", "before")
    ]


@pytest.mark.parametrize("camera", ["image_2", "colored_0", "image_0"])
def test_root_training_and_unzipped_directories_give_the_same_pairs(tmp_path, camera):
    root = write_kitti_directory(tmp_path / "downloads/data_scene_flow", camera=camera)
    shutil.copytree(root / "training" / camera, root / "testing" / camera)
    found = [open_data(path).items for path in (root, root / "training", root.parent)]
    assert found[0] == found[1] == found[2]
    assert [pair.truth.name for pair in found[0]] == ["000000_10.png", "000001_10.png", "000002_10.png"]


def test_what_a_partial_copy_lacks_is_counted_and_named(tmp_path):
    root = write_kitti_directory(tmp_path)
    (root / "training/image_2/000001_11.png").unlink()
    (root / "training/flow_occ/000002_10.png").unlink()
    pairs = open_data(root)
    assert [pair.id for pair in pairs.items] == ["000000", "000002"]
    assert "1 pair(s) lack a frame and are excluded: 000001" in pairs.notes[0]
    assert "1 of 2 pairs have no flow_occ" in pairs.notes[1]
    assert "000002" in pairs.notes[1]


def test_ambiguous_and_empty_directories_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no pair of frames"):
        open_data(tmp_path)
    write_kitti_directory(tmp_path / "a", 1)
    write_kitti_directory(tmp_path / "b", 1)
    with pytest.raises(InputError, match=r"several sets of frames: a \(KITTI 2015\), b"):
        open_data(tmp_path)
    with pytest.raises(InputError, match=r"both 1\.(png|jpg) and 1\."):
        open_data(write_frame_directory(tmp_path / "c", ["1.png", "1.jpg", "2.png"]))


def test_frames_of_different_sizes_give_both(tmp_path):
    save_image(tmp_path / "1.png", create_scene(size=(64, 96))[0])
    save_image(tmp_path / "2.png", create_scene(size=(60, 96))[0])
    with pytest.raises(InputError, match=r"1\.png is 64x96, but .*2\.png is 60x96"):
        open_data(tmp_path).read(0)


def test_raw_drives_that_kitti_2015_was_cut_from_are_excluded_from_training(tmp_path):
    for drive in "0005", "0052":
        directory = tmp_path / f"2011_09_26/2011_09_26_drive_{drive}_sync/image_02/data"
        write_frame_directory(directory, [f"{n:010d}.png" for n in (0, 1, 3, 4)])
    assert len(open_data(tmp_path)) == 4
    training = splits.exclude_kitti2015_drives(open_data(tmp_path))
    assert [pair.id for pair in training.items] == [
        f"2011_09_26_drive_0052_sync/image_02/{n:010d}" for n in (0, 3)
    ]
    assert "2011_09_26_drive_0005" in training.notes[-1]
    with pytest.raises(InputError, match="`keep_overlap`"):
        splits.exclude_kitti2015_drives(open_data(tmp_path / "2011_09_26/2011_09_26_drive_0005_sync"))


@pytest.mark.parametrize("limit", [None, 1, 100])
def test_split_parts_share_no_frame(tmp_path, limit):
    training, evaluated = splits.split_dataset(
        open_data(write_frame_directory(tmp_path, [f"{n}.png" for n in range(9)])), limit
    )
    assert (len(evaluated), len(training)) == ((1, 6) if limit == 1 else (4, 3))
    assert not {*sum(get_stem_pairs(training), ())} & {*sum(get_stem_pairs(evaluated), ())}


def test_copies_of_evaluated_frames_are_not_trained_on(tmp_path):
    evaluated = write_frame_directory(tmp_path / "evaluated", ["1.png", "2.png"])
    training = write_frame_directory(tmp_path / "training", ["5.png", "6.png"])
    shutil.copy(evaluated / "1.png", training / "7.png")
    assert get_stem_pairs(splits.exclude_overlap(open_data(training), open_data(evaluated))) == [("5", "6")]


def test_the_other_cameras_view_of_a_evaluated_instant_is_not_trained_on(tmp_path):
    for camera in "image_02", "image_03":
        write_frame_directory(
            tmp_path / f"2011_09_26_drive_0052_sync/{camera}/data", [f"{n:010d}.png" for n in range(7)]
        )
    training, evaluated = splits.split_dataset(open_data(tmp_path), None)
    assert (len(training), len(evaluated)) == (4, 6)
    assert not {*sum(get_stem_pairs(training), ())} & {*sum(get_stem_pairs(evaluated), ())}


def test_an_unreadable_directory_is_named_unless_it_is_a_system_directory(tmp_path, monkeypatch):
    root = write_kitti_directory(tmp_path / "disk/kitti").parent
    # By a mock, since no mode locks out the superuser.
    monkeypatch.setattr("os.access", lambda path, _: path.name not in ("lost+found", "alley_2"))
    (root / "lost+found").mkdir()
    assert len(open_data(root)) == 3
    (root / "alley_2").mkdir()
    with pytest.raises(InputError, match=r"Cannot read .*alley_2"):
        open_data(root)
