"""The layouts of the other benchmarks. Each takes a directory and returns its pairs, or None.

Sintel       training/{clean,final}/SCENE/frame_0001.png    training/flow/SCENE/frame_0001.flo
Chairs       data/00001_img{1,2}.ppm                        data/00001_flow.flo
ChairsSDHom  train/t{0,1}/00000.png                         not read
Things       frames_cleanpass/TEST/A/0000/left/0006.png     optical_flow/TEST/A/0000/into_future/left/...
Middlebury   other-data/SCENE/frame1{0,1}.png               other-gt-flow/SCENE/flow10.flo
HD1K         hd1k_input/image_2/000000_0010.png             hd1k_flow_gt/flow_occ/000000_0010.png
Spring       train/0001/frame_left/frame_left_0001.png      train/0001/flow_FW_left/flow_FW_left_0001.flo5

A directory inside a set (one pass, one split, one scene) gives just that part, with its ground truth.
"""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from flowsiege._utils.files import read_bytes
from flowsiege.datasets.layouts.annotations import list_frames
from flowsiege.datasets.layouts.listing import (
    Candidate,
    Selection,
    format_names,
    gather_pairs,
    get_natural_key,
    is_present,
    is_readable,
    list_files_by_stem,
    list_scenes,
    list_subdirectories,
    pair_consecutive,
    require_readable,
)
from flowsiege.datasets.pairs import FilePair, FilePairs, Pairs
from flowsiege.errors import InputError

SINTEL_PASSES = ("clean", "final")
THINGS_PASSES = ("frames_cleanpass", "frames_finalpass", "frames_cleanpass_webp", "frames_finalpass_webp")
THINGS_NAME = "FlyingThings3D"
CHAIRS_SPLITS = ("FlyingChairs_train_val.txt", "chairs_split.txt")


def _find_scenes(
    directory: Path, passes: tuple[str, ...], depth: int, flow_name: str | None = None
) -> tuple[Path, list[Path], list[str]]:
    """Return the rendering pass at, above or in `directory`, its scenes `depth` below it, and any note.

    The scenes include missing ones that exist in another pass or in the sibling directory `flow_name`.
    """
    for height, rendering in enumerate([directory, *directory.parents][: depth + 1]):
        if rendering.name in passes:
            siblings = [rendering.parent / name for name in (*passes, flow_name) if name]
            mirrors = [sibling for sibling in siblings if sibling != rendering and is_readable(sibling)]
            scenes = [directory]
            for _ in range(depth - height):
                scenes = [child for scene in scenes for child in _list_children(scene, rendering, mirrors)]
            return rendering, scenes, []
    present = [directory / name for name in passes if (directory / name).is_dir()]
    if not present:
        return directory, [], []
    rendering, scenes, _ = _find_scenes(present[0], passes, depth, flow_name)
    if len(present) == 1:
        return rendering, scenes, []
    note = f"The pass {present[0].name} is used. For another, give its directory, as in {present[1]}."
    return rendering, scenes, [note]


def _list_children(directory: Path, rendering: Path, mirrors: list[Path]) -> list[Path]:
    """Return the subdirectories that `directory` has in `rendering` or in any of `mirrors`."""
    names = {child.name for child in list_scenes(directory)}
    for mirror in mirrors:
        counterpart = mirror / directory.relative_to(rendering)
        if is_readable(counterpart):
            names.update(child.name for child in list_subdirectories(counterpart))
    return [directory / name for name in sorted(names, key=get_natural_key)]


def _gather_scenes(
    name: str, scenes: dict[str, list[Candidate]], notes: list[str], truth: str | None, truth_step: int = 1
) -> FilePairs | None:
    """Make a dataset from the candidates of each scene, and name the scenes that have no frame."""
    candidates = [candidate for scene in scenes.values() for candidate in scene]
    if empty := [scene for scene, entries in scenes.items() if not _has_frames(entries)]:
        notes = [*notes, f"{name}: {len(empty)} scene(s) are missing or have no pair: {format_names(empty)}."]
    pairs = gather_pairs(name, candidates, truth=truth, truth_step=truth_step)
    return pairs and pairs.add_notes(*notes)


