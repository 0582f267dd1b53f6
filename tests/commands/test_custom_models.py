"""Users' networks and defenses get the result of an equivalent plain module, a diagnostic or one error."""

import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import QUICK_OPTIONS, TinyNet, create_frames, write_frame_directory
from torch import nn

import flowsiege
from flowsiege import LGS, Batch, Chain, InputError, Preprocessing
from flowsiege.commands.shared.setup import open_setup
from flowsiege.config.evaluation import FlowConfig
from flowsiege.diagnostics.attack_plan import AttackPlan
from flowsiege.diagnostics.models import check_models

PAIR = Batch(*create_frames(), ("a",))
SETTINGS = QUICK_OPTIONS | {"steps": 2, "limit": 1, "quiet": True}


@pytest.fixture(autouse=True)
def skip_report_page(monkeypatch):
    monkeypatch.setattr("flowsiege.reporting.page.write_report", lambda result: None)


def collect_diagnostics(network, defense=None, *, uses_gradient=True, batch_size=1):
    """Return (code, defense) of each diagnostic, except that of TinyNet's arbitrary flow."""
    with open_setup(FlowConfig(model=network, defense=defense, device="cpu")) as setup:
        plan = AttackPlan(setup.network, setup.defenses, None, batch_size, 16, uses_gradient)
        diagnostics = check_models(setup, PAIR, quiet=True, attack=plan)
    return [(item.code, item.defense) for item in diagnostics if item.code != "flow-convention"]


def measure_deviation(network, **settings):
    return flowsiege.patch(network, **SETTINGS | settings).rows[-1].deviation


class FunctionNetwork(TinyNet):
    """Applies `function(self, frame1, frame2)` to its inputs."""

    def __init__(self, function):
        super().__init__()
        self.function, self.previous = function, None
        self.register_buffer("mean", torch.tensor(0.5))

    def forward(self, frame1, frame2):
        return super().forward(*self.function(self, frame1, frame2))


class PairDefense(Preprocessing):
    """Has only `pair`, and does not call `super().__init__()`."""

    def __init__(self, function):
        self.function, self.previous = function, None
        self.register_buffer("mean", torch.tensor(0.5))

    def pair(self, frame1, frame2):
        return self.function(self, frame1, frame2)


def detach_first(_, frame1, frame2):
    return frame1.detach(), frame2


def detach_second(_, frame1, frame2):
    return frame1, frame2.detach()


def reuse_previous_frame(module, frame1, frame2):
    previous = frame1 if module.previous is None else module.previous
    module.previous = frame1.detach()
    return (frame1 + previous) / 2, frame2


def reuse_first_frame(module, frame1, frame2):
    if module.previous is None:
        module.previous = frame1.detach()
    return (frame1 + module.previous) / 2, frame2


def update_running_mean(module, frame1, frame2):
    module.mean.lerp_(frame1.detach().mean(), 0.01)
    return frame1 * float(module.mean), frame2


def retain_graph(module, frame1, frame2):
    module.previous = frame1 * (1 if module.previous is None else module.previous)
    return module.previous, frame2


def blur_with_opencv(frame):
    """Supports a batch size of 1 only, and returns a float64 array."""
    image = frame.squeeze(0).permute(1, 2, 0).numpy()
    return cv2.blur(image, (3, 3)).transpose(2, 0, 1)[None].astype(np.float64)


def blur_with_identity_gradient(frame):
    return torch.from_numpy(blur_with_opencv(frame.detach())).float() + (frame - frame.detach())


@pytest.mark.parametrize("function", [detach_first, detach_second])
def test_detached_frame_is_reported_only_if_the_attack_uses_gradients(function):
    assert collect_diagnostics(FunctionNetwork(function)) == [("detached-frame", None)]
    assert collect_diagnostics(TinyNet(), PairDefense(function)) == [("bpda", "PairDefense")]
    assert not collect_diagnostics(FunctionNetwork(function), PairDefense(function), uses_gradient=False)


def test_unused_and_swapped_frames_are_not_reported():
    network = FunctionNetwork(lambda _, frame1, frame2: (frame1, frame1))
    assert not collect_diagnostics(network, PairDefense(lambda _, frame1, frame2: (frame2, frame1)))


@pytest.mark.parametrize("function", [reuse_previous_frame, reuse_first_frame, update_running_mean])
def test_state_is_reported_and_restored(function):
    network, defense = FunctionNetwork(function), PairDefense(function)
    assert collect_diagnostics(network) == [("stateful-model", None)]
    assert collect_diagnostics(TinyNet(), defense) == [("stateful-model", "PairDefense")]
    assert [(module.previous, float(module.mean)) for module in (network, defense)] == [(None, 0.5)] * 2


def test_state_with_an_autograd_graph_raises_before_the_attack():
    for network, defense in (FunctionNetwork(retain_graph), None), (TinyNet(), PairDefense(retain_graph)):
        with pytest.raises(InputError, match="keeps state between calls"):
            collect_diagnostics(network, defense)


def test_dependence_on_the_batch_is_reported_only_if_batches_are_used():
    network = FunctionNetwork(lambda _, frame1, frame2: (frame1[:1].expand_as(frame1) * 9, frame2))
    assert collect_diagnostics(network, batch_size=2) == [("batch-dependent-model", None)]
    assert not collect_diagnostics(network)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_modes_of_the_caller_do_not_change_the_result(mode):
    expected = measure_deviation(TinyNet())
    with mode():
        network = TinyNet()
        weight = network.conv.weight
        assert measure_deviation(network) == expected
    assert network.conv.weight is weight


