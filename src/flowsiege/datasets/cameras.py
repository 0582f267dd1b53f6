"""KITTI 2015 pairs with the camera's motion, from the raw drives that they were cut from."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flowsiege._utils.files import read_text
from flowsiege.datasets.layouts.listing import format_names
from flowsiege.datasets.pairs import FilePair, FilePairs, Pairs
from flowsiege.errors import InputError
from flowsiege.io.calibration import create_rigid_matrix, read_disparity, read_matrix, read_poses, read_rigid
from flowsiege.io.hashing import hash_file
from flowsiege.structures.batch import Batch
from flowsiege.structures.camera import CameraGeometry

MAPPING_PATTERNS = (
    "train_mapping.txt",
    "devkit*/mapping/train_mapping.txt",
    "devkit*/devkit/mapping/train_mapping.txt",
)


@dataclass(frozen=True)
class Camera:
    """The (3,3) `intrinsics`, the (4,4) `motion` between a pair's frames, and the stereo scale in pixels."""

    intrinsics: np.ndarray
    motion: np.ndarray
    disparity_at_one_meter: float


@dataclass(frozen=True)
class CameraPairs(FilePairs):
    """Pairs whose batches have a `CameraGeometry`; `cameras` is keyed by pair id."""

    cameras: dict[str, Camera]

    def read(self, index: int) -> Batch:
        pair = self.items[index]
        batch = super().read(index)
        file = _get_disparity_path(pair)
        camera = self.cameras[pair.id]
        inverse_depth = read_disparity(file) / camera.disparity_at_one_meter
        if inverse_depth.shape != batch.size:
            raise InputError(f"{file} does not have the size of {pair.first}.")
        return replace(batch, camera=CameraGeometry(camera.intrinsics, camera.motion, inverse_depth))

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(super().compute_fingerprint().encode())
        for pair in self.items:
            camera = self.cameras[pair.id]
            geometry = (
                camera.intrinsics.tolist(),
                camera.motion.tolist(),
                float(camera.disparity_at_one_meter),
            )
            digest.update(ascii((geometry, hash_file(_get_disparity_path(pair)))).encode())
        return digest.hexdigest()


def _get_disparity_path(pair: FilePair) -> Path:
    return pair.first.parents[1] / "disp_occ_0" / f"{pair.id}_10.png"


def attach_cameras(pairs: Pairs, raw: Path | None, mapping: Path | None) -> CameraPairs:
    """Return the pairs whose raw drive exists, with their cameras.

    Args:
        pairs: KITTI 2015.
        raw: The root directory of KITTI raw.
        mapping: The development kit's train_mapping.txt; None searches near `pairs`.
    """
    if not isinstance(pairs, FilePairs) or pairs.name != "KITTI 2015" or raw is None:
        raise InputError("Realistic motion needs KITTI 2015 as --data, and its raw drives as --raw-data.")
    candidates = (
        file
        for directory in pairs.items[0].first.parents[1:4]
        for name in MAPPING_PATTERNS
        for file in directory.glob(name)
    )
    if not (mapping := mapping or next(candidates, None)):
        raise InputError(
            "Realistic motion needs train_mapping.txt of KITTI's development kit. Give --mapping."
        )
    lines = read_text(mapping).splitlines()
    cameras = {}
    for pair in pairs.items:
        if not (line := "".join(lines[int(pair.id) :][:1]).strip()):
            continue
        if not (match := re.fullmatch(r"([\d_]+)\s+(\w+)\s+(\d{1,10})", line)):
            raise InputError(f"Line {int(pair.id) + 1} of {mapping} is not 'DATE DRIVE FRAME'.")
        if (drive := raw / match[1] / match[2]).is_dir():
            cameras[pair.id] = _read_camera(drive, int(match[3]))
    if not cameras:
        raise InputError(f"{raw} holds none of the drives that {mapping} names for these scenes.")
    kept = CameraPairs(
        pairs.name, [pair for pair in pairs.items if pair.id in cameras], cameras, notes=pairs.notes
    )
    excluded = [pair.id for pair in pairs.items if pair.id not in cameras]
    if not excluded:
        return kept
    note = f"{len(excluded)} scene(s) have no raw drive and are excluded: {format_names(excluded)}."
    return kept.add_notes(note)


def _read_camera(drive: Path, frame: int) -> Camera:
    date = drive.parent
    cameras = date / "calib_cam_to_cam.txt"
    gray, left, right = (read_matrix(cameras, f"P_rect_0{n}", 3, 4) for n in (0, 2, 3))
    imu_to_camera = create_rigid_matrix(read_matrix(cameras, "R_rect_00", 3, 3))
    imu_to_camera = (
        imu_to_camera
        @ read_rigid(date / "calib_velo_to_cam.txt")
        @ read_rigid(date / "calib_imu_to_velo.txt")
    )
    if not (
        abs(np.linalg.det(imu_to_camera) - 1) < 0.01
        and np.linalg.det(gray[:, :3]) > 0
        and left[0, 3] > right[0, 3]
    ):
        raise InputError(f"The calibration in {date} describes no stereo camera. Use the original files.")
    first, second = read_poses(*(drive / f"oxts/data/{n:010d}.txt" for n in (frame, frame + 1)))
    motion = imu_to_camera @ np.linalg.inv(second) @ first @ np.linalg.inv(imu_to_camera)
    return Camera(gray[:, :3], motion, left[0, 3] - right[0, 3])
