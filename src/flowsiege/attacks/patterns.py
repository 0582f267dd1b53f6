"""Patches that need no optimization. Colors are (3,h,w) in [0,1]."""

import torch
from PIL import ImageColor
from pydantic import Field, field_validator
from torch import Tensor

from flowsiege._utils.options import split_options
from flowsiege._utils.seeding import create_generator
from flowsiege._utils.settings import Settings
from flowsiege.io.patches import add_disc_alpha
from flowsiege.ops.stripes import create_stripes

PATTERNS = ("stripes", "checkerboard", "noise")


class PatternOptions(Settings):
    """The options that may follow a pattern's name, as in `stripes:width=4`."""

    size: int = Field(100, ge=4, le=2048)
    width: int = Field(2, ge=1)  # of a stripe or square
    angle: float = 0.0  # degrees clockwise, from vertical stripes
    first: str = "white"
    second: str = "black"
    seed: int = Field(0, ge=0)

    @field_validator("first", "second")
    @classmethod
    def _check_color(cls, color: str) -> str:
        ImageColor.getrgb(color)
        return color


def create_noise(height: int, width: int, seed: int) -> Tensor:
    """Return (3,h,w) uniform noise: the control that any optimized patch must beat.

    Args:
        height: In pixels.
        width: Likewise.
        seed: Of the noise.
    """
    return torch.from_numpy(create_generator(seed, "noise patch").random((3, height, width), dtype="float32"))


def is_pattern(text: str) -> bool:
    """Return whether `text` starts with the name of a pattern."""
    return text.partition(":")[0].strip().lower() in PATTERNS


def create_pattern(text: str) -> Tensor:
    """Return the (4,p,p) disc for a `text` such as `stripes:size=102,width=4,first=red`."""
    name, values = split_options(text)
    options = PatternOptions.from_values(**values)
    size = options.size, options.size
    if name == "noise":
        return add_disc_alpha(create_noise(*size, options.seed))
    weights = create_stripes(*size, options.width, options.angle)
    if name == "checkerboard":
        weights = (weights == create_stripes(*size, options.width, options.angle + 90)).float()
    first, second = (
        torch.tensor(ImageColor.getrgb(c)[:3]).view(3, 1, 1) / 255 for c in (options.first, options.second)
    )
    return add_disc_alpha(torch.lerp(second, first, weights))
