"""The optimisation problem OP (Algorithm 3): the exploration with minimum regret that bounds every policy's leverage.

    minimise Σ p_π gap_π  (Eq. 10)   subject to   leverage_π(p) ≤ bound_π for every π  (Eq. 11)

A primal-dual multiplicative iteration runs on a working set of W - 1 policies. Each pass over the whole set adds the
policies that violate a constraint or would reduce the objective. The dual variables certify the result. A seed is not
updated after it converges, so its solution does not depend on the batch.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.linear.regression.covariance import Basis
from torchmdp.linear.regression.geometry import Geometry
from torchmdp.linear.solvers.design import Design
from torchmdp.tensors import MIN_POSITIVE
from torchmdp.utils.pytrees import select_tensors
from torchmdp.utils.sharding import Shard

_MAX_PASS_COUNT = 12
_MAX_ITERATION_COUNT = 600
_MAX_REPAIR_STEP_COUNT = 20
_NEWTON_STEP_COUNT = 4
_MIN_WEIGHT = 1e-14
_CONSTRAINT_MARGIN = 1.002
"""The iteration divides the bounds by this factor, so that it satisfies them after finitely many steps."""


class Allocation(NamedTuple):
    weights: Tensor
    """[n, B] the weights of this rank's policies in a feasible distribution."""
    covariance: Tensor
    """[P, B] the packed covariance under `weights`."""
    relative_excess: Tensor
    """[B] a certified upper bound on objective / optimum - 1."""


class _WorkingSet(NamedTuple):
    """Variable 0 is the G-optimal design, which keeps Σ invertible and has no constraint. The others are policies."""

    row_indices: Tensor
    """[W - 1, B] the indices of the policies."""
    weights: Tensor
    """[W, B] the probability of each variable."""
    dual_variables: Tensor
    """[W, B] λ, one for each leverage constraint."""


class _Subproblem(NamedTuple):
    """OP restricted to a working set."""

    rows: Tensor
    """[B, W, P] the packed second moments of each variable."""
    gaps: Tensor
    """[W, B] each variable's coefficient in the objective."""
    bounds: Tensor
    """[W, B] the upper bound on each variable's leverage."""

    def compute_covariance(self, weights: Tensor) -> Tensor:
        """Return the sum [P, B] of the rows, weighted by `weights` [W, B]."""
        return (weights.T.contiguous()[:, None] @ self.rows)[:, 0].T

    def compute_scores(self, coefficients: Tensor) -> Tensor:
        """Return each row's product [W, B] with `coefficients` [P, B]."""
        return (coefficients.T.contiguous()[:, None] @ self.rows.mT)[:, 0].T


class _SubproblemSolution(NamedTuple):
    working_set: _WorkingSet
    leverage_coefficients: Tensor
    """[P, B] their product with a policy's row is its leverage."""
    gain_coefficients: Tensor
    """[P, B] the coefficients of gain_π = -∂(Σ λ × leverage) / ∂p_π."""
    dual_offset: Tensor
    """[B] Σ λ × (2 leverage - bound), the term of the dual objective that is the same for all policies."""


