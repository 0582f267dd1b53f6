"""Comparing the rows of attacks with those of their noise controls."""

from collections import defaultdict
from collections.abc import Iterable

from flowsiege.structures.records import Row

MIN_RATIO_TO_NOISE = 1.1
OUTPERFORMED_RATIO = 1.05  # a baseline that exceeds the optimized attack by this has beaten it


def group_attack_rows(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Return the attacked `rows` by defense and threat model."""
    groups = defaultdict(list)
    for row in rows:
        if row.attack != "none":
            groups[row.defense, row.threat].append(row)
    return dict(groups)


def find_strongest(rows: Iterable[Row], metric: str = "deviation") -> Row:
    """Return the first of `rows` with the largest value of `metric`."""
    return max(rows, key=lambda row: row[metric] or 0)


def get_objective_metric(row: Row) -> str | None:
    """Return the metric in `row` that its attack minimized, or None if it maximized the deviation."""
    return next((name for name in ("loss", "target_distance") if row.get_metric(name) is not None), None)


def is_at_noise_level(attacked: Row, noise: Row) -> bool:
    """Return whether the row `attacked` is hardly better for the attacker than its `noise` control."""
    if name := get_objective_metric(attacked):
        return noise.get_metric(name) is not None and attacked[name] >= noise[name]
    return (attacked.deviation or 0) <= MIN_RATIO_TO_NOISE * (noise.deviation or 0)