def test_training_is_unaffected_by_inference_mode():
    def train_network():
        settings = {"steps": 2, "batch_size": 1, "train_crop": "64x64", "crop": "64x64", "limit": 1}
        return flowsiege.train(TinyNet(), quiet=True, **settings).rows

    expected = train_network()
    with torch.inference_mode():
        assert train_network() == expected


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: torch.export.export(network, create_frames(size=(64, 128))),
        lambda network: torch.jit.freeze(torch.jit.script(network.eval())),
        lambda network: torch.compile(network, backend="eager"),
        nn.DataParallel,
    ],
    ids=["export", "torchscript", "compile", "data-parallel"],
)
def test_wrapped_network_gets_the_same_result(wrap):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        actual = measure_deviation(wrap(TinyNet()), batch_size=2)
    assert actual == pytest.approx(measure_deviation(TinyNet(), batch_size=2), rel=1e-3)


def test_fixed_input_size_selects_the_training_size():
    network = FunctionNetwork(lambda _, frame1, frame2: (frame1 + torch.zeros(1, 3, 64, 128), frame2))
    assert flowsiege.patch(network, **SETTINGS | {"train_crop": None}).spec["train_crop"] == "64x128"
    with pytest.raises(InputError, match="Omit `train_crop`"):
        measure_deviation(network, train_crop="64x64", out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("wrap", [lambda defense: defense, Chain, nn.Sequential])
def test_opencv_in_pair_is_attacked_with_bpda_for_that_frame(wrap):
    defense = wrap(PairDefense(lambda _, frame1, frame2: (frame1.mul_(0.5), blur_with_opencv(frame2))))
    reference = PairDefense(lambda _, frame1, frame2: (frame1 * 0.5, blur_with_identity_gradient(frame2)))
    assert measure_deviation(TinyNet(), defense=defense) == measure_deviation(TinyNet(), defense=reference)
    assert not any(any(getattr(part, "straight_through", [])) for part in defense.modules())
    frame = PAIR.frame1[0].clone()
    assert flowsiege.defend(frame, defense, maps="maps").equal(PAIR.frame1[0] * 0.5)
    assert frame.equal(PAIR.frame1[0])


def test_forward_with_a_batch_size_of_one_is_called_per_frame():
    class Blur(Preprocessing):
        def forward(self, frames):
            return blur_with_opencv(frames)

    expected = TinyNet()(*map(blur_with_identity_gradient, (PAIR.frame1, PAIR.frame2)))[0]
    torch.testing.assert_close(flowsiege.flow(PAIR.frame1, PAIR.frame2, TinyNet(), defense=Blur()), expected)


def test_invalid_maps_raise_before_the_training():
    class InvalidMaps(LGS):
        def forward(self, frames):
            return frames

        def maps(self, frames):
            return {"marked": frames[..., ::2]}

    with pytest.raises(InputError, match="must have shape"):
        measure_deviation(TinyNet(), defense=InvalidMaps(), out="run")
    assert not Path("run").exists()


def raise_key_error(_):
    raise KeyError("missing")


def fail_in_backward(frame):
    if frame.requires_grad:
        frame.register_hook(raise_key_error)
    return frame


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda frame: frame * torch.nan, "NaN"),
        (lambda frame: frame * 255, "divide by 255"),
        (lambda frame: frame[..., 1:], "differ in shape"),
        (raise_key_error, "PairDefense failed.*KeyError"),
        (fail_in_backward, "backward pass.*KeyError"),
    ],
)
def test_failure_in_mid_run_raises_and_the_run_resumes(corrupt, message):
    def defend_frames(_, frame1, frame2):
        is_failing = Path("fail").exists() and any(Path("run/checkpoints").glob("*"))
        return corrupt(frame1) if is_failing else frame1, frame2

    settings = SETTINGS | {"defenses": PairDefense(defend_frames), "skip_worst": True, "out": "run"}
    Path("fail").touch()
    with pytest.raises(InputError, match=message):
        flowsiege.audit(TinyNet(), **settings)
    assert any(Path("run/checkpoints").glob("*"))
    Path("fail").unlink()
    assert flowsiege.audit(TinyNet(), **settings).row("PairDefense", "adaptive").deviation > 0


def test_flow_checks_the_convention_and_rejects_nan(capfd):
    class ReversedNetwork(nn.Module):
        def forward(self, frame1, frame2):
            return torch.tensor([-6.0, 2.0]).view(1, 2, 1, 1).expand_as(frame1[:, :2])

    flowsiege.flow(PAIR.frame1, PAIR.frame2, ReversedNetwork())
    assert "points from frame 2 to frame 1" in capfd.readouterr().err
    network = FunctionNetwork(lambda _, frame1, frame2: (frame1 * torch.nan, frame2))
    with pytest.raises(InputError, match="NaN or infinite"):
        flowsiege.flow(PAIR.frame1, PAIR.frame2, network)
    with pytest.raises(InputError, match="NaN or infinite"):
        flowsiege.flow(write_frame_directory(Path("frames"), ["0.png", "1.png"]), model=network, out="flows")
