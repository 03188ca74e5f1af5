"""Catoni's robust mean estimator (Eq. 7): the root of f(z) = Σ Φ(α (X - z)), where Φ(y) = ± ln(1 + |y| + y²/2)."""

import torch
from torch import Tensor

_LINEARISATION_ERROR_FACTOR = 0.098
"""A constant c with |Φ(y) - y| ≤ c y² for all y."""
_BISECTION_STEP_COUNT = 100


def catoni(samples: Tensor, alpha: Tensor | float, dim: int = -1) -> Tensor:
    """Return Catoni's estimate of the mean of `samples` along `dim`, by bisection in float64.

    `alpha` is positive, and broadcasts against the result.
    """
    samples = samples.double().movedim(dim, -1)
    alpha = alpha.to(samples)[..., None] if isinstance(alpha, Tensor) else samples.new_full((1,), alpha)
    if samples.shape[-1] == 0:
        raise ValueError(f"samples has length 0 along dim {dim}; expected at least one sample")
    if not (is_finite := samples.isfinite()).all():
        raise ValueError(f"samples contains {samples[~is_finite][0].item()}; expected finite samples")
    if not (alpha > 0).all():
        raise ValueError(f"alpha contains {alpha.min().item()}; expected a positive alpha")
    lower_bound, upper_bound = samples.aminmax(dim=-1, keepdim=True)
    for _ in range(_BISECTION_STEP_COUNT):
        midpoint = (lower_bound + upper_bound) / 2
        is_root_above = compute_influence(alpha * (samples - midpoint)).sum(-1, keepdim=True) > 0
        lower_bound = torch.where(is_root_above, midpoint, lower_bound)
        upper_bound = torch.where(is_root_above, upper_bound, midpoint)
    return ((lower_bound + upper_bound) / 2)[..., 0]


def compute_influence(residuals: Tensor) -> Tensor:
    """Return Φ(`residuals`). f decreases in z, so the estimate is above z exactly if f(z) > 0."""
    return residuals.sign() * (residuals.abs() + residuals.square() / 2).log1p()


def compare_catoni_estimate(
    sample_count: Tensor, sample_sum: Tensor, square_sum: Tensor, alpha: Tensor, threshold: Tensor
) -> Tensor:
    """Return +1 where the estimate is provably above `threshold`, -1 where it is provably below, and otherwise 0.

    Only the samples' count, sum and sum of squares are needed, so memory is constant, and `alpha` may vary by call.
    """
    residual_sum = sample_sum - sample_count * threshold
    squared_residual_sum = square_sum - 2 * threshold * sample_sum + sample_count * threshold.square()
    error_bound = _LINEARISATION_ERROR_FACTOR * alpha * squared_residual_sum
    return torch.where(residual_sum.abs() > error_bound, residual_sum.sign(), 0.0)
