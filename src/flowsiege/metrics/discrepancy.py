"""The maximum mean discrepancy of two sets of feature vectors, as Schrodi et al. compute it."""

import torch
from torch import Tensor

BANDWIDTHS = (0.25, 0.5, 1, 2, 4)  # times the mean squared distance


def compute_mmd(first: Tensor, second: Tensor) -> float:
    """Return the biased squared MMD of the (n,C) points `first` and (m,C) `second`; zero if all coincide."""
    pooled, count = torch.cat([first, second]).double(), len(first)
    squared = torch.cdist(pooled, pooled, compute_mode="donot_use_mm_for_euclid_dist").square()
    typical = squared.sum() / (len(pooled) * (len(pooled) - 1))
    kernel = torch.stack([(-squared / (factor * typical)).exp() for factor in BANDWIDTHS]).sum(0)
    value = kernel[:count, :count].mean() + kernel[count:, count:].mean() - 2 * kernel[:count, count:].mean()
    return float(value.nan_to_num(0).clamp(min=0))
