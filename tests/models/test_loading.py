import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import create_frames, get_shared_path

from flowsiege import InputError, load_model
from flowsiege.io.weights import encode_weights
from flowsiege.models.loading import create_untrained_model


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("wrapper", [None, "state_dict", "model_state_dict"])
def test_wrapped_and_prefixed_checkpoints_load(compact, wrapper, legacy):
    state = {f"module.{key}": value for key, value in compact.state_dict().items()}
    content = {wrapper: state, "epoch": 3, "best_EPE": np.float64(1.5)} if wrapper else state
    torch.save(content, "net.pth.tar", _use_new_zipfile_serialization=not legacy)
    assert torch.equal(load_model(weights="net.pth.tar")(*create_frames()), compact(*create_frames()))


def test_cuda_tensors_load_without_a_gpu(compact):
    torch.save(compact.state_dict(), "cpu.pth")
    with zipfile.ZipFile("cpu.pth") as source, zipfile.ZipFile("cuda.pth", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\0\0\0cpu" in content
                content = content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
            target.writestr(name, content)
    assert torch.equal(load_model(weights="cuda.pth")(*create_frames()), compact(*create_frames()))


def test_another_networks_checkpoint_is_named():
    torch.save(load_model("raft-small", "random").state_dict(), "small.pth")
    with pytest.raises(InputError, match=r"not a checkpoint of raft: .* fits `model` raft-small"):
        load_model("raft", "small.pth")


def test_broken_downloads_are_named(compact):
    torch.save(compact.state_dict(), "whole.pth")
    for content, message in [
        (Path("whole.pth").read_bytes()[:100_000], "cut off"),
        (b"", "cut off"),
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ]:
        Path("broken.pth").write_bytes(content)
        with pytest.raises(InputError, match=f"broken.pth is .*{message}"):
            load_model(weights="broken.pth")


class ExecutablePickle:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


def test_a_pickle_is_never_run():
    torch.save({"state_dict": ExecutablePickle()}, "trap.pth")
    with pytest.raises(InputError, match="could run code"):
        load_model(weights="trap.pth")
    assert not Path("executed").exists()


def test_misspelled_names_get_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'raft-small'"):
        load_model("raftsmall")
    with pytest.raises(InputError, match="Did you mean 'normalization'"):
        load_model("flownetc-compact:normalisation=pm1")


def test_spynet_variants_are_selected_from_a_directory():
    directory = get_shared_path("data/weights/spynet")
    chairs = load_model("spynet:variant=3", directory).moduleBasic
    assert torch.equal(chairs[5].moduleBasic[0].weight, chairs[4].moduleBasic[0].weight)
    with pytest.raises(InputError, match="variants 3, F, not K"):
        load_model("spynet:variant=K", directory)


USER_CODE = """
from torch import nn

class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(6, 4, 1), nn.BatchNorm2d(4))
        self.head = nn.Conv2d(4, 2, 1)

class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Plain()
"""
MODELS = ["flownetc-compact", "robust-flownetc-compact", "networks.py:Plain", "networks.py:Wrapper"]


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def insert_wrapper(attribute, state):
    return {key.replace(".", f".{attribute}.", 1): tensor for key, tensor in state.items()}


def get_state(model):
    return getattr(model, "module", model).state_dict()


def create_states(name):
    """Return two state dicts of the network, which differ from each other and from its initialization."""
    Path("networks.py").write_text(USER_CODE)
    initial = get_state(load_model(name, "random"))
    return [{key: tensor + offset for key, tensor in initial.items()} for offset in (1, 2)]


def load_content(name, content):
    torch.save(content, "last.ckpt")
    return load_model(name, "last.ckpt")


TRAINING_BUFFERS = {"loss_fn.weight": torch.ones(2, 2), "val_epe.total": torch.zeros(())}
CHECKPOINT_LAYOUTS = {
    "prefix": lambda state: add_prefix("flow_net.", state),
    "nested prefix": lambda state: {"net": add_prefix("model.module._orig_mod.", state)},
    "compiled submodules": lambda state: {"params": insert_wrapper("_orig_mod", state)},
    "parallel submodules": lambda state: {"model_state": insert_wrapper("module", state)},
    "lightning": lambda state: {
        "state_dict": add_prefix("model.", state) | TRAINING_BUFFERS,
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2, 2)}}}],
    },
    "lightning without prefix": lambda state: {"state_dict": state | TRAINING_BUFFERS},
    "duplicate": lambda state: {"best": state, "last": dict(state)},
    "ema only": lambda state: {"params_ema": state},
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_checkpoint_layouts_load_without_diagnostics(name, layout):
    expected, _ = create_states(name)
    model = load_content(name, CHECKPOINT_LAYOUTS[layout](expected))
    torch.testing.assert_close(get_state(model), expected, rtol=0, atol=0)
    assert model.caveats == []


