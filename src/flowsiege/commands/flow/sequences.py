"""`flowsiege flow` on a directory or a video: one file per pair, or one color-coded video."""

import shutil
from collections.abc import Generator
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.devices import keep_freed_memory
from flowsiege._utils.progress import log_message, track_progress
from flowsiege.commands.flow import log_diagnostics
from flowsiege.config.evaluation import FlowConfig
from flowsiege.datasets.discovery import open_data
from flowsiege.datasets.layouts.listing import format_names
from flowsiege.datasets.pairs import FilePairs, Pairs
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.datasets.videos import VideoPairs
from flowsiege.diagnostics.models import check_models, compute_checked_flow, require_finite_flow
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.color import compute_color_scale, render_flow
from flowsiege.io.flows import FORMATS, encode_flow
from flowsiege.io.images import IMAGE_SUFFIXES, encode_image
from flowsiege.io.outputs import OutputWriter, is_recorded_output, normalize_name
from flowsiege.io.videos import VIDEO_SUFFIXES, WRITTEN_SUFFIXES, Video, write_video
from flowsiege.runs.cache_key import find_difference
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.identity.setup import identify_setup
from flowsiege.runs.locking import lock_directory
from flowsiege.structures.batch import Batch

SCALE_SAMPLES = 8
SEGMENT_PAIRS = 250  # of a video; an interruption loses at most these
DEFAULT_FRAME_RATE = Fraction(10)  # frames per second, as KITTI's


@torch.no_grad()
def write_sequence_flow(config: FlowConfig, setup: EvaluationSetup, source: Path) -> Path:
    """Write the flow of every pair, and return `config.out`. The same call resumes after an interruption.

    Args:
        config: The options.
        setup: What `config` names.
        source: A dataset's root, a directory of frames or a video.
    """
    pairs = open_data(source)
    dataset = TransformedDataset(
        pairs.select_pairs(slice(config.limit)), config.crop_size, config.resize_size
    )
    input_files = _list_input_files(pairs)
    out = _require_output_path(config, pairs, input_files)
    writes_video = out.suffix.lower() in WRITTEN_SUFFIXES
    files = [out] if writes_video else _assign_files(_list_pair_ids(dataset.pairs), out, config.format)
    writer = OutputWriter(overwrite=config.overwrite, inputs=[*input_files, config.weights])
    writer.check_paths(files)
    first_pair = dataset.read(0).to(setup.device)
    check_models(setup, first_pair, quiet=False)
    model = setup.targets[0].model
    log_diagnostics(model)
    for note in pairs.notes:
        log_message(f"Warning: {note}", quiet=False)
    keep_freed_memory()

    def estimate_flow(pair: Batch) -> Tensor:
        return require_finite_flow(compute_checked_flow(model, pair.to(setup.device)), model, pair)[0].cpu()

    scale = config.scale
    sampled_flows: dict[int, Tensor] = {}  # those that the color scale is computed from, by pair index
    frame_rate = pairs.videos[0].rate if isinstance(pairs, VideoPairs) else DEFAULT_FRAME_RATE
    work_directory = RunDirectory(
        out.with_name(f".{out.name}.unfinished") if writes_video else out / ".flowsiege.unfinished"
    )
    settings = config.model_dump(mode="json", exclude={"quiet", "device", "overwrite"})
    cache_key = {"settings": settings, "data": dataset.pairs.compute_fingerprint()}
    cache_key |= identify_setup(setup, first_pair)

    def iterate_flows(start: int) -> Generator[Tensor]:
        with track_progress("Estimating flow", len(dataset), start, quiet=config.quiet) as advance:
            for index, pair in enumerate(dataset.stream_pairs(start), start):
                yield sampled_flows.pop(index) if index in sampled_flows else estimate_flow(pair)
                advance()

    pairs_per_file = SEGMENT_PAIRS if writes_video else 1
    segments = [
        work_directory.path / f"{start}{out.suffix}" for start in range(0, len(dataset), SEGMENT_PAIRS)
    ]
    with lock_directory(work_directory.path):
        saved_count = _restore_file_count(work_directory, cache_key)
        if writes_video:
            file_count = len(list(takewhile(Path.exists, segments[:saved_count])))
        else:
            file_count = len(list(takewhile(is_recorded_output, files[:saved_count])))
        if not file_count:
            work_directory.drop_checkpoints()  # another command's, whose files are about to be replaced
        if not scale and (writes_video or config.format == "colour"):
            indices = np.unique(np.linspace(0, len(dataset) - 1, SCALE_SAMPLES, dtype=int)).tolist()
            sampled_flows = {index: estimate_flow(dataset.read(index)) for index in indices}
            scale = compute_color_scale(*sampled_flows.values())
        with closing(iterate_flows(file_count * pairs_per_file)) as flows:
            while file_count * pairs_per_file < len(dataset):
                if writes_video:
                    images = (render_flow(flow, scale) for flow in islice(flows, SEGMENT_PAIRS))
                    write_video(segments[file_count], images, frame_rate)
                elif config.format == "colour":
                    writer.write_files({files[file_count]: encode_image(render_flow(next(flows), scale))})
                else:
                    writer.write_files({files[file_count]: encode_flow(next(flows), files[file_count])})
                file_count += 1
                get_checkpoint = partial(dict[str, Any], identity=cache_key, file_count=file_count)
                work_directory.save_checkpoint("flow", get_checkpoint, now=writes_video)
        if writes_video:
            writer.move_file(_join_segments(segments, frame_rate), out)
    shutil.rmtree(work_directory.path)
    return out


