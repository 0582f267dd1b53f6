"""Choosing BPDA for the stages of a user's defense that have no gradient."""

import torch
from torch import nn

from flowsiege._utils.module_state import preserve_state
from flowsiege.defenses.custom import ForeignPreprocessing
from flowsiege.diagnostics.gradients import create_leaves, find_nonzero_gradients, format_frame_names
from flowsiege.structures.batch import Batch
from flowsiege.structures.diagnostic import Diagnostic

# The values of `straight_through` to try. NumPy code raises unless the frames that it reads are detached.
DETACHED_FRAME_OPTIONS = ((False, False), (False, True), (True, False))


def configure_bpda(model: nn.Module, pair: Batch) -> list[Diagnostic]:
    """Set `straight_through` on each adapter in `model`, by a trial on `pair`, and diagnose each use.

    `open_setup` resets the adapters on exit. The user's modules are not changed.
    """
    diagnostics = []
    adapters = [part for part in model.modules() if isinstance(part, ForeignPreprocessing)]
    for adapter in reversed(adapters):  # nested adapters first
        adapter.straight_through = _find_missing_gradients(adapter, pair)
        if any(adapter.straight_through):
            message = (
                f"The gradient of {adapter.name} is zero or missing for "
                f"{format_frame_names(adapter.straight_through)}, so attacks replace it by the identity "
                "(BPDA). A closer surrogate in its backward pass may give a stronger attack."
            )
            diagnostics.append(Diagnostic("bpda", "warning", message))
    return diagnostics


@torch.enable_grad()
def _find_missing_gradients(adapter: ForeignPreprocessing, pair: Batch) -> tuple[bool, bool]:
    """Return for each frame whether its input gets no gradient, or its output passes none."""
    for is_detached in DETACHED_FRAME_OPTIONS:
        adapter.straight_through = is_detached
        leaves = create_leaves(pair)
        try:
            with preserve_state(adapter):
                outputs = adapter.pair(*leaves)
                jacobian = [find_nonzero_gradients(output, leaves, retain_graph=True) for output in outputs]
        except torch.OutOfMemoryError:
            raise
        except Exception:  # as from .numpy(), or from an operation without a derivative
            continue
        first, second = (
            is_detached[index] or not any(jacobian[index]) or not any(row[index] for row in jacobian)
            for index in range(2)
        )
        return first, second
    return True, True
