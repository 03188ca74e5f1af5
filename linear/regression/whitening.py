"""Whitening of features on their span."""

import numpy as np
import torch
from torch import Tensor

_RANK_TOLERANCE = 1e-11
"""Eigenvalues below this fraction of the largest are treated as rounding errors."""


def compute_whitening_map(second_moment: Tensor) -> Tensor:
    """Return W [d, rank] with Wᵀ `second_moment` W = I, for the features' `second_moment` [d, d]."""
    # Normalise the features first, so that the numerical rank does not depend on their scales.
    scales = torch.where(second_moment.diagonal() > 0, second_moment.diagonal().rsqrt(), 0.0)
    eigenvalues, eigenvectors = torch.linalg.eigh(second_moment * scales * scales[:, None])
    is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
    singular_values, span_basis = eigenvalues[is_nonzero].sqrt(), eigenvectors[:, is_nonzero]
    # Eigenvectors differ between LAPACK implementations. Aligning them with a fixed matrix makes checkpoints portable.
    reference_matrix = torch.from_numpy(np.random.default_rng(0).standard_normal(span_basis.shape))
    rotation, triangular_factor = torch.linalg.qr(span_basis.T @ reference_matrix)
    return scales[:, None] * span_basis / singular_values @ (rotation * triangular_factor.diagonal().sign())
