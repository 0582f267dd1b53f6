"""Finding the gaps in a sequence of frame indices or timestamps."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from statistics import median_low

from flowsiege.datasets.layouts.names import Field

GAP_RATIO = Decimal("1.5")  # halfway between the regular step and one dropped frame
MAX_REGULAR_RATIO = Decimal("2.5")  # longer steps do not enter the estimate of the regular step
SIMILAR_RATIO = Decimal("1.25")
CLOCK_TIME = re.compile(r"(0[1-9]|1\d|2[0-3])([0-5]\d)([0-5]\d(?:\.\d+)?)")  # HHMMSS


def compute_steps(fields: Sequence[Field]) -> list[Decimal]:
    """Return the differences between the consecutive values of `fields`."""
    return [second.value - first.value for first, second in pairwise(fields)]


def find_gaps(fields: Sequence[Field]) -> set[int]:
    """Return each index i at which `fields[i]` and `fields[i + 1]`, in ascending order, are not adjacent.

    A constant stride and jitter are not gaps. A repeated value is one.
    """
    is_counter = all(field.text.lstrip("+-").isdigit() and not field.is_timestamp for field in fields)
    gaps = _find_irregular_steps(compute_steps(fields), is_counter)
    # 100059, 100100 is either an index with a gap or a time of day without one.
    times = [match for field in fields if (match := CLOCK_TIME.fullmatch(field.text))]
    if len(times) == len(fields):
        seconds = [int(time[1]) * 3600 + int(time[2]) * 60 + Decimal(time[3]) for time in times]
        gaps &= _find_irregular_steps([second - first for first, second in pairwise(seconds)], is_counter)
    return gaps


def _find_irregular_steps(steps: list[Decimal], is_counter: bool) -> set[int]:
    max_step = GAP_RATIO * _estimate_regular_step([step for step in steps if step > 0], is_counter)
    return {index for index, step in enumerate(steps) if not 0 < step <= max_step}


def has_only_ordinals(fields: Sequence[Field]) -> bool:
    """Return whether `fields` give an order but no stride: unpadded, with all steps unlike (1, 2, 10)."""
    steps = sorted(compute_steps(fields))
    is_padded = len({len(field.text) for field in fields}) == 1
    if is_padded or any(field.is_timestamp for field in fields):
        return False
    return all(0 < SIMILAR_RATIO * shorter < longer for shorter, longer in pairwise(steps))


def _estimate_regular_step(steps: list[Decimal], is_counter: bool) -> Decimal:
    if not steps:
        return Decimal(0)
    if len(steps) > 3 and len(set(steps[:-1])) == 1:
        return steps[0]  # Subsampling often appends the last frame, at a shorter step.
    lower_quartile = sorted(steps)[(len(steps) - 1) // 4]
    regular_steps = [step for step in steps if step <= MAX_REGULAR_RATIO * lower_quartile]
    if is_counter and all(step % lower_quartile == 0 for step in regular_steps):
        return lower_quartile
    return median_low(regular_steps)
