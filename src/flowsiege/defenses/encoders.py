"""Finding, in any network, the features by which it matches the two frames."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from itertools import product

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege._utils.plugins import describe_exception
from flowsiege._utils.torch_modes import use_eager_execution
from flowsiege.errors import InputError
from flowsiege.io.images import to_tensor
from flowsiege.io.photographs import PHOTOGRAPHS, read_photograph
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import use_evaluation_mode
from flowsiege.ops.limiting import compute_norms
from flowsiege.ops.stripes import create_stripes

TILE_SIZE = 192
MAX_FEATURE_SCALE = 1 / 8  # of the frame's size; finer features only affect their neighborhood
RELATIVE_TOLERANCE = 1e-4
STRIPE_WIDTHS = 1, 2, 4, 8


@torch.no_grad()
def find_matching_features(network: FlowModel, device: torch.device) -> dict[nn.Module, Tensor]:
    """Return the layers of `network` whose output is matched, with its L2 norms on photographs.

    Such a layer is the last one at its resolution to depend on one frame only. `device` is the network's.
    """
    first = _create_mosaic(network, device)
    second = first.roll((2, 5), (2, 3))
    # Mirroring keeps a frame's mean, which some networks subtract from both.
    pairs = (first, second), (first.flip(3), second), (first, second.flip(3))
    baseline, first_flipped, second_flipped = (_record_layer_norms(network, *pair) for pair in pairs)
    last_layers: dict[torch.Size, nn.Module] = {}
    for layer, maps in baseline.items():
        others = first_flipped[layer], second_flipped[layer]
        shapes = {norms.shape for outputs in (maps, *others) for norms in outputs}
        if len(shapes) > 1 or any(len(outputs) != len(maps) for outputs in others):
            continue
        # For each output, whether it depends on frame 1 and on frame 2.
        dependencies = {
            tuple(bool((norms - other).abs().mean() > RELATIVE_TOLERANCE * norms.mean()) for other in changed)
            for norms, *changed in zip(maps, *others, strict=True)
        }
        is_coarse = maps[0].shape[-1] < 1.5 * MAX_FEATURE_SCALE * first.shape[-1]
        if dependencies == {(True, False), (False, True)} and is_coarse:
            last_layers[maps[0].shape] = layer
    return {layer: torch.cat(baseline[layer]).flatten() for layer in last_layers.values()}


@torch.no_grad()
def measure_stripe_norms(
    network: FlowModel, layers: Collection[nn.Module], device: torch.device
) -> dict[nn.Module, float]:
    """Return each layer's largest mean feature norm over stripe patterns pasted on the photographs.

    Args:
        network: The undefended network.
        layers: Submodules of `network`.
        device: The network's device.
    """
    frame = _create_mosaic(network, device)
    side = TILE_SIZE // 3
    rows, columns = frame.shape[2:]
    variants = list(product(STRIPE_WIDTHS, (0, 90)))
    centers = [
        (rows * (1 + 2 * (index % 2)) // 4, columns * (1 + index) // (len(variants) + 1))
        for index in range(len(variants))
    ]
    for (y, x), variant in zip(centers, variants, strict=True):
        stripes = create_stripes(side, side, *variant)
        frame[..., y - side // 2 : y + side // 2, x - side // 2 : x + side // 2] = stripes
    layer_norms = _record_layer_norms(network, frame, frame)
    padded_size = network.pad_frames(frame).shape[-2:]
    unpadded_slices = network.get_unpadded_box(frame).slices
    upsampled = {
        layer: F.interpolate(layer_norms[layer][0][None], padded_size)[unpadded_slices][0, 0]
        for layer in layers
    }
    radius = side // 4
    return {
        layer: max(float(values[y - radius : y + radius, x - radius : x + radius].mean()) for y, x in centers)
        for layer, values in upsampled.items()
    }


def _record_layer_norms(network: FlowModel, frame1: Tensor, frame2: Tensor) -> dict[nn.Module, list[Tensor]]:
    """Return one map of norms for each call and sample, with the layers in the order in which they finish."""
    layer_norms: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record_norms(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[1] > 3:  # not an image
            layer_norms[layer] += compute_norms(output.float())

    with ExitStack() as hooks, use_evaluation_mode(network), use_eager_execution(network):
        for layer in network.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(record_norms))
        try:
            network.compute_flow(frame1, frame2)
        except Exception as error:  # a user's network may raise anything
            size = "x".join(map(str, frame1.shape[2:]))
            raise InputError(
                f"guard calibrates {network.name} on frames of {size}, where it failed: "
                f"{describe_exception(error)} If it needs a size multiple, set size_multiple."
            ) from error
    return layer_norms


def _create_mosaic(network: FlowModel, device: torch.device) -> Tensor:
    resize_tile = partial(cv2.resize, dsize=(TILE_SIZE, TILE_SIZE), interpolation=cv2.INTER_AREA)
    tiles = [resize_tile(read_photograph(name)[:300, :300]) for name in PHOTOGRAPHS]
    mosaic = to_tensor(np.vstack([np.hstack(tiles[::2]), np.hstack(tiles[1::2])]))[None]
    return mosaic.to(device, next(network.parameters(), mosaic).dtype)
