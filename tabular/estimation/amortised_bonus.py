"""The amortised bonus of Algorithms 8 and 11, which compensates for the bias from corrupted transitions."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchmdp.learner import Task
from torchmdp.tensors import MIN_POSITIVE, indices

_BIN_COUNT = 40


class AmortisedBonus(NamedTuple):
    """Eq. 5.2: b(s) = 4 H / u(s) in the first C^P / 2H episodes in which u(s) is in the bin ⌈log₂ u(s)⌉, else 0."""

    numerator: Tensor
    """[B] the numerator of the bonus: 4 H times the `scale` of `from_task`."""
    max_episode_count: Tensor
    """[B] C^P / 2H, the maximum number of episodes with a bonus, for each state and bin."""
    bin_counts: Tensor
    """[H, S, bin, B] the number of episodes in which u(s) was in each bin."""

    @classmethod
    def from_task(cls, task: Task, scale: float, corruption: Tensor) -> Self:
        return cls(
            numerator=task.zeros() + scale * 4 * task.horizon,
            max_episode_count=corruption / (2 * task.horizon),
            bin_counts=task.zeros(task.horizon, task.states, _BIN_COUNT),
        )

    def record_episode(self, upper_occupancy: Tensor) -> tuple[Self, Tensor]:
        """Return the updated counts and the bonus [H, S, 1, B] for an episode's `upper_occupancy` u [H, S, B]."""
        horizon, state_count, seed_count = upper_occupancy.shape
        # u is often an exact power of 2. The offset makes its bin independent of rounding errors.
        bins = (1e-9 - upper_occupancy.clamp(min=MIN_POSITIVE).log2()).floor().clamp(0, _BIN_COUNT - 1).long()
        table_index = (indices(horizon, bins, 2), indices(state_count, bins, 1), bins, indices(seed_count, bins))
        episode_counts = self.bin_counts[table_index] + 1
        has_bonus = (episode_counts <= self.max_episode_count) & (upper_occupancy > 0)
        bonus = torch.where(has_bonus, self.numerator / upper_occupancy, 0.0)
        return self._replace(bin_counts=self.bin_counts.index_put(table_index, episode_counts)), bonus[:, :, None]
