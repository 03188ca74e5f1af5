"""The thesis's layered MDP: each step has separate states, and a single terminal state follows the last step."""

import torch
from torch import Tensor

from torchmdp.learner import Task
from torchmdp.mdp.dynamic_programming import normalise_policy
from torchmdp.tensors import indices


def count_states(task: Task) -> int:
    """Return |S|, the number of states of all steps, including the terminal state."""
    return int(task.allowed.any(2).sum()) + 1


def get_count_table_shape(task: Task, pool_steps: bool) -> tuple[int, int, int]:
    """Return (H, S, A) for a table of per-pair statistics. H is 1 if `pool_steps` is set and the MDP is stationary."""
    return 1 if pool_steps and task.stationary else task.horizon, task.states, task.actions


def build_successor_mask(allowed: Tensor) -> Tensor:
    """Return a mask [H, 1, 1, S, 1] of the states that exist after each step. The terminal state has index 0."""
    is_terminal = indices(allowed.shape[1], allowed)[None] == 0
    return torch.cat([allowed[1:].any(2), is_terminal])[:, None, None, :, None]


def build_uniform_policy(allowed: Tensor, seed_count: int) -> Tensor:
    """Return the policy [H, S, A, B] that is uniform over the `allowed` actions."""
    return normalise_policy(allowed[..., None].double().expand(-1, -1, -1, seed_count))


def get_next_step_entries(table: Tensor) -> Tensor:
    """Return `table[h + 1]` for each step h, and zeros for the last step."""
    return torch.cat([table[1:], torch.zeros_like(table[:1])])


def get_previous_step_entries(table: Tensor, first_entry: Tensor | None = None) -> Tensor:
    """Return `table[h - 1]` for each step h, and `first_entry`, or zeros if it is None, for the first step."""
    padding = torch.zeros_like(table[:1]) if first_entry is None else first_entry.expand_as(table[:1])
    return torch.cat([padding, table[:-1]])
