"""The distances of the flow to the ground truth, to the clean flow and to a target."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from flowsiege.errors import InputError
from flowsiege.metrics.base import Metric
from flowsiege.metrics.pixelwise import (
    compute_angular_error,
    compute_cosine,
    compute_endpoint_error,
    compute_masked_mean,
    compute_outlier_percent,
    compute_squared_error,
)
from flowsiege.structures.flow_inputs import FlowInputs

PixelwiseMeasure = Callable[[Tensor, Tensor], Tensor]


def _compare_to_ground_truth(measure: PixelwiseMeasure, flow: Tensor, inputs: FlowInputs) -> Tensor:
    if inputs.ground_truth is None:
        raise InputError("This metric needs inputs.ground_truth, which is None.")
    mask = inputs.mask if inputs.valid is None else inputs.mask & inputs.valid
    return compute_masked_mean(measure(flow, inputs.ground_truth), mask)


def _compare_to_clean_flow(measure: PixelwiseMeasure, flow: Tensor, inputs: FlowInputs) -> Tensor:
    return compute_masked_mean(measure(flow, inputs.clean_flow), inputs.mask)


def _compute_target_distance(flow: Tensor, inputs: FlowInputs) -> Tensor:
    if inputs.target is None:
        raise InputError("target_distance needs inputs.target, which is None.")
    return compute_masked_mean(compute_endpoint_error(flow, inputs.target), inputs.mask)


def _compute_clean_epe(flow: Tensor, inputs: FlowInputs) -> Tensor:
    return _compare_to_ground_truth(compute_endpoint_error, inputs.clean_flow, inputs)


def _create_metrics(
    measure: PixelwiseMeasure, error_name: str, deviation_name: str, unit: str, **options: Any
) -> tuple[Metric, Metric]:
    """Return the metric of `measure` against the ground truth, and that against the clean flow."""
    return (
        Metric(
            error_name,
            partial(_compare_to_ground_truth, measure),
            unit,
            requires=("ground_truth",),
            **options,
        ),
        Metric(deviation_name, partial(_compare_to_clean_flow, measure), unit, **options),
    )


epe, deviation = _create_metrics(compute_endpoint_error, "epe", "deviation", "px")
fl, deviation_fl = _create_metrics(compute_outlier_percent, "fl", "deviation_fl", "%", reduction="pooled")
angular_error, deviation_angle = _create_metrics(
    compute_angular_error, "angular_error", "deviation_angle", "°"
)
squared_error, deviation_squared = _create_metrics(
    compute_squared_error, "squared_error", "deviation_squared", "px²"
)
truth_cosine, cosine = _create_metrics(compute_cosine, "truth_cosine", "cosine", "", higher_is_better=True)
clean_epe = Metric("clean_epe", _compute_clean_epe, "px", requires=("ground_truth", "partial_mask"))
target_distance = Metric(
    "target_distance", _compute_target_distance, "px", higher_is_better=True, requires=("target",)
)