def _restore_file_count(work_directory: RunDirectory, cache_key: dict[str, Any]) -> int:
    """Return how many files or video segments this same command wrote before it was interrupted."""
    stored = work_directory.load_checkpoint("flow")
    if not stored or find_difference(stored["identity"], cache_key):
        return 0
    return int(stored["file_count"])


def _list_pair_ids(pairs: Pairs) -> list[str]:
    """Return the pairs' ids, without decoding frames where the ids are known."""
    if isinstance(pairs, FilePairs):
        return [pair.id for pair in pairs.items]
    if isinstance(pairs, VideoPairs):
        return [
            f"{video.path.name}/{frame:06d}" for video, frame in map(pairs.locate_pair, range(len(pairs)))
        ]
    return [pairs.read(index).ids[0] for index in range(len(pairs))]


def _assign_files(pair_ids: list[str], directory: Path, file_format: str) -> list[Path]:
    """Return a distinct path for each pair id, also on a case-insensitive file system."""
    suffix = "png" if file_format == "colour" else file_format
    files: list[Path] = []
    renamed: list[str] = []
    used_stems: set[str] = set()
    for pair_id in pair_ids:
        stem = base_stem = pair_id.replace("/", "_")
        occurrence = 1
        while normalize_name(stem) in used_stems:
            occurrence += 1
            stem = f"{base_stem}~{occurrence}"
        used_stems.add(normalize_name(stem))
        files.append(directory / f"{stem}.{suffix}")
        if occurrence > 1:
            renamed.append(f"{pair_id} is written as {files[-1].name}")
    if renamed:
        log_message(
            f"Warning: several pair ids give the same file name, so {format_names(renamed)}.", quiet=False
        )
    return files


def _join_segments(segments: list[Path], frame_rate: Fraction) -> Path:
    """Return a video file that holds the frames of all segments."""
    if len(segments) == 1:
        return segments[0]
    joined = segments[0].with_stem("joined")
    frames = (video.read_frame(index) for video in map(Video, segments) for index in range(len(video)))
    write_video(joined, frames, frame_rate)
    return joined


def _list_input_files(pairs: Pairs) -> set[Path]:
    if isinstance(pairs, FilePairs):
        return {file for pair in pairs.items for file in pair.files}
    return {video.path for video in pairs.videos} if isinstance(pairs, VideoPairs) else set()


def _require_output_path(config: FlowConfig, pairs: Pairs, input_files: set[Path]) -> Path:
    out = config.out
    unsupported_suffixes = {*FORMATS, *IMAGE_SUFFIXES, *VIDEO_SUFFIXES} - {*WRITTEN_SUFFIXES}
    if not out or out.suffix.lower() in unsupported_suffixes:
        raise InputError(f"Many pairs need a directory as --out, or a video: {', '.join(WRITTEN_SUFFIXES)}.")
    inputs = {file.parent for file in input_files} if isinstance(pairs, FilePairs) else input_files
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise InputError(f"{out} holds the input, which would be lost. Give another --out.")
    return out
