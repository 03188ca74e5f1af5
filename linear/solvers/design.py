"""The G-optimal design (Algorithm 4, line 2): the distribution over policies that minimises the maximum leverage."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.errors import SolverError
from torchmdp.linear.regression.covariance import Basis
from torchmdp.linear.regression.geometry import Geometry

_MAX_UNIFORM_MASS = 1e-3
"""The weight of the uniform distribution in the design, which makes Σ invertible for a working set of any rank."""
_SPARSE_UNIFORM_MASS = 1e-7
"""The uniform weight in a sparse design. Its final removal multiplies each leverage by at most 1 + 2e-7 D."""
_MIN_WORKING_WEIGHT = 1e-7
"""The weight at or below which a policy is removed from the working set."""
_MAX_PASS_COUNT = 100
_MAX_ITERATION_COUNT = 2000


class Design(NamedTuple):
    weights: Tensor
    """[n, 1] the probability of each policy of this rank."""
    covariance: Tensor
    """[P, 1] the packed covariance under `weights`."""


def compute_g_optimal_design(geometry: Geometry, tolerance: float = 0.01, is_sparse: bool = False) -> Design:
    """Return a design under which every leverage is at most (1 + `tolerance`) D. The optimal maximum is D.

    All steps share one design. Multiplicative updates run on a small working set, and each pass over the whole set
    adds the policies with the largest leverages. With `is_sparse`, the policies outside that working set have weight 0.
    """
    moments, rank = geometry.moments, geometry.rank.item()
    shard, policy_count = moments.shard, moments.policy_count
    uniform_mass = _SPARSE_UNIFORM_MASS if is_sparse else min(_MAX_UNIFORM_MASS, tolerance / 10)
    weights = geometry.rank.new_full((shard.local_policy_count,), 1 / policy_count)
    sparse_weights = torch.zeros_like(weights)
    covariance = moments.compute_covariance(weights[:, None])
    uniform_term = uniform_mass * covariance
    for pass_index in range(_MAX_PASS_COUNT):
        leverages = geometry.compute_leverages(covariance)[:, 0]
        max_leverage = shard.compute_max(leverages)
        is_converged = max_leverage <= (1 + tolerance) * rank
        if is_converged and not is_sparse:
            return Design(weights[:, None], covariance)
        if is_converged and pass_index > 0:
            return Design(sparse_weights[:, None], (covariance - uniform_term) / (1 - uniform_mass))
        added_indices = shard.find_top_indices(leverages, min(policy_count, 8 * round(rank)))
        added_weights = weights.new_full(added_indices.shape, 0.1 / len(added_indices))
        sparse_weights = shard.add_entries(sparse_weights, added_indices, added_weights)
        working_indices = shard.find_nonzero_indices(sparse_weights > _MIN_WORKING_WEIGHT)
        working_weights = shard.select_rows(sparse_weights, working_indices)
        working_weights, covariance = _optimise_working_weights(
            geometry.basis,
            rows=moments.get_rows(working_indices),
            initial_weights=working_weights / working_weights.sum(),
            uniform_mass=uniform_mass,
            uniform_term=uniform_term,
            max_leverage=(1 + tolerance / 2) * rank,
        )
        sparse_weights = shard.add_entries(torch.zeros_like(sparse_weights), working_indices, working_weights)
        weights = (1 - uniform_mass) * sparse_weights + uniform_mass / policy_count
    raise SolverError(
        f"the G-optimal design did not converge in {_MAX_PASS_COUNT} passes: "
        f"the maximum leverage is {max_leverage / rank:.4f} D; expected at most {1 + tolerance} D"
    )


def _optimise_working_weights(
    basis: Basis, rows: Tensor, initial_weights: Tensor, uniform_mass: float, uniform_term: Tensor, max_leverage: float
) -> tuple[Tensor, Tensor]:
    """Return weights [W] for the `rows` [W, P], and Σ = (1 - `uniform_mass`) × their mean row + `uniform_term`.

    The iteration stops once no row's leverage exceeds `max_leverage`, or at the iteration limit.
    """
    next_weights = initial_weights
    for _ in range(_MAX_ITERATION_COUNT):
        weights = next_weights
        covariance = (1 - uniform_mass) * (rows.T @ weights[:, None]) + uniform_term
        leverages = (rows @ basis.compute_leverage_coefficients(basis.invert_covariance(covariance)))[:, 0]
        if leverages.max() <= max_leverage:
            break
        next_weights = weights * leverages / (weights @ leverages)
    return weights, covariance