def solve_allocation(
    geometry: Geometry, design: Design, gaps: Tensor, bounds: Tensor, tolerance: float = 0.01
) -> Allocation:
    """Solve OP for `gaps` and leverage `bounds` [n, B] of this rank's policies, to a relative excess of `tolerance`.

    Each seed's minimum gap must be 0, and its bounds must exceed 1.01 D. At the pass limit, the best feasible
    solution is returned with its relative excess.
    """
    moments, seed_count = geometry.moments, gaps.shape[1]
    shard, policy_count = moments.shard, moments.policy_count
    selection_size = min(policy_count, 4 * round(geometry.rank.item()))
    find_top_indices = partial(shard.find_top_indices, index_count=selection_size)
    uses_all_policies = policy_count <= 4 * selection_size
    if uses_all_policies:
        row_indices = torch.arange(policy_count, device=gaps.device)[:, None].expand(-1, seed_count)
    else:
        row_indices = torch.cat([find_top_indices(-gaps), find_top_indices(design.weights).expand(-1, seed_count)])
    working_set = _initialise_working_set(row_indices, shard.select_entries(bounds, row_indices))
    best_index, design_gap = shard.find_minimum(gaps, torch.argmin), shard.compute_sum(design.weights * gaps)[None]
    allocation = Allocation(
        design.weights.expand(-1, seed_count), design.covariance.expand(-1, seed_count), design_gap[0] + torch.inf
    )
    for _ in range(_MAX_PASS_COUNT):
        row_indices, is_active = working_set.row_indices, allocation.relative_excess > tolerance
        subproblem = _Subproblem(
            rows=torch.cat([design.covariance.T.expand(seed_count, 1, -1), moments.get_rows(row_indices.T)], 1),
            gaps=torch.cat([design_gap, shard.select_entries(gaps, row_indices)]),
            bounds=torch.cat([torch.full_like(design_gap, 1e300), shard.select_entries(bounds, row_indices)]),
        )
        solution = _solve_subproblem(geometry.basis, subproblem, working_set, is_active, 0.9 * tolerance)
        working_set = solution.working_set

        weights = shard.add_entries(working_set.weights[:1] * design.weights, row_indices, working_set.weights[1:])
        weights, covariance = _restore_feasibility(geometry, design, weights, bounds, best_index)
        gains = moments.compute_float64_scores(solution.gain_coefficients)
        relative_excess = _compute_relative_excess(shard, weights, gaps, gains, solution.dual_offset)
        is_improved = is_active & (relative_excess <= allocation.relative_excess)
        allocation = select_tensors(is_improved, Allocation(weights, covariance, relative_excess), allocation)
        if (allocation.relative_excess <= tolerance).all():
            break

        if not uses_all_policies:
            constraint_ratios = moments.compute_float64_scores(solution.leverage_coefficients) / bounds
            gain_ratios = gains / (gaps + shard.select_entries(gains, best_index[None]))
            added_indices = torch.cat([find_top_indices(constraint_ratios), find_top_indices(gain_ratios)])
            added_bounds = shard.select_entries(bounds, added_indices)
            working_set = _extend_working_set(working_set, subproblem, added_indices, added_bounds)
    return allocation


def _initialise_working_set(row_indices: Tensor, bounds: Tensor) -> _WorkingSet:
    """Return the working set of the policies `row_indices` with `bounds`: uniform weights and small dual variables."""
    policy_count, seed_count = row_indices.shape
    weights = bounds.new_full((policy_count + 1, seed_count), 1 / (policy_count + 1))
    dual_variables = torch.cat([bounds.new_zeros(1, seed_count), 0.01 / policy_count / bounds])
    return _WorkingSet(row_indices, weights, dual_variables)


def _extend_working_set(
    working_set: _WorkingSet, subproblem: _Subproblem, added_indices: Tensor, added_bounds: Tensor
) -> _WorkingSet:
    """Append the policies `added_indices`, with a total of 1% of the exploration mass and of Σ λ × bound."""
    mass_fraction = 0.01 / len(added_indices)
    exploration_mass = (working_set.weights * (subproblem.gaps > 0)).sum(0)
    dual_mass = (working_set.dual_variables * subproblem.bounds).sum(0)
    return _WorkingSet(
        row_indices=torch.cat([working_set.row_indices, added_indices]),
        weights=torch.cat([working_set.weights, (mass_fraction * exploration_mass).expand(len(added_indices), -1)]),
        dual_variables=torch.cat([working_set.dual_variables, mass_fraction * dual_mass / added_bounds]),
    )


