"""Reading and replacing the outputs of a network's layers."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from flowsiege._utils.torch_modes import use_eager_execution
from flowsiege.models.base import FlowModel
from flowsiege.models.flownetc import CostVolume
from flowsiege.models.foreign import Foreign
from flowsiege.models.raft.encoder import Encoder
from flowsiege.models.raft.update import FlowHead, HookPoint, MotionEncoder

CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
LEAF_TYPES = (*CONVOLUTIONS, CostVolume, Encoder, MotionEncoder, FlowHead, HookPoint)

Observer = Callable[[str, int, Tensor], Tensor | None]  # layer, 1-based call index, output -> replacement


def list_layers(network: FlowModel) -> dict[str, nn.Module]:
    """Return by name the outermost blocks of `network` that are one operation, activation included."""

    def iterate_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            head = child
            while isinstance(head, nn.Sequential) and len(head):
                head = head[0]
            if isinstance(head, LEAF_TYPES):
                yield prefix + name, child
            else:
                yield from iterate_layers(child, f"{prefix}{name}.")

    return dict(iterate_layers(network.module if isinstance(network, Foreign) else network, ""))


@contextmanager
def observe_layers(network: FlowModel, observer: Observer) -> Iterator[None]:
    """Pass each layer output of one pass of `network` to `observer`, which may return a replacement."""
    calls: Counter[str] = Counter()

    def create_hook(name: str) -> Callable[..., Tensor | None]:
        def observe_output(_: nn.Module, __: object, output: object) -> Tensor | None:
            calls[name] += 1
            is_map = isinstance(output, Tensor) and output.ndim == 4
            return observer(name, calls[name], output) if is_map else None  # type: ignore[arg-type]

        return observe_output

    with ExitStack() as hooks, use_eager_execution(network):
        for name, layer in list_layers(network).items():
            hooks.enter_context(layer.register_forward_hook(create_hook(name)))
        yield
