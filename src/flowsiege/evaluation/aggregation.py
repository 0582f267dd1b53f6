"""From the samples of all pairs to one row for each condition."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flowsiege.metrics.base import Metric, Reduction
from flowsiege.metrics.intervals import compute_mean_and_margin
from flowsiege.metrics.registry import METRICS
from flowsiege.structures.records import MetricValues, Row, Sample

# A bound must hold on every pair, so it is their maximum.
BOUND_REDUCTIONS: dict[str, Reduction] = {"linf": "max", "l2": "max", "rounded_linf": "max"}
FIELD_METRICS = [name for name in MetricValues.model_fields if name not in ("defense", "attack", "settings")]


def aggregate_samples(samples: Iterable[Sample], custom_metrics: Iterable[Metric] = ()) -> list[Row]:
    """Return a row for each condition in `samples`; `custom_metrics` state their own reductions."""
    metrics = METRICS | {metric.name: metric for metric in custom_metrics}
    by_condition = defaultdict(list)
    for sample in samples:
        by_condition[sample.condition].append(sample)
    return [_create_row(group, metrics) for group in by_condition.values()]


def _create_row(samples: Sequence[Sample], metrics: Mapping[str, Metric]) -> Row:
    values: dict[str, Any] = {}
    intervals = {}
    for name in dict.fromkeys(
        [*FIELD_METRICS, *(name for sample in samples for name in sample.extra_metrics)]
    ):
        if known := [sample for sample in samples if sample.get_metric(name) is not None]:
            value, margin = _reduce_metric(known, name, metrics.get(name))
            values[name] = value
            if margin is not None:
                intervals[name] = (value - margin, value + margin)
    return Row(
        defense=samples[0].defense,
        attack=samples[0].attack,
        settings=samples[0].settings,
        pairs=sum(sample.deviation is not None for sample in samples),
        pairs_with_truth=sum(sample.epe is not None for sample in samples),
        intervals=intervals,
        **values,
    )


def _reduce_metric(samples: Sequence[Sample], name: str, metric: Metric | None) -> tuple[float, float | None]:
    values = [sample[name] for sample in samples]
    if (metric.reduction if metric else BOUND_REDUCTIONS.get(name)) == "max":
        return max(values), None
    if metric and metric.reduction == "pooled":
        count = "valid_pixels" if "ground_truth" in metric.requires else "pixels"
        return compute_mean_and_margin(values, [sample[count] for sample in samples])
    return compute_mean_and_margin(values)
