"""Restricts the loop state of a batch to the subset of a large policy set that a chunk of episodes reads."""

import math
from typing import Any

from torch import Tensor

from torchmdp.engine.loop_state import LoopState, WorkingSetIndices
from torchmdp.policy_sets.occupancy import is_large_set
from torchmdp.policy_sets.policy_set import PolicySet
from torchmdp.policy_sets.screening import Screener

_FIRST_SHRINK_EPISODE = 256
_SHRINK_GROWTH_FACTOR = 1.25


def get_next_shrink_episode(episode: int) -> int:
    """Return the first episode after `episode` at which the working set may shrink.

    The schedule is fixed, so that pauses and resumes cannot change the working sets.
    """
    shrink_episode = _FIRST_SHRINK_EPISODE
    while shrink_episode <= episode:
        shrink_episode = math.ceil(shrink_episode * _SHRINK_GROWTH_FACTOR)
    return shrink_episode


def is_shrink_episode(episode: int) -> bool:
    return episode == get_next_shrink_episode(episode - 1)


class WorkingSet:
    """Applies a learner's `Screener` to the whole loop state.

    Args:
        screener: the result of the learner's `build_screener`.
        policies: the whole set, with lazy occupancy measures.
        needs_occupancy: whether an adversary is present, so that a small working set stores its occupancy measures.
        needs_indices: whether the adversary may read the weights of the whole set.
    """

    def __init__(
        self, screener: Screener[Any], policies: PolicySet, needs_occupancy: bool, needs_indices: bool
    ) -> None:
        self.screener, self._whole_set = screener, policies
        self._needs_occupancy, self._needs_indices = needs_occupancy, needs_indices
        self._cached_subset: tuple[Tensor, PolicySet] | None = None

    @property
    def policy_count(self) -> int:
        working_set = self.screener.working_set
        return self._whole_set.policy_count if working_set is None else len(working_set)

    def update_policies(self, state: LoopState, episode: int) -> LoopState:
        """Update the working set for the next episode, after `episode` completed episodes, and return the state."""
        return state._replace(learner=self.screener.update_working_set(state.learner, is_shrink_episode(episode)))

    def restrict_state(self, state: LoopState) -> LoopState:
        if (policy_indices := self.screener.working_set) is None:
            self._cached_subset = None
            return state
        if self._cached_subset is None or self._cached_subset[0] is not policy_indices:
            policies = self._whole_set.select_policies(policy_indices)
            should_store = self._needs_occupancy and not is_large_set(policies.policy_count)
            self._cached_subset = policy_indices, policies.store_occupancy() if should_store else policies
        return state._replace(
            learner=self.screener.restrict_state(state.learner),
            policies=self._cached_subset[1],
            working_set=WorkingSetIndices(policy_indices, self._whole_set.policy_count)
            if self._needs_indices
            else None,
        )
