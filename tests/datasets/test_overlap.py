"""Overlap between training and evaluated frames, and the fingerprints of datasets."""

import hashlib
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from helpers import TinyNet, get_shared_path, save_image, write_kitti_directory
from PIL import Image

import flowsiege
from flowsiege import InputError, open_data
from flowsiege.datasets import identification, signatures, splits
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.diagnostics.overlap import check_training_overlap
from flowsiege.io import memo
from flowsiege.io.patches import encode_patch, encode_patch_file
from flowsiege.io.training_records import attach_training_record, get_training_record

PATCH_SETTINGS = {"size": 16, "steps": 2, "placements": 1, "quiet": True}


def create_frames(frame_count, seed=0):
    """Return (96,128,3) uint8 frames of a texture that moves 2 px per frame."""
    noise = np.random.default_rng(seed).uniform(40, 200, (12, 40, 3))
    texture = cv2.resize(noise, (320, 96)).astype(np.uint8)
    return [texture[:, 2 * index : 2 * index + 128].copy() for index in range(frame_count)]


def create_static_frames(frame_count):
    """Return frames of one scene that differ by sensor noise only."""
    noise = np.random.default_rng(0).normal(0, 2, (frame_count, 96, 128, 3))
    return list((create_frames(1)[0] + noise).round().astype(np.uint8))


def convert_to_gray(frame):
    return np.array(Image.fromarray(frame).convert("L"))[..., None]


def write_frames(directory, frames, suffix=".png"):
    for index, frame in enumerate(frames):
        save_image(Path(directory, f"{index:03d}{suffix}"), frame)
    return Path(directory)


