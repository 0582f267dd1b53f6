"""Local correlation as matrix products, with no compiled extension.

Only pixels that lie a multiple of the stride apart are multiplied, so the maps split into independent
lattices. Each is cut into tiles; a tile is multiplied with its neighborhood in the other map, and the
displacements are gathered from the products.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from flowsiege.ops.geometry import divide_rounding_up

TILE_SIZE = 16  # smaller tiles waste fewer products, but copy more and multiply less efficiently


def compute_correlation(a: Tensor, b: Tensor, radius: int, stride: int) -> Tensor:
    """Return the mean over channels of a(y, x) * b(y + stride*i, x + stride*j).

    The result is (B,(2*radius+1)**2,H,W), with i the slow index.

    Args:
        a: (B,C,H,W).
        b: Likewise; zero outside the map.
        radius: The largest displacement, in multiples of `stride`.
        stride: The spacing of the displacements in pixels.
    """
    if has_torch_function((a, b)):
        return handle_torch_function(compute_correlation, (a, b), a, b, radius, stride)
    return compute_partial_correlation(a, b, (0, 0), radius, stride)


def compute_partial_correlation(
    a: Tensor, b: Tensor, corner: tuple[int, ...], radius: int, stride: int
) -> Tensor:
    """Return `compute_correlation` for a region of the first map.

    Args:
        a: (B,C,h,w): the region.
        b: (B,C,H,W).
        corner: The top and left of the region in `b`'s map.
        radius: The largest displacement, in multiples of `stride`.
        stride: The spacing of the displacements in pixels.
    """
    batch, channels, height, width = a.shape
    y, x = (
        _tile_axis(a.shape[axis], b.shape[axis], corner[axis], radius, stride, a.device) for axis in (-2, -1)
    )
    products = (
        _gather_tiles(a / channels, y.tile_positions, x.tile_positions)
        @ _gather_tiles(b, y.neighbor_positions, x.neighbor_positions).mT
    )
    indices = y.indices[:, None, :, None] * x.neighbor_positions.shape[2] + x.indices[None, :, None, :]
    indices = indices.view(1, products.shape[1], -1).expand(len(products), -1, -1)
    cost = products.gather(2, indices).view(
        batch,
        len(y.tile_positions),
        len(x.tile_positions),
        stride,
        stride,
        len(y.indices),
        len(x.indices),
        -1,
    )
    cost = cost.permute(0, 1, 5, 3, 2, 6, 4, 7).reshape(
        batch, y.tile_positions.numel(), x.tile_positions.numel(), -1
    )
    return cost.permute(0, 3, 1, 2)[..., :height, :width]


class _AxisTiling(NamedTuple):
    tile_positions: Tensor  # (tiles, stride, n): positions in `a`
    neighbor_positions: Tensor  # (tiles, stride, m): positions in `b`
    indices: Tensor  # (n, 2*radius+1): which of the m each displacement reads


def _tile_axis(
    length: int, map_length: int, corner: int, radius: int, stride: int, device: torch.device
) -> _AxisTiling:
    def create_range(*limits: int) -> Tensor:
        return torch.arange(*limits, device=device)

    lattice = divide_rounding_up(length, stride)
    count = 1
    if lattice > min(2 * TILE_SIZE, 4 * radius):
        count = divide_rounding_up(lattice, min(TILE_SIZE, 2 * max(radius, 1)))
    tile = divide_rounding_up(lattice, count)
    before = after = radius
    if count == 1:  # beyond the map, one position of zeros serves every displacement
        before = min(radius, divide_rounding_up(corner, stride) + 1)
        after = min(radius, divide_rounding_up(map_length - corner, stride) - tile + 1)
    starts = (tile * stride * create_range(count)[:, None] + create_range(stride))[..., None]
    indices = (create_range(tile)[:, None] + create_range(-radius, radius + 1)).clamp(
        -before, tile + after - 1
    ) + before
    return _AxisTiling(
        starts + stride * create_range(tile),
        corner + starts + stride * create_range(-before, tile + after),
        indices,
    )


def _gather_tiles(features: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Gather (B,C,H,W) into (tiles, pixels, C)."""
    batch, channels, height, width = features.shape
    pixels = y.shape[2] * x.shape[2]
    y, x = y[:, None, :, None, :, None], x[None, :, None, :, None, :]
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    first = torch.arange(batch, device=y.device).view(-1, 1, 1, 1, 1, 1, 1) * height * width
    # Whatever lies beyond the map reads the row of zeros that ends the table.
    index = torch.where(inside, first + y * width + x, batch * height * width).flatten()
    table = F.pad(features.permute(0, 2, 3, 1).reshape(-1, channels), (0, 0, 0, 1))
    return table.index_select(0, index).view(-1, pixels, channels)
