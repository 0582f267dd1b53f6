"""The supervised training step. The caller does the logging and writes the files."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowsiege._utils.seeding import create_generator, seed_torch
from flowsiege.models.base import FlowModel
from flowsiege.models.flownetc import FlowNetC
from flowsiege.models.foreign import Foreign
from flowsiege.structures.batch import Batch
from flowsiege.training.adversary import Adversary
from flowsiege.training.distributed import DistributedContext
from flowsiege.training.losses import compute_batch_epe, compute_matching_loss, compute_supervised_loss
from flowsiege.training.muon import Muon
from flowsiege.training.reparameterization import add_reparameterization, fold_reparameterization
from flowsiege.training.stages import Step

MATCHING_WEIGHT = 0.5
MAX_GRADIENT_NORM = 1.0


class _SupervisedObjective(nn.Module):
    """Maps a batch to its loss and EPE. It is one module, because DDP wraps one forward pass."""

    def __init__(self, network: FlowModel, is_quick: bool, dtype: torch.dtype):
        super().__init__()
        self.network, self.is_quick, self.dtype = network, is_quick, dtype

    def forward(self, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        network = self.network
        frame1, frame2 = network.pad_frames(batch.frame1), network.pad_frames(batch.frame2)
        box = network.get_unpadded_box(batch.frame1)
        height, width = frame1.shape[-2:]
        margins = box.left, width - box.right, box.top, height - box.bottom
        ground_truth, valid = (F.pad(label, margins) for label in batch.labels)
        correlation = network.corr if self.is_quick and isinstance(network, FlowNetC) else None
        cost_volumes: list[Tensor] = []
        with ExitStack() as stack:
            if correlation:
                stack.enter_context(
                    correlation.register_forward_hook(lambda _, __, cost: cost_volumes.append(cost))
                )
            with torch.autocast(frame1.device.type, self.dtype, enabled=self.dtype != torch.float32):
                flows = [flow.float() for flow in network.compute_predictions(frame1, frame2)]
        loss = compute_supervised_loss(
            network, flows, ground_truth, valid, gamma=step.stage.gamma, is_quick=self.is_quick
        )
        if correlation:
            matching_loss = compute_matching_loss(
                cost_volumes[0], ground_truth, valid, correlation.radius, correlation.stride
            )
            loss = loss + MATCHING_WEIGHT * (1 - step.progress) * matching_loss
        return loss, compute_batch_epe(flows[-1], ground_truth, valid)


def _select_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


class Trainer:
    """Trains a copy of a network.

    Args:
        start: The initial network, which is not changed.
        context: Gives the device and the processes.
        is_quick: Whether to use the quick recipe, which reinitializes a FlowNetC. Otherwise AdamW.
        precision: float32, bfloat16 or float16; or auto, which is mixed precision on a GPU.
        seed: Of dropout.
        adversary: Appends an attacked copy to each batch.
    """

    def __init__(
        self,
        start: FlowModel,
        context: DistributedContext,
        *,
        is_quick: bool = False,
        precision: str = "auto",
        seed: int = 0,
        adversary: Adversary | None = None,
    ):
        self.context, self.is_quick, self.seed, self.adversary = context, is_quick, seed, adversary
        self.network = network = copy.deepcopy(start).requires_grad_()
        if is_quick:
            assert isinstance(network, FlowNetC)
            add_reparameterization(network)
        network.to(context.device)
        if not isinstance(network, Foreign):
            network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.precision = _select_precision(context.device) if precision == "auto" else precision
        dtype = getattr(torch, self.precision)
        self.objective = context.wrap_module(_SupervisedObjective(network, is_quick, dtype))
        self.scaler = torch.amp.GradScaler(context.device.type, enabled=dtype == torch.float16)
        self.optimizers = self._create_optimizers(dtype)

    def _create_optimizers(self, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
        """The learning rate and the weight decay are set before each step."""
        parameters = dict(self.network.named_parameters())
        if not self.is_quick:
            return [torch.optim.AdamW(parameters.values(), weight_decay=0, fused=True)]
        hidden = {name: p for name, p in parameters.items() if p.ndim == 4 and "flow" not in name}
        others = [parameter for name, parameter in parameters.items() if name not in hidden]
        return [
            Muon(hidden.values(), 1, 0, dtype if dtype == torch.bfloat16 else torch.float32),
            torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True),
        ]

    def run_step(self, step: Step, batch: Batch) -> float:
        """Take `step` on `batch`. Return the EPE over all processes, or NaN if the gradient is not finite."""
        network, context = self.network, self.context
        batch = batch.to(context.device)
        self._prepare_step(step)
        if self.adversary:
            batch = self.adversary.append_attacked(network, batch, step.global_index)
        generator = create_generator(self.seed, "dropout", step.global_index, context.rank)
        with seed_torch(int(generator.integers(2**62)), context.device):
            loss, epe = self.objective(batch, step)
        network.zero_grad()
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        # Fused AdamW leaves the version counters unchanged, and the packed-weight cache reads them.
        torch.autograd.graph.increment_version(list(network.parameters()))
        if not self.scaler.is_enabled():  # in float16 an overflow is routine, and the scaler skips that step
            epe = torch.where(gradient_norm.isfinite(), epe, torch.nan)
        return context.average_tensor(epe).item()

    def _prepare_step(self, step: Step) -> None:
        self.network.train()
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d) and (step.is_final or step.stage.freezes_batch_norm):
                module.eval()
        learning_rate = step.compute_learning_rate(is_quick=self.is_quick)
        self.optimizers[0].param_groups[0].update(lr=learning_rate, weight_decay=step.stage.weight_decay)
        if self.is_quick:  # Adam updates the flow predictors, whose noise goes directly into the output
            self.optimizers[1].param_groups[0]["lr"] = learning_rate / 4
        if step.index == 0:
            for optimizer in self.optimizers:
                optimizer.state.clear()

    def export_weights(self) -> dict[str, Tensor]:
        """Return what `--weights` loads. The quick recipe's noise is coarser than half precision."""
        if self.is_quick and isinstance(self.network, FlowNetC):
            state = fold_reparameterization(self.network).state_dict()
            return {name: tensor.half() for name, tensor in state.items()}
        return (self.network.module if isinstance(self.network, Foreign) else self.network).state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the network, the optimizers, the gradient scaler and the adversary."""
        adversary = self.adversary
        return {
            "network": self.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "adversary": [adversary.persistent, adversary.pass_count] if adversary else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` from `state_dict`."""
        self.network.load_state_dict(state["network"])
        if state["scaler"]:  # a run may resume on a GPU that uses another precision
            self.scaler.load_state_dict(state["scaler"])
        if self.adversary:
            self.adversary.persistent, self.adversary.pass_count = state["adversary"]
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
            # Fused Adam pairs elements by their memory offset, and files store the default layout.
            for weight, moments in optimizer.state.items():
                for name in moments.keys() - {"step"}:
                    moments[name] = torch.empty_like(weight).copy_(moments[name])
