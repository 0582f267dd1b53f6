"""Incremental recomputation against the dense path. In float64, so that rounding hides no error."""

from functools import cache

import numpy as np
import pytest
import torch
from helpers import TinyNet, compute_relative_error, create_frames
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import flowsiege
from flowsiege import ILP, LGS, Batch, Chain, Defended, Guard
from flowsiege.attacks.patterns import create_pattern
from flowsiege.backends import cache_forward
from flowsiege.defenses.registry import DEFENSES, load_defense
from flowsiege.io.patches import add_disc_alpha
from flowsiege.models import Ensemble
from flowsiege.ops.cpu import region_tensors
from flowsiege.transforms import composite_patches, create_pose

SIZES = st.tuples(st.integers(64, 200), st.integers(64, 330))
POSITIONS = st.lists(
    st.tuples(st.floats(-0.1, 1), st.floats(-0.1, 1), st.floats(-45, 45)), min_size=1, max_size=2
)


@cache
def load_network(name, dtype=torch.float64):
    return flowsiege.load_model(name, None if name.startswith("flownetc-compact") else "random").to(dtype)


def place_patch(patch, clean, poses):
    """Composite `patch` into `clean`. `poses` holds, for each pair, the (top, left, angle) of each copy."""
    matrices = np.array([[[create_pose(patch.shape[1:], *pose)] for pose in copies] for copies in poses])
    patches = patch.expand(len(clean), -1, -1, -1)
    return composite_patches(patches, clean.frame1, clean.frame2, torch.from_numpy(matrices))


def run_both_paths(
    model, size, positions, *, count=1, contrast=1.0, dtype=torch.float64, is_incremental=True
):
    """Return (flow, patch gradient) from `cache_forward` and from the model itself."""
    clean = Batch(*(frame.to(dtype) for frame in create_frames(size[0], size, count)))
    torch.manual_seed(size[1])
    colors = (0.5 + contrast * (torch.rand(3, 20, 20, dtype=dtype) - 0.5)).requires_grad_()
    forward = cache_forward(model, clean)
    assert forward.is_incremental == is_incremental
    weights = torch.randn(forward.clean_flow.shape, dtype=dtype)
    poses = [
        [(int(y * size[0]) - 9 * index, int(x * size[1]) - 31 * index, angle) for y, x, angle in positions]
        for index in range(count)
    ]
    attacked = place_patch(add_disc_alpha(colors), clean, poses)
    flows = (
        forward(attacked.frame1, attacked.frame2, attacked.footprint),
        model(attacked.frame1, attacked.frame2),
    )
    return [(flow, torch.autograd.grad(flow, colors, weights, retain_graph=True)[0]) for flow in flows]


@given(SIZES, POSITIONS, st.integers(1, 2))
@example((131, 203), [(0, 0, 0)], 1)
@example((131, 203), [(0.9, 0.93, 10)], 2)
@example((64, 900), [(0.3, 0.5, 0)], 1)
@example((700, 64), [(0.5, 0.3, 0)], 1)
def test_flow_and_gradient_are_exact(size, positions, count):
    torch.testing.assert_close(
        *run_both_paths(load_network("flownetc-compact"), size, positions, count=count)
    )


@pytest.mark.parametrize(
    "defense",
    [LGS(), LGS(strength=2), ILP(), Chain(LGS(strength=2), ILP()), Chain(Chain(LGS(strength=2)), LGS())],
    ids=repr,
)
@settings(max_examples=8)
@given(SIZES, POSITIONS, st.sampled_from([0.02, 0.2, 1.0]))
def test_flow_and_gradient_are_exact_with_defenses(defense, size, positions, contrast):
    model = Defended(load_network("flownetc-compact"), defense)
    torch.testing.assert_close(*run_both_paths(model, size, positions, contrast=contrast))


@pytest.mark.parametrize(
    "name",
    [
        "flownetc-compact:normalization=pm1",
        "flownetc-compact:normalization=pairmean",
        "raft:iterations=2",
        "raft-small:iterations=2",
        "raft-flownetc-encoder:iterations=1",
        "pwcnet",
    ],
)
@settings(max_examples=3)
@given(SIZES, POSITIONS)
def test_flow_and_gradient_are_exact_for_other_networks(name, size, positions):
    torch.testing.assert_close(*run_both_paths(load_network(name), size, positions))


