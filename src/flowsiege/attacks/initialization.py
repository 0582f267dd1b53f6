"""The patches that a search starts from."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.ops.stripes import create_stripes

DECOY_SIDE = 14
MIN_WIDENED_STRIPE = 4  # pixels; narrower black stripes would vanish
GRAY_NOISE = 0.1  # standard deviation


class Evasion(NamedTuple):
    """A change to stripes that may get them past a defense.

    Attributes:
        widens_stripes: As in `create_initial_colors`.
        decoy: The `square` of `create_decoy`, or None for no decoy.
    """

    widens_stripes: bool = False
    decoy: int | None = None


EVASIONS = Evasion(), Evasion(decoy=1), Evasion(widens_stripes=True), Evasion(widens_stripes=True, decoy=2)


def create_gray_colors(size: tuple[int, int], *key: int) -> Tensor:
    """Return (3,h,w) gray of `size`, with Gaussian noise that follows from `key`."""
    noise = create_generator(*key, "gray patch").standard_normal((3, *size), dtype="float32")
    return (0.5 + GRAY_NOISE * torch.from_numpy(noise)).clamp(0, 1)


def create_initial_colors(size: tuple[int, int], *, has_rings: bool, widens_stripes: bool) -> list[Tensor]:
    """Return (3,h,w) colors, the most promising first.

    FlowNetC is vulnerable to narrow stripes, and a coarse-to-fine network to broad ones or plain white.

    Args:
        size: Height and width in pixels.
        has_rings: Whether to add rings, which still match when the patch rotates between the frames.
        widens_stripes: Whether white stripes are wider by what a defense that darkens edges takes from them.
    """
    broad, half, whole = max(1, min(size) // 3), max(1, size[1] // 2), max(size)
    kinds = (6, 90), (half, 0), (6, 0), (whole, 0), (12, 90), (2, 0), (12, 0), (3, 90), (broad, 90), (1, 0)
    y, x = (torch.arange(side) - (side - 1) / 2 for side in size)
    radius = x.hypot(y[:, None]).expand(3, -1, -1)
    candidates = [(radius // width % 2).float() for width in (6, 9)] if has_rings else []
    for width, angle in dict.fromkeys(kinds):
        colors = create_stripes(*size, width, angle)
        candidates.append(
            F.max_pool2d(colors, 3, 1, 1) if widens_stripes and width >= MIN_WIDENED_STRIPE else colors
        )
    return candidates


def create_decoy(size: tuple[int, int], square: int) -> Tensor:
    """Return a (4,h,w) overlay with a small checkerboard.

    To a defense that normalizes by the frame's largest derivative, all else then looks smooth.

    Args:
        size: Height and width of the patch, in pixels.
        square: The side of a square in pixels: 2 maximizes the first derivative, and 1 the second.
    """
    height, width = size
    side = min(DECOY_SIDE, min(size) // 3)
    top, left = height - side - height // 25, (width - side) // 2
    colors = create_stripes(height, width, square) == create_stripes(height, width, square, 90)
    alpha = torch.zeros(1, height, width)
    alpha[:, top : top + side, left : left + side] = 1
    return torch.cat([colors.float(), alpha])
