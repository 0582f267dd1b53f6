"""The chart and the findings of a training run."""

from collections.abc import Iterator

from flowsiege.reporting.formatting import format_pixels
from flowsiege.runs.charts import Chart, Panel, Series
from flowsiege.runs.record import Result
from flowsiege.runs.tables import format_setting
from flowsiege.structures.finding import Finding


def create_robustness_chart(result: Result) -> Chart:
    """Return the EPE under each attack in `result`, before and after the training."""
    series = [
        Series(name=f"{label} the training", x=[row.attack for row in rows], y=[row.epe for row in rows])
        for label in ("before", "after")
        if (rows := [row for row in result.rows if row.settings["weights"] == label])
    ]
    panel = Panel(kind="bars", x_label="Attack", y_label="EPE (px)", series=series)
    return Chart(name="robustness", title="Under fresh attacks", panels=[panel])


def build_train_findings(result: Result) -> Iterator[Finding]:
    """Yield how the training in `result` changed the EPE: on clean pairs, and under any attacks."""
    yield Finding(
        headline=f"{result.spec['model']} was trained for {result.summary['steps']:,} steps.",
        detail=f"On clean pairs that it was not trained on, its EPE {_describe_epe(result, 'none')}.",
    )
    if result.spec["attack"]:
        epsilon = format_setting(result.spec["epsilon"])
        others = dict.fromkeys(row.attack for row in result.rows if row.attack not in ("none", "ifgsm"))
        yield Finding(
            headline=f"Under fresh ifgsm within {epsilon}, the EPE {_describe_epe(result, 'ifgsm')}.",
            detail=" ".join(f"Under {attack} it {_describe_epe(result, attack)}." for attack in others),
        )


def _describe_epe(result: Result, attack: str) -> str:
    values = [format_pixels(row.epe) for row in result.rows if row.attack == attack and row.epe is not None]
    if len(values) > 1:
        return f"goes from {values[0]} to {values[1]}"
    return f"is {values[0]}" if values else "is unknown"
