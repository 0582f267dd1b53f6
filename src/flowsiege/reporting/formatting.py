"""Sentence fragments that all findings share."""

from collections.abc import Mapping
from typing import Any

from flowsiege.runs.record import Result
from flowsiege.structures.records import Row
from flowsiege.structures.threats import PATCH_THREATS

ATTACK_NAMES = {
    "none": "no attack",
    "noise": "a noise patch",
    "stripes": "a striped patch",
    "blind": "the black-box patch",
    "patch": "the non-adaptive patch",
    "adaptive": "the adaptive patch",
}


def format_pixels(value: float | None) -> str:
    """Return the distance `value` with its unit, and with two significant digits at least."""
    return f"{value:.2g} px" if value and abs(value) < 0.095 else f"{value:.2f} px"


def describe_epe_change(clean_epe: float | None, attacked_epe: float | None) -> str:
    """Return a sentence with a leading space, or nothing without ground truth.

    `clean_epe` and `attacked_epe`, in pixels, must cover the same pixels of the same pairs.
    """
    if attacked_epe is None:
        return ""
    if clean_epe is None:
        return f" The EPE is {format_pixels(attacked_epe)}."
    return (
        f" On the same pixels, the EPE goes from {format_pixels(clean_epe)} to {format_pixels(attacked_epe)}."
    )


def describe_attack(row: Row) -> str:
    """Return the attack of `row` as a noun phrase."""
    if row.threat not in PATCH_THREATS:
        return "noise" if row.attack == "noise" else row.attack
    return ATTACK_NAMES.get(row.attack, row.attack)


def describe_direction(description: Mapping[str, Any]) -> str:
    """Return which values are better for the network, given a custom metric's `description`."""
    return "higher is better" if description.get("higher_is_better") else "lower is better"


def describe_extra_metrics(result: Result, row: Row) -> str:
    """Return a sentence, with a leading space, for each custom metric of `row` in `result`."""
    clean = result.row(row.defense)
    text = ""
    for name, value in row.extra_metrics.items():
        unit = result.summary.get("metrics", {}).get(name, {}).get("unit")
        suffix = f" {unit}" if unit else ""
        clean_value = clean.get_metric(name)
        if row is clean or clean_value is None:
            text += f" {name} is {value:.4g}{suffix}."
        else:
            text += f" {name} goes from {clean_value:.4g}{suffix} to {value:.4g}{suffix}."
    return text
