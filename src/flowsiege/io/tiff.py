"""TIFF decoding. tifffile parses every layout, and Pillow's libtiff has the codecs that tifffile lacks."""

import logging
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from flowsiege.errors import InputError
from flowsiege.io.orientation import apply_orientation
from flowsiege.io.samples import rescale_samples

if TYPE_CHECKING:
    from tifffile import TiffPage

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
COLOR_CHANNEL_COUNTS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}
TIFFFILE_COMPRESSIONS = ("NONE", "ADOBE_DEFLATE", "DEFLATE", "LZMA", "PACKBITS")
# Compressions of a byte stream, whose result is independent of the sample layout.
BYTE_COMPRESSIONS = (*TIFFFILE_COMPRESSIONS, "LZW", "ZSTD")
PILLOW_COMPRESSIONS = (*BYTE_COMPRESSIONS, "JPEG", "OJPEG", "CCITTRLE", "CCITTFAX3", "CCITTFAX4")
MAX_SAMPLES_PER_PIXEL = 8

# Without a handler, tifffile's warnings about a malformed file would be printed next to the InputError.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode_tiff(content: bytes, path: Path, check_size: Callable[[int, int], None]) -> np.ndarray:
    """Return the first image, upright, as (H,W,C) uint8 or uint16: gray, RGB or RGBA.

    Args:
        content: The file's bytes.
        path: The file, for messages.
        check_size: Called with height and width before the pixels are allocated.
    """
    import tifffile

    with tifffile.TiffFile(BytesIO(content)) as file:
        page = file.pages.first
        check_size(page.imagelength, page.imagewidth)
        if page.is_tiled:
            check_size(page.tilelength, page.tilewidth)
        if max(np.add(page.dataoffsets, page.databytecounts)) > len(content):
            raise ValueError("The pixel data extends beyond the end of the file.")
        _check_support(page, path)
        try:
            return _decode_page(content, page)
        except (OSError, ValueError, NotImplementedError) as error:
            raise InputError(
                f"{path} is a TIFF image ({_get_name(page.photometric)}, {page.bitspersample} bits, "
                f"compression {_get_name(page.compression)}) that cannot be decoded. Convert it to PNG."
            ) from error


def _decode_page(content: bytes, page: "TiffPage") -> np.ndarray:
    compression, photometric = _get_name(page.compression), _get_name(page.photometric)
    is_bilevel = page.bitspersample == 1
    if is_bilevel or compression not in BYTE_COMPRESSIONS or photometric not in COLOR_CHANNEL_COUNTS:
        with Image.open(BytesIO(content)) as image:  # Pillow applies the orientation.
            return np.array(image.convert("RGBA" if image.mode in ("LA", "RGBA") else "RGB"))
    if compression in TIFFFILE_COMPRESSIONS and page.bitspersample in (8, 16):
        planes = page.asarray(squeeze=False)[:, 0]
    else:
        plane_count = page.shaped[0]
        planes = np.stack([_decode_plane(content, page, index) for index in range(plane_count)])
    samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    return apply_orientation(_convert_samples(samples, page), page.tags.valueof("Orientation", 1))


def _get_name(value: Any) -> str:
    """Return the name of a tag's enumerated value; tifffile leaves an unknown one an integer."""
    return getattr(value, "name", str(value))


def _check_support(page: "TiffPage", path: Path) -> None:
    compression, photometric = _get_name(page.compression), _get_name(page.photometric)
    if compression not in PILLOW_COMPRESSIONS or ("JPEG" in compression and page.bitspersample != 8):
        feature = f"{page.bitspersample}-bit {compression} compression"
    elif photometric not in (*COLOR_CHANNEL_COUNTS, "YCBCR", "CIELAB"):
        feature = f"the photometric interpretation {photometric}"
    elif page.dtype is None or page.dtype.kind not in "bu" or page.dtype.itemsize > 2:
        feature = f"{page.dtype} samples"
    elif not isinstance(page.bitspersample, int) or page.samplesperpixel > MAX_SAMPLES_PER_PIXEL:
        feature = f"{page.samplesperpixel} samples of {page.bitspersample} bits per pixel"
    elif page.imagedepth != 1:
        feature = f"a volume of {page.imagedepth} slices"
    else:
        return
    raise InputError(
        f"{path} is a TIFF image with {feature}, which is not supported. Convert it to an 8- or 16-bit PNG."
    )


