"""Distances between two (B,2,H,W) flow fields, per pixel (Lis 2022, section 2.2). Each returns (B,H,W)."""

import torch
from torch import Tensor


def _compute_dot_product(a: Tensor, b: Tensor) -> Tensor:
    (u, v), (other_u, other_v) = a.unbind(1), b.unbind(1)
    return torch.addcmul(u * other_u, v, other_v)


def _compute_norm(flow: Tensor) -> Tensor:
    """The Euclidean norm, whose gradient at zero is zero."""
    return _compute_dot_product(flow, flow).clamp(min=1e-30).sqrt()


def compute_squared_error(flow: Tensor, reference: Tensor) -> Tensor:
    """Return the squared distance of `flow` to `reference`, in px² (equation 2.6)."""
    difference = flow - reference
    return _compute_dot_product(difference, difference)


def compute_endpoint_error(flow: Tensor, reference: Tensor) -> Tensor:
    """Return the distance of `flow` to `reference`, in px (equation 2.2)."""
    return _compute_norm(flow - reference)


def compute_cosine(flow: Tensor, reference: Tensor) -> Tensor:
    """Return the cosine between `flow` and `reference` (equation 2.5); zero where either vector is zero."""
    return _compute_dot_product(flow, reference) / (_compute_norm(flow) * _compute_norm(reference)).clamp(
        min=1e-8
    )


def compute_angular_error(flow: Tensor, reference: Tensor) -> Tensor:
    """Return the angle between (u, v, 1) of `flow` and of `reference`, in degrees; exact near zero."""
    area = flow[:, 0] * reference[:, 1] - flow[:, 1] * reference[:, 0]
    cross = (compute_squared_error(flow, reference) + area.square()).sqrt()
    return torch.atan2(cross, _compute_dot_product(flow, reference) + 1).rad2deg()


def compute_outlier_percent(flow: Tensor, reference: Tensor) -> Tensor:
    """Return KITTI's Fl: 100 where the EPE of `flow` exceeds both 3 px and 5 % of the norm of `reference`."""
    error = compute_endpoint_error(flow, reference)
    return ((error > 3) & (error > 0.05 * _compute_norm(reference))) * 100.0


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return each sample's mean of (B,H,W) `values` over its `mask`, or zero if that is empty."""
    mask = mask.to(values.dtype)
    return (values * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)
