"""Checkpoints of one network that name its layers differently, or that imply its options."""

import re
from typing import Any

from torch import Tensor

State = dict[str, Tensor]
MappedState = tuple[
    State, dict[str, Any]
]  # the weights under the built-in layer names, and the options that they imply

TORCHVISION_RULES = (
    (r"^feature_encoder", "fnet"),
    (r"^context_encoder", "cnet"),
    (r"^(.net)\.conv\.", r"\1.conv2."),
    (r"convnormrelu\.", "convnormrelu1."),
    (r"convnormrelu(\d)\.0", r"conv\1"),
    (r"convnormrelu(\d)\.1", r"norm\1"),
    (r"motion_encoder\.conv(?:(c)orr|(f)low)?(\d?)\.0", r"encoder.conv\1\2\3"),
    (r"recurrent_block\.convgru(\d)\.conv(.)", r"gru.conv\2\1"),
    (r"^mask_predictor\.convrelu\.0", "update_block.mask.0"),
    (r"^mask_predictor\.conv", "update_block.mask.2"),
)


def _rename_keys(state: State, *rules: tuple[str, str]) -> State:
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def keep_keys(state: State) -> MappedState:
    """Return `state` unchanged, with no implied options."""
    return state, {}


def map_flownetc_keys(state: State) -> MappedState:
    """Return `state`, and whether its missing biases imply `retrained`."""
    return state, {"retrained": "deconv5.0.bias" not in state}


def map_robust_flownetc_keys(state: State) -> MappedState:
    """Return `state` renamed, with the kernel and depth that its shapes imply; they imply no dilation."""
    state = _rename_keys(state, (r"^conv([123])\.0\.", r"convs\1.0.0."))
    layers = [
        tensor
        for key, tensor in state.items()
        if re.fullmatch(r"convs3\.\d+\.0\.weight", key) and tensor.ndim == 4
    ]
    return state, {"kernel": layers[0].shape[-1], "depth": len(layers) - 1} if layers else {}


def map_spynet_keys(state: State) -> MappedState:
    """Return `state` with the keys of later pytorch-spynet releases renamed."""
    return _rename_keys(state, ("netBasic", "moduleBasic")), {}


def map_raft_keys(state: State) -> MappedState:
    """Return `state` with torchvision's keys renamed to those of the original RAFT."""
    if not any(key.startswith("feature_encoder.") for key in state):
        return state, {}
    state = _rename_keys(state, *TORCHVISION_RULES)
    if "update_block.gru.convz2.weight" not in state:  # the small network has one pass, without a number
        state = _rename_keys(state, (r"(gru\.conv.)1", r"\1"))
    return state | _rename_keys(state, (r"downsample\.1", "norm3")), {}