def test_a_wrapper_module_loads_the_checkpoint_of_its_submodule():
    expected, _ = create_states("networks.py:Plain")
    model = load_content("networks.py:Wrapper", {"net": expected})
    torch.testing.assert_close(model.module.model.state_dict(), expected)


EMA_LAYOUTS = {
    "ema": lambda state, ema: {"ema": ema, "model": state},
    "timm": lambda state, ema: {"state_dict": state, "state_dict_ema": add_prefix("module.", ema)},
    "basicsr": lambda state, ema: {"params_ema": ema, "params": state},
    "prefixes": lambda state, ema: {
        "state_dict": add_prefix("model_ema.", ema) | add_prefix("model.", state)
    },
    "no prefix": lambda state, ema: state | add_prefix("ema_model.", ema),
    "camel case": lambda state, ema: {"netG": state, "netGEma": ema},
    "averaged model": lambda state, ema: {
        "smoothed": add_prefix("module.", ema) | {"n_averaged": torch.tensor(3)},
        "net": state,
    },
    "parameter list": lambda state, ema: {"net": state, "ema": {"shadow_params": list(ema.values())}},
}


@pytest.mark.parametrize("name", ["flownetc-compact", "networks.py:Wrapper"])
@pytest.mark.parametrize("layout", EMA_LAYOUTS)
def test_non_ema_weights_are_loaded_and_named(name, layout):
    expected, ema = create_states(name)
    model = load_content(name, EMA_LAYOUTS[layout](expected, ema))
    torch.testing.assert_close(get_state(model), expected, rtol=0, atol=0)
    (diagnostic,) = model.caveats
    assert (diagnostic.code, diagnostic.severity) == ("weights-selection", "info")
    assert "Loaded the non-EMA weights" in diagnostic.message
    assert "also holds EMA weights" in diagnostic.message


def test_teacher_and_student_are_ambiguous():
    teacher, student = create_states("flownetc-compact")
    for content in (
        {"teacher": teacher, "student": student},
        {"state_dict": add_prefix("teacher.", teacher) | add_prefix("student.", student)},
    ):
        with pytest.raises(InputError, match=r"several sets of weights.*teacher.*student"):
            load_content("flownetc-compact", content)


def test_state_dict_takes_precedence_over_other_containers():
    expected, best = create_states("flownetc-compact")
    model = load_content("flownetc-compact", {"best": best, "state_dict": expected})
    torch.testing.assert_close(get_state(model), expected)
    assert "['best']" in model.caveats[0].message


@pytest.mark.parametrize("name", ["flownetc-compact", "networks.py:Wrapper"])
@pytest.mark.parametrize("prefix", ["", "net."])
def test_loading_is_strict_within_the_prefix(name, prefix):
    state, _ = create_states(name)
    with pytest.raises(InputError, match=r"also holds refiner\.weight"):
        load_content(name, add_prefix(prefix, state | {"refiner.weight": torch.ones(2, 2)}))
    missing_key = next(iter(state))
    del state[missing_key]
    with pytest.raises(InputError, match=f"lacks {missing_key}"):
        load_content(name, add_prefix(prefix, state))


def test_layers_outside_the_prefix_are_reported():
    state, _ = create_states("flownetc-compact")
    model = load_content(
        "flownetc-compact", add_prefix("base.", state) | {"refiner.weight": torch.ones(2, 2)}
    )
    assert [(caveat.code, caveat.severity) for caveat in model.caveats] == [("unused-weights", "warning")]


def test_a_subnetwork_of_flownet2_is_not_loaded_as_flownetc():
    with torch.device("meta"):
        shapes = create_untrained_model("flownet2").state_dict()
    with pytest.raises(InputError, match="fits `model` flownet2"):
        load_content("flownetc", {key: torch.zeros(()).expand(meta.shape) for key, meta in shapes.items()})


def test_published_weights_imply_their_options(monkeypatch, tmp_path):
    monkeypatch.setenv("FLOWSIEGE_CACHE", str(tmp_path))
    state = load_model("pwcnet", "random").state_dict()
    published = tmp_path / "adv_kitti2012_pwcnet_ifgsm_l2_0.02.pth"
    torch.save(state, published)
    torch.save(state, "other.pth")
    expected = load_model("pwcnet:convention=attack2022", "other.pth")(*create_frames())
    for weights in "pwcnet-adversarial", published:
        model = load_model("pwcnet", weights)
        assert model.name == "pwcnet:convention=attack2022"
        assert torch.equal(model(*create_frames()), expected)
    explicit = load_model("pwcnet:convention=official", published)
    assert explicit.name == "pwcnet:convention=official"
    assert torch.equal(explicit(*create_frames()), load_model("pwcnet", "other.pth")(*create_frames()))
    assert not torch.equal(explicit(*create_frames()), expected)
    published.write_bytes(encode_weights(state, "pwcnet"))
    assert load_model("pwcnet", published).name == "pwcnet"
