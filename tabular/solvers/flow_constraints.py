"""Newton systems for the flow conservation constraints, whose multipliers are one potential for each state.

The systems are block tridiagonal, so their cost is linear in the horizon.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmdp.mdp.dynamic_programming import normalise_policy
from torchmdp.tabular.estimation.layers import get_next_step_entries, get_previous_step_entries
from torchmdp.tensors import MIN_POSITIVE
from torchmdp.utils.linalg import build_identity, solve_block_tridiagonal

LOG_ZERO = -1e30
"""A finite substitute for ln 0."""


def solve_flow_system(
    successor_weights: Tensor,
    curvature: Tensor,
    gradient: Tensor,
    rhs_offset: Tensor | float = 0,
    successor_hessian: Tensor | float = 0,
) -> tuple[Tensor, Tensor]:
    """Solve (Σ `curvature` d dᵀ + `successor_hessian`) v = Σ `gradient` d + `rhs_offset`, with sums over the pairs.

    A pair's d is the unit vector of its state minus its `successor_weights` [H, S, A, S, B]. `curvature` and `gradient`
    are [H, S, A, B], and `rhs_offset` is [H, S, B]. `successor_hessian` [H, S, S, B] acts on each step's successors.
    Return v [H, S, B] and each pair's ⟨d, v⟩ [H, S, A, B].
    """
    weighted_successors = curvature[:, :, :, None] * successor_weights
    state_curvature = curvature.sum(2)
    successor_block = (weighted_successors[:, :, :, :, None] * successor_weights[:, :, :, None]).sum((1, 2))
    successor_block = successor_block + successor_hessian
    # A state with zero mass has the row of the identity matrix.
    identity = build_identity(successor_weights.shape[1], successor_weights, 1)
    state_block = identity * torch.where(state_curvature > 0, state_curvature, 1.0)[:, :, None]
    upper_blocks = -weighted_successors.sum(2)
    successor_gradient = (gradient[:, :, :, None] * successor_weights).sum((1, 2))
    right_hand_side = gradient.sum(2) - get_previous_step_entries(successor_gradient) + rhs_offset
    lower_blocks = get_previous_step_entries(upper_blocks.transpose(1, 2))
    diagonal_blocks = state_block + get_previous_step_entries(successor_block)
    potential_step = solve_block_tridiagonal(lower_blocks, diagonal_blocks, upper_blocks, right_hand_side)
    successor_step = (successor_weights * get_next_step_entries(potential_step)[:, None, None]).sum(3)
    return potential_step, potential_step[:, :, None] - successor_step


def evaluate_log_flow_residual(
    log_mass: Tensor, transition: Tensor, interior_mask: Tensor | None, initial: Tensor, pair_mask: Tensor
) -> tuple[Tensor, Callable[[], Tensor]]:
    """Return ln inflow - ln outflow [H, S, B], and a function that returns the Newton direction of the potentials.

    `interior_mask` selects the entries of `transition` [H, S, A, S, B] that depend on the potentials; None selects no
    entry. `pair_mask` selects the pairs of `log_mass` [H, S, A, B] that can have positive mass.
    """
    state_max_log_mass = log_mass.amax(2)
    relative_mass = (log_mass - state_max_log_mass[:, :, None]).exp()
    step_max_log_mass = state_max_log_mass.amax(1, keepdim=True)
    flow = ((state_max_log_mass - step_max_log_mass).exp()[:, :, None] * relative_mass)[:, :, :, None] * transition
    inflow = flow.sum((1, 2)).clamp(min=MIN_POSITIVE)
    log_inflow = get_previous_step_entries(step_max_log_mass + inflow.log(), initial.clamp(min=MIN_POSITIVE).log())
    residual = torch.where(pair_mask.any(2), log_inflow - state_max_log_mass - relative_mass.sum(2).log(), 0.0)

    def compute_direction() -> Tensor:
        identity = build_identity(len(initial), initial, 1)
        inflow_fraction = flow * (1 / inflow)[:, None, None]
        successor_block = (inflow_fraction[:, :, :, :, None] * transition[:, :, :, None]).sum((1, 2))
        if interior_mask is not None:
            interior_fraction, interior_transition = inflow_fraction * interior_mask, transition * interior_mask
            interior_mass = interior_transition.sum(3, keepdim=True).clamp(min=MIN_POSITIVE)
            interior_transition = interior_transition * (1 / interior_mass)
            interior_block = (interior_fraction[:, :, :, :, None] * interior_transition[:, :, :, None]).sum((1, 2))
            successor_block = successor_block - interior_block + identity * interior_fraction.sum((1, 2))[:, :, None]
        lower_blocks = -get_previous_step_entries(inflow_fraction.sum(2).transpose(1, 2))
        upper_blocks = -((normalise_policy(relative_mass) * pair_mask)[:, :, :, None] * transition).sum(2)
        diagonal_blocks = identity + get_previous_step_entries(successor_block)
        return solve_block_tridiagonal(lower_blocks, diagonal_blocks, upper_blocks, residual)

    return residual, compute_direction
