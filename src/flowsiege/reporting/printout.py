"""A patch as a file to print at a given physical size."""

import re
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from flowsiege.errors import InputError
from flowsiege.io.images import check_pixels, to_uint8
from flowsiege.io.outputs import OutputWriter

INCHES = {"mm": 1 / 25.4, "cm": 1 / 2.54, "m": 1 / 0.0254, "in": 1.0}
MIN_INCHES, MAX_INCHES = 0.005 * INCHES["m"], 5 * INCHES["m"]  # a PDF page ends at 200 inches
MARGIN = 0.4  # inches, which most printers cannot reach
DPI = 300
MAX_DOTS = 6000


def write_printout(patch: Tensor, width: str, out: Path, writer: OutputWriter) -> None:
    """Write a PDF with crop marks, or a PNG that states its resolution. Pixels are not interpolated.

    Args:
        patch: (4,h,w) RGBA in [0,1].
        width: The printed width with its unit, as in 20cm.
        out: A .pdf or .png file.
        writer: Decides whether `out` may be replaced.
    """
    writer.check_paths([out])
    inches = _parse_inches(width)
    pixels = to_uint8(patch)
    content = BytesIO()
    if out.suffix.lower() == ".pdf":
        _draw_page(pixels, inches, width).savefig(content, format="pdf", metadata={"CreationDate": None})
    elif out.suffix.lower() == ".png":
        repeat = max(1, min(int(np.ceil(DPI * inches / pixels.shape[1])), MAX_DOTS // max(pixels.shape)))
        check_pixels(repeat * pixels.shape[0], repeat * pixels.shape[1], out)
        image = Image.fromarray(pixels.repeat(repeat, 0).repeat(repeat, 1))
        image.save(content, "png", dpi=(image.width / inches,) * 2, compress_level=3)
    else:
        raise InputError(f"Cannot write a print as {out.name}. End it in .pdf or .png.")
    writer.write_files({out: content.getvalue()})


def _parse_inches(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+|,\d\d?)?)\s*(mm|cm|m|in)\s*", str(text).lower())
    inches = float(match[1].replace(",", ".")) * INCHES[match[2]] if match else 0
    if not MIN_INCHES <= inches <= MAX_INCHES:
        raise InputError(f"Bad width '{text}': give 5mm to 5m with its unit (mm, cm, m or in), as in 20cm.")
    return inches


def _draw_page(pixels: np.ndarray, width: float, label: str) -> Figure:
    height = width * pixels.shape[0] / pixels.shape[1]
    page = width + 2 * MARGIN, height + 2 * MARGIN
    figure = Figure(figsize=page)
    axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    axes.imshow(pixels, interpolation="none", extent=(0, width, 0, height))
    for start, end in (-MARGIN, -MARGIN / 4), (MARGIN / 4, MARGIN):
        x, y = (0, 0) if start < 0 else (width, height)
        axes.hlines([0, height], x + start, x + end, "black", linewidth=0.5)
        axes.vlines([0, width], y + start, y + end, "black", linewidth=0.5)
    note = f"Print at 100 %: the marks are {label.strip()} apart." if width > 2 else label.strip()
    axes.text(width / 2, -MARGIN / 2, note, ha="center", va="center", fontsize=7)
    axes.set(xlim=(-MARGIN, width + MARGIN), ylim=(-MARGIN, height + MARGIN))
    return figure
