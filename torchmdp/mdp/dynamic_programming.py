"""Exact dynamic programming on `MDPTensors`: policy evaluation, optimal policies and occupancy measures.

Values are expected sums of the losses in `mdp_tensors.loss`. The seed axis B of the MDP or of a policy may consist of
several axes, which must broadcast against each other.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmdp.loops import scan
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.tensors import MIN_POSITIVE, at, find_first_minimum, indices

_MIN_MATMUL_STATE_COUNT = 8
_RELATIVE_TIE_TOLERANCE = 1e-13


class OptimalSolution(NamedTuple):
    """An optimal deterministic policy and its values."""

    value: Tensor
    """[B] the minimum expected loss of an episode."""
    state_values: Tensor
    """[H, S, B] V*_h(s), the minimum expected loss from step h onwards; 0 at states with no allowed action."""
    actions: Tensor
    """[H, S, B] an optimal action. Ties are broken by the lowest index."""


def find_first_optimum(values: Tensor, axis: int) -> Tensor:
    """Return the lowest index along `axis` whose value equals the minimum up to rounding.

    The tolerance is relative. The absolute tolerance of `find_first_minimum` would treat all other actions as equal
    when one large loss determines the range of the losses.
    """
    min_values = values.amin(axis, keepdim=True)
    is_suboptimal = values > min_values + _RELATIVE_TIE_TOLERANCE * min_values.abs()
    return find_first_minimum(is_suboptimal.to(values.dtype), axis)


def _should_use_matmul(mdp_tensors: MDPTensors) -> bool:
    """Return whether the transitions of a step are one dense matrix, for which a matrix product is faster."""
    is_shared_by_seeds = mdp_tensors.probability.shape[4:] == (1,)
    return mdp_tensors.is_dense and is_shared_by_seeds and len(mdp_tensors.initial) >= _MIN_MATMUL_STATE_COUNT


def _run_backward_induction[Output](
    mdp_tensors: MDPTensors, reduce_actions: Callable[[Tensor, Tensor], tuple[Tensor, Output]], *policies: Tensor
) -> tuple[Tensor, Output]:
    """Return the expected initial value [B], and the outputs of `reduce_actions` stacked over the steps.

    `reduce_actions(step, action_values)` maps Q_h [S, A, B] to V_h [S, B] and an output. `policies` are the policies
    that it reads, whose seed axes are broadcast with those of `mdp_tensors`.
    """

    def compute_bellman_backup(next_values: Tensor, step: Tensor) -> tuple[Tensor, Output]:
        probability, loss = at(mdp_tensors.probability, step), at(mdp_tensors.loss, step)
        if _should_use_matmul(mdp_tensors) and next_values.dim() == 2:
            transition_matrix = probability.flatten(0, 1)[..., 0]
            expected_next_values = (transition_matrix @ next_values).unflatten(0, probability.shape[:2])
        else:
            outcome_values = next_values if mdp_tensors.is_dense else next_values[at(mdp_tensors.successor, step)]
            expected_next_values = (probability * outcome_values).sum(2)
        mean_loss = loss[:, :, 0] if loss.shape[2] == 1 else (probability * loss).sum(2)
        return reduce_actions(step, expected_next_values + mean_loss)

    batch_shape = np.broadcast_shapes(
        mdp_tensors.probability.shape[4:], mdp_tensors.loss.shape[4:], *(policy.shape[3:] for policy in policies)
    )
    terminal_values = mdp_tensors.loss.new_zeros(len(mdp_tensors.initial), *batch_shape)
    initial_values, outputs = scan(compute_bellman_backup, terminal_values, mdp_tensors.horizon, reverse=True)
    return (mdp_tensors.initial * initial_values).sum(0), outputs


def _minimise_action_values(mdp_tensors: MDPTensors, step: Tensor, action_values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum [S, B] over the allowed actions, and `action_values` with infinity at forbidden actions."""
    is_allowed = at(mdp_tensors.allowed, step)[..., None]
    masked_values = torch.where(is_allowed, action_values, torch.inf)
    return torch.where(is_allowed.any(1), masked_values.amin(1), 0.0), masked_values


