"""Sequential composition of defenses, and the conversion of any module to a `Preprocessing`."""

from collections.abc import Iterator
from itertools import groupby

from torch import Tensor, nn

from flowsiege._utils.attributes import overridable_property
from flowsiege._utils.custom_code import has_hooks, is_customized
from flowsiege.defenses.base import Preprocessing, overrides_method
from flowsiege.defenses.custom import ForeignPreprocessing
from flowsiege.errors import InputError
from flowsiege.models.base import FlowModel


class Chain(Preprocessing):
    """Applies defenses in sequence. Its attributes are computed from the current ones of its stages.

    Args:
        *stages: Defenses or other modules that map (B,3,H,W) frames to frames, in order of application.
    """

    def __init__(self, *stages: nn.Module):
        super().__init__()
        self.layers = nn.Sequential(*map(as_preprocessing, stages))

    @property
    def stages(self) -> tuple[Preprocessing, ...]:
        """Each stage as a `Preprocessing`."""
        return tuple(map(as_preprocessing, self.layers))

    @overridable_property
    def name(self) -> str:
        return "+".join(stage.name for stage in self.stages)

    @overridable_property
    def order(self) -> int | None:
        return next((stage.order for stage in self.stages if stage.order), None)

    @overridable_property
    def is_described(self) -> bool:
        return not is_customized(self) and all(stage.is_described for stage in self.stages)

    @overridable_property
    def preserves_frames(self) -> bool:
        return all(stage.preserves_frames for stage in self.stages)

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames)

    def pair(self, frame1: Tensor, frame2: Tensor) -> tuple[Tensor, Tensor]:
        if has_hooks(self) or overrides_method(self, "forward", Chain):
            return super().pair(frame1, frame2)
        for stage in self.stages:
            frame1, frame2 = stage.pair(frame1, frame2)
        return frame1, frame2

    def maps(self, frames: Tensor) -> dict[str, Tensor]:
        return self.stages[0].maps(frames) if len(self.stages) == 1 else super().maps(frames)

    def around(self, network: FlowModel) -> FlowModel:
        for stage in self.stages:
            network = stage.around(network)
        return network

    def format_settings(self) -> str:
        return "+".join(stage.format_settings() for stage in self.stages)


def as_preprocessing(module: nn.Module) -> Preprocessing:
    """Return `module` itself if it is built in, a `Chain` for a container of defenses, else an adapter."""
    if not isinstance(module, nn.Module):
        raise InputError(f"A defense must be a name or an nn.Module instance, got {module!r}.")
    if isinstance(module, Preprocessing):
        return ForeignPreprocessing(module) if is_customized(module) else module
    layers = list(_flatten_containers(module))
    defenses = [layer for layer in layers if isinstance(layer, Preprocessing)]
    # Other layers may exchange tensors that are not frames, so the container is split only where needed.
    needs_split = len(defenses) == len(layers) or any(map(_needs_pair_or_adapter, defenses))
    if not defenses or not needs_split:
        return ForeignPreprocessing(module)
    stages: list[nn.Module] = []
    for is_defense, group in groupby(layers, lambda layer: isinstance(layer, Preprocessing)):
        members = list(group)
        if is_defense:
            stages += members
        else:
            stages.append(nn.Sequential(*members))
    chain = Chain(*stages)
    chain.name = str(vars(module).get("name", type(module).__name__))
    return chain


def _needs_pair_or_adapter(defense: Preprocessing) -> bool:
    return is_customized(defense) or overrides_method(defense, "pair")


def _flatten_containers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers inside `nn.Sequential`, `nn.DataParallel` and `torch.compile` wrappers, in order."""
    children = dict(module.named_children())
    if has_hooks(module):
        yield module
    elif type(module) is nn.Sequential and not is_customized(module):
        for layer in module:
            yield from _flatten_containers(layer)
    elif type(module) is nn.DataParallel:
        yield from _flatten_containers(module.module)
    elif "_orig_mod" in children:
        yield from _flatten_containers(children["_orig_mod"])
    elif type(module) is not nn.Identity:
        yield module
