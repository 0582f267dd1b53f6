"""RAFT's correlation pyramid and its lookup.

Pooling is linear, so the pooled correlation is the correlation with pooled features. All levels of
frame 2 go in one table, and a lookup needs the products of each frame-1 pixel with a few of its rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 4
MAX_STORED_BYTES = 2**29  # per pair; KITTI and Sintel fit, HD does not
TILE_SIZE = 16


class CorrelationPyramid:
    """The correlation of all pairs of pixels, at `LEVELS` resolutions of frame 2.

    Args:
        features1: (B,C,H,W) of frame 1.
        features2: Likewise, of frame 2.
        radius: The lookup radius, in cells of each level.
    """

    def __init__(self, features1: Tensor, features2: Tensor, radius: int):
        levels = [features2]
        while len(levels) < LEVELS:
            levels.append(F.avg_pool2d(levels[-1], 2))
        table = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)
        features1 = features1.permute(0, 2, 3, 1) / features1.shape[1] ** 0.5
        sides = [[level.shape[3], level.shape[2]] for level in levels]
        starts = [sum(width * height for width, height in sides[:index]) for index in range(LEVELS)]
        constants = torch.tensor([[*sides[index], starts[index], 2**index] for index in range(LEVELS)])
        self.sides, self.starts, self.scales = constants.to(features1.device, non_blocking=True).split(
            [2, 1, 1], 1
        )
        self.offsets = torch.arange(-radius, radius + 2, device=features1.device)
        is_stored = (
            features1.shape[1] * features1.shape[2] * table.shape[1] * features1.element_size()
            <= MAX_STORED_BYTES
        )
        with torch.autocast("cuda" if features1.is_cuda else "cpu", enabled=False):
            products_type = _StoredProducts if is_stored else _OnDemandProducts
            self.products = products_type(features1.detach().contiguous(), table.detach())
        self.token = _CollectGradients.apply(features1, table, self.products)

    def look_up(self, targets: Tensor) -> Tensor:
        """Sample every level around (B,2,H,W) positions `targets`; x is the slow index of the channels."""
        positions = targets.permute(0, 2, 3, 1).contiguous()[..., None, :] / self.scales  # (B,H,W,level,xy)
        corners = positions.floor()
        neighbors = corners.long()[..., None] + self.offsets
        clipped = neighbors.clamp(min=0).minimum(self.sides[..., None] - 1)
        x, y = clipped.unbind(-2)
        window = _ReadWindows.apply(self.token, self.products, x + self.starts, y * self.sides[:, :1])

        # All offsets share one fraction, so sampling is a blend of neighbors along each axis.
        inside, fraction = clipped == neighbors, (positions - corners)[..., None]
        low, high = inside[..., :-1] * (1 - fraction), inside[..., 1:] * fraction
        return _InterpolateWindows.apply(window, low, high).flatten(3).permute(0, 3, 1, 2)


class _StoredProducts:
    """Every product, computed once."""

    def __init__(self, features1: Tensor, table: Tensor):
        self.features1, self.table = features1, table
        self.volume = _compute_products(features1, table)
        self.gradient: Tensor | None = None

    def read_products(self, index: Tensor) -> Tensor:
        return self.volume.gather(3, index)

    def accumulate_gradient(self, index: Tensor, gradient: Tensor) -> None:
        if self.gradient is None:
            self.gradient = self.volume.zero_()  # all lookups are done, so its memory is free
        self.gradient.scatter_add_(3, index, gradient)

    def take_gradients(self) -> tuple[Tensor, Tensor]:
        gradient, self.gradient = self.gradient, None
        assert gradient is not None
        by_row = _compute_products(self.features1.flatten(1, 2).mT[:, None], gradient.flatten(1, 2).mT)
        return _compute_products(gradient, self.table.mT), by_row[:, 0].mT


def _compute_products(pixels: Tensor, rows: Tensor) -> Tensor:
    """(B,H,W,C) and (B,N,C) -> (B,H,W,N). On a CPU, oneDNN's convolution is faster than `matmul`."""
    if not pixels.is_cpu or not rows.is_contiguous():
        return (pixels.flatten(1, 2) @ rows.mT).unflatten(1, pixels.shape[1:3])
    parts = [
        F.conv2d(sample_pixels[None].permute(0, 3, 1, 2), sample_rows[..., None, None])
        for sample_pixels, sample_rows in zip(pixels, rows, strict=True)
    ]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).permute(0, 2, 3, 1).contiguous()


