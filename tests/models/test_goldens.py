"""Flow and gradient against the reference implementations."""

import json

import pytest
import torch
from helpers import (
    compute_relative_error,
    convert_to_frames,
    create_golden_weights,
    get_shared_path,
    load_golden,
)

import flowsiege
from flowsiege.models.flownetc import COMPACT, create_robust_flownetc
from flowsiege.models.pwcnet import warp_and_mask

# golden file: (the network's name, the options that give each further flow in the file)
CONVENTIONS = {"attack2019": {"convention": "attack2019"}, "attack2022": {"convention": "attack2022"}}
NORMALIZATIONS = {"pm1": {"normalization": "pm1"}, "pairmean": {"normalization": "pairmean"}}
NETWORKS = {
    "flownetc": ("flownetc", NORMALIZATIONS),
    "flownetc_retrained": ("flownetc", {}),
    "robust_flownetc": ("robust-flownetc", {}),
    "flownetc_k5_r1_d2": ("robust-flownetc:dilation=2", {}),
    "flownets": ("flownets", {"pairmean": NORMALIZATIONS["pairmean"]}),
    "flownet2": ("flownet2", NORMALIZATIONS),
    "pwcnet": ("pwcnet", CONVENTIONS),
    "raft_flownetc_encoder": ("raft-flownetc-encoder", {}),
    "spynet": ("spynet", CONVENTIONS),
    "spynet_real": ("spynet", CONVENTIONS),
    "raft": ("raft", {}),
    "raft_small": ("raft-small", {}),
}


@pytest.mark.parametrize("file", NETWORKS)
def test_network_matches_its_reference(tmp_path, file):
    name, variants = NETWORKS[file]
    expected = load_golden(file)
    weights = tmp_path / "checkpoint.pth"
    if file == "spynet_real":
        weights = get_shared_path("data/weights/spynet")
    else:
        torch.save(create_golden_weights(file), weights)
    frame1, frame2 = (convert_to_frames(expected[key]).requires_grad_() for key in ("image1", "image2"))

    flow = flowsiege.load_model(name, weights)(frame1, frame2)[0]
    (flow[0] + 2 * flow[1]).mean().backward()
    assert compute_relative_error(flow, expected["flow"]) < 1e-4
    assert compute_relative_error(frame1.grad[0], expected["grad1"]) < 2e-2
    assert compute_relative_error(frame2.grad[0], expected["grad2"]) < 2e-2

    assert {key[5:] for key in expected if key.startswith("flow_")} == set(variants)
    for variant, options in variants.items():
        flow = flowsiege.load_model(name, weights, **options)(frame1.detach(), frame2.detach())[0]
        assert compute_relative_error(flow, expected[f"flow_{variant}"]) < 1e-4
    (tmp_path / "checkpoint.pth").unlink(missing_ok=True)


@pytest.mark.parametrize("file", ["raft", "raft_small"])
def test_torchvisions_files_give_the_same_flow(file):
    state = {key.removeprefix("module."): tensor for key, tensor in create_golden_weights(file).items()}
    names = json.loads(get_shared_path("golden/raft_torchvision_keymap.json").read_text())[file]
    torch.save({torchvision_key: state[key] for torchvision_key, key in names.items()}, "torchvision.pth")
    expected = load_golden(file)
    model = flowsiege.load_model(NETWORKS[file][0], "torchvision.pth")
    flow = model(convert_to_frames(expected["image1"]), convert_to_frames(expected["image2"]))[0]
    assert compute_relative_error(flow, expected["flow"]) < 1e-4


@pytest.mark.parametrize("convention", ["official", "attack2022"])
def test_pwcnets_masked_warp(convention):
    ops = load_golden("ops")
    actual = warp_and_mask(ops["b"][None], ops["flow"][None], convention)[0]
    torch.testing.assert_close(actual, ops[f"warp_pwc_{convention}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kernel", "depth", "dilation", "field"), [(3, 3, 1, 103), (5, 0, 1, 31), (5, 2, 1, 143), (5, 0, 8, 241)]
)
def test_receptive_fields_match_schrodi_2022(kernel, depth, dilation, field):
    assert (
        create_robust_flownetc(COMPACT, kernel=kernel, depth=depth, dilation=dilation).receptive_field
        == field
    )
