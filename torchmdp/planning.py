"""Backward induction on a learner's estimated action values."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchmdp.loops import scan
from torchmdp.tensors import at, mask_minima


def greedy_policy(action_values: Callable[[Tensor, Tensor], Tensor], allowed: Tensor, seeds: int) -> Tensor:
    """Return the policy [H, S, A, B] that is uniform over the allowed actions of minimum value, by backward induction.

    Args:
        action_values: maps a step h (0-d) and the state values V_{h+1} [S, B] to the action values Q_h [S, A, B], which
            are losses. V_h is the minimum of Q_h over the allowed actions, clamped to at least 0. It is 0 after the
            last step, and at states without an allowed action.
        allowed: the mask [H, S, A] of the allowed actions, such as `task.allowed`.
        seeds: B, the number of seeds.
    """

    def compute_bellman_backup(next_values: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        allowed_mask = at(allowed, step)[..., None]
        masked_values = action_values(step, next_values) + torch.where(allowed_mask, 0.0, torch.inf)
        greedy_mask = (mask_minima(masked_values, 1) & allowed_mask).double()
        state_values = torch.where(allowed_mask.any(1), masked_values.amin(1).clamp(min=0), 0.0)
        return state_values, greedy_mask / greedy_mask.sum(1, keepdim=True).clamp(min=1)

    terminal_values = torch.zeros(allowed.shape[1], seeds, dtype=torch.float64, device=allowed.device)
    _, policy = scan(compute_bellman_backup, terminal_values, len(allowed), reverse=True)
    return policy
