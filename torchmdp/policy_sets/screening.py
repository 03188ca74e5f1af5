"""The sizes of working sets, and the interface through which the engine restricts a learner to one."""

from typing import Any, Protocol

from torch import Tensor

MIN_WORKING_SET_SIZE = 4096
_MAX_WORKING_SET_SIZE = 2**20
_SIZE_RATIO = 5
"""The size ratio of consecutive working sets. Together they have at most a quarter of the set's policies."""


def get_next_working_set_size(policy_count: int) -> int:
    """Return the size of the working set that is screened from `policy_count` policies, or 0 for the smallest."""
    if policy_count <= MIN_WORKING_SET_SIZE:
        return 0
    working_set_size = min(policy_count // _SIZE_RATIO, _MAX_WORKING_SET_SIZE)
    return working_set_size if working_set_size > 2 * MIN_WORKING_SET_SIZE else MIN_WORKING_SET_SIZE


def count_working_set_policies(policy_count: int) -> int:
    """Return the total size of the nested working sets of `policy_count` policies."""
    working_set_size = get_next_working_set_size(policy_count)
    return working_set_size and working_set_size + count_working_set_policies(working_set_size)


class Screener[State](Protocol):
    """Maintains a working set that contains every policy which can affect the learner's next episode.

    Outside of a chunk of episodes, the learner's state always refers to the whole set. A working set is never sharded.
    """

    @property
    def working_set(self) -> Tensor | None:
        """The ascending indices [W] of its policies, or None if it is the whole set."""

    def update_working_set(self, state: State, should_shrink: bool) -> State:
        """Replace the working set if it is invalid for `state`, or if `should_shrink` and a smaller set is valid."""

    def restrict_state(self, state: State) -> State:
        """Return `state` on the working set, with the certificate that `needs_screening` evaluates."""

    def expand_state(self, restricted_state: State, previous_state: State) -> State:
        """Invert `restrict_state`, taking the per-policy constants from the unrestricted `previous_state`."""

    def state_dict(self) -> list[list[Tensor]]: ...

    def load_state_dict(self, state_dict: list[list[Any]]) -> None: ...