def _decode_plane(content: bytes, page: "TiffPage", plane_index: int) -> np.ndarray:
    """Return one plane as (H,W,samples). A file with interleaved samples has one plane.

    Pillow reduces 16-bit color to 8 bits and rejects many layouts. It is therefore given a copy whose tags
    declare the plane's bytes to be an 8-bit gray image, and the samples are unpacked here.
    """
    import tifffile

    plane_count, _, height, width, sample_count = page.shaped
    bits, segment_count = page.bitspersample, len(page.dataoffsets) // plane_count
    segments = slice(plane_index * segment_count, (plane_index + 1) * segment_count)
    segment_kind = "Tile" if page.is_tiled else "Strip"
    tags = {
        "ImageWidth": (width * sample_count * bits + 7) // 8,
        "TileWidth": page.tilewidth * sample_count * bits // 8,
        "BitsPerSample": 8,
        "SamplesPerPixel": 1,
        "ExtraSamples": (),
        "SampleFormat": 1,
        "PhotometricInterpretation": 1,
        "PlanarConfiguration": 1,
        "Predictor": 1,
        "Orientation": 1,
        f"{segment_kind}Offsets": page.dataoffsets[segments],
        f"{segment_kind}ByteCounts": page.databytecounts[segments],
    }
    buffer = BytesIO(content)
    with tifffile.TiffFile(buffer) as copy:
        for tag in copy.pages.first.tags.values():
            if tag.name in tags:
                tag.overwrite(tags[tag.name], dtype="I" if tag.name.endswith("Width") else None)
    with Image.open(buffer) as image:
        rows = np.array(image)

    if bits in (8, 16):
        samples = rows.view(f"{page.parent.byteorder}u{bits // 8}").astype(np.uint16)
    else:
        digits = np.unpackbits(rows, axis=1, count=width * sample_count * bits).reshape(height, -1, bits)
        samples = np.zeros(digits.shape[:2], np.uint16)
        for bit_index in range(bits):
            samples <<= 1
            samples |= digits[..., bit_index]
    samples = samples.reshape(height, width, sample_count)
    if page.predictor == tifffile.PREDICTOR.HORIZONTAL:
        tile_width = page.tilewidth or width
        for left in range(0, width, tile_width):
            columns = samples[:, left : left + tile_width]
            columns[:] = columns.cumsum(axis=1, dtype=np.uint16) & (2**bits - 1)
    return samples


def _convert_samples(samples: np.ndarray, page: "TiffPage") -> np.ndarray:
    """Convert (H,W,samples) stored values to gray, RGB or RGBA with straight alpha."""
    photometric, max_value = _get_name(page.photometric), 2**page.bitspersample - 1
    channel_count = COLOR_CHANNEL_COUNTS[photometric]
    color, alpha = samples[..., :channel_count], samples[..., channel_count : channel_count + 1]
    extra_sample = _get_name(page.extrasamples[0]) if page.extrasamples else None
    if extra_sample == "ASSOCALPHA":
        color = np.rint(np.minimum(color / np.maximum(alpha, 1), 1) * max_value).astype(samples.dtype)
    if photometric == "MINISWHITE":
        color = max_value - color
    elif photometric == "SEPARATED":
        color = np.rint((max_value - color[..., :3]) * (1 - color[..., 3:] / max_value))

    if photometric == "PALETTE":
        palette = np.asarray(page.colormap).T
        if not (palette % 256).any():  # Pillow stores an 8-bit value in the high byte.
            palette = palette // 256
        color = rescale_samples(palette, 255 if palette.max() < 256 else 65535)[color[..., 0]]
    else:
        color = rescale_samples(color, max_value)
    if not alpha.size or extra_sample == "UNSPECIFIED":
        return color
    alpha = np.rint(alpha * (np.iinfo(color.dtype).max / max_value)).astype(color.dtype)
    return np.dstack([np.broadcast_to(color, (*color.shape[:2], 3)), alpha])
