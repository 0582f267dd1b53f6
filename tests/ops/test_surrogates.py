import pytest
import torch
import torch.nn.functional as F
from helpers import TinyNet, compute_relative_error, create_frames
from torch import nn
from torch.utils.checkpoint import checkpoint

from flowsiege import ILP, Batch, Defended
from flowsiege.backends import cache_forward
from flowsiege.backends.joint import JointForward
from flowsiege.ops.surrogates import RAMP_WIDTH, use_surrogate


@pytest.mark.parametrize(
    ("rectify", "leak"),
    [
        (F.relu, 0),
        (torch.Tensor.relu_, 0),
        (nn.ReLU(inplace=True), 0),
        (nn.LeakyReLU(0.1), 0.1),
        (lambda inputs: F.leaky_relu_(inputs, 0.2), 0.2),
    ],
)
def test_a_smooth_rectifier_keeps_its_values_and_has_a_ramp_scaled_for_each_sample(rectify, leak):
    values = torch.linspace(-1, 1, 41)
    inputs = torch.stack([values, 100 * values]).requires_grad_()
    with use_surrogate("smooth"):
        outputs = rectify(inputs.clone())
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs)
    expected = ((1 + leak) / 2 + values / (RAMP_WIDTH * values.std(correction=0))).clamp(leak, 1)
    assert outputs.equal(F.leaky_relu(inputs, leak))
    torch.testing.assert_close(gradient, expected.expand(2, -1))


def test_smooth_rectifiers_work_with_activation_checkpointing():
    inputs = torch.randn(2, 8, requires_grad=True)
    with use_surrogate("smooth"):
        outputs = [checkpoint(lambda x: (2 * x).relu(), inputs, use_reentrant=False), (2 * inputs).relu()]
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), inputs)[0] for output in outputs))


def test_bpda_has_the_flow_of_the_defense_and_the_gradient_of_the_network_at_its_output():
    frames = [frame.requires_grad_() for frame in create_frames()]
    model = Defended(TinyNet(), ILP(threshold=0.02))
    with use_surrogate("bpda"):
        flow = model(*frames)
    defended = [frame.detach().requires_grad_() for frame in model.defend_frames(*frames)]
    expected = torch.autograd.grad(TinyNet()(*defended).square().sum(), defended)
    assert flow.equal(model(*frames))
    torch.testing.assert_close(torch.autograd.grad(flow.square().sum(), frames), expected)
    assert not torch.autograd.grad(model(*frames).square().sum(), frames)[0].allclose(expected[0])


@pytest.mark.parametrize("surrogate", ["exact", "smooth"])
def test_joined_batches_have_the_flow_and_gradient_of_each_alone(compact, surrogate):
    parts = [cache_forward(compact, Batch(*create_frames(seed, (64, 192)), (str(seed),))) for seed in (0, 1)]
    footprint = torch.zeros(1, 64, 192, dtype=torch.bool)
    footprint[:, 20:36, 40:56] = True
    colors = torch.rand(1, 3, 64, 192, requires_grad=True)

    def run_attack(cached):
        frames = (torch.where(footprint, colors, f) for f in (cached.clean.frame1, cached.clean.frame2))
        return cached(*frames, footprint.expand(len(cached.clean), -1, -1))

    joined = run_attack(JointForward(parts, surrogate))
    alone = torch.cat([run_attack(JointForward([part], surrogate)) for part in parts])
    gradients = [torch.autograd.grad(flow.square().sum(), colors)[0] for flow in (joined, alone)]
    assert compute_relative_error(joined, alone) < 1e-6
    assert compute_relative_error(*gradients) < 1e-5
