"""Users' networks and defenses, DIS, and ptlflow."""

import json
import sys
from argparse import Namespace
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from helpers import QUICK_OPTIONS, TinyNet, compute_relative_error, create_frames, get_shared_path
from torch import nn

import flowsiege
from flowsiege import Foreign, InputError, load_model

CODE = """
import flowsiege
from torch import nn

class Net(nn.Module):
    def __init__(self, Width=1):
        super().__init__()
        self.inner, self.width = flowsiege.load_model(), Width

    def forward(self, frame1, frame2):
        assert frame1.shape[-1] % 64 == 0, "odd size"
        return [self.inner.compute_flow(frame1.flip(1) / 255, frame2.flip(1) / 255)]

def blur(size=3):
    return nn.AvgPool2d(size, 1, size // 2)

def number():
    return 3
"""
CONVENTION_OPTIONS = "input_range=0..255,channels=bgr,size_multiple=64"


@pytest.fixture(autouse=True)
def _write_user_code(_isolate_directory_and_seed):
    Path("custom_nets.py").write_text(CODE)


@pytest.mark.parametrize("source", ["custom_nets", "./custom_nets.py"])
def test_declared_conventions_reproduce_the_flow(compact, source):
    pair = create_frames(size=(70, 100))
    assert (
        compute_relative_error(load_model(f"{source}:Net:{CONVENTION_OPTIONS}")(*pair), compact(*pair)) < 1e-4
    )


def test_other_settings_are_passed_to_the_callable():
    network = load_model("custom_nets.py:Net:Width=32,channels=bgr")
    assert (network.module.width, network.channels, "Width=32" in network.name) == (32, "bgr", True)


def test_weights_load_into_a_custom_network():
    module = load_model("custom_nets:Net").module
    module.inner.predict_flow2.bias.fill_(3)
    torch.save({"state_dict": module.state_dict(), "args": Namespace(rate=0.1)}, "custom.pth")
    assert load_model("custom_nets:Net", "custom.pth").module.inner.predict_flow2.bias.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Net", "Cannot import nowhere"),
        ("custom_nets.py", "custom_nets.py:Net"),
        ("custom_nets:Net:chanels=bgr", "Did you mean 'channels'"),
        ("custom_nets:Missing", "has no 'Missing'"),
        ("custom_nets:number", "Return an nn.Module"),
        ("custom_nets:Net:input_range=255", "0..255"),
        ("custom_nets:Net", "odd size.*size_multiple"),
    ],
)
def test_invalid_references_raise(name, message):
    with pytest.raises(InputError, match=message):
        flowsiege.evaluate(name, crop="64x100", limit=1)


def test_entry_points_add_networks_and_defenses(monkeypatch, run_cli):
    entry_points = {"networks": ("mine", "custom_nets:Net"), "defenses": ("blur", "custom_nets:blur")}
    monkeypatch.setattr(
        "flowsiege._utils.plugins.entry_points", lambda group: [EntryPoint(*entry_points[group[10:]], group)]
    )
    arguments = (
        f"evaluate --model mine:{CONVENTION_OPTIONS} --defense blur:size=5 --crop 64x128 --limit 1 --json"
    )
    assert json.loads(run_cli(*arguments.split())[1])["rows"][0]["defense"] == "blur:size=5"
    assert "custom_nets:blur" in run_cli("list")[1]


class TransformedDIS(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.inner, self.before, self.after = load_model("dis"), before, after

    def forward(self, frame1, frame2):
        return self.after(self.inner.compute_flow(self.before(frame1), self.before(frame2)))


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        (torch.clone, torch.clone, None),
        (torch.clone, torch.neg, "from frame 2 to frame 1"),
        (torch.clone, lambda flow: flow.flip(1), "u and v swapped"),
        (torch.clone, lambda flow: flow / 20, "not in pixels"),
        (lambda frame: frame / 255, torch.clone, "input_range=0..255"),
        (torch.zeros_like, torch.clone, "Check its weights"),
    ],
)
def test_a_wrong_convention_is_named_before_the_run(capsys, before, after, warning):
    result = flowsiege.evaluate(TransformedDIS(before, after), crop="128x192", limit=1)
    assert [warning in text for text in result.warnings] == [True] * bool(warning)
    assert not warning or capsys.readouterr().err.partition("Evaluating")[0].count(warning) == 1


def test_in_place_operations_preserve_the_callers_frames():
    frame1, frame2 = create_frames()
    before = frame1.clone()
    Foreign(TransformedDIS(lambda frame: frame.mul_(0.5), torch.clone))(frame1, frame2)
    assert torch.equal(frame1, before)


