"""Diagnostics that follow from the data and the evaluated samples."""

from collections.abc import Iterable, Iterator, Sequence

from flowsiege.datasets.layouts.listing import format_names
from flowsiege.metrics.base import Metric
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.records import Sample

MIN_PAIR_COUNT = 10


def convert_data_notes(notes: Iterable[str]) -> list[Diagnostic]:
    """Return a diagnostic for each of a dataset's notes on what is missing or excluded."""
    return [Diagnostic("data-note", "warning", note) for note in notes]


def diagnose_samples(
    samples: Sequence[Sample], custom_metrics: Iterable[Metric] = ()
) -> Iterator[Diagnostic]:
    """Yield what a run's `samples`, with their `custom_metrics`, show against its result."""
    if nonfinite_ids := sorted({s.id for s in samples if s.deviation is None and s.pixels}):
        message = (
            f"The flow was not finite on {len(nonfinite_ids)} pair(s), which are excluded where it was not: "
            f"{format_names(nonfinite_ids)}. This result cannot be trusted."
        )
        yield Diagnostic("nonfinite-flow", "error", message)
    if covered_ids := sorted({sample.id for sample in samples if not sample.pixels}):
        message = (
            f"On {len(covered_ids)} pair(s) the patch covers every pixel that counts: "
            f"{format_names(covered_ids)}. This result cannot be trusted. Keep --region and --mask apart."
        )
        yield Diagnostic("empty-mask", "error", message)
    if empty_ids := sorted({s.id for s in samples if s.attack == "none" and s.valid_pixels == 0}):
        message = (
            f"{len(empty_ids)} pair(s) have no valid pixel of ground truth and are excluded from the EPE: "
            f"{format_names(empty_ids)}."
        )
        yield Diagnostic("empty-ground-truth", "warning", message)
    for metric in custom_metrics:
        # A metric with requirements is missing by design where they are not met.
        if ids := sorted(
            {s.id for s in samples if s.get_metric(metric.name) is None and not metric.requires}
        ):
            message = (
                f"{metric.name} is not finite on {len(ids)} pair(s), which its mean excludes: "
                f"{format_names(ids)}."
            )
            yield Diagnostic("nonfinite-metric", "warning", message)
    pair_count = len({sample.id for sample in samples})
    if pair_count < MIN_PAIR_COUNT and any(sample.attack != "none" for sample in samples):
        message = f"Only {pair_count} pair(s) were evaluated, so the figures may not hold on other scenes."
        yield Diagnostic("few-pairs", "warning", message)
