"""The doubling trick, which makes a base learner of Corral an anytime algorithm (Definition 5.3.1 of the thesis)."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.errors import InputError
from torchmdp.learner import Feedback, Learner, Task
from torchmdp.utils.pytrees import flatten_tree, get_named_leaves, unflatten_tree
from torchmdp.utils.registry import get_name


class DoublingState(NamedTuple):
    base_state: Any
    initial_leaves: tuple[Tensor | None, ...]
    """For each tensor of `base_state`, its initial value [P, ...] in each phase. P is 1 if all phases share it."""
    last_phase: Tensor
    """0-d: the index of the last phase, which has no update limit."""
    phase: Tensor
    """[B] the index i of the current phase."""
    update_count: Tensor
    """[B] the number of updates in the current phase."""


class DoublingTrick(Learner[DoublingState]):
    """Runs `base` in phases: phase i = 0, 1, ... starts from `init` with `episodes` = 2^i, and has 2^i updates.

    The seeds can be in different phases, so a 0-d constant of `base` that depends on `episodes` becomes a vector [B].
    """

    base: Any

    def init(self, task: Task) -> DoublingState:
        first_state = self.base.init(replace(task, episodes=1))
        first_leaves = get_named_leaves(first_state)
        values_by_path = {path: [leaf] for path, leaf in first_leaves.items()}
        phase_count = task.episodes.bit_length()
        for phase in range(1, phase_count):
            for path, leaf in get_named_leaves(self.base.init(replace(task, episodes=2**phase))).items():
                values_by_path[path].append(self._deduplicate_leaf(path, leaf, first_leaves[path], task.seeds))
        tables = tuple(_stack_phase_values(values, task.seeds) for values in values_by_path.values())
        leaves, tree_spec = flatten_tree(first_state)
        leaves = [
            leaf if table is None or len(table) == 1 else table[0].clone()
            for leaf, table in zip(leaves, tables, strict=True)
        ]
        return DoublingState(
            base_state=unflatten_tree(leaves, tree_spec),
            initial_leaves=tables,
            last_phase=task.constant(phase_count - 1),
            phase=task.zeros(),
            update_count=task.zeros(),
        )

    def policy(self, state: DoublingState) -> Any:
        return self.base.policy(state.base_state)

    def update(self, state: DoublingState, feedback: Feedback) -> DoublingState:
        updated_leaves, tree_spec = flatten_tree(self.base.update(state.base_state, feedback))
        # The offset makes the comparison independent of rounding errors in the power.
        is_phase_end = (state.update_count + 1.5 > 2.0**state.phase) & (state.phase < state.last_phase)
        phase = state.phase + is_phase_end

        def restart_leaf(updated_leaf: Any, table: Tensor | None) -> Any:
            if table is None or updated_leaf.shape[-1:] != phase.shape:  # The leaf has no seed axis.
                return updated_leaf
            initial_values = table if len(table) == 1 else table.gather(0, phase.long().expand(1, *updated_leaf.shape))
            return torch.where(is_phase_end, initial_values[0], updated_leaf)

        leaves = map(restart_leaf, updated_leaves, state.initial_leaves)
        return state._replace(
            base_state=unflatten_tree(leaves, tree_spec),
            phase=phase,
            update_count=torch.where(is_phase_end, 0.0, state.update_count + 1),
        )

    def diagnostics(self, state: DoublingState) -> dict[str, Tensor]:
        return self.base.diagnostics(state.base_state) | {"doubling_phase": state.phase}

    def get_failure_residual(self, state: DoublingState) -> Tensor | None:
        return self.base.get_failure_residual(state.base_state)

    def _deduplicate_leaf(self, path: str, leaf: Any, first_leaf: Any, seed_count: int) -> Any:
        """Return `first_leaf` if `leaf` equals it, and otherwise `leaf`, which must be able to vary between seeds."""
        is_tensor = isinstance(leaf, Tensor)
        if torch.equal(leaf, first_leaf) if is_tensor else leaf == first_leaf:
            return first_leaf
        if is_tensor and leaf.shape == first_leaf.shape and leaf.shape[-1:] in ((), (1,), (seed_count,)):
            return leaf
        raise InputError(
            f"`{path}` of the state of {get_name(self.base)} depends on `task.episodes`, so with `doubling` it must be "
            "a tensor of a fixed shape that is 0-d or has the seed as its last axis; or set doubling = false"
        )


def _stack_phase_values(values: list[Any], seed_count: int) -> Tensor | None:
    """Return one leaf's `values` as [P, ..., B], as [1, ...] if they are identical, or None if they are not tensors."""
    if not isinstance(first_value := values[0], Tensor):
        return None
    if all(value is first_value for value in values):
        return first_value[None].clone()
    return torch.stack([value.expand(*value.shape[:-1], seed_count) for value in values])