def evaluate_policy(mdp_tensors: MDPTensors, policy: Tensor) -> Tensor:
    """Return the expected loss [B] of one episode under the action probabilities `policy` [H, S, A, B]."""

    def reduce_actions(step: Tensor, action_values: Tensor) -> tuple[Tensor, None]:
        return (at(policy, step) * action_values).sum(1), None

    return _run_backward_induction(mdp_tensors, reduce_actions, policy)[0]


def compute_advantages(mdp_tensors: MDPTensors, policy: Tensor) -> Tensor:
    """Return the advantages Q_h(s, a) - V_h(s) [H, S, A, B] of `policy` [H, S, A, B]."""

    def reduce_actions(step: Tensor, action_values: Tensor) -> tuple[Tensor, Tensor]:
        state_values = (at(policy, step) * action_values).sum(1)
        return state_values, action_values - state_values[:, None]

    return _run_backward_induction(mdp_tensors, reduce_actions, policy)[1]


def compute_optimal_value(mdp_tensors: MDPTensors) -> Tensor:
    """Return the minimum expected loss [B] of one episode."""

    def reduce_actions(step: Tensor, action_values: Tensor) -> tuple[Tensor, None]:
        return _minimise_action_values(mdp_tensors, step, action_values)[0], None

    return _run_backward_induction(mdp_tensors, reduce_actions)[0]


def solve_mdp(mdp_tensors: MDPTensors) -> OptimalSolution:
    """Return an optimal deterministic policy and its values."""

    def reduce_actions(step: Tensor, action_values: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        state_values, masked_values = _minimise_action_values(mdp_tensors, step, action_values)
        return state_values, (state_values, masked_values)

    optimal_value, (state_values, masked_values) = _run_backward_induction(mdp_tensors, reduce_actions)
    return OptimalSolution(optimal_value, state_values, find_first_optimum(masked_values, 2))


def compute_next_distribution(mdp_tensors: MDPTensors, step: Tensor, occupancy: Tensor) -> Tensor:
    """Return the state distribution [S, B] after `step`, at which the occupancy measure is `occupancy` [S, A, B]."""
    if _should_use_matmul(mdp_tensors) and occupancy.dim() == 3:
        transition_matrix = at(mdp_tensors.probability, step).flatten(0, 1)[..., 0]
        return transition_matrix.T @ occupancy.flatten(0, 1)
    outcome_mass = occupancy[:, :, None] * at(mdp_tensors.probability, step)
    if mdp_tensors.is_dense:
        return outcome_mass.sum((0, 1))
    zero_distribution = torch.zeros_like(occupancy[:, 0])
    return zero_distribution.index_add(0, at(mdp_tensors.successor, step).flatten(), outcome_mass.flatten(0, 2))


def compute_occupancy(mdp_tensors: MDPTensors, policy: Tensor) -> Tensor:
    """Return the occupancy measure q_h(s, a) = Pr[s_h = s, a_h = a] [H, S, A, B] of `policy` [H, S, A, B]."""

    def propagate_distribution(state_distribution: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        occupancy = state_distribution[:, None] * at(policy, step)
        return compute_next_distribution(mdp_tensors, step, occupancy), occupancy

    batch_shape = np.broadcast_shapes(
        mdp_tensors.probability.shape[4:], mdp_tensors.initial.shape[1:], policy.shape[3:]
    )
    return scan(propagate_distribution, mdp_tensors.initial.expand(-1, *batch_shape), mdp_tensors.horizon)[1]


def build_deterministic_policy(actions: Tensor, action_count: int) -> Tensor:
    """Return the one-hot action probabilities [H, S, A, B] of `actions` [H, S, B]."""
    return (actions[:, :, None] == indices(action_count, actions, actions.dim() - 2)).double()


def normalise_policy(weights: Tensor) -> Tensor:
    """Return the policy [H, S, A, B] proportional to `weights`. It is 0 at states whose weights are all 0."""
    return weights / weights.sum(2, keepdim=True).clamp(min=MIN_POSITIVE)
