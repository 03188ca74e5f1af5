"""Validates saved tensors against the state that they are loaded into."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from torchmdp.checkpoint.migrations import FORMAT_VERSION, migrate_keys
from torchmdp.checkpoint.source import compute_source_digest
from torchmdp.errors import InputError
from torchmdp.utils.pytrees import (
    get_named_leaves,
    get_named_tensors,
    map_named_leaves,
)

_SHARD_PATH = ".shard."
"""A policy set's `Shard` differs between ranks, which all load the state that rank 0 saved."""


def check_format_version(version: int, source_name: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"{source_name} has format version {version}, from a newer torchmdp; upgrade to open it")


def check_keys(saved_keys: Collection[str], required_keys: Collection[str], allowed_keys: Collection[str]) -> None:
    if missing_keys := [key for key in required_keys if key not in saved_keys]:
        raise InputError(f"checkpoint key {missing_keys[0]!r} is missing")
    if unknown_keys := [key for key in saved_keys if key not in allowed_keys]:
        raise InputError(f"checkpoint key {unknown_keys[0]!r} is unknown; it was saved with other settings or code")


def restore_tensors[Tree](tree: Tree, saved_tensors: Mapping[str, Tensor], required_keys: Collection[str]) -> Tree:
    """Return `tree` with its tensors replaced by `saved_tensors`, after checking their keys, dtypes and shapes."""
    initial_tensors = get_named_tensors(tree)
    check_keys(saved_tensors, required_keys, initial_tensors)
    for key, tensor in saved_tensors.items():
        actual_type, expected_type = _format_tensor_type(tensor), _format_tensor_type(initial_tensors[key])
        if actual_type != expected_type:
            raise InputError(f"checkpoint key {key!r} is {actual_type}; expected {expected_type}")
    device_tensors = {key: tensor.to(initial_tensors[key].device) for key, tensor in saved_tensors.items()}
    return map_named_leaves(device_tensors.get, tree)


def digest_non_tensors(tree: Any) -> dict[str, str]:
    """Return a digest of each leaf that cannot be saved. None and torchmdp objects are constants, and are skipped."""
    return {
        path: compute_source_digest([leaf])
        for path, leaf in get_named_leaves(tree).items()
        if not (leaf is None or isinstance(leaf, Tensor) or type(leaf).__module__.startswith("torchmdp."))
    }


def check_non_tensors(tree: Any, saved_digests: dict[str, str], version: int) -> None:
    """Raise InputError if the non-tensor leaves of `tree` do not match `saved_digests`, of format `version`."""
    digests = digest_non_tensors(tree)
    saved_digests = migrate_keys(saved_digests, digests, version)
    for key in (*digests, *saved_digests):
        if digests.get(key) != saved_digests.get(key) and _SHARD_PATH not in key:
            raise InputError(f"the state's {key!r} has changed, and only tensors are saved; store it as a tensor")


def _format_tensor_type(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
