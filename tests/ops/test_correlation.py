import torch
import torch.nn.functional as F
from helpers import load_golden
from hypothesis import given
from hypothesis import strategies as st

from flowsiege.models.flownetc import CostVolume
from flowsiege.ops.correlation import compute_correlation


def compute_reference(a, b, radius, stride):
    height, width = a.shape[-2:]
    padded = F.pad(b, [radius * stride] * 4)
    offsets = range(0, 2 * radius * stride + 1, stride)
    return torch.stack(
        [(a * padded[..., i : i + height, j : j + width]).mean(1) for i in offsets for j in offsets], 1
    )


def test_matches_the_reference():
    ops = load_golden("ops")
    for name, volume in ("cost_r10_s2", CostVolume(10, 2)), ("cost_r4_s1", CostVolume(4, 1)):
        torch.testing.assert_close(volume(ops["a"][None], ops["b"][None])[0], ops[name], atol=1e-4, rtol=0)


@given(st.integers(1, 2), st.integers(1, 35), st.integers(1, 35), st.integers(0, 4), st.integers(1, 2))
def test_value_and_gradient_follow_the_definition(batch, height, width, radius, stride):
    a, b = (torch.randn(batch, 3, height, width, dtype=torch.float64, requires_grad=True) for _ in "ab")
    actual, expected = compute_correlation(a, b, radius, stride), compute_reference(a, b, radius, stride)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(cost, (a, b), weights) for cost in (actual, expected)))