def _solve_subproblem(
    basis: Basis, subproblem: _Subproblem, working_set: _WorkingSet, is_active: Tensor, tolerance: float
) -> _SubproblemSolution:
    """Run the primal-dual iteration from `working_set`, for the seeds where `is_active` [B] is true."""
    row_indices, weights, dual_variables = working_set
    for _ in range(_MAX_ITERATION_COUNT):
        inverse_covariance = basis.invert_with_lapack(subproblem.compute_covariance(weights))
        leverage_coefficients = basis.compute_leverage_coefficients(inverse_covariance)
        constraint_ratios = subproblem.compute_scores(leverage_coefficients) / subproblem.bounds
        dual_factors = (constraint_ratios * _CONSTRAINT_MARGIN).clamp(max=2)
        updated_duals = (dual_variables * dual_factors).clamp(min=_MIN_WEIGHT**2) * (dual_variables > 0)
        dual_variables = torch.where(is_active, updated_duals, dual_variables)

        gain_matrix = basis.compute_sandwich_product(inverse_covariance, subproblem.compute_covariance(dual_variables))
        gain_coefficients = basis.compute_leverage_coefficients(gain_matrix)
        gains = subproblem.compute_scores(gain_coefficients).clamp(min=MIN_POSITIVE)
        dual_offset = (dual_variables * subproblem.bounds * (2 * constraint_ratios - 1)).sum(0)
        relative_excess = _compute_relative_excess(Shard(len(weights)), weights, subproblem.gaps, gains, dual_offset)
        is_active = is_active & ((relative_excess > tolerance) | (constraint_ratios.amax(0) > 1))
        if not is_active.any():
            break
        weights = torch.where(is_active, _normalise_weights(weights * gains.sqrt(), subproblem.gaps), weights)
    working_set = _WorkingSet(row_indices, weights, dual_variables)
    return _SubproblemSolution(working_set, leverage_coefficients, gain_coefficients, dual_offset)


def _normalise_weights(numerators: Tensor, gaps: Tensor) -> Tensor:
    """Return `numerators` / √(`gaps` + ν), where Newton's method finds from below the ν that makes their sum 1."""
    lagrange_multiplier = (numerators.square() - gaps).amax(0)
    for _ in range(_NEWTON_STEP_COUNT):
        shifted_gaps = gaps + lagrange_multiplier
        weights = numerators * shifted_gaps.rsqrt()
        weight_sum = weights.sum(0)
        lagrange_multiplier = lagrange_multiplier + (weight_sum**3 - weight_sum) / (weights / shifted_gaps).sum(0)
    weights = (numerators * (gaps + lagrange_multiplier).rsqrt()).clamp(min=_MIN_WEIGHT)
    return weights / weights.sum(0)


def _compute_relative_excess(shard: Shard, weights: Tensor, gaps: Tensor, gains: Tensor, dual_offset: Tensor) -> Tensor:
    """Return objective / lower bound - 1 [B]. For any t ≥ 0, t `dual_offset` + min(gap - t gain) is a lower bound."""
    objective = shard.compute_sum(weights * gaps)
    best_gain = shard.select_entries(gains, shard.find_minimum(gaps, torch.argmin)[None])
    dual_scales = (1.0, 1 / shard.compute_max(gains / (gaps + best_gain)))
    lower_bound = torch.maximum(
        *(dual_scale * dual_offset + shard.compute_min(gaps - dual_scale * gains) for dual_scale in dual_scales)
    )
    return torch.where(objective > 0, objective / lower_bound.clamp(min=MIN_POSITIVE) - 1, 0.0)


def _restore_feasibility(
    geometry: Geometry, design: Design, weights: Tensor, bounds: Tensor, best_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Return feasible weights and their covariance, by moving mass from `best_index` [B] to the other policies.

    For a seed where this fails, return the `design`, which is always feasible.
    """
    shard = geometry.moments.shard
    is_best = shard.mask_policy(best_index)
    exploration_weights = weights.masked_fill(is_best, 0)
    exploration_mass = shard.compute_sum(exploration_weights)
    exploration_covariance = geometry.moments.compute_covariance(exploration_weights)
    best_row = geometry.moments.get_rows(best_index).T
    exploration_scale = torch.ones_like(exploration_weights[0])
    for _ in range(_MAX_REPAIR_STEP_COUNT):
        best_weight = 1 - exploration_scale * exploration_mass
        covariance = exploration_scale * exploration_covariance + best_weight * best_row
        max_constraint_ratio = shard.compute_max(geometry.compute_leverages(covariance) / bounds)
        is_feasible = (max_constraint_ratio <= 1) & (best_weight >= 0)
        is_finished = is_feasible | (best_weight < 0)
        if is_finished.all():
            break
        exploration_scale = torch.where(
            is_finished, exploration_scale, exploration_scale * max_constraint_ratio * (1 + 1e-4)
        )
    scaled_weights = torch.where(is_best, best_weight, exploration_scale * exploration_weights)
    return select_tensors(is_feasible, (scaled_weights, covariance), (design.weights, design.covariance))