def _has_frames(candidates: list[Candidate]) -> bool:
    return any(first or second for _, first, second, _ in candidates)


def open_sintel(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the Sintel pairs of `selection` in `directory`, or None."""
    rendering, scenes, notes = _find_scenes(directory, SINTEL_PASSES, 1, "flow")
    candidates: dict[str, list[Candidate]] = {}
    for scene in scenes:
        frames = {stem: file for stem, file in list_frames(scene).items() if stem.startswith("frame_")}
        flows = list_files_by_stem(rendering.parent / "flow" / scene.name, [".flo"])
        candidates[scene.name] = [
            (f"{scene.name}/{stem}", first, second, flows.get(stem))
            for stem, first, second in pair_consecutive(frames, flows)
        ]
    return _gather_scenes(f"Sintel {rendering.name}", candidates, notes, selection.truth and "flow")


def open_flying_things(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the FlyingThings3D pairs of `selection` in `directory`, or None."""
    rendering, scenes, notes = _find_scenes(directory, THINGS_PASSES, 3, "optical_flow")
    candidates: dict[str, list[Candidate]] = {}
    for scene in scenes:
        name = scene.relative_to(rendering).as_posix()
        flows = list_files_by_stem(rendering.parent / "optical_flow" / name / "into_future/left", [".pfm"])
        candidates[name] = [
            (f"{name}/{stem}", first, second, flows.get(f"OpticalFlowIntoFuture_{stem}_L"))
            for stem, first, second in pair_consecutive(
                list_frames(scene / "left"), [n.split("_")[-2] for n in flows if "_L" in n][:-1]
            )
        ]
    splits = {name.partition("/")[0] for name, entries in candidates.items() if _has_frames(entries)}
    if splits == {"TRAIN", "TEST"}:
        split = "TRAIN" if selection.training else "TEST"
        splits = {split}
        notes.append(f"The split {split} is used. For the other, give its directory.")
    candidates = {name: entries for name, entries in candidates.items() if name.partition("/")[0] in splits}
    return _gather_scenes(THINGS_NAME, candidates, notes, selection.truth and "optical_flow")


def add_backward_pairs(pairs: Pairs) -> Pairs:
    """Append each of FlyingThings3D's `pairs` in reverse with its `into_past` flow, as RAFT's training does.

    No frame is added, so a split stays disjoint. Other datasets are returned unchanged.
    """
    if not isinstance(pairs, FilePairs) or pairs.name != THINGS_NAME:
        return pairs
    backward, missing = [], []
    for pair in pairs.items:
        if not pair.truth:
            continue
        flow = pair.truth.parents[2] / f"into_past/left/OpticalFlowIntoPast_{pair.second.stem}_L.pfm"
        if is_present(flow):
            backward.append(FilePair(f"{pair.id}/into_past", pair.second, pair.first, flow))
        else:
            missing.append(pair.id)
    extended = replace(pairs, items=[*pairs.items, *backward])
    if not missing:
        return extended
    return extended.add_notes(
        f"{THINGS_NAME}: {len(missing)} pair(s) have no into_past flow, and are trained on only forward: "
        f"{format_names(missing)}."
    )


def open_chairs_sdhom(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the ChairsSDHom pairs of `selection` in `directory`, or None. t0 and t1 hold the frames."""
    root = directory.parent if directory.name in ("t0", "t1") else directory
    if not all((root / name).is_dir() for name in ("t0", "t1", "flow")):
        return None
    first, second = list_frames(root / "t0"), list_frames(root / "t1")
    candidates = [(stem, first.get(stem), second.get(stem), None) for stem in first | second]
    return gather_pairs("ChairsSDHom", candidates, truth=None)


def open_flying_chairs(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the FlyingChairs pairs of `selection` in `directory`, or None. A split file applies."""
    data = directory / "data" if (directory / "data").is_dir() else directory
    if not next(data.glob("[0-9][0-9][0-9][0-9][0-9]_img[12].*"), None):
        return None
    frames, flows = list_files_by_stem(data), list_files_by_stem(data, [".flo"])
    numbers = sorted({stem[:5] for stem in (*frames, *flows) if re.fullmatch(r"\d{5}_(img[12]|flow)", stem)})
    notes = []
    files = (parent / name for parent in (data, *data.parents[:2]) for name in CHAIRS_SPLITS)
    if file := next(filter(Path.is_file, files), None):
        labels = re.findall(rb"[12]", read_bytes(file))  # whatever the encoding or the line ends
        if not labels:
            raise InputError(f"{file} names no pair. Download it again, or remove it.")
        label, part = (b"1", "training") if selection.training else (b"2", "validation")
        if chosen := [number for number in numbers if labels[int(number) - 1 : int(number)] == [label]]:
            notes = [f"The {len(chosen)} {part} pair(s) that {file.name} names are used."]
            numbers = chosen
    candidates = [
        (n, frames.get(f"{n}_img1"), frames.get(f"{n}_img2"), flows.get(f"{n}_flow")) for n in numbers
    ]
    pairs = gather_pairs("FlyingChairs", candidates, truth=selection.truth and "flow")
    return pairs and pairs.add_notes(*notes)


def open_middlebury(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the Middlebury pairs of `selection` in `directory`, or None."""
    _, scenes, _ = _find_scenes(directory, ("other-data", "other-data-gray"), 1, "other-gt-flow")
    if not scenes:
        _, scenes, _ = _find_scenes(directory, ("eval-data",), 1)
    candidates = []
    for scene in scenes:
        frames = list_files_by_stem(scene)
        flows = list_files_by_stem(scene.parents[1] / "other-gt-flow" / scene.name, [".flo"])
        candidates.append((scene.name, frames.get("frame10"), frames.get("frame11"), flows.get("flow10")))
    return gather_pairs("Middlebury", candidates, truth=selection.truth and "other-gt-flow")


def open_hd1k(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the HD1K pairs of `selection` in `directory`, or None."""
    inputs, cameras, _ = _find_scenes(directory, ("hd1k_input",), 1)
    if inputs / "image_2" not in cameras:
        return None
    sequences: dict[str, dict[str, Path]] = defaultdict(dict)
    for stem, file in list_frames(inputs / "image_2").items():
        sequences[stem.partition("_")[0]][stem] = file
    flows = list_files_by_stem(inputs.parent / "hd1k_flow_gt/flow_occ")
    for stem in flows:
        sequences.setdefault(stem.partition("_")[0], {})
    candidates = [
        (stem, first, second, flows.get(stem))
        for name, entries in sequences.items()
        for stem, first, second in pair_consecutive(
            entries, [stem for stem in flows if stem.startswith(f"{name}_")][:-1]
        )
    ]
    return gather_pairs("HD1K", candidates, truth=selection.truth and "flow_occ")


def open_spring(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the Spring pairs of `selection` in `directory`, or None."""
    train = directory / "train"
    children = list_subdirectories(train if train.is_dir() and is_readable(train) else directory)
    scenes = [
        scene
        for scene in (directory, *filter(is_readable, children))
        if (scene / "frame_left").is_dir() or (scene / "flow_FW_left").is_dir()
    ]
    if scenes and directory not in scenes:
        require_readable(children)
    candidates: dict[str, list[Candidate]] = {}
    for scene in scenes:
        flows = list_files_by_stem(scene / "flow_FW_left", [".flo5"])
        candidates[scene.name] = [
            (f"{scene.name}/{stem[-4:]}", first, second, flows.get(f"flow_FW_left_{stem[-4:]}"))
            for stem, first, second in pair_consecutive(
                list_frames(scene / "frame_left"), [f"frame_left_{n[-4:]}" for n in flows]
            )
        ]
    return _gather_scenes("Spring", candidates, [], selection.truth and "flow_FW_left", truth_step=2)
