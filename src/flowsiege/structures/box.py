"""Rectangles of pixels."""

from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """Rows `top` to `bottom` and columns `left` to `right`, the ends excluded."""

    top: int
    left: int
    bottom: int
    right: int

    @staticmethod
    def from_image(image: Tensor) -> "Box":
        """Return the box that covers a (...,H,W) `image`."""
        return Box(0, 0, image.shape[-2], image.shape[-1])

    @property
    def height(self) -> int:
        """The number of rows."""
        return self.bottom - self.top

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.right - self.left

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.height * self.width

    @property
    def slices(self) -> tuple[EllipsisType, slice, slice]:
        """The index that selects this box from a (...,H,W) tensor."""
        return ..., slice(self.top, self.bottom), slice(self.left, self.right)

    def add_margin(self, margin: int) -> "Box":
        """Return this box extended by `margin` pixels on each side."""
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def relative_to(self, outer: "Box") -> "Box":
        """Return this box in coordinates that start at the corner of `outer`."""
        return Box(
            self.top - outer.top,
            self.left - outer.left,
            self.bottom - outer.top,
            self.right - outer.left,
        )

    def __and__(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, max(top, bottom), max(left, right))

    def __or__(self, other: "Box") -> "Box":
        return Box(
            min(self.top, other.top),
            min(self.left, other.left),
            max(self.bottom, other.bottom),
            max(self.right, other.right),
        )

    @staticmethod
    def from_mask(mask: Tensor) -> "Box":
        """Return the smallest box that holds every true pixel of an (H,W) `mask`; empty if there is none."""
        values = mask.view(torch.uint8)
        rows, columns = values.amax(1).nonzero(), values.amax(0).nonzero()
        if not len(rows):
            return Box(0, 0, 0, 0)
        return Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)

    def include_pixels(self, mask: Tensor) -> "Box":
        """Return the smallest box that holds this one and every true pixel of an (H,W) `mask`."""
        other = Box.from_mask(mask)
        return self | other if other.area else self
