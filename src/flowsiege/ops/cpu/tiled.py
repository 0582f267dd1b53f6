"""Convolutions with fewer products: along x, tiles are transformed and multiplied point by point.

Along y the convolution stays an ordinary one, which oneDNN runs for all points as groups.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.ops.cpu.packed import Kernel, create_direct_kernel
from flowsiege.ops.geometry import Geometry, Pair, divide_rounding_up

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would lose precision
FOURIER_TILE = 32
STRIP_BYTES = 2**23  # of transformed values, which should stay in the cache


def create_tiled_kernel(weight: Tensor, geometry: Geometry, output_padding: Pair) -> Kernel:
    """Return a stride-1 kernel. Rows of 3, 5 and 7 taps cost 1.3, 2 and 1.8 products per pixel.

    Args:
        weight: The constant weight of the convolution.
        geometry: Its hyperparameters.
        output_padding: Additional output rows and columns; nonzero only if transposed.
    """
    outputs, inputs, rows, columns = weight.shape
    padding_y, padding_x = geometry.padding
    if rows > columns:
        swapped_kernel = create_tiled_kernel(
            weight.mT, Geometry((columns, rows), (1, 1), (padding_x, padding_y)), output_padding
        )
        return lambda x, bias: swapped_kernel(x.mT, bias).mT
    create_transforms = _create_toom_cook_transforms if columns <= 5 else _create_fourier_transforms
    forward, at_points, inverse = create_transforms(weight.double())
    forward, inverse = forward.float().contiguous(), inverse.float().contiguous()
    points, tile = forward.shape
    step = len(inverse)
    along_y = Geometry((rows, 1), (1, 1), (0, 0))
    multiply = create_direct_kernel(at_points.flatten(0, 1)[..., None].float(), along_y, groups=points)

    def convolve_strip(padded: Tensor) -> Tensor:
        """Rows lie end to end, so all tiles are one strided view. The last row only ends the last tile."""
        row_count = len(padded) - 1
        count = padded.shape[1] // step
        tiles = padded.as_strided((row_count * count, tile, inputs), (step * inputs, inputs, 1))
        values = torch.bmm(forward.expand(len(tiles), -1, -1), tiles).view(1, row_count, count, -1)
        values = multiply(values.permute(0, 3, 1, 2), None).permute(0, 2, 3, 1).reshape(-1, points, outputs)
        return torch.bmm(inverse.expand(len(values), -1, -1), values).view(-1, count * step, outputs)

    def run_kernel(x: Tensor, bias: Tensor | None) -> Tensor:
        batch, _, height, width = x.shape
        size = height + 2 * padding_y - rows + 1, width + 2 * padding_x - columns + 1
        # The zeros before one row also follow the row before.
        count = divide_rounding_up(max(width + padding_x, size[1]), step)
        transformed_bytes = size[0] * count * points * (inputs + outputs) * x.element_size()
        strip_count = min(
            divide_rounding_up(transformed_bytes, STRIP_BYTES), divide_rounding_up(size[0], 4 * rows)
        )
        result = x.new_empty(batch, *size, outputs)
        for pixels, output in zip(x.permute(0, 2, 3, 1), result, strict=True):
            top = -padding_y
            for output_strip in output.tensor_split(strip_count):
                below = top + len(output_strip) + rows - height
                padded = F.pad(pixels, (0, 0, padding_x, count * step - padding_x - width, -top, below))
                values = convolve_strip(padded.contiguous())[:, : size[1]]
                if bias is None:
                    output_strip.copy_(values)
                else:
                    torch.add(values, bias, out=output_strip)
                top += len(output_strip)
        return result.permute(0, 3, 1, 2)

    return run_kernel


def _create_toom_cook_transforms(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input's transform, the weights at each point, and the transform back (Winograd 1980)."""

    def create_vandermonde_matrix(terms: int) -> Tensor:
        powers = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([powers, torch.eye(terms)[-1:]])

    tile = len(POINTS) + 1
    taps = weight.shape[3]
    at_points = (weight @ create_vandermonde_matrix(taps).T).permute(3, 0, 1, 2)
    return (
        create_vandermonde_matrix(tile).inverse().T,
        at_points,
        create_vandermonde_matrix(tile - taps + 1).T,
    )


def _create_fourier_transforms(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same for the Fourier basis, with Gauss's three real products for a complex one.

    Half-integer frequencies make every one of them complex.
    """
    steps = torch.arange(FOURIER_TILE, dtype=torch.float64)
    taps = weight.shape[3]
    angles = 2 * math.pi / FOURIER_TILE * torch.outer(steps[: FOURIER_TILE // 2] + 0.5, steps)
    cos, sin = angles.cos(), angles.sin()
    at_points = (weight @ torch.cat([cos, -sin - cos, cos - sin])[:, :taps].T).permute(3, 0, 1, 2)
    inverse = torch.cat([cos - sin, cos, sin]).T[: FOURIER_TILE - taps + 1] * 2 / FOURIER_TILE
    return torch.cat([cos - sin, -sin, cos]), at_points, inverse
