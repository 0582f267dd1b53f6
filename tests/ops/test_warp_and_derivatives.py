import pytest
import torch
from helpers import load_golden

from flowsiege.ops.derivatives import compute_joint_magnitude
from flowsiege.ops.warp import warp_image


@pytest.mark.parametrize(("name", "skewed"), [("warp_border", False), ("warp_spynet_attack2022", True)])
def test_warp_matches_the_reference(name, skewed):
    ops = load_golden("ops")
    warped = warp_image(ops["b"][None], ops["flow"][None], "border", skewed=skewed)
    torch.testing.assert_close(warped[0], ops[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("size", [(2, 2), (5, 7)])
def test_magnitude_gradient_agrees_with_finite_differences(order, size):
    image = torch.rand(2, 3, *size, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: compute_joint_magnitude(x, order), image)


def test_a_ramp_has_its_slope_and_no_curvature():
    ramp = (0.1 * torch.arange(8.0)).expand(1, 3, 5, 8)
    assert compute_joint_magnitude(ramp, 1).flatten().tolist() == pytest.approx([(0.03 + 1e-6) ** 0.5] * 40)
    assert compute_joint_magnitude(ramp, 2)[..., :6].flatten().tolist() == pytest.approx(
        [1e-3] * 30, rel=1e-3
    )
