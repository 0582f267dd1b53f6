"""Flow files. In memory a field is (2,H,W), with NaN where it is unknown."""

import re
import struct
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from flowsiege._utils.files import read_bytes, write_bytes
from flowsiege.errors import InputError
from flowsiege.io.images import check_pixels, decode_image, encode_image

FLO_MAGIC = b"PIEH"
UNKNOWN_ABOVE = 1e7  # .flo marks unknown flow with 1e10 or 1e9, and some writers with less
KITTI_ZERO = 32768
KITTI_STEPS = 64  # per pixel
PFM_HEADER = re.compile(rb"(P[Ff])\s+(\d{1,10})\s+(\d{1,10})\s+([-+]?)[\d.][\d.eE+-]*[ \t]*\r?\n")


def _read_payload(path: Path, start: int, shape: tuple[int, int, int], dtype: str) -> np.ndarray:
    """Read the floats after a header, once the file's length agrees with that header."""
    check_pixels(shape[0], shape[1], path)
    expected = start + 4 * int(np.prod(shape))
    actual = path.stat().st_size
    if actual != expected:
        raise InputError(
            f"{path} is damaged: {shape[0]}x{shape[1]} pixels need {expected} bytes, and it has {actual}."
        )
    return np.frombuffer(read_bytes(path), dtype, offset=start).reshape(shape)


def _read_flo(path: Path) -> np.ndarray:
    header = read_bytes(path, 12)
    if len(header) < 12 or not header.startswith(FLO_MAGIC):
        raise InputError(f"{path} is not a .flo file, or is cut off. Replace it.")
    width, height = struct.unpack("<ii", header[4:])
    return _read_payload(path, 12, (height, width, 2), "<f4")


def _encode_flo(flow: np.ndarray) -> bytes:
    header = FLO_MAGIC + struct.pack("<ii", flow.shape[1], flow.shape[0])
    return header + np.nan_to_num(flow, nan=1e10).astype("<f4").tobytes()


def _read_kitti(path: Path) -> np.ndarray:
    image = decode_image(path, cv2.IMREAD_UNCHANGED)
    if image.dtype != np.uint16 or image.shape[2] != 3:
        raise InputError(
            f"{path} has {image.shape[2]} channel(s) of {8 * image.itemsize} bits, but KITTI flow has 3 "
            "of 16. It may be a visualization of flow, or saved again by a viewer; use the original."
        )
    flow = (image[..., :2].astype(np.float32) - KITTI_ZERO) / KITTI_STEPS
    return np.where(image[..., 2:] > 0, flow, np.float32("nan"))


def _encode_kitti(flow: np.ndarray) -> bytes:
    levels = np.rint(np.nan_to_num(flow) * KITTI_STEPS + KITTI_ZERO).clip(0, 65535)
    return encode_image(np.dstack([levels, np.isfinite(flow).all(2)]).astype(np.uint16))


def _read_pfm(path: Path) -> np.ndarray:
    header = PFM_HEADER.match(read_bytes(path, 256))
    if not header:
        raise InputError(f"{path} is not a .pfm file, or is cut off. Replace it.")
    if header[1] == b"Pf":
        raise InputError(f"{path} has one channel, as disparity does, but flow needs a .pfm with three.")
    dtype = "<f4" if header[4] == b"-" else ">f4"
    return _read_payload(path, header.end(), (int(header[3]), int(header[2]), 3), dtype)[::-1, :, :2]


def _encode_pfm(flow: np.ndarray) -> bytes:
    values = np.pad(flow[::-1], ((0, 0), (0, 0), (0, 1))).astype("<f4")
    return f"PF\n{flow.shape[1]} {flow.shape[0]}\n-1.0\n".encode() + values.tobytes()


