"""Patch files. In memory a patch is (4,h,w) RGBA in [0,1]."""

import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from flowsiege._utils.files import read_bytes
from flowsiege.errors import InputError
from flowsiege.io.flows import read_array
from flowsiege.io.images import IMAGE_SUFFIXES, check_pixels, decode_image, encode_image, to_tensor, to_uint8
from flowsiege.io.training_records import (
    attach_training_record,
    compress_record,
    decompress_record,
    get_training_record,
)
from flowsiege.io.weights import read_tensors
from flowsiege.structures.batch import RANGE_SLACK
from flowsiege.structures.threats import FixedPose

MAX_UNCLIPPED_VALUE = 16  # separates colors that overshoot [0,1] from those in 0-255
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_END_LENGTH = 12  # of the IEND chunk
# Ancillary, private and safe to copy. Pillow rejects a file with a compressed text chunk of over 1 MB.
RECORD_CHUNK_TYPE = b"trAn"
POSE_CHUNK_TYPE = b"poSe"  # JSON
POSE_ADAPTER = TypeAdapter(FixedPose)


def create_disc(height: int, width: int) -> Tensor:
    """Return a (1,`height`,`width`) alpha of the pixels whose centers lie inside the inscribed circle."""
    y, x = (torch.arange(side) + 0.5 - side / 2 for side in (height, width))
    return (torch.hypot(y[:, None], x) < min(height, width) / 2).float()[None]


def add_disc_alpha(colors: Tensor) -> Tensor:
    """Return (3,h,w) `colors` as a (4,h,w) patch with a circular alpha."""
    return torch.cat([colors, create_disc(*colors.shape[1:]).to(colors)])


def read_patch(path: str | Path) -> Tensor:
    """Return a (4,h,w) RGBA patch in [0,1], with the file's training record attached.

    Args:
        path: An image, a .npy array or flowattack's `torch.save`. Without alpha, the patch is a disc.
    """
    path = Path(path).expanduser()
    record: frozenset[str] = frozenset()
    if path.suffix.lower() in IMAGE_SUFFIXES:
        patch = to_tensor(decode_image(path, cv2.IMREAD_UNCHANGED))
        if (payload := _read_chunk(path, RECORD_CHUNK_TYPE)) is not None:
            record = decompress_record(payload, path)
    elif path.suffix.lower() == ".npy":
        patch = _convert_array(read_array(path), path)
    else:
        stored = read_tensors(path)
        stored = stored.detach().float().numpy() if isinstance(stored, Tensor) else stored
        if not isinstance(stored, np.ndarray) or stored.dtype.kind != "f":
            raise InputError(f"{path} holds no patch. Give a PNG image or a .npy array.")
        # flowattack saves the colors unclipped.
        overshoots = stored.size and np.quantile(np.abs(stored), 0.9) < MAX_UNCLIPPED_VALUE
        patch = _convert_array(stored.clip(0, 1) if overshoots else stored, path)
    return attach_training_record(
        patch if len(patch) == 4 else add_disc_alpha(patch.expand(3, -1, -1)), record
    )


def read_pose(path: str | Path) -> FixedPose | None:
    """Return the pose that the patch in the file `path` was trained for, or None if it records none."""
    payload = _read_chunk(Path(path).expanduser(), POSE_CHUNK_TYPE)
    try:
        return None if payload is None else POSE_ADAPTER.validate_json(payload)
    except ValidationError as error:
        raise InputError(f"The pose in {path} is damaged. Copy the file from its run again.") from error


def _read_chunk(path: Path, chunk_type: bytes) -> bytes | None:
    content, offset = read_bytes(path), len(PNG_SIGNATURE)
    while content.startswith(PNG_SIGNATURE) and offset + 8 <= len(content):
        length, found_type = struct.unpack_from(">I4s", content, offset)
        if found_type == chunk_type:
            return content[offset + 8 : offset + 8 + length]
        offset += length + 12  # the length, type and checksum fields have 4 bytes each
    return None


def _add_chunk(content: bytes, chunk_type: bytes, payload: bytes) -> bytes:
    body = chunk_type + payload
    chunk = struct.pack(">I", len(payload)) + body + struct.pack(">I", zlib.crc32(body))
    return content[:-PNG_END_LENGTH] + chunk + content[-PNG_END_LENGTH:]


def _convert_array(array: np.ndarray, path: Path) -> Tensor:
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim != 3 or not {array.shape[0], array.shape[2]} & {3, 4}:
        raise InputError(f"{path} has shape {array.shape}, but a patch is (3 or 4,h,w) or (h,w,3 or 4).")
    array = array if len(array) in (3, 4) else array.transpose(2, 0, 1)
    check_pixels(array.shape[1], array.shape[2], path)
    max_value = 1
    if array.dtype.kind != "f":
        max_value = 65535 if array.dtype == np.uint16 else 255
    patch = torch.from_numpy(np.array(array, np.float32, order="C")) / max_value
    if not -RANGE_SLACK <= patch.min() <= patch.max() <= 1 + RANGE_SLACK:
        raise InputError(
            f"{path} spans {array.min():.3g} to {array.max():.3g}, but a patch's colors lie in "
            f"[0,{max_value}]. Divide 0-255 by 255; convert a tanh parameter w to (tanh w + 1) / 2."
        )
    return patch.clamp(0, 1)


def encode_patch(patch: Tensor) -> bytes:
    """Return a PNG of the pixels of a (4,h,w) `patch` alone."""
    return encode_image(to_uint8(patch))


def encode_patch_file(patch: Tensor, pose: FixedPose | None = None) -> bytes:
    """Return a PNG of a (4,h,w) `patch`, with any `pose` and the training record that is attached to it."""
    content = encode_patch(patch)
    if record := get_training_record(patch):
        content = _add_chunk(content, RECORD_CHUNK_TYPE, compress_record(record))
    return content if pose is None else _add_chunk(content, POSE_CHUNK_TYPE, POSE_ADAPTER.dump_json(pose))


def round_to_8_bits(image: Tensor) -> Tensor:
    """Return `image` clamped to [0,1] and rounded to multiples of 1/255."""
    return (image.detach().clamp(0, 1) * 255).round() / 255
