"""Guard: clips the L2 norm of each pixel's features to that of natural images.

A network matches the frames by products of features. A patch has a long range because its features have
several times the natural norm, so that distant pixels match it better than their true correspondences.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from flowsiege._utils.attributes import overridable_property
from flowsiege._utils.settings import Settings
from flowsiege._utils.torch_modes import use_eager_execution
from flowsiege.defenses.base import BuiltInDefense
from flowsiege.defenses.encoders import find_matching_features, measure_stripe_norms
from flowsiege.defenses.snapshot import NetworkSnapshot
from flowsiege.models.base import FlowModel
from flowsiege.models.ensemble import Ensemble
from flowsiege.ops.limiting import compute_norms, limit_norm
from flowsiege.structures.diagnostic import Diagnostic

POOLING_SIZE = 5  # cells of a feature map; natural features have large norms only along thin edges
# `suspected` rises from 0 to 1 between these multiples of the limit.
MIN_NORM_RATIO, MAX_NORM_RATIO = 1.4, 2.0


class GuardSettings(Settings):
    """The settings that `Guard` documents."""

    quantile: float = Field(gt=0, le=1)
    inflation: float = Field(ge=0, le=1000)


class Guard(BuiltInDefense):
    """Leaves the frames unchanged, and clips the L2 norm of the features that the network matches.

    Args:
        quantile: The limit, as a quantile in (0,1] of the norms on natural images.
        inflation: A layer is clipped only if stripes raise its norms above this multiple of the limit.
    """

    name = "guard"
    preserves_frames = True
    settings: GuardSettings

    def __init__(self, *, quantile: float = 0.8, inflation: float = 1.5):
        super().__init__(GuardSettings.from_values(quantile=quantile, inflation=inflation))

    def around(self, network: FlowModel) -> FlowModel:
        if isinstance(network, Ensemble):
            return Ensemble([self.around(member) for member in network.members])
        return GuardedModel(network, self)


class GuardedModel(FlowModel):
    """A `network` whose features are clipped with the settings of `guard`.

    The limits are constants, so the defense is as local as the layers are, and its gradient is exact.
    """

    def __init__(self, network: FlowModel, guard: Guard):
        super().__init__()
        self.network, self.guard = network, guard
        self.caveats = [*network.caveats]
        self.has_gradient = network.has_gradient
        self._limits: dict[nn.Module, float] = {}
        self._measured_key: tuple[GuardSettings, list[int]] | None = None
        self._snapshot: NetworkSnapshot | None = None

    @overridable_property
    def name(self) -> str:
        return self.network.name

    @overridable_property
    def is_no_op(self) -> bool:
        return self._measured_key is not None and not self._limits

    def get_limits(self, frames: Tensor, *, verify: bool = False) -> dict[nn.Module, float]:
        """Return the limit of each layer, measured again if the settings or the network have changed.

        Args:
            frames: Selects the device.
            verify: Also detect changes that no version counter records, such as writes through `.data`.
                This synchronizes with the device, so attack steps omit it.
        """
        versions = [0 if weight.is_inference() else weight._version for weight in self.network.parameters()]
        key = self.guard.settings, versions
        is_modified = (
            verify and self._snapshot is not None and not self._snapshot.matches_network(self.network)
        )
        if key != self._measured_key or is_modified:
            self._limits = self._measure_limits(frames.device)
            self._measured_key = key
            self._snapshot = NetworkSnapshot(self.network)
        return self._limits

    def _measure_limits(self, device: torch.device) -> dict[nn.Module, float]:
        natural_norms = find_matching_features(self.network, device)
        limits = {
            layer: float(values.quantile(self.guard.quantile)) for layer, values in natural_norms.items()
        }
        stripe_norms = measure_stripe_norms(self.network, limits, device) if limits else {}
        active_limits = {
            layer: limit
            for layer, limit in limits.items()
            if stripe_norms[layer] > self.guard.inflation * limit
        }
        reason = (
            "stripes do not inflate its features"
            if natural_norms
            else "no layer was found that depends on one frame only"
        )
        no_op = Diagnostic("no-op-defense", "info", f"guard changes nothing in {self.name}: {reason}.")
        self.caveats[len(self.network.caveats) :] = [] if active_limits else [no_op]
        return active_limits

    @contextmanager
    def apply_limits(self, frames: Tensor) -> Iterator[None]:
        """Clip the network's features inside this context. `frames` selects the device."""
        limits = self.get_limits(frames)

        def limit_output(layer: nn.Module, _: object, output: Tensor) -> Tensor:
            return limit_norm(output, limits[layer])

        with ExitStack() as hooks, use_eager_execution(self.network):
            for layer in limits:  # prepended, so that other hooks observe the limited output
                hooks.enter_context(layer.register_forward_hook(limit_output, prepend=True))
            yield

    def check_input(self, frames: Tensor, *, gradient: bool) -> None:
        self.network.check_input(frames, gradient=gradient)
        self.get_limits(frames, verify=True)

    def estimate_flow(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        with self.apply_limits(frame1):
            return self.network.compute_flow(frame1, frame2)

    @torch.no_grad()
    def suspected(self, frames: Tensor) -> Tensor:
        """Mark where the mean feature norm of `frames`, in the finest limited layer, exceeds the limit."""
        limits = self.get_limits(frames, verify=True)
        if not limits:
            return torch.zeros_like(frames[:, :1])
        layer, limit = next(iter(limits.items()))
        norms: list[Tensor] = []
        with (
            layer.register_forward_hook(lambda _, __, output: norms.append(compute_norms(output))),
            use_eager_execution(self.network),
        ):
            self.network.compute_flow(frames, frames)
        mean_norms = F.avg_pool2d(
            norms[0][: len(frames)], POOLING_SIZE, 1, POOLING_SIZE // 2, count_include_pad=False
        )
        padded_size = self.network.pad_frames(frames).shape[-2:]
        ratio = F.interpolate(mean_norms / limit, padded_size, mode="bilinear")
        marked = ((ratio - MIN_NORM_RATIO) / (MAX_NORM_RATIO - MIN_NORM_RATIO)).clamp(0, 1)
        return marked[self.network.get_unpadded_box(frames).slices]
