"""Algorithm 1 of Luo, Wei and Lee: exponential weights in each state, on estimated returns minus dilated bonuses."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.loops import scan
from torchmdp.mdp.dynamic_programming import normalise_policy
from torchmdp.tabular.estimation.confidence_sets import Bounds, EpochCounter, TransitionEstimate
from torchmdp.tabular.estimation.layers import count_states
from torchmdp.tabular.estimation.optimistic_bounds import compute_max_expectation, compute_upper_occupancy_table
from torchmdp.tensors import at, compute_cumulative_sum
from torchmdp.visits import at_visits, compute_importance_weighted_losses


class HedgePolicyState(NamedTuple):
    allowed: Tensor
    initial: Tensor
    learning_rate: Tensor
    """The learning rate η. The implicit exploration γ is 2 η H."""
    action_value_sums: Tensor
    """[H, S, A, B] Σ (Q̂ - B) over the past episodes."""
    epoch_counter: EpochCounter
    bounds: Bounds

    @classmethod
    def from_task(cls, task: Task, learning_rate_scale: float, epoch_counter: EpochCounter) -> Self:
        horizon, pair_count = task.horizon, count_states(task) * task.actions
        learning_rate = min(1 / (24 * horizon**3), 1 / math.sqrt(pair_count * horizon * task.episodes))
        return cls(
            allowed=task.allowed,
            initial=task.initial,
            learning_rate=task.constant(learning_rate_scale * learning_rate),
            action_value_sums=task.zeros(*task.allowed.shape),
            epoch_counter=epoch_counter,
            bounds=epoch_counter.estimate_transitions().compute_bounds(),
        )

    def get_policy(self) -> Tensor:
        allowed = self.allowed[..., None]
        min_action_value_sum = torch.where(allowed, self.action_value_sums, torch.inf).amin(2, keepdim=True)
        weights = (self.learning_rate * (min_action_value_sum - self.action_value_sums)).exp()
        return normalise_policy(torch.where(allowed, weights, 0.0))

    def record_episode(self, feedback: Feedback) -> Self:
        policy, horizon = feedback.policy, len(self.allowed)
        implicit_exploration = 2 * horizon * self.learning_rate
        upper_occupancy, lower_occupancy = (
            compute_upper_occupancy_table(policy, self.bounds, self.initial, sign)[:, :, None] * policy
            for sign in (1, -1)
        )
        denominator = upper_occupancy + implicit_exploration

        # Q̂: the loss from each step to the end of the episode, importance-weighted.
        returns = feedback.losses.sum(0) - compute_cumulative_sum(feedback.losses) + feedback.losses
        action_values = compute_importance_weighted_losses(
            feedback, returns, at_visits(denominator, feedback), self.allowed.shape
        )
        bias_bound = horizon * (3 * implicit_exploration + upper_occupancy - lower_occupancy) / denominator
        bonus = _dilate_bonus((policy * bias_bound).sum(2), policy, self.bounds)

        epoch_counter, bounds = self.epoch_counter.record_episode(
            feedback, self.bounds, TransitionEstimate.compute_bounds
        )
        return self._replace(
            action_value_sums=self.action_value_sums + action_values - bonus, epoch_counter=epoch_counter, bounds=bounds
        )

    def get_diagnostics(self) -> dict[str, Tensor]:
        return {"epoch": self.epoch_counter.epoch}


def _dilate_bonus(state_bonus: Tensor, policy: Tensor, bounds: Bounds) -> Tensor:
    """Return B(s, a) = b(s) + (1 + 1/H) max E B(s', a') [H, S, A, B], for b = `state_bonus` [H, S, B].

    The maximum is over the transitions within `bounds`, and a' follows `policy`.
    """
    dilation = 1 + 1 / len(policy)

    def back_up_bonus(next_bonus: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        expectation = compute_max_expectation(at(bounds.low, step), at(bounds.high, step), next_bonus[:, None])
        bonus = at(state_bonus, step)[:, None] + dilation * expectation[:, :, 0]
        return (at(policy, step) * bonus).sum(1), bonus

    return scan(back_up_bonus, torch.zeros_like(state_bonus[0]), len(policy), reverse=True)[1]