class _OnDemandProducts:
    """For large frames: multiplies each tile only by the rows that it looks up, so memory is linear."""

    def __init__(self, features1: Tensor, table: Tensor):
        self.features1, self.table = features1, table
        self.gradients: tuple[Tensor, Tensor] | None = None

    def _iterate_tiles(self, index: Tensor) -> Iterator[tuple[tuple[int, slice, slice], Tensor, Tensor]]:
        """Yield each tile, the table's rows that it needs, and its index into just those."""
        batch, height, width, _ = index.shape
        for sample in range(batch):
            for top in range(0, height, TILE_SIZE):
                for left in range(0, width, TILE_SIZE):
                    tile = sample, slice(top, top + TILE_SIZE), slice(left, left + TILE_SIZE)
                    used = index.new_zeros(self.table.shape[1]).index_fill_(0, index[tile].flatten(), 1)
                    yield tile, used.nonzero()[:, 0], (used.cumsum(0) - 1).take(index[tile])

    def read_products(self, index: Tensor) -> Tensor:
        values = self.features1.new_empty(index.shape)
        for tile, rows, local in self._iterate_tiles(index):
            with torch.autocast("cuda" if index.is_cuda else "cpu", enabled=False):
                values[tile] = (self.features1[tile] @ self.table[tile[0], rows].T).gather(2, local)
        return values

    def accumulate_gradient(self, index: Tensor, gradient: Tensor) -> None:
        self.gradients = self.gradients or (torch.zeros_like(self.features1), torch.zeros_like(self.table))
        for tile, rows, local in self._iterate_tiles(index):
            scattered = gradient.new_zeros(*local.shape[:2], len(rows)).scatter_add_(2, local, gradient[tile])
            self.gradients[0][tile] += scattered @ self.table[tile[0], rows]
            self.gradients[1][tile[0]].index_add_(
                0, rows, scattered.flatten(0, 1).T @ self.features1[tile].flatten(0, 1)
            )

    def take_gradients(self) -> tuple[Tensor, Tensor]:
        gradients, self.gradients = self.gradients, None
        assert gradients is not None
        return gradients


class _CollectGradients(torch.autograd.Function):
    """Returns the gradient accumulated by all lookups. With plain autograd, each would allocate a volume."""

    @staticmethod
    def forward(
        ctx: Any, features1: Tensor, table: Tensor, products: _StoredProducts | _OnDemandProducts
    ) -> Tensor:
        ctx.products = products
        return features1.new_zeros(())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.products.take_gradients(), None


class _ReadWindows(torch.autograd.Function):
    """Reads windows of products. The token orders `_CollectGradients.backward` after this one's."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, products: _StoredProducts | _OnDemandProducts, x: Tensor, y: Tensor
    ) -> Tensor:
        ctx.products = products
        ctx.save_for_backward(x, y)
        index = x[..., :, None] + y[..., None, :]
        return products.read_products(index.flatten(3)).view(index.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        ctx.products.accumulate_gradient((x[..., :, None] + y[..., None, :]).flatten(3), gradient.flatten(3))
        return gradient.new_zeros(()), None, None, None


class _InterpolateWindows(torch.autograd.Function):
    """(..., n+1, n+1) -> (..., n, n), weighting each value and its next neighbor along x, then y."""

    @staticmethod
    def forward(ctx: Any, window: Tensor, low: Tensor, high: Tensor) -> Tensor:
        ctx.save_for_backward(low, high)
        along_x = (window[..., :-1, :] * low[..., 0, :, None]).addcmul_(
            window[..., 1:, :], high[..., 0, :, None]
        )
        return (along_x[..., :-1] * low[..., 1, None, :]).addcmul_(along_x[..., 1:], high[..., 1, None, :])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        low, high = ctx.saved_tensors
        along_x = F.pad(gradient * low[..., 1, None, :], (0, 1))
        along_x[..., 1:].addcmul_(gradient, high[..., 1, None, :])
        window = F.pad(along_x * low[..., 0, :, None], (0, 0, 0, 1))
        window[..., 1:, :].addcmul_(along_x, high[..., 0, :, None])
        return window, None, None
