"""Confidence intervals over pairs."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def compute_mean_and_margin(
    values: Sequence[float], weights: Sequence[float] | None = None
) -> tuple[float, float | None]:
    """Return the mean of `values` and half the width of its 95 % Student interval, None for one value.

    With `weights` the mean is a ratio of sums, and the interval that of its linearization.
    """
    samples = np.asarray(values, np.float64)
    relative_weights = np.ones_like(samples) if weights is None else np.asarray(weights) / np.mean(weights)
    mean, count = float((samples * relative_weights).mean()), len(samples)
    if count < 2:
        return mean, None
    standard_deviation = ((samples - mean) * relative_weights).std(ddof=1)
    return mean, float(stdtrit(count - 1, 0.975) * standard_deviation / count**0.5)


def is_negligible(difference: float, reference: float) -> bool:
    """Return whether `difference` is within 0.1 px, or within 5 % of `reference`; both are in pixels."""
    return abs(difference) < 0.1 or abs(difference) <= 0.05 * reference
