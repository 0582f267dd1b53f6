"""Clipping the L2 norm of each pixel's feature vector."""

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def compute_norms(features: Tensor) -> Tensor:
    """Return the (B,1,H,W) L2 norms of (B,C,H,W) `features`. The gradient at zero is zero."""
    return (features * features).sum(1, keepdim=True).clamp(min=1e-30).sqrt()


def limit_norm(features: Tensor, max_norm: float) -> Tensor:
    """Scale down each vector of (B,C,H,W) `features` whose L2 norm exceeds `max_norm`."""
    if has_torch_function_unary(features):
        return handle_torch_function(limit_norm, (features,), features, max_norm)
    return features * (max_norm / compute_norms(features).clamp(min=max_norm))
