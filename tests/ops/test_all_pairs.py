import pytest
import torch
import torch.nn.functional as F

from flowsiege.ops import all_pairs
from flowsiege.ops.warp import create_pixel_grid, sample_bilinear


def compute_reference(a, b, targets, radius):
    batch, channels, height, width = a.shape
    volume = (a.flatten(2).mT @ b.flatten(2) / channels**0.5).view(-1, 1, height, width)
    x, y = targets.transpose(0, 1).reshape(2, -1, 1, 1)
    offsets = torch.arange(-radius, radius + 1)
    parts = []
    for level in range(4):
        parts.append(sample_bilinear(volume, x / 2**level + offsets[:, None], y / 2**level + offsets))
        volume = F.avg_pool2d(volume, 2)
    return torch.cat(parts, 1).view(batch, height, width, -1).permute(0, 3, 1, 2)


@pytest.mark.parametrize("max_bytes", [0, 2**40], ids=["on demand", "stored"])
def test_lookups_and_their_gradient_follow_the_definition(monkeypatch, max_bytes):
    monkeypatch.setattr(all_pairs, "MAX_STORED_BYTES", max_bytes)
    a, b = (torch.randn(2, 6, 19, 35, dtype=torch.float64, requires_grad=True) for _ in "ab")
    targets = [create_pixel_grid(a) + spread * torch.randn(2, 2, 19, 35) for spread in (0, 3, 100)]
    pyramid = all_pairs.CorrelationPyramid(a, b, 3)
    actual = torch.stack([pyramid.look_up(target) for target in targets])
    expected = torch.stack([compute_reference(a, b, target, 3) for target in targets])
    torch.testing.assert_close(actual, expected)
    for weights in (
        torch.randn_like(actual),
        torch.randn_like(actual),
    ):  # a second backward pass starts from zero
        torch.testing.assert_close(
            *(torch.autograd.grad(y, (a, b), weights, retain_graph=True) for y in (actual, expected))
        )
