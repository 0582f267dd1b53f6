"""KITTI's layouts.

2015   training/image_2/000000_{10,11}.png       training/flow_{occ,noc}/000000_10.png
2012   training/{colored_0,image_0}/...          the same
raw    2011_09_26/2011_09_26_drive_0001_sync/image_{02,03}/data/0000000000.png
       2011_09_26_drive_0001_sync_{02,03}/0000000000.jpg, as the earlier attack repositories prepare it
"""

import re
from itertools import pairwise
from pathlib import Path

from flowsiege.datasets.layouts.annotations import list_frames
from flowsiege.datasets.layouts.listing import (
    Candidate,
    Selection,
    format_names,
    gather_pairs,
    list_files_by_stem,
    list_subdirectories,
    pair_consecutive,
    require_readable,
)
from flowsiege.datasets.layouts.sequences import find_sequences
from flowsiege.datasets.pairs import FilePairs

DRIVE = re.compile(r"(\d{4}_\d\d_\d\d)_drive_(\d{4})")
CAMERAS = {"KITTI 2015": ("image_2",), "KITTI 2012": ("colored_0", "image_0")}
# The drives that KITTI 2015's training scenes were cut from, by its development kit.
SCENE_DRIVES = {
    "2011_09_26": (
        5,
        9,
        11,
        13,
        14,
        15,
        17,
        18,
        19,
        22,
        27,
        28,
        29,
        32,
        36,
        46,
        51,
        56,
        57,
        59,
        70,
        84,
        96,
        101,
        104,
    ),
    "2011_09_28": (2,),
    "2011_09_29": (4, 71),
    "2011_10_03": (47,),
}


def get_drive_frame(path: Path) -> tuple[str, str] | None:
    """Return the drive and the frame number of the raw frame at `path`, which both cameras share."""
    drive = DRIVE.search(str(path))
    return (drive[0], path.stem) if drive else None


def find_overlapping_drive(path: Path) -> str | None:
    """Return the drive of the frame at `path`, if KITTI 2015 was cut from it."""
    drive = DRIVE.search(str(path))
    return drive[0] if drive and int(drive[2]) in SCENE_DRIVES.get(drive[1], ()) else None


def open_kitti_flow(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the KITTI 2012 or 2015 pairs of `selection` in `directory`, or None."""
    for name, cameras in CAMERAS.items():
        root = directory
        if directory.name in cameras:
            root = directory.parent
            cameras = (directory.name,)
        views = [list_files_by_stem(root / camera) for camera in cameras]
        scenes = {stem[:6] for view in views for stem in view if re.fullmatch(r"\d{6}_1[01]", stem)}
        if not scenes:
            continue
        flows = list_files_by_stem(root / f"flow_{selection.truth}")
        candidates = []
        for scene in sorted(scenes | {stem[:6] for stem in flows}):
            frames = [(view.get(f"{scene}_10"), view.get(f"{scene}_11")) for view in views]
            first, second = next(filter(all, frames), (None, None))  # color if it is there
            candidates.append((scene, first, second, flows.get(f"{scene}_10")))
        return gather_pairs(name, candidates, truth=selection.truth and f"flow_{selection.truth}")
    return None


def open_kitti_raw(directory: Path, selection: Selection) -> FilePairs | None:
    """Return the KITTI raw pairs of `selection` in `directory`, or None."""
    children = list_subdirectories(directory)
    dates = [child for child in children if re.fullmatch(r"\d{4}_\d\d_\d\d", child.name)]
    paths = [directory, *children, *(child for date in dates for child in list_subdirectories(date))]
    drives = [path for path in paths if DRIVE.match(path.name)]
    if not drives:
        return None
    require_readable([*dates, *drives])
    candidates = {drive: _list_drive_candidates(drive) for drive in drives}
    notes = []
    if empty := [drive.name for drive in drives if not candidates[drive]]:
        notes.append(f"KITTI raw: {len(empty)} drive(s) have no pair of color frames: {format_names(empty)}.")
    unrectified = [drive for drive in drives if "_extract" in drive.name and candidates[drive]]
    if unrectified and len(unrectified) + len(empty) < len(drives):
        notes.append(
            f"KITTI raw: {len(unrectified)} unrectified drive(s) beside rectified ones are excluded: "
            f"{format_names([drive.name for drive in unrectified])}."
        )
        drives = [drive for drive in drives if drive not in unrectified]
    selected = [candidate for drive in drives for candidate in candidates[drive]]
    # By time and not by camera, so that halving the list separates the scenes.
    selected.sort(key=lambda candidate: (candidate[1] and get_drive_frame(candidate[1])) or ("", ""))
    pairs = gather_pairs("KITTI raw", selected, truth=None)
    return pairs and pairs.add_notes(*notes)


def _list_drive_candidates(drive: Path) -> list[Candidate]:
    candidates: list[Candidate] = [
        (f"{drive.name}/{camera}/{stem}", first, second, None)
        for camera in ("image_02", "image_03")
        for stem, first, second in pair_consecutive(list_frames(drive / camera / "data"))
    ]
    if drive.name.endswith(("_02", "_03")):
        # Preparation drops the frames in which the car stands still, which leaves gaps.
        frames = list_frames(drive)
        for sequence in find_sequences(frames):
            for index, (first_stem, second_stem) in enumerate(pairwise(sequence.stems)):
                second = None if index in sequence.gaps else frames[second_stem]
                candidates.append((f"{drive.name}/{first_stem}", frames[first_stem], second, None))
    return candidates