def test_dis_supports_black_box_attacks_only():
    result = flowsiege.audit("dis", defenses=[], **QUICK_OPTIONS)
    assert (result.spec["recipe"], result.row(attack="patch").deviation > 0) == ("blind", True)
    with pytest.raises(InputError, match="has no gradient"):
        flowsiege.patch("dis", recipe="thesis", **QUICK_OPTIONS)
    with pytest.raises(InputError, match="`update` and `variable`"):
        flowsiege.patch("dis", variable="tanh", **QUICK_OPTIONS)
    with pytest.raises(InputError, match="has no gradient"):
        load_model("dis")(*(frame.requires_grad_() for frame in create_frames()))


def test_ptlflow_matches_the_built_in_flow_and_gradient():
    pytest.importorskip("ptlflow", reason="ptlflow needs an environment of its own")
    weights = get_shared_path("data/weights/raft/raft-small.pth")
    results = []
    for name in "ptlflow:raft_small:iterations=12", "raft-small":
        frame1, frame2 = create_frames(size=(136, 200))
        flow = load_model(name, weights)(frame1.requires_grad_(), frame2)
        results.append((flow, torch.autograd.grad(flow.mean(), frame1)[0]))
    assert compute_relative_error(results[0][0], results[1][0]) < 1e-4
    assert compute_relative_error(results[0][1], results[1][1]) < 2e-2


def test_a_named_instance_is_copied_for_each_checkpoint():
    Path("one_instance.py").write_text("import torch\nnet = torch.nn.Conv2d(1, 1, 1, bias=False)")
    for value in 1, 2:
        torch.save({"weight": torch.full((1, 1, 1, 1), float(value))}, f"{value}.pth")
    networks = [load_model("one_instance:net", f"{value}.pth") for value in (1, 2)]
    assert [network.module.weight.item() for network in networks] == [1, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_network_of_another_precision_is_attacked(dtype):
    assert flowsiege.patch(TinyNet().to(dtype), **QUICK_OPTIONS).rows[-1].deviation > 0


class MultiScale(nn.Module):
    """Has the constructor and the checkpoint names of ptlflow's CCMR."""

    pretrained_checkpoints: ClassVar = {"kitti": "unused/kitti.ckpt", "sintel": "unused/sintel.ckpt"}

    def __init__(self, iters=(8, 10, 15), alternate_corr=True):
        super().__init__()
        self.iters, self.alternate_corr = iters, alternate_corr
        self.scale = nn.Parameter(torch.ones(()))


class Tiled(nn.Module):
    """Has the tiling attributes of ptlflow's FlowFormer. Its flow is 1 if it tiles, otherwise 0."""

    use_tile_input, tile_height, train_size = True, 432, (432, 960)

    def forward(self, inputs):
        return {"flows": torch.full_like(inputs["images"][:, :1, :2], float(self.use_tile_input))}


@pytest.fixture
def fake_ptlflow(monkeypatch):
    classes = {"multiscale": MultiScale, "tiled": Tiled}
    module = SimpleNamespace(get_model_names=lambda: list(classes), get_model_reference=classes.get)
    monkeypatch.setitem(sys.modules, "ptlflow", module)


def test_ptlflow_has_no_fine_tuned_default(fake_ptlflow, monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWSIEGE_CACHE", str(tmp_path))
    for name, value in ("kitti", 2.0), ("things", 3.0):
        torch.save({"state_dict": {"scale": torch.tensor(value)}}, tmp_path / f"{name}.ckpt")
    with pytest.raises(InputError, match="Give `weights` as one of: kitti, sintel"):
        load_model("ptlflow:multiscale")
    assert load_model("ptlflow:multiscale", "kitti").module.scale == 2
    monkeypatch.setitem(MultiScale.pretrained_checkpoints, "things", "unused/things.ckpt")
    assert load_model("ptlflow:multiscale").module.scale == 3


def test_ptlflow_constructor_arguments(fake_ptlflow):
    module = load_model("ptlflow:multiscale", "random").module
    assert (module.alternate_corr, module.iters) == (False, (8, 10, 15))
    assert load_model("ptlflow:multiscale", "random", iterations=4).module.iters == [4, 4, 4]
    assert load_model("ptlflow:multiscale:iterations=1-2-3", "random").module.iters == [1, 2, 3]
    for iterations, message in ("1-2", "takes 3"), ("0", "from 1 to 1000"):
        with pytest.raises(InputError, match=message):
            load_model(f"ptlflow:multiscale:iterations={iterations}", "random")


def test_ptlflow_tiles_only_frames_that_its_tiles_fit(fake_ptlflow):
    model = load_model("ptlflow:tiled", "random")
    for size, is_tiled in ((128, 768), False), ((375, 1242), True), ((128, 960), True), ((128, 1890), False):
        frame = torch.zeros(1, 3, *size)
        assert model(frame, frame).mean() == is_tiled
