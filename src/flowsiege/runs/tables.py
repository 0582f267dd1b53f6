"""Metrics as text, for terminals, pages and notebooks."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from flowsiege.structures.records import Row, Setting
from flowsiege.structures.threats import RANDOM_POSE

COLUMNS = {
    "deviation": "Deviation (px)",
    "worst_deviation": "At worst (px)",
    "epe": "EPE (px)",
    "clean_epe": "Clean, same pixels (px)",
    "target_distance": "To target (px)",
    "rounded_deviation": "8 bits (px)",
    "fl": "Fl (%)",
    "cosine": "Cosine",
}
METRIC_COLUMNS = COLUMNS | {"worst_epe": "EPE at worst (px)"}  # of a comparison
CLEAN_METRICS = ("epe", "fl")
MAX_COLUMNS = 5  # of settings and built-in metrics; beyond that, cosine and Fl are omitted

# `unit` and `higher_is_better` by the name of a custom metric, as in `Result.summary["metrics"]`.
MetricDescriptions = Mapping[str, Mapping[str, Any]]


class Rows(list[Row]):
    """A list that a notebook shows as a table."""

    def build_table(self, metrics: MetricDescriptions | None = None) -> list[list[str]]:
        """Return a header and one line of text per row, without empty columns.

        Args:
            metrics: Gives the units of custom metrics: `result.summary.get("metrics")`.
        """
        is_attacked = any(row.attack != "none" for row in self)
        names = [
            name
            for name in COLUMNS
            if any(row[name] is not None for row in self) and (is_attacked or name in CLEAN_METRICS)
        ]
        keys = list(dict.fromkeys(key for row in self for key in row.settings))
        if all(row.threat == RANDOM_POSE for row in self):
            keys = [key for key in keys if key != "threat"]
        for optional in "cosine", "fl":
            if len(keys) + len(names) > MAX_COLUMNS and optional in names:
                names.remove(optional)
        names += list_extra_metrics(self)
        titles = [format_metric_title(name, metrics or {}) for name in names]
        lines = [
            [row.defense, row.attack, *(format_setting(row.settings.get(key, "")) for key in keys)]
            + [_format_cell(row, name) for name in names]
            for row in self
        ]
        return [["Defense", "Attack", *map(str.capitalize, keys), *titles], *lines]

    def _repr_html_(self) -> str:
        return format_html_table(self.build_table())


def list_extra_metrics(rows: Iterable[Row]) -> list[str]:
    """Return the names of the custom metrics in any of `rows`."""
    return list(dict.fromkeys(name for row in rows for name in row.extra_metrics))


def format_metric_title(name: str, metrics: MetricDescriptions) -> str:
    """Return the column title of the metric `name`; `metrics` gives the unit of a custom one."""
    if name in METRIC_COLUMNS:
        return METRIC_COLUMNS[name]
    unit = metrics.get(name, {}).get("unit")
    return f"{name} ({unit})" if unit else name


def format_html_table(table: list[list[str]]) -> str:
    """Return `table`, whose first line is the header, as escaped HTML."""
    lines = []
    for index, line in enumerate(table):
        tag = "td" if index else "th"
        cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line)
        lines.append(f"<tr>{cells}</tr>")
    return f"<table>{''.join(lines)}</table>"


def format_setting(setting: Setting) -> str:
    """Return `setting` as text, with four significant digits if it is a float."""
    return f"{setting:.4g}" if isinstance(setting, float) else str(setting)


def describe_defense(defense: str) -> str:
    """Return a phrase with a leading space that names `defense`, or nothing if it is `none`."""
    return "" if defense == "none" else f" with the defense {defense}"


def _format_cell(row: Row, name: str) -> str:
    value = row.get_metric(name)
    if value is None:
        return "–"
    low, high = row.intervals.get(name, (0, 0))
    shows_margin = high > low and (name in ("deviation", "epe") or name in row.extra_metrics)
    return format_with_margin(name, value, (high - low) / 2 if shows_margin else None)


def format_with_margin(name: str, value: float, margin: float | None) -> str:
    """Return `value ± margin`.

    Args:
        name: The metric. A custom one has an unknown scale, and so gets significant digits.
        value: In the metric's unit.
        margin: In the same unit, or None to omit it.
    """
    if name not in METRIC_COLUMNS:
        return f"{value:.4g}" if margin is None else f"{value:.4g} ± {margin:.3g}"
    decimals = 1 if name == "fl" else 2
    return " ± ".join(f"{number:.{decimals}f}" for number in (value, margin) if number is not None)