@pytest.mark.parametrize(
    "name",
    ["robust-flownetc-compact", "flownetc", "flownets", "robust-flownetc:depth=1,dilation=2", "flownet2"],
)
def test_flow_and_gradient_agree_for_large_networks(name):
    model = flowsiege.load_model(name, "random")
    incremental, dense = run_both_paths(model, (70, 250), [(0.1, 0.8, 10)], dtype=torch.float32)
    assert compute_relative_error(incremental[0], dense[0]) < 1e-5
    assert compute_relative_error(incremental[1], dense[1]) < 2e-2


def test_float32_agrees_to_rounding(compact):
    incremental, dense = run_both_paths(compact, (320, 512), [(0.4, 0.3, 5)], dtype=torch.float32)
    assert compute_relative_error(incremental[0], dense[0]) < 1e-5
    assert compute_relative_error(incremental[1], dense[1]) < 2e-2  # rounding flips a few ReLUs


def test_a_small_patch_takes_a_fraction_of_the_flops():
    clean = Batch(*(frame.double() for frame in create_frames(size=(256, 1024))))
    forward = cache_forward(load_network("flownetc-compact"), clean)
    attacked = place_patch(torch.rand(4, 30, 30).double(), clean, [[(100, 500, 0)]])
    counts = []
    for footprint in attacked.footprint, None:
        with FlopCounterMode(display=False) as counter:
            forward(attacked.frame1, attacked.frame2, footprint)
        counts.append(counter.get_total_flops())
    assert counts[0] < 0.4 * counts[1]


def test_activations_above_the_limit_are_not_cached(monkeypatch):
    monkeypatch.setattr(region_tensors, "MAX_CACHE_BYTES", 1000)
    model = load_network("flownetc-compact")
    assert not cache_forward(model, Batch(*(frame.double() for frame in create_frames()))).caches
    torch.testing.assert_close(*run_both_paths(model, (64, 96), [(0.3, 0.3, 0)], is_incremental=False))


@pytest.mark.parametrize("defense", [Guard(), Chain(LGS(threshold=0.9), Guard())])
def test_flow_and_gradient_are_exact_with_guard(defense):
    model = Defended(load_network("flownetc-compact"), defense)
    clean = Batch(*(frame[..., :384].double() for frame in create_frames(3, (256, 512))))
    patch = create_pattern("stripes:size=80,width=4,angle=90").double().requires_grad_()
    attacked = place_patch(patch, clean, [[(3, 300, 5)]])
    forward = cache_forward(model, clean)
    flows = (
        forward(attacked.frame1, attacked.frame2, attacked.footprint),
        model(attacked.frame1, attacked.frame2),
    )
    gradients = [torch.autograd.grad(flow.square().mean(), patch, retain_graph=True)[0] for flow in flows]
    assert forward.is_incremental
    assert compute_relative_error(*flows) < 1e-9
    assert compute_relative_error(*gradients) < 1e-9


@pytest.mark.parametrize("name", DEFENSES)
def test_every_registered_defense_has_the_dense_flow_and_gradient(name):
    model = Defended(load_network("flownetc-compact"), load_defense(name))
    torch.testing.assert_close(*run_both_paths(model, (64, 192), [(0.3, 0.3, 0)]))


def test_an_ensemble_is_incremental_if_any_member_is():
    model = Ensemble([load_network("flownetc-compact"), flowsiege.Foreign(TinyNet().double())])
    torch.testing.assert_close(*run_both_paths(model, (64, 192), [(0.3, 0.3, 0)]))


@pytest.mark.parametrize(
    "customize",
    [
        lambda model: model.register_forward_hook(lambda _, __, flow: 2 * flow),
        lambda model: model.conv1.register_forward_hook(lambda _, __, features: features.flip(3)),
        lambda model: model.requires_grad_(),
    ],
    ids=["model hook", "layer hook", "trainable"],
)
def test_hooked_and_trainable_networks_take_the_dense_path(customize):
    model = flowsiege.load_model().double()
    customize(model)
    torch.testing.assert_close(*run_both_paths(model, (64, 96), [(0.3, 0.3, 0)], is_incremental=False))