def write_video(path, frames, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return Path(path)


def get_first_frame_indices(pairs):
    return [int(pairs.read(index).ids[0][-3:]) for index in range(len(pairs))]


def create_sampler(pairs):
    return RandomCropSampler(TransformedDataset(pairs), (64, 64))


def find_overlap_codes(pairs, record):
    diagnostics = check_training_overlap(TransformedDataset(pairs), {"patch": record}, quiet=True)
    return [(diagnostic.code, diagnostic.severity) for diagnostic in diagnostics]


def find_overlap_warnings(result):
    return [warning for warning in result.warnings if "pairs, or on one of their frames" in warning]


WRITERS = {
    "png": write_frames,
    "jpeg": lambda name, frames: write_frames(name, frames, ".jpg"),
    "16-bit": lambda name, frames: write_frames(name, [frame.astype(np.uint16) * 257 for frame in frames]),
    "gray": lambda name, frames: write_frames(name, map(convert_to_gray, frames)),
    "resized": lambda name, frames: write_frames(name, [cv2.resize(frame, (90, 50)) for frame in frames]),
    "mp4": lambda name, frames: write_video(f"{name}.mp4", frames),
    "mkv": lambda name, frames: write_video(f"{name}.mkv", frames, crf="18"),
}


@pytest.mark.parametrize("training_format", WRITERS)
@pytest.mark.parametrize("evaluated_format", ["png", "mp4"])
def test_exactly_the_pairs_with_an_evaluated_frame_are_excluded(training_format, evaluated_format):
    frames = create_frames(12)
    evaluated = open_data(WRITERS[evaluated_format]("evaluated", frames[4:8]))
    training = splits.exclude_overlap(open_data(WRITERS[training_format]("training", frames)), evaluated)
    assert get_first_frame_indices(training) == [0, 1, 2, 8, 9, 10]
    assert training.notes[-1].startswith("5 training pair(s)")


@pytest.mark.parametrize("data_format", ["png", "mp4"])
@pytest.mark.parametrize("create", [create_frames, create_static_frames])
def test_split_keeps_distinct_frames(create, data_format):
    frames = create(13)
    path = write_frames("data", frames) if data_format == "png" else write_video("data.mp4", frames, crf="10")
    training, evaluated = splits.split_dataset(open_data(path), None)
    assert (get_first_frame_indices(training), training.notes) == ([7, 8, 9, 10, 11], ())
    assert find_overlap_codes(evaluated, create_sampler(training).build_training_record()) == []


def test_split_and_hold_out_exclude_repeated_frames():
    frames = create_frames(11)
    repeated = [cv2.imdecode(cv2.imencode(".jpg", frame)[1], cv2.IMREAD_COLOR) for frame in frames[:2]]
    pairs = open_data(write_frames("data", frames[:9] + repeated))
    training, _ = splits.split_dataset(pairs, None)
    assert get_first_frame_indices(training) == [6, 7]
    assert training.notes[-1].startswith("2 training pair(s)")
    assert get_first_frame_indices(splits.hold_out_validation(pairs)[0]) == [3, 4, 5, 6, 7]


def test_resaved_static_frames_are_excluded_and_reported_as_similar():
    frames = create_static_frames(4)
    originals, copies = open_data(write_frames("png", frames)), open_data(write_frames("jpg", frames, ".jpg"))
    assert len(splits.exclude_overlap(copies, originals)) == 0
    record = create_sampler(copies).build_training_record()
    assert find_overlap_codes(originals, record) == [("training-similarity", "warning")]


def test_black_frames_of_unrelated_videos_are_no_overlap():
    black = np.zeros((96, 128, 3), np.uint8)
    first, second = (open_data(write_video(f"{n}.mp4", [black, *create_frames(3, n)])) for n in (0, 1))
    assert len(splits.exclude_overlap(first, second)) == 3


def test_real_static_camera_video_remains_trainable():
    pairs = open_data(get_shared_path("data/video/bottle-detection.mp4")).select_pairs(slice(0, 80))
    training, _ = splits.split_dataset(pairs, None)
    assert len(training) == 39


@pytest.fixture
def decoded_paths(monkeypatch):
    paths, read_image = [], identification.read_image
    monkeypatch.setattr(identification, "read_image", lambda path: paths.append(path) or read_image(path))
    return paths


def test_large_training_set_is_checked_when_drawn(monkeypatch, decoded_paths):
    monkeypatch.setattr(splits, "MAX_DECODED_PAIRS", 0)
    monkeypatch.setattr(splits, "PROBE_COUNT", 2)
    frames = create_frames(13)
    evaluated = open_data(write_frames("evaluated", frames[3:5], ".jpg"))
    training = splits.exclude_overlap(open_data(write_frames("training", frames)), evaluated)
    assert (len(training), len(set(decoded_paths))) == (12, 6)
    sampler = create_sampler(training)
    drawn = {int(sampler.sample_pair(number).ids[0]) for number in range(80)}
    assert drawn == set(range(12)) - {2, 3, 4}
    assert sampler.draws.excluded_ids == {"002", "003", "004"}
    record = sampler.build_training_record()
    assert find_overlap_codes(evaluated, record) == []
    assert find_overlap_codes(training, record) == [("training-overlap", "error")]
    resumed = create_sampler(training)
    resumed.draws.load_state_dict(sampler.draws.state_dict())
    assert resumed.build_training_record() == record


def test_large_training_set_with_much_overlap_is_filtered_in_advance(monkeypatch):
    monkeypatch.setattr(splits, "MAX_DECODED_PAIRS", 0)
    monkeypatch.setattr(splits, "MAX_DECODED_RATIO", 0)
    frames = create_frames(9)
    evaluated = open_data(write_frames("evaluated", frames[:7], ".jpg"))
    training = splits.exclude_overlap(open_data(write_frames("training", frames)), evaluated)
    assert get_first_frame_indices(training) == [7]


def test_signatures_come_from_the_size_check_and_persist(decoded_paths):
    pairs = open_data(write_frames("data", create_frames(3)))
    TransformedDataset(pairs, crop=(32, 32)).read_sizes(quiet=True)
    memo._load_memo.cache_clear()
    assert len(identification.PairIdentifier(pairs).collect_signatures()) == 4
    assert decoded_paths == []


def test_frames_beyond_the_thumbnail_limit_are_recognized_by_digest(monkeypatch):
    monkeypatch.setattr(signatures, "MAX_RECORDED_THUMBNAILS", 0)
    frames = create_frames(3)
    record = create_sampler(open_data(write_frames("png", frames))).build_training_record()
    copies = open_data(write_frames("bmp", frames, ".bmp"))
    assert find_overlap_codes(copies, record) == [("training-overlap", "error")]


def test_weights_that_list_ids_and_file_sizes_are_recognized():
    pairs = open_data(write_kitti_directory(Path("kitti")))
    size = Path("kitti/training/image_2/000001_10.png").stat().st_size
    record = frozenset([hashlib.sha256(f"('000001', {size})".encode()).hexdigest()[:12]])
    (diagnostic,) = check_training_overlap(TransformedDataset(pairs), {"network": record}, quiet=True)
    assert "trained on 1 of the 3" in diagnostic.message


def test_renamed_patch_file_reports_reencoded_training_pairs():
    frames = create_frames(7)
    flowsiege.patch(TinyNet(), data=write_frames("data", frames), out="trained", **PATCH_SETTINGS)
    shutil.copy("trained/patches/patch.png", "renamed.png")
    settings = {"data": write_video("clip.mp4", frames), "placements": 1, "quiet": True}
    result = flowsiege.evaluate(TinyNet(), patch="renamed.png", out="first", **settings)
    assert "patch was trained on 3 of the 6" in find_overlap_warnings(result)[0]
    patch = flowsiege.read_patch("first/patches/patch.png")
    assert find_overlap_warnings(flowsiege.evaluate(TinyNet(), patch=patch, **settings))
    assert not find_overlap_warnings(flowsiege.evaluate(TinyNet(), patch=patch, limit=3, **settings))
    pixels_only = flowsiege.evaluate(TinyNet(), patch=patch.clone(), **settings)
    assert pixels_only.provenance["patch_sha256"] == result.provenance["patch_sha256"]


def test_patch_file_with_record_is_a_valid_png_and_damage_is_reported():
    patch = attach_training_record(torch.ones(4, 8, 8), frozenset({"a", "b"}))
    Path("patch.png").write_bytes(encode_patch_file(patch))
    assert np.array(Image.open("patch.png")).tolist() == np.full((8, 8, 4), 255).tolist()
    loaded = flowsiege.read_patch("patch.png")
    assert (get_training_record(loaded), encode_patch(loaded)) == ({"a", "b"}, encode_patch(patch))
    Path("patch.png").write_bytes(encode_patch_file(patch)[:-20])
    with pytest.raises(InputError, match=r"patch\.png"):
        flowsiege.read_patch("patch.png")


def test_saved_perturbation_reports_its_training_pairs():
    settings = {"data": write_frames("data", create_frames(7)), "crop": "64x64", "quiet": True}
    trained = flowsiege.perturb(TinyNet(), attack="universal", steps=1, epsilon=0.01, **settings)
    shutil.copy(trained.folder / trained.summary["perturbation"], "renamed.npy")
    assert np.load("renamed.npy").shape == (2, 3, 64, 64)
    result = flowsiege.perturb(TinyNet(), attack="universal", perturbation="renamed.npy", **settings)
    assert "perturbation was trained on 3 of the 6" in find_overlap_warnings(result)[0]


@pytest.mark.parametrize("file", ["kitti/training/flow_occ/000002_10.png", "clip.mp4"])
def test_fingerprint_depends_on_the_last_byte_but_not_on_the_directory(file):
    write_kitti_directory(Path("original/kitti"))
    write_video("original/clip.mp4", create_frames(3))
    with Path("original", file).open("ab") as output:
        output.write(bytes(2**20 + 1))
    shutil.copytree("original", "moved")
    original, moved = (open_data(Path(root, Path(file).parts[0])) for root in ("original", "moved"))
    assert (
        original.compute_fingerprint()
        == moved.compute_fingerprint()
        != moved.select_pairs(slice(1)).compute_fingerprint()
    )
    Path("moved", file).write_bytes(Path("moved", file).read_bytes()[:-1] + b"\1")
    assert original.compute_fingerprint() != moved.compute_fingerprint()
