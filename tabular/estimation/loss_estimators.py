"""The importance-weighted loss estimator (Eq. 2.8), with an optional baseline that reduces its variance."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.tabular.estimation.layers import get_count_table_shape
from torchmdp.visits import add_at_visits, at_visits, compute_importance_weighted_losses

_WINDOW_VISIT_COUNT = 200
"""The effective window length of a pair's moving averages."""
_MAX_LOSS_VARIANCE = 0.25
"""The maximum variance of a loss in [0, 1]."""


class Baseline(NamedTuple):
    """Moving averages of each pair's loss and of its squared prediction error.

    Each field is [H, S, A, B]. H is 1 if the steps are pooled.
    """

    visit_counts: Tensor
    mean: Tensor
    variance: Tensor

    @classmethod
    def from_task(cls, task: Task, pool_steps: bool) -> Self:
        table_shape = get_count_table_shape(task, pool_steps)
        return cls(task.zeros(*table_shape), task.zeros(*table_shape), task.zeros(*table_shape))

    def compute_clipped_mean(self, occupancy: Tensor, learning_rate: Tensor) -> Tensor:
        """Return min(mean, `occupancy` / (`learning_rate` √variance)) [H, S, A, B].

        Without a baseline, an unvisited pair has an estimated loss of 0, which causes exploration. The clipping
        preserves that effect for pairs with a high variance and a low occupancy.
        """
        return torch.minimum(self.mean, occupancy / (learning_rate * self.variance.clamp(min=1e-12).sqrt()))

    def compute_time_increment(self, feedback: Feedback) -> Tensor:
        """Return the increment [B] of t in the learning rate: mean((feedback.losses - self.mean)²) / 0.25."""
        return self._compute_prediction_errors(feedback).square().mean(0) / _MAX_LOSS_VARIANCE

    def record_episode(self, feedback: Feedback) -> Self:
        prediction_errors = self._compute_prediction_errors(feedback)
        visit_counts = add_at_visits(self.visit_counts, feedback, torch.ones_like(feedback.losses))
        # With pooled steps, one episode can visit a pair H times, and the step sizes must sum to at most 1.
        window_length = max(_WINDOW_VISIT_COUNT, len(feedback.losses))
        step_sizes = 1 / at_visits(visit_counts, feedback).clamp(max=window_length)
        variance_errors = prediction_errors.square() - at_visits(self.variance, feedback)
        return self._replace(
            visit_counts=visit_counts,
            mean=add_at_visits(self.mean, feedback, step_sizes * prediction_errors),
            variance=add_at_visits(self.variance, feedback, step_sizes * variance_errors),
        )

    def _compute_prediction_errors(self, feedback: Feedback) -> Tensor:
        return feedback.losses - at_visits(self.mean, feedback)


def estimate_losses(feedback: Feedback, visit_probability: Tensor, baseline: Tensor | None = None) -> Tensor:
    """Return the loss estimate [H, S, A, B] of Eq. 2.8, with `visit_probability` [H, B] as the denominator.

    With a `baseline` [H, S, A, B], only the difference from it is importance-weighted. A baseline that is fixed before
    the episode adds no bias.
    """
    table_shape = feedback.policy.shape[:3]
    if baseline is None:
        return compute_importance_weighted_losses(feedback, feedback.losses, visit_probability, table_shape)
    centred_losses = feedback.losses - at_visits(baseline, feedback)
    return baseline + compute_importance_weighted_losses(feedback, centred_losses, visit_probability, table_shape)
