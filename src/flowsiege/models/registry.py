"""Networks by name, with their options."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic import Field, field_validator

from flowsiege._utils.settings import Settings
from flowsiege.models import dis, key_mappings, pwcnet, spynet
from flowsiege.models.base import FlowModel
from flowsiege.models.flownet import FlowNetS, Normalization
from flowsiege.models.flownet2 import FlowNet2
from flowsiege.models.flownetc import COMPACT, DEEP_COMPACT, FlowNetC, create_robust_flownetc
from flowsiege.models.raft import Raft


class FlowNetOptions(Settings):
    """The options of FlowNetS and FlowNet2."""

    normalization: Normalization = "mean"


class FlowNetCOptions(FlowNetOptions):
    """The options of FlowNetC."""

    retrained: bool = False


class DilatedOptions(FlowNetOptions):
    """The options of the compact FlowNetC."""

    dilation: int = Field(1, ge=1, le=64)


class RobustOptions(DilatedOptions):
    """The options of `create_robust_flownetc`."""

    kernel: int = Field(3, ge=1, le=15)
    depth: int = Field(3, ge=0, le=16)

    @field_validator("kernel")
    @classmethod
    def _check_kernel_is_odd(cls, kernel: int) -> int:
        if kernel % 2 == 0:
            raise ValueError("give an odd number")
        return kernel


class RaftOptions(Settings):
    """The options of RAFT."""

    iterations: int = Field(12, ge=1, le=1000)


class PWCOptions(Settings):
    """The options of PWC-Net."""

    convention: pwcnet.Convention = "official"


class SpyNetOptions(Settings):
    """The options of SPyNet."""

    convention: spynet.Convention = "official"
    variant: spynet.Variant | None = Field(None, exclude=True)  # selects weight files only


class DISOptions(Settings):
    """The options of DIS."""

    preset: dis.Preset = "medium"


@dataclass(frozen=True)
class Network:
    """A registry entry.

    Attributes:
        summary: The description in `flowsiege list`.
        build: Builds the network from its options as keywords.
        options: Validates those options.
        read: Maps a state dict to the network's layer names and the options that it implies.
        needs_weights: Whether the network is unusable without a checkpoint.
    """

    summary: str
    build: Callable[..., FlowModel]
    options: type[Settings]
    read: Callable[[key_mappings.State], key_mappings.MappedState] = key_mappings.keep_keys
    needs_weights: bool = True


NETWORKS = {
    "flownetc-compact": Network("A narrow FlowNetC, bundled", partial(FlowNetC, COMPACT), DilatedOptions),
    "robust-flownetc-compact": Network(
        "A narrow Robust FlowNetC, bundled",
        partial(create_robust_flownetc, DEEP_COMPACT, retrained=False),
        RobustOptions,
        key_mappings.map_robust_flownetc_keys,
    ),
    "flownetc": Network("FlowNetC", FlowNetC, FlowNetCOptions, key_mappings.map_flownetc_keys),
    "robust-flownetc": Network(
        "Robust FlowNetC", create_robust_flownetc, RobustOptions, key_mappings.map_robust_flownetc_keys
    ),
    "flownets": Network("FlowNetS", FlowNetS, FlowNetOptions),
    "flownet2": Network("FlowNet2", FlowNet2, FlowNetOptions),
    "pwcnet": Network("PWC-Net", pwcnet.PWCNet, PWCOptions),
    "spynet": Network("SPyNet", spynet.SPyNet, SpyNetOptions, key_mappings.map_spynet_keys),
    "raft": Network("RAFT", Raft, RaftOptions, key_mappings.map_raft_keys),
    "raft-small": Network("RAFT-small", partial(Raft, small=True), RaftOptions, key_mappings.map_raft_keys),
    "raft-flownetc-encoder": Network(
        "RAFT with FlowNetC's encoder", partial(Raft, flownetc_encoder=True), RaftOptions
    ),
    "dis": Network("OpenCV's DIS, without a gradient", dis.DIS, DISOptions, needs_weights=False),
}
