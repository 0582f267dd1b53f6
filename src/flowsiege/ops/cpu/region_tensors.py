"""Exact recomputation of only the activations that depend on a patch.

A `RegionTensor` represents a tensor that equals a known clean one outside a box. A network's ordinary
forward pass runs on them: each operation below computes just the outputs that can have changed,
and any other operation gets the whole tensor. So no graph is written twice, and none can be wrong
for using an operation that this file does not know.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partialmethod, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flowsiege.ops.convolution import apply_convolution
from flowsiege.ops.correlation import compute_correlation, compute_partial_correlation
from flowsiege.ops.geometry import Geometry
from flowsiege.ops.limiting import limit_norm
from flowsiege.structures.box import Box

MAX_AREA_FRACTION = 0.8  # of a map; beyond it, cropping and copying cost more than they save
MAX_CORRELATION_FRACTION = 0.2
MAX_CACHE_BYTES = 2**30
EMPTY_BOX = Box(0, 0, 0, 0)


class ActivationCache:
    """One pair's clean activations, by operation and operands. `constants` are the network's tensors."""

    def __init__(self, constants: Iterable[Tensor]):
        self.constants = {id(tensor) for tensor in constants}
        self.results: dict[object, Tensor] = {}
        self.bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether the activations exceed `MAX_CACHE_BYTES`."""
        return self.bytes > MAX_CACHE_BYTES

    def get_clean_output(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Return an operation's output for the clean pair, computed on first use.

        Args:
            function: The operation.
            args: Its positional arguments; a `RegionTensor` stands for its clean tensor.
            kwargs: Its keyword arguments.
        """
        args = _map_regions(args, lambda region: region.clean)
        key = function, _create_cache_key(args), tuple(kwargs.items())
        if key not in self.results:
            with torch.no_grad():
                self.results[key] = function(*args, **kwargs)
            if not any(self.results[key] is operand for operand in args):  # as after an activation in place
                self.bytes += self.results[key].nbytes
        return self.results[key]

    def is_cacheable(self, operand: Any) -> bool:
        """Return whether `operand` is the same in every pass, or has a clean version here."""
        if isinstance(operand, list | tuple):
            return all(map(self.is_cacheable, operand))
        return not isinstance(operand, Tensor) or id(operand) in self.constants


class RegionTensor:
    """A tensor that differs from a clean one only inside a box.

    Args:
        cache: The clean activations of its pair.
        clean: (1,C,H,W).
        box: The region that may differ.
        values: (1,C,h,w) inside `box`, or None if that is empty.
    """

    def __init__(
        self, cache: ActivationCache, clean: Tensor, box: Box = EMPTY_BOX, values: Tensor | None = None
    ):
        self.cache, self.clean, self.box, self.values = cache, clean, box, values
        self.shape = clean.shape
        self._dense: Tensor | None = None

    def crop_values(self, box: Box) -> Tensor:
        """Return the values in `box`, which must lie inside the map."""
        if self.values is not None and box == self.box:
            return self.values
        crop = self.clean[box.slices].clone()
        shared = box & self.box
        if self.values is not None and shared.area:
            inside = self.values if shared == self.box else self.values[shared.relative_to(self.box).slices]
            crop[shared.relative_to(box).slices] = inside
        return crop

    def to_dense(self) -> Tensor:
        """Return the (1,C,H,W) values as a plain tensor."""
        if self._dense is None:
            self._dense = self.crop_values(Box.from_image(self.clean))
        return self._dense

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(function)
        regions: list[RegionTensor] = []
        _map_regions(args, regions.append)
        cache = regions[0].cache if regions else None
        if (
            rule
            and cache
            and not cache.is_full
            and cache.is_cacheable([args, *kwargs.values()])
            and _is_local(function, args, kwargs)
        ):
            clean = cache.get_clean_output(function, args, kwargs)
            if not any(region.box.area for region in regions):
                return RegionTensor(cache, clean)
            if (update := rule(function, clean, regions, args, kwargs)) is not None:
                return RegionTensor(cache, clean, *update)
        keywords = {key: _map_regions(value, RegionTensor.to_dense) for key, value in kwargs.items()}
        return function(*_map_regions(args, RegionTensor.to_dense), **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("_"):
            raise AttributeError(
                f"A RegionTensor cannot be changed in place by {name}. Use its functional form."
            )
        return getattr(self.to_dense(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.to_dense()[index]

    def _apply_operator(self, function: Callable[..., Tensor], other: Any) -> Any:
        return self.__torch_function__(function, (), (self, other))

    __add__ = __radd__ = partialmethod(_apply_operator, torch.add)
    __mul__ = __rmul__ = partialmethod(_apply_operator, torch.mul)
    __sub__ = partialmethod(_apply_operator, torch.sub)
    __truediv__ = partialmethod(_apply_operator, torch.div)


RegionUpdate = tuple[Box, Tensor] | None  # None: computing the whole map is faster


def _map_regions(operand: Any, function: Callable[[RegionTensor], Any]) -> Any:
    if type(operand) in (list, tuple):
        return type(operand)(_map_regions(item, function) for item in operand)
    return function(operand) if isinstance(operand, RegionTensor) else operand


def _create_cache_key(operand: Any) -> Any:
    if isinstance(operand, list | tuple):
        return tuple(map(_create_cache_key, operand))
    return id(operand) if isinstance(operand, Tensor) else operand


def _is_local(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether this call treats pixels independently, which depends on its arguments."""
    if function is torch.cat:
        return (args[1] if len(args) > 1 else kwargs.get("dim")) == 1
    if function is torch.flip:
        return args[1] == [1]
    return not (function is F.batch_norm and kwargs["training"])


def _is_too_large(box: Box, clean: Tensor, max_fraction: float = MAX_AREA_FRACTION) -> bool:
    return box.area > max_fraction * Box.from_image(clean).area


def _recompute_pointwise(
    function: Callable[..., Tensor], clean: Tensor, regions: list[RegionTensor], args: Any, kwargs: Any
) -> RegionUpdate:
    box = reduce(operator.or_, (region.box for region in regions if region.box.area))
    if len(regions) > 1 and _is_too_large(box, clean):
        return None
    return box, function(*_map_regions(args, lambda region: region.crop_values(box)), **kwargs)


def _recompute_convolution(
    function: Callable[..., Tensor], clean: Tensor, regions: list[RegionTensor], args: Any, kwargs: Any
) -> RegionUpdate:
    """Convolve a crop with a margin, and keep the outputs that the crop's own padding did not touch."""
    region = regions[0]
    geometry = args[3]
    assert isinstance(geometry, Geometry)
    box = geometry.compute_affected_box(region.box) & Box.from_image(clean)
    source = geometry.compute_input_box(box) & Box.from_image(region.clean)
    if not box.area or _is_too_large(source, region.clean):
        return None
    kept = box.relative_to(Box(*geometry.compute_output_corner(source), 0, 0))
    return box, function(region.crop_values(source), *args[1:])[kept.slices].clone()


def _recompute_correlation(
    function: Callable[..., Tensor], clean: Tensor, regions: list[RegionTensor], args: Any, kwargs: Any
) -> RegionUpdate:
    """Only products with a changed pixel on either side are new: a few in each of many cells."""
    if len(regions) < 2:
        return None
    changed = regions[0].box | regions[1].box
    if _is_too_large(changed, clean, MAX_CORRELATION_FRACTION):
        return None
    a, b, radius, stride = args
    box = changed.add_margin(radius * stride) & Box.from_image(clean)
    inner = changed.relative_to(box)
    cost = clean[box.slices].permute(0, 2, 3, 1).contiguous().clone()

    # Seen from frame 2, channel c of a pixel is channel -1-c of the frame-1 pixel that it names.
    backward = compute_partial_correlation(
        b.crop_values(changed), a.crop_values(box), inner[:2], radius, stride
    )
    offsets = stride * torch.arange(-radius, radius + 1, device=clean.device)
    y = torch.arange(inner.top, inner.bottom, device=clean.device).view(-1, 1, 1, 1) + offsets[:, None]
    x = torch.arange(inner.left, inner.right, device=clean.device).view(-1, 1, 1) + offsets
    channels = cost.shape[3]
    mirrored = torch.arange(channels - 1, -1, -1, device=clean.device).view(len(offsets), -1)
    inside = ((y >= 0) & (y < box.height) & (x >= 0) & (x < box.width)).flatten().nonzero()[:, 0]
    index = ((y * box.width + x) * channels + mirrored).flatten()[inside]
    cost = (
        cost.view(-1)
        .scatter_(0, index, backward.permute(0, 2, 3, 1).flatten().gather(0, inside))
        .view_as(cost)
    )

    cost = cost.permute(0, 3, 1, 2)
    cost[inner.slices] = compute_partial_correlation(
        a.crop_values(changed), b.crop_values(box), inner[:2], radius, stride
    )
    return box, cost


POINTWISE = (
    torch.add,
    torch.sub,
    torch.mul,
    torch.div,
    torch.cat,
    torch.flip,
    F.relu,
    F.leaky_relu,
    F.batch_norm,
    limit_norm,
)
RULES: dict[Callable[..., Any], Callable[..., RegionUpdate]] = {
    **dict.fromkeys(POINTWISE, _recompute_pointwise),
    apply_convolution: _recompute_convolution,
    compute_correlation: _recompute_correlation,
}
