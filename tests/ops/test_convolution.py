import copy
import gc

import pytest
import torch
from helpers import compute_relative_error
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from flowsiege.ops.convolution import Conv, UpConv
from flowsiege.ops.cpu import frozen, kernels

LAYERS = {
    "plain": lambda: Conv(20, 24, 3, 1, 1),
    "strided from a frame": lambda: Conv(3, 16, 7, 2, 3),
    "strided and dilated": lambda: Conv(5, 18, 5, 2, 4, 2),
    "dilated": lambda: Conv(16, 2, 3, 1, 4, 4),
    "shortcut": lambda: Conv(8, 16, 1, 2),
    "to two channels": lambda: Conv(17, 2, 3, 1, 1),
    "from eight channels": lambda: Conv(8, 32, 7, 1, 3),
    "wide": lambda: Conv(16, 32, 7, 1, 3),
    "deep": lambda: Conv(64, 64, 3, 1, 1),
    "deep and widely padded": lambda: Conv(64, 64, 3, 1, (1, 2)),
    "tall": lambda: Conv(128, 112, (5, 1), 1, (2, 0)),
    "stride 2": lambda: Conv(64, 128, 5, 2, 2),
    "flat": lambda: Conv(16, 16, (1, 5), 1, (0, 2), bias=False),
    "up": lambda: UpConv(18, 16),
    "up to two channels": lambda: UpConv(18, 2),
}


@pytest.mark.parametrize("name", LAYERS)
@given(batch=st.integers(1, 2), height=st.integers(1, 48), width=st.integers(1, 90))
@example(batch=2, height=61, width=52)
def test_frozen_layers_match_torch(name, batch, height, width):
    torch.manual_seed(width)
    layer = LAYERS[name]().requires_grad_(False)
    x = torch.randn(batch, layer.in_channels, height, width, requires_grad=True)
    expected = (nn.ConvTranspose2d if layer.transposed else nn.Conv2d).forward(
        copy.deepcopy(layer).double(), x.double()
    )
    actual = layer(x)
    weights = torch.randn_like(expected)
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < 5e-6
    gradients = [
        torch.autograd.grad(y, x, weights.to(y.dtype))[0] for y in (actual.relu_(), expected * (actual > 0))
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["deep", "tall", "wide"])
def test_multiple_strips_match_torch(monkeypatch, name):
    monkeypatch.setattr("flowsiege.ops.cpu.tiled.STRIP_BYTES", 1000)
    layer = LAYERS[name]().requires_grad_(False)
    x = torch.randn(1, layer.in_channels, 90, 50)
    assert compute_relative_error(layer(x), nn.Conv2d.forward(layer, x)) < 5e-6


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_layers_cover_every_kernel():
    used = set()
    for build in LAYERS.values():
        layer = build().requires_grad_(False)
        layer(torch.randn(1, layer.in_channels, 40, 100, requires_grad=True)).sum().backward()
        used |= {key[0] for key in frozen._PACKED_WEIGHTS[layer.weight].kernels}
    assert used == {
        kernels.create_direct_kernel,
        kernels.create_transposed_kernel,
        kernels.create_blocked_kernel,
        kernels.create_phased_kernel,
        kernels.create_tiled_kernel,
        kernels.create_folded_kernel,
    }


@pytest.mark.parametrize(
    "change", [lambda w: w[0, 0, 0, 1].add_(1), lambda w: w.data.mul_(2), lambda w: setattr(w, "data", w + 1)]
)
def test_changed_weights_are_repacked(change):
    layer = LAYERS["plain"]().requires_grad_(False)
    x = torch.randn(1, 20, 5, 5)
    layer(x)
    change(layer.weight)
    torch.testing.assert_close(layer(x), nn.Conv2d.forward(layer, x))


def test_packed_weights_are_freed_with_their_layer():
    gc.collect()
    before = len(frozen._PACKED_WEIGHTS)
    LAYERS["plain"]().requires_grad_(False)(torch.randn(1, 20, 5, 5))
    gc.collect()
    assert len(frozen._PACKED_WEIGHTS) == before
