"""PGM and PPM decoding. OpenCV ignores `maxval` in binary files, and Pillow reduces PPM to 8 bits."""

import re
from collections.abc import Callable

import numpy as np

from flowsiege.io.samples import rescale_samples

NETPBM_SIGNATURES = (b"P2", b"P3", b"P5", b"P6")
COMMENT = rb"#[^\r\n]*+"
HEADER_FIELD = rb"(?:\s|" + COMMENT + rb")++(\d{1,10})"
HEADER = re.compile(rb"P(\d)" + 3 * HEADER_FIELD + rb"(?:" + COMMENT + rb")?\s")


def decode_netpbm(content: bytes, check_size: Callable[[int, int], None]) -> np.ndarray:
    """Return the first image in `content` as (H,W,1 or 3) uint8 or uint16; raise ValueError if malformed.

    `check_size(height, width)` is called before the pixels are allocated.
    """
    header = HEADER.match(content)
    if not header:
        raise ValueError("The Netpbm header is malformed.")
    variant, width, height, max_value = map(int, header.groups())
    check_size(height, width)
    if not 0 < max_value < 2**16:
        raise ValueError(f"maxval must be in [1, 65535], got {max_value}.")
    channel_count = 3 if variant in (3, 6) else 1
    sample_count, offset = height * width * channel_count, header.end()
    if variant in (2, 3):
        text = re.sub(COMMENT, b"", content[offset:]).partition(b"P")[0]  # "P" starts the next image.
        samples = np.fromstring(text, np.int64, sep=" ")[:sample_count]
    else:
        dtype = np.dtype("u1" if max_value < 256 else ">u2")
        # Some Windows programs end the header with CR LF instead of one whitespace character.
        has_extra_byte = len(content) - offset == sample_count * dtype.itemsize + 1
        if has_extra_byte and content[offset - 1 : offset + 1] == b"\r\n":
            offset += 1
        samples = np.frombuffer(content, dtype, sample_count, offset)
    if samples.min() < 0 or samples.max() > max_value:
        raise ValueError(f"Samples must be in [0, {max_value}].")
    return rescale_samples(samples.reshape(height, width, channel_count), max_value)
