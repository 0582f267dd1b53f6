"""The contract of a preprocessing defense."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from flowsiege._utils.attributes import overridable_property
from flowsiege._utils.custom_code import is_built_in
from flowsiege._utils.settings import Settings
from flowsiege.errors import InputError
from flowsiege.models.base import FlowModel


class Preprocessing(nn.Module):
    """Maps (B,3,H,W) frames to defended ones; its backward pass is the attacker's surrogate.

    A subclass overrides at least one of `forward`, `pair` and `around`.
    """

    # Whether `format_settings` fully determines the output.
    is_described = False
    # Whether it returns its input unchanged, and acts only inside the network.
    preserves_frames = False
    # The derivative that it detects patches by, which the `smoothness` of a recipe penalizes.
    order: int | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Initialize the module here, so that a subclass need not call `super().__init__()`."""
        instance = super().__new__(cls)
        nn.Module.__init__(instance)
        return instance

    @overridable_property
    def name(self) -> str:
        """The label of the defense's rows."""
        return type(self).__name__

    def forward(self, frames: Tensor) -> Tensor:
        """Return the defended version of (B,3,H,W) `frames`, which are RGB in [0,1]."""
        if overrides_method(self, "pair"):
            raise InputError(
                f"{self.name} defines only pair(frame1, frame2), but was called with one frame. Pass it as "
                "the defense, or combine it with others in a Chain."
            )
        if not overrides_method(self, "around"):
            raise InputError(f"{self.name} must override forward, pair or around.")
        return frames

    def pair(self, frame1: Tensor, frame2: Tensor) -> tuple[Tensor, Tensor]:
        """Defend (B,3,H,W) `frame1` and `frame2`; override this to use them together."""
        is_implemented_elsewhere = overrides_method(self, "pair") or overrides_method(self, "around")
        if is_implemented_elsewhere and not overrides_method(self, "forward"):
            return frame1, frame2
        first, second = self(torch.cat([frame1, frame2])).chunk(2)
        return first, second

    def maps(self, frames: Tensor) -> dict[str, Tensor]:
        """Return (B,1,H,W) maps in [0,1] for (B,3,H,W) `frames`; `marked` is each pixel's change."""
        if overrides_method(self, "forward"):
            defended = self(frames.clone())
        else:
            defended = self.pair(frames.clone(), frames.clone())[0]
        return {"marked": measure_change(frames, defended)}

    def around(self, network: FlowModel) -> FlowModel:
        """Return the model that gets the defended frames; override this to act inside `network`."""
        return network

    def format_settings(self) -> str:
        """Return the name with every setting, as `--defense` takes it."""
        return self.name


def overrides_method(module: nn.Module, name: str, base: type[Preprocessing] = Preprocessing) -> bool:
    """Return whether a module's class or instance replaces a method.

    Args:
        module: Any module. The result is False unless it is an instance of `base`.
        name: The method's name.
        base: The class that defines the original method.
    """
    if not isinstance(module, base):
        return False
    return getattr(getattr(module, name), "__func__", None) is not getattr(base, name)


def measure_change(frames: Tensor, defended: Tensor) -> Tensor:
    """Return (B,1,H,W): the channels' largest `abs(defended - frames)`, clamped to 1."""
    return (defended - frames).abs().amax(1, keepdim=True).clamp(max=1)


class BuiltInDefense(Preprocessing):
    """A built-in defense. Each field of its `settings` is an attribute, and assignments are validated."""

    settings: Any

    def __init__(self, settings: Settings):
        super().__init__()
        self.settings = settings

    @overridable_property
    def is_described(self) -> bool:
        """False for a user's subclass, and once a hook is registered or a method replaced."""
        return is_built_in(self)

    def _is_setting(self, name: str) -> bool:
        return "settings" in vars(self) and name in type(self.settings).model_fields

    def __getattr__(self, name: str) -> Any:
        if self._is_setting(name):
            return getattr(self.settings, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_setting(name):
            self.settings = self.settings.from_values(**self.settings.model_dump() | {name: value})
        else:
            super().__setattr__(name, value)

    def format_settings(self) -> str:
        return f"{self.name}:{self.extra_repr()}"

    def extra_repr(self) -> str:
        return ",".join(f"{key}={value:.12g}" for key, value in self.settings)
