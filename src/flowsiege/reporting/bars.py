"""Bar charts of one metric, by threat model, defense and attack."""

from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from flowsiege.reporting.figures import CLEAN_COLOR, COLORS, WIDTH, escape_mathtext, style_axes
from flowsiege.reporting.formatting import describe_direction
from flowsiege.runs.record import Result
from flowsiege.runs.tables import format_metric_title, format_setting
from flowsiege.structures.records import Row
from flowsiege.structures.threats import RANDOM_POSE

CUSTOM_COLORS = ("#d1562b", "#2a6fb0", "#8a5fb0", "#c9a227", "#17a2b8", "#8c564b", "#e377c2", "#1c232b")
MAX_BAR_PITCH = 0.16  # as a fraction of the distance between two defenses
PANEL_HEIGHT, LINE_HEIGHT, MAX_HEIGHT = 2.4, 0.18, 190  # inches; a PDF page ends at 200


def draw_deviation_chart(result: Result) -> Figure | None:
    """Return bars of the deviation in the attacked rows of `result`; None if it is a study, or has none."""
    rows = [row for row in result.rows if row.attack != "none" and row.deviation is not None]
    if not rows or not result.example:
        return None
    return _draw_bar_chart(rows, "deviation", "Deviation (px)")


def draw_metric_chart(result: Result, name: str) -> Figure | None:
    """Return bars of the custom metric `name` in `result`, beside its clean values; None if no row has it."""
    rows = [row for row in result.rows if row.get_metric(name) is not None]
    if not rows:
        return None
    metrics = result.summary["metrics"]
    title = f"{format_metric_title(name, metrics)}\n{describe_direction(metrics[name])}"
    return _draw_bar_chart(rows, name, escape_mathtext(title))


def _draw_bar_chart(rows: Sequence[Row], metric: str, axis_label: str) -> Figure:
    """Draw one panel for each threat model. Every panel repeats the clean rows."""
    clean_rows = [row for row in rows if row.attack == "none"]
    panels: dict[str, list[Row]] = {}
    for row in rows:
        if row.attack != "none":
            panels.setdefault(row.threat, list(clean_rows)).append(row)
    panels = panels or {RANDOM_POSE: clean_rows}
    heights = [
        PANEL_HEIGHT if _fits_legend(group) else 1 + LINE_HEIGHT * len(group) for group in panels.values()
    ]
    figure = Figure(figsize=(WIDTH, min(0.4 + sum(heights), MAX_HEIGHT)), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    defenses = list(dict.fromkeys(row.defense for row in rows))
    for axes, (threat, group) in zip(all_axes, panels.items(), strict=True):
        style_axes(axes)
        if list(panels) != [RANDOM_POSE]:
            axes.set_title(escape_mathtext(f"Threat model: {threat}"), fontsize=10, loc="left")
        if _fits_legend(group):
            _draw_grouped_bars(axes, group, metric, defenses)
            axes.set_ylabel(axis_label)
        else:
            _draw_labeled_bars(axes, group, metric)
            axes.set_xlabel(axis_label)
    return figure


def _fits_legend(rows: Sequence[Row]) -> bool:
    return len(set(map(_format_label, rows))) <= len(CUSTOM_COLORS)


def _draw_grouped_bars(axes: Axes, rows: Sequence[Row], metric: str, defenses: list[str]) -> None:
    colors, custom_colors = {}, cycle(CUSTOM_COLORS)
    for label in dict.fromkeys(map(_format_label, rows)):
        colors[label] = (COLORS | {"no attack": CLEAN_COLOR}).get(label) or next(custom_colors)
    pitch = min(MAX_BAR_PITCH, 0.9 / len(colors))
    for defense_index, defense in enumerate(defenses):
        group = [row for row in rows if row.defense == defense]
        if group:
            axes.bar(
                [defense_index + pitch * (index - (len(group) - 1) / 2) for index in range(len(group))],
                [row[metric] for row in group],
                0.9 * pitch,
                color=[colors[_format_label(row)] for row in group],
                yerr=_compute_error_bars(group, metric),
                error_kw={"linewidth": 0.8},
            )
    axes.set_xticks(
        range(len(defenses)),
        [escape_mathtext(name).replace(":", "\n").replace(",", "\n") for name in defenses],
    )
    axes.set(xlim=(-0.6, len(defenses) - 0.4), xlabel="Defense")
    # Without the space, matplotlib would skip a label that starts with an underscore.
    handles = [Patch(color=color, label=escape_mathtext(f" {label}")) for label, color in colors.items()]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def _draw_labeled_bars(axes: Axes, rows: Sequence[Row], metric: str) -> None:
    """Draw a horizontal bar for each row, for more conditions than colors can distinguish."""
    axes.barh(
        range(len(rows)),
        [row[metric] for row in rows],
        color=[(COLORS | {"none": CLEAN_COLOR}).get(row.attack, COLORS["patch"]) for row in rows],
        xerr=_compute_error_bars(rows, metric),
        error_kw={"linewidth": 0.8},
    )
    labels = [_format_label(row) + ("" if row.defense == "none" else f", {row.defense}") for row in rows]
    axes.set_yticks(range(len(rows)), [escape_mathtext(label) for label in labels], fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _compute_error_bars(rows: Sequence[Row], metric: str) -> list[list[float]]:
    """Return the distances from each value down and up to the ends of its confidence interval."""
    below, above = [], []
    for row in rows:
        value = row[metric]
        low, high = row.intervals.get(metric, (value, value))
        if metric == "deviation":
            low = max(low, 0)
        below.append(value - low)
        above.append(high - value)
    return [below, above]


def _format_label(row: Row) -> str:
    settings = [f"{key}={format_setting(value)}" for key, value in row.settings.items() if key != "threat"]
    return " ".join(["no attack" if row.attack == "none" else row.attack, *settings])
