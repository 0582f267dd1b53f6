"""Image files. OpenCV's BGR order never leaves this package."""

import struct
import warnings
from functools import partial
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from flowsiege._utils.files import read_bytes, write_bytes
from flowsiege.errors import InputError
from flowsiege.io.file_types import identify_file
from flowsiege.io.netpbm import NETPBM_SIGNATURES, decode_netpbm
from flowsiege.io.orientation import apply_orientation
from flowsiege.io.tiff import TIFF_SIGNATURES, decode_tiff

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp")
MAX_PIXELS = 2**26  # twice an 8K frame


# `check_pixels` limits sizes, and malformed metadata does not affect the pixels.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


def check_pixels(height: int, width: int, path: Path) -> None:
    """Raise InputError unless an image may be allocated.

    Args:
        height: In pixels.
        width: In pixels.
        path: The file that declares the size.
    """
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise InputError(
            f"{path} claims {height}x{width} pixels; the limit is {MAX_PIXELS:,}. "
            "Downscale it, or replace it if that size is wrong."
        )


def decode_image(path: Path, flags: int) -> np.ndarray:
    """Return an image as (H,W,C), upright, with values that span the range of uint8 or uint16.

    Args:
        path: The file; its content determines the format.
        flags: `cv2.IMREAD_UNCHANGED` for gray (C=1), RGB or RGBA as stored, or
            `cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH` for RGB.
    """
    content = read_bytes(path)
    check_size = partial(check_pixels, path=path)
    try:
        if content.startswith(NETPBM_SIGNATURES):
            image = decode_netpbm(content, check_size)
        elif content.startswith(TIFF_SIGNATURES):
            image = decode_tiff(content, path, check_size)
        else:
            image = _decode_with_opencv(content, path, flags)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} claims more than the limit of {MAX_PIXELS:,} pixels.") from error
    except Exception as error:  # Pillow, tifffile and their codecs have no common exception for bad data.
        raise _build_decode_error(path) from error
    if image.dtype not in (np.uint8, np.uint16):
        raise InputError(f"{path} holds {image.dtype} values. Save it with 8 or 16 bits.")
    if flags == cv2.IMREAD_UNCHANGED or image.shape[2] == 3:
        return image
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]


def _decode_with_opencv(content: bytes, path: Path, flags: int) -> np.ndarray:
    # Pillow reads the header and checksums only; OpenCV decodes, because it keeps 16 bits.
    with Image.open(BytesIO(content)) as header:
        check_pixels(header.height, header.width, path)
        orientation = _read_orientation(header, content)
        if header.format in ("PPM", "BMP"):
            header.load()  # These have no checksum, and OpenCV prints to stderr if they are truncated.
        else:
            header.verify()
        format_name = header.format
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None and format_name not in ("PNG", "JPEG", "MPO", "WEBP"):
        raise InputError(f"{path} uses a {format_name} encoding that is not supported. Convert it to PNG.")
    if image is None:
        raise _build_decode_error(path)
    return apply_orientation(_swap_red_and_blue(image), orientation)


def _read_orientation(header: Image.Image, content: bytes) -> int:
    # Pillow's `getexif` decodes a whole PNG in order to find an eXIf chunk after the pixel data.
    if header.format == "PNG" and "exif" not in header.info:
        has_trailing_exif = content.find(b"eXIf", content.rfind(b"IDAT")) >= 0
        if not has_trailing_exif and "Raw profile type exif" not in header.info:
            return 1
    elif "exif" not in header.info:
        return 1
    try:
        with Image.open(BytesIO(content)) as image:
            return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # Viewers also ignore malformed metadata.
        return 1


def _build_decode_error(path: Path) -> InputError:
    file_type = identify_file(path)
    if file_type is None:
        return InputError(f"{path} is not an image in a supported format. Convert it to PNG, or replace it.")
    if file_type.category == "unsupported-image":
        return InputError(f"{path} is {file_type.description}, which is not supported. Convert it to PNG.")
    if file_type.category != "image":
        return InputError(f"{path} is not an image: it is {file_type.description}. Pass an image file.")
    return InputError(f"{path} is not an image, or is cut off. Replace the file.")


def _swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    if image.ndim == 2 or image.shape[2] == 1:
        return image.reshape(*image.shape[:2], 1)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def read_image(path: str | Path) -> Tensor:
    """Return a frame as (3,H,W) RGB in [0,1], upright.

    Args:
        path: A PNG, JPEG, PPM, PGM, BMP, TIFF or WebP file.
    """
    return to_tensor(decode_image(Path(path).expanduser(), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH))


def to_tensor(image: np.ndarray) -> Tensor:
    """Convert an (H,W,C) `image` of integers to (C,H,W) float32 in [0,1]."""
    planes = image.transpose(2, 0, 1).astype(np.float32, order="C")
    return torch.from_numpy(np.divide(planes, np.iinfo(image.dtype).max, out=planes))


def to_uint8(image: Tensor) -> np.ndarray:
    """Convert a (...,C,H,W) `image` in [0,1] to (...,H,W,C), rounded to 8 bits."""
    levels = (image.detach() * 255).round_().clamp_(0, 255).to(torch.uint8)
    return levels.movedim(-3, -1).contiguous().cpu().numpy()


def encode_image(image: np.ndarray, suffix: str = ".png") -> bytes:
    """Return the file content for an (H,W,C) gray, RGB or RGBA `image`, in the format of `suffix`."""
    return cv2.imencode(suffix.lower(), _swap_red_and_blue(image))[1].tobytes()


def check_image_suffix(path: Path) -> None:
    """Raise InputError unless the suffix of `path` names a format for color images."""
    suffixes = [suffix for suffix in IMAGE_SUFFIXES if suffix != ".pgm"]
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write an image as {path.name}. End it in one of {', '.join(suffixes)}.")


def recompress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Return an (H,W,3) 8-bit RGB `image` after JPEG compression at `quality`, from 1 to 100."""
    content = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR_RGB))


def write_image(path: str | Path, image: Tensor) -> None:
    """Write an image file.

    Args:
        path: Its suffix selects the format.
        image: (C,H,W) in [0,1].
    """
    check_image_suffix(Path(path))
    write_bytes(Path(path), encode_image(to_uint8(image), Path(path).suffix))
