"""Testing the backward pass of a user's network before an attack relies on it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flowsiege._utils.custom_code import convert_exceptions
from flowsiege._utils.module_state import preserve_state
from flowsiege._utils.plugins import describe_exception
from flowsiege.diagnostics.probes import (
    compute_output,
    create_different_pair,
    measure_difference,
    sample_uniform,
)
from flowsiege.errors import InputError
from flowsiege.models.base import FlowModel
from flowsiege.structures.batch import Batch
from flowsiege.structures.diagnostic import Diagnostic

FRAME_NAMES = ("frame1", "frame2")
MIN_DEPENDENCE = 1e-5  # relative change of the flow when one frame is replaced


def create_leaves(pair: Batch) -> list[Tensor]:
    """Return copies of both frames of `pair` that require gradients."""
    return [frame.detach().clone().requires_grad_() for frame in (pair.frame1, pair.frame2)]


def find_nonzero_gradients(output: Tensor, leaves: Sequence[Tensor], *, retain_graph: bool) -> list[bool]:
    """Return for each of `leaves` whether a random projection of `output` has a nonzero gradient.

    `retain_graph` keeps the graph for another call.
    """
    if not output.requires_grad:
        return [False] * len(leaves)
    gradients = torch.autograd.grad(
        output, leaves, sample_uniform(output, 3), retain_graph=retain_graph, materialize_grads=True
    )
    return [bool(gradient.any()) for gradient in gradients]


def format_frame_names(flags: Iterable[bool]) -> str:
    """Return "frame1", "frame2" or "frame1 and frame2", given the `flags` of the two frames."""
    return " and ".join(name for name, flag in zip(FRAME_NAMES, flags, strict=True) if flag)


@torch.enable_grad()
def run_backward_passes(model: FlowModel, pair: Batch) -> list[bool]:
    """Run two attack steps of `model` on `pair`, and return for each frame whether it got a gradient in both.

    Raises:
        InputError: If a step fails. State that retains an autograd graph makes the second one fail.
    """
    leaves = create_leaves(pair)

    def run_step() -> list[bool]:
        return find_nonzero_gradients(model.compute_flow(*leaves), leaves, retain_graph=False)

    with preserve_state(model):
        try:
            with convert_exceptions("The backward pass failed"):
                first_step = run_step()
        except InputError as error:
            cause = describe_exception(error.__cause__) if isinstance(error.__cause__, Exception) else error
            raise InputError(
                f"The gradient of {model.name} cannot be computed: {cause} Make it differentiable, or train "
                "a patch with --recipe blind, which needs no gradient."
            ) from error
        with convert_exceptions(
            f"{model.name} keeps state between calls, and its second backward pass failed",
            "Disable warm starts, feature caches and running statistics.",
        ):
            second_step = run_step()
    return [first and second for first, second in zip(first_step, second_step, strict=True)]


def check_network_gradient(network: FlowModel, pair: Batch) -> Diagnostic | None:
    """Return a diagnostic if the flow of `network` depends on a frame of `pair` that gets no gradient."""
    has_gradient = run_backward_passes(network, pair)
    is_detached = [
        not flag and _depends_on_frame(network, pair, name)
        for name, flag in zip(FRAME_NAMES, has_gradient, strict=True)
    ]
    if not any(is_detached):
        return None
    message = (
        f"{network.name} passes no gradient to {format_frame_names(is_detached)}, although its flow depends "
        "on that input. The attack is weaker than it can be, so this result cannot be trusted. Remove the "
        "detach() or no_grad() on that path."
    )
    return Diagnostic("detached-frame", "error", message)


def _depends_on_frame(network: FlowModel, pair: Batch, frame_name: str) -> bool:
    changed_pair = replace(pair, **{frame_name: getattr(create_different_pair(pair), frame_name)})
    flows = []
    for inputs in changed_pair, pair:
        with preserve_state(network):
            flows.append(compute_output(network.compute_flow, inputs))
    return measure_difference(*flows) > MIN_DEPENDENCE
