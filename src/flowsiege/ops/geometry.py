"""Which pixels a convolution reads and writes."""

from typing import NamedTuple

from flowsiege.structures.box import Box

Pair = tuple[int, int]


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """Return the ceiling of `dividend / divisor`, for a positive `divisor`."""
    return (dividend + divisor - 1) // divisor


class Geometry(NamedTuple):
    """The hyperparameters of a convolution, each as (rows, columns)."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)
    transposed: bool = False

    def compute_affected_box(self, box: Box) -> Box:
        """Return the outputs that depend on the inputs in `box`, not yet clipped to the map."""
        return self._map_to_fine(box) if self.transposed else self._map_to_coarse(box)

    def compute_input_box(self, box: Box) -> Box:
        """Return the inputs that the outputs in `box` read, with the corner aligned to the stride."""
        if self.transposed:
            return self._map_to_coarse(box)
        top, left, bottom, right = self._map_to_fine(box)
        return Box(top - top % self.stride[0], left - left % self.stride[1], bottom, right)

    def compute_output_corner(self, box: Box) -> Pair:
        """Return the top and left, in the whole output, of the result for the input `box`."""
        if self.transposed:
            return box.top * self.stride[0], box.left * self.stride[1]
        return box.top // self.stride[0], box.left // self.stride[1]

    def _list_axes(self, box: Box) -> list[tuple[int, int, int, int, int]]:
        extent = [
            (kernel - 1) * dilation for kernel, dilation in zip(self.kernel, self.dilation, strict=True)
        ]
        return list(zip(box[:2], box[2:], extent, self.stride, self.padding, strict=True))

    def _map_to_fine(self, box: Box) -> Box:
        """From the coarse side to the fine: every pixel under the kernels of a box."""
        (top, bottom), (left, right) = (
            (start * stride - padding, (end - 1) * stride - padding + extent + 1)
            for start, end, extent, stride, padding in self._list_axes(box)
        )
        return Box(top, left, bottom, right)

    def _map_to_coarse(self, box: Box) -> Box:
        """From the fine side to the coarse: every kernel that overlaps a box."""
        (top, bottom), (left, right) = (
            (divide_rounding_up(start + padding - extent, stride), (end - 1 + padding) // stride + 1)
            for start, end, extent, stride, padding in self._list_axes(box)
        )
        return Box(top, left, bottom, right)
