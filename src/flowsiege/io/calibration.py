"""KITTI's calibration, OXTS and disparity files."""

from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from flowsiege._utils.files import read_text
from flowsiege.errors import InputError
from flowsiege.io.images import decode_image

EARTH_RADIUS = 6378137.0  # meters


def _parse_numbers(text: str, count: int, description: str, path: Path) -> np.ndarray:
    try:
        values = np.array(text.split(), float)
    except ValueError:
        values = np.zeros(0)
    if len(values) != count or not np.isfinite(values).all():
        raise InputError(
            f"{path}: {description} must be {count} numbers, with decimal points and spaces between."
        )
    return values


def read_matrix(path: Path, name: str, rows: int, columns: int) -> np.ndarray:
    """Return the matrix on the line `name: numbers`.

    Args:
        path: A calibration file.
        name: The line's key, in any case.
        rows: The number of rows.
        columns: The number of columns.
    """
    lines = (line.partition(":") for line in read_text(path).splitlines())
    found = {" ".join(rest.split()) for key, _, rest in lines if key.strip().lower() == name.lower()}
    if len(found) != 1:
        raise InputError(f"{path} must have one line '{name}: ...', and has {len(found)}.")
    return _parse_numbers(found.pop(), rows * columns, name, path).reshape(rows, columns)


def create_rigid_matrix(rotation: np.ndarray, translation: np.ndarray | float = 0.0) -> np.ndarray:
    """Return the (4,4) matrix of a (3,3) `rotation` and a (3,) `translation`."""
    matrix = np.eye(4)
    matrix[:3, :3] = rotation
    matrix[:3, 3] = np.ravel(translation)
    return matrix


def read_rigid(path: Path) -> np.ndarray:
    """Return the (4,4) matrix of the lines R and T in `path`."""
    return create_rigid_matrix(read_matrix(path, "R", 3, 3), read_matrix(path, "T", 3, 1))


def read_poses(*paths: Path) -> list[np.ndarray]:
    """Return the (4,4) IMU-to-world pose of each OXTS record in `paths`, on the first one's Mercator map."""
    records = [_parse_numbers(read_text(path), 30, "an OXTS record", path) for path in paths]
    radius = EARTH_RADIUS * np.cos(np.radians(records[0][0]))
    poses = []
    for path, record in zip(paths, records, strict=True):
        if abs(record[0]) >= 90:
            raise InputError(f"{path} starts with {record[0]}, which is no latitude.")
        latitude, longitude = np.radians(record[:2])
        position = radius * longitude, radius * np.log(np.tan(np.pi / 4 + latitude / 2)), record[2]
        poses.append(
            create_rigid_matrix(Rotation.from_euler("xyz", record[3:6]).as_matrix(), np.array(position))
        )
    return poses


def read_disparity(path: Path) -> np.ndarray:
    """Return the (H,W) disparity in `path`, in pixels; zero where unknown."""
    image = decode_image(path, cv2.IMREAD_UNCHANGED)
    if image.dtype != np.uint16 or image.shape[2] != 1:
        raise InputError(f"{path} is not KITTI disparity, which is 16-bit gray. Use the original file.")
    return image[..., 0].astype(np.float32) / 256
