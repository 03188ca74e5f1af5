"""Converts the state of a `BatchRunner` to and from dicts and lists of tensors."""

from collections.abc import Callable
from typing import Any

import torch

from torchmdp.checkpoint.migrations import FORMAT_VERSION, migrate_runner_state
from torchmdp.checkpoint.state_dict import check_keys, check_non_tensors, digest_non_tensors, restore_tensors
from torchmdp.engine.episode_loop import EpisodeLoop
from torchmdp.engine.loop_state import LoopState
from torchmdp.learner import PolicySetLearner
from torchmdp.regret.corruptions import CorruptionHistory
from torchmdp.utils.pytrees import get_named_tensors

_UNSAVED_FIELDS = (
    "clean",
    "comparator",
    "policies",
    "stream",
    "stop_episode",
    "pause_episode",
    "corruption_log",
    "working_set",
    "move_cache",
)
"""The fields of `LoopState` that are rebuilt from the experiment, or for each chunk."""


def get_tensor_versions(state: LoopState) -> dict[str, tuple[int, int]]:
    """Return each tensor's identity and its count of in-place operations. They change if the tensor changes."""
    return {
        tensor_path: (id(tensor), 0 if tensor.is_inference() else tensor._version)
        for tensor_path, tensor in get_named_tensors(state).items()
    }


def build_state_dict(
    loop: EpisodeLoop,
    state: LoopState,
    initial_versions: dict[str, tuple[int, int]],
    corruption_history: CorruptionHistory,
) -> dict[str, Any]:
    """Return the changed tensors of `state`, the list of all keys, and the logged moves.

    `initial_versions` is `get_tensor_versions` of the initial state, which must still exist. For a split set, only the
    result on rank 0 is complete.
    """
    saved_state = _select_saved_fields(state)
    named_tensors = get_named_tensors(saved_state)
    is_saved_by_key = {
        tensor_path: version != initial_versions.get(tensor_path) or _may_be_mutable(loop, state, tensor_path)
        for tensor_path, version in get_tensor_versions(saved_state).items()
    }
    saved_tensors = {key: tensor for key, tensor in named_tensors.items() if is_saved_by_key[key]}
    for key in _list_sharded_keys(loop, state):
        if key in saved_tensors and state.policies is not None:
            saved_tensors[key] = state.policies.shard.gather_rows_on_rank_zero(saved_tensors[key])
    move_columns, episode_counts = corruption_history.export_moves()
    return {
        "format_version": FORMAT_VERSION,
        "keys": is_saved_by_key,
        "loop_state": {tensor_path: tensor.cpu() for tensor_path, tensor in saved_tensors.items()},
        "non_tensors": digest_non_tensors(saved_state),
        "corruptions": move_columns,
        "corruption_episode_counts": episode_counts,
    }


def migrate_state_dict(state_dict: dict[str, Any], loop: EpisodeLoop, initial_state: LoopState) -> dict[str, Any]:
    """Return `state_dict` in the current format, with only this rank's rows of a split policy set."""
    initial_tensors = get_named_tensors(_select_saved_fields(initial_state))
    state_dict = migrate_runner_state(state_dict, initial_tensors)
    if not (sharded_keys := _list_sharded_keys(loop, initial_state)):
        return state_dict
    assert initial_state.policies is not None
    local_slice = initial_state.policies.shard.local_slice
    local_tensors = {
        key: tensor[local_slice].clone() for key, tensor in state_dict["loop_state"].items() if key in sharded_keys
    }
    return state_dict | {"loop_state": state_dict["loop_state"] | local_tensors}


def restore_loop_state(
    state_dict: dict[str, Any], initial_state: LoopState, infer_keys: Callable[[], list[str]]
) -> LoopState:
    """Return `initial_state` with the tensors of a migrated `state_dict`.

    `infer_keys` returns the required keys for formats 1 and 2, which store no key list.
    """
    if state_dict["keys"] is None:
        required_keys = infer_keys()
    else:
        saved_state = _select_saved_fields(initial_state)
        expected_keys = get_named_tensors(saved_state).keys()
        check_non_tensors(saved_state, state_dict["non_tensors"], state_dict["format_version"])
        check_keys(state_dict["keys"], expected_keys, expected_keys)
        required_keys = [tensor_path for tensor_path, is_saved in state_dict["keys"].items() if is_saved]
    return restore_tensors(initial_state, state_dict["loop_state"], required_keys)


def restore_moves(state_dict: dict[str, Any], corruption_history: CorruptionHistory) -> None:
    """Add the moves of a migrated `state_dict` to `corruption_history`."""
    if state_dict["corruptions"]:
        corruption_history.add_moves(state_dict["corruptions"], torch.tensor(state_dict["corruption_episode_counts"]))


def list_changed_keys(loop: EpisodeLoop, example_state: LoopState, initial_state: LoopState) -> list[str]:
    """Return the keys of the tensors that one iteration from `example_state` replaces or mutates."""
    initial_tensors, input_tensors = get_named_tensors(initial_state), get_named_tensors(example_state)
    output_tensors = get_named_tensors(_select_saved_fields(loop.run_iteration(example_state)))
    return [
        tensor_path
        for tensor_path, tensor in output_tensors.items()
        if tensor is not input_tensors.get(tensor_path) or not torch.equal(tensor, initial_tensors[tensor_path])
    ]


def _may_be_mutable(loop: EpisodeLoop, state: LoopState, tensor_path: str) -> bool:
    """Return whether user code may initialise a tensor differently in a new run, or mutate it undetected."""
    if tensor_path.startswith(".adversary"):
        return loop.adversary is not None and not loop.adversary.is_built_in
    # The initial tensors of a split set can differ between the ranks, which all load the state of rank 0.
    return tensor_path.startswith(".learner") and not loop.learner.is_built_in and not _has_sharded_set(state)


def _has_sharded_set(state: LoopState) -> bool:
    return state.policies is not None and state.policies.shard.rank_count > 1


def _list_sharded_keys(loop: EpisodeLoop, state: LoopState) -> list[str]:
    """Return the keys of the tensors of which this rank has only some rows."""
    if not _has_sharded_set(state):
        return []
    assert isinstance(loop.learner, PolicySetLearner)
    tensor_ids = set(map(id, loop.learner.list_sharded_tensors(state.learner)))
    return [key for key, tensor in get_named_tensors(_select_saved_fields(state)).items() if id(tensor) in tensor_ids]


def _select_saved_fields(state: LoopState) -> LoopState:
    cleared_fields: dict[str, Any] = dict.fromkeys(_UNSAVED_FIELDS)
    return state._replace(**cleared_fields)