def _read_flo5(path: Path) -> np.ndarray:
    import h5py  # slow to import, and only Spring needs it

    read_bytes(path, 0)
    try:
        with h5py.File(path, locking=False) as file:
            # A link or external storage could make this read any other file.
            field = file["flow"] if isinstance(file.get("flow", getlink=True), h5py.HardLink) else None
            if not isinstance(field, h5py.Dataset) or field.is_virtual or field.external:
                raise InputError(f"{path} holds no dataset named 'flow'.")
            if field.ndim != 3 or field.shape[2] != 2 or field.dtype.kind not in "fiu":
                raise InputError(f"{path} holds {field.dtype} of shape {field.shape}, but flow is (H,W,2).")
            check_pixels(field.shape[0], field.shape[1], path)
            return field[()]
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a .flo5 file, or is cut off. Replace it.") from error


def _encode_flo5(flow: np.ndarray) -> bytes:
    import h5py

    content = BytesIO()
    with h5py.File(content, "w") as file:
        file.create_dataset("flow", data=flow, compression="gzip", compression_opts=1)
    return content.getvalue()


def read_array(path: Path) -> np.ndarray:
    """Memory-map the .npy file of numbers at `path`, so that its shape can be checked before it is read."""
    read_bytes(path, 0)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TypeError, EOFError) as error:
        raise InputError(f"{path} is not a NumPy array of numbers, or is cut off.") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {array.dtype}, not numbers.")
    return array[0] if array.ndim == 4 and len(array) == 1 else array


def _read_npy(path: Path) -> np.ndarray:
    array = read_array(path)
    if array.ndim != 3 or 2 not in (array.shape[0], array.shape[2]):
        raise InputError(f"{path} has shape {array.shape}, but flow is (H,W,2) or (2,H,W).")
    array = array if array.shape[2] == 2 else array.transpose(1, 2, 0)
    check_pixels(array.shape[0], array.shape[1], path)
    return array


def _encode_npy(flow: np.ndarray) -> bytes:
    content = BytesIO()
    np.save(content, np.ascontiguousarray(flow))
    return content.getvalue()


FORMATS: dict[str, tuple[Callable[[Path], np.ndarray], Callable[[np.ndarray], bytes]]] = {
    ".flo": (_read_flo, _encode_flo),
    ".png": (_read_kitti, _encode_kitti),
    ".pfm": (_read_pfm, _encode_pfm),
    ".flo5": (_read_flo5, _encode_flo5),
    ".npy": (_read_npy, _encode_npy),
}


def check_flow_suffix(path: Path) -> str:
    """Return the suffix of `path` in lower case; raise InputError unless it names a flow format."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path.name} is not a flow file's name. End it in one of {', '.join(FORMATS)}.")
    return path.suffix.lower()


def read_flow(path: str | Path) -> Tensor:
    """Return (2,H,W) flow in pixels, NaN where the file marks it as unknown.

    Args:
        path: A .flo, .png (KITTI), .pfm, .flo5 or .npy file.
    """
    read, _ = FORMATS[check_flow_suffix(Path(path))]
    with np.errstate(invalid="ignore", over="ignore"):
        flow = np.array(read(Path(path).expanduser()).transpose(2, 0, 1), np.float32, order="C")
        known = np.abs(flow) < UNKNOWN_ABOVE
        np.copyto(flow, np.nan, where=~(known[0] & known[1]))
    return torch.from_numpy(flow)


def write_flow(path: str | Path, flow: Tensor) -> None:
    """Write a flow file.

    Args:
        path: Its suffix selects the format: .flo, .png (KITTI), .pfm, .flo5 or .npy.
        flow: (2,H,W) in pixels, NaN where unknown.
    """
    write_bytes(Path(path).expanduser(), encode_flow(flow, Path(path)))


def encode_flow(flow: Tensor, path: Path) -> bytes:
    """Return the file content for (2,H,W) `flow` in pixels, in the format that the suffix of `path` names."""
    _, encode = FORMATS[check_flow_suffix(path)]
    if flow.ndim != 3 or len(flow) != 2:
        raise InputError(f"Flow to write must have shape (2,H,W), not {tuple(flow.shape)}.")
    return encode(flow.detach().float().cpu().permute(1, 2, 0).numpy())
