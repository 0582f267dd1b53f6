"""Flow fields for a targeted attack to aim at. Each is (1,2,H,W), with NaN where it does not matter."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from flowsiege.errors import InputError

BACKGROUND, STROKE = -5.0, 90.0  # pixels along both axes, as in the "42" of Schrodi et al. 2022
FILL = 0.8  # of the frame
MAX_CHARACTERS = 200


def create_text_flow(text: str, size: tuple[int, int]) -> Tensor:
    """Return flow that shows `text` in frames of `size`; its characters alternate in direction."""
    import matplotlib  # for the font that it ships

    if not text.strip() or len(text) > MAX_CHARACTERS or not text.isprintable():
        raise InputError(f"A text target needs one line of 1 to {MAX_CHARACTERS} characters, as in text:42.")
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans-Bold.ttf", 200)
    if missing := [c for c in text if bytes(font.getmask(c)) == bytes(font.getmask("\uffff"))]:
        raise InputError(
            f"The font has no '{missing[0]}'. Draw the target yourself, and give it as a flow file."
        )
    left, top, right, bottom = font.getbbox(text)
    font = font.font_variant(
        size=max(1, 200 * FILL * min(size[0] / (bottom - top), size[1] / (right - left)))
    )
    left, top, right, bottom = font.getbbox(text)
    x, y = (size[1] - left - right) / 2, (size[0] - top - bottom) / 2
    canvas = Image.new("L", size[::-1])
    drawing = ImageDraw.Draw(canvas)
    drawing.fontmode = "1"
    for index, character in enumerate(text):
        drawing.text((x + font.getlength(text[:index]), y), character, 1 + index % 2, font)
    values = np.array([BACKGROUND, -STROKE, STROKE], np.float32)[np.asarray(canvas)]
    return torch.from_numpy(values).expand(1, 2, -1, -1)
