"""The steps of `PolicySet.from_policies`: validation, merging equivalent policies, and filtering by gap."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmdp.errors import InputError
from torchmdp.mdp import MDP, convert_to_probabilities
from torchmdp.mdp.features import OneHot
from torchmdp.policy_sets.enumeration import has_partial_action_mask
from torchmdp.policy_sets.occupancy import compute_expected_losses, flatten_losses, split_policy_table
from torchmdp.tensors import indices
from torchmdp.utils import memory
from torchmdp.utils.pytrees import map_tensors
from torchmdp.utils.sharding import Shard

_VALIDATION_CHUNK_ELEMENT_COUNT = 2**18
_ACTION_DTYPES = (torch.int8, torch.int32, torch.int64)
_PROJECTION_COUNT = 2
_TOLERANCE_PER_STEP = 1e-12
"""The tolerance for the equality of two values or signatures, divided by the horizon."""
_SIGNATURE_INTERVAL = 1e-4
"""The width of the intervals that are distributed over the ranks. It is far above the rounding error of a signature."""

MergeKey = Literal["features", "occupancy", "actions"]
"""The quantity that two policies must share to be merged. Equal visitation features and values suffice for the
uncorrupted MDP, equal occupancy measures for any losses, and equal action probabilities for any transitions."""


class PolicySummary(NamedTuple):
    """The quantities by which n policies are merged and filtered."""

    values: Tensor
    """[n] the expected loss of an episode in the uncorrupted MDP."""
    signatures: Tensor
    """[n, 2] random projections of the merge key."""


def read_policy_table(mdp: MDP, policies: Any) -> Tensor:
    """Return `mdp.read_policies(policies)`. An array of actions is validated in chunks, to avoid a float64 copy."""
    chunk_size = max(1, _VALIDATION_CHUNK_ELEMENT_COUNT // (mdp.horizon * mdp.states))
    if not isinstance(policies, Tensor | np.ndarray) or policies.ndim != 3 or len(policies) <= chunk_size:
        return mdp.read_policies(policies)
    if isinstance(policies, Tensor) and _has_only_valid_actions(mdp, policies):
        return mdp.compact_policies(policies)

    def read_chunk(start_index: int) -> Tensor:
        try:
            return mdp.read_policies(policies[start_index : start_index + chunk_size])
        except InputError as error:
            raise InputError(f"in the slice [{start_index}:{start_index + chunk_size}], {error}") from error

    return memory.concatenate_chunks(map(read_chunk, range(0, len(policies), chunk_size)), len(policies))


def summarise_policies(mdp: MDP, policy_table: Tensor, merge_key: MergeKey, can_scatter: bool) -> PolicySummary:
    """Return the values and signatures of `policy_table`, on its device."""
    features = mdp.features if merge_key == "features" else OneHot(mdp.states, mdp.actions)
    random_losses = features.sample_linear_functions(np.random.default_rng(0), mdp.horizon, _PROJECTION_COUNT)
    loss_columns = torch.cat([flatten_losses(mdp.tensors), (random_losses + mdp.tensors.mean_loss).flatten(0, 2)], 1)
    clean, loss_columns = map_tensors(lambda tensor: tensor.to(policy_table.device), (mdp.tensors, loss_columns))
    expected_losses = compute_expected_losses(clean, policy_table, loss_columns, can_scatter)
    if merge_key == "actions":
        return PolicySummary(expected_losses[:, 0], _project_actions(mdp, policy_table, loss_columns[:, 1:]))
    return PolicySummary(expected_losses[:, 0], expected_losses[:, 1:])


def mask_distinct_policies(mdp: MDP, local_signatures: Tensor, shard: Shard) -> Tensor:
    """Return the local mask [n] of the first policy in each group of policies with equal signatures."""
    is_first = _mask_first_rows(mdp, local_signatures)
    if shard.rank_count == 1:
        return is_first
    # Each interval of signatures is assigned to a rank, which receives its candidates in ascending order of index.
    row_indices = is_first.nonzero()[:, 0]
    interval_indices = (local_signatures[row_indices, 0] / _SIGNATURE_INTERVAL).floor().long()
    target_ranks, sort_indices = (interval_indices % shard.rank_count).sort(stable=True)
    row_indices, send_counts = row_indices[sort_indices], target_ranks.bincount(minlength=shard.rank_count).tolist()
    signatures, receive_counts = shard.exchange_rows(local_signatures[row_indices], send_counts)
    is_first[row_indices] = shard.exchange_rows(_mask_first_rows(mdp, signatures), receive_counts)[0]
    return is_first


def filter_by_gap(
    mdp: MDP,
    local_summary: PolicySummary,
    is_distinct: Tensor,
    shard: Shard,
    merge_key: MergeKey,
    min_gap: float,
    max_count: int,
) -> Tensor:
    """Return the local mask [n] of one optimal policy and of the policies whose gap is at least `min_gap`.

    `min_gap` is in the user's units. At most `max_count` policies are selected from the mask `is_distinct`, in this
    order of priority: the optimal policy, the policy with the smallest sufficient gap, and the others by index.
    """

    def mask_minimum(local_values: Tensor, is_candidate: Tensor) -> Tensor:
        return shard.mask_policy(shard.find_minimum(local_values.where(is_candidate, torch.inf), torch.argmin))

    values = local_summary.values
    min_value = shard.compute_min(values.where(is_distinct, torch.inf))
    if merge_key == "features":
        is_optimal = mask_minimum(values, is_distinct)
    else:
        # Policies with equal values can differ under corruption, so the tie-break must not depend on their order.
        is_tied = is_distinct & (values <= min_value + _TOLERANCE_PER_STEP * mdp.horizon)
        is_optimal = mask_minimum(local_summary.signatures[:, 0], is_tied)
    gaps = values - min_value
    is_eligible = is_distinct & (gaps >= min_gap / mdp.units.scale)
    if not shard.compute_sum(is_eligible):
        max_gap = shard.compute_max(gaps).item() * mdp.units.scale
        raise InputError(f"min_gap is {min_gap:g}, but the largest gap in the set is {max_gap:.7g}; reduce min_gap")
    has_smallest_gap = mask_minimum(gaps, is_eligible)
    is_remaining = is_eligible & ~has_smallest_gap
    selected_counts = 2 + shard.count_preceding_rows(int(is_remaining.sum())) + is_remaining.cumsum(0)
    return is_optimal | (has_smallest_gap & (max_count > 1)) | (is_remaining & (selected_counts <= max_count))


def _mask_first_rows(mdp: MDP, signatures: Tensor) -> Tensor:
    """Return the mask of the first row in each group of equal rows of `signatures` [n, 2]."""
    tolerance = _TOLERANCE_PER_STEP * mdp.horizon
    is_first = signatures.new_ones(len(signatures), dtype=torch.bool)
    row_indices = indices(len(is_first), is_first)
    group_ids = torch.zeros_like(row_indices)
    for signature_column in signatures.T:
        if not len(row_indices):
            return is_first
        sort_indices = signature_column[row_indices].argsort()
        sort_indices = sort_indices[group_ids[sort_indices].argsort(stable=True)]
        row_indices = row_indices[sort_indices]
        is_boundary = (group_ids[sort_indices].diff() > 0) | (signature_column[row_indices].diff() > tolerance)
        is_group_start = pad(is_boundary, (1, 1), value=True)
        # A group of size 1 is a distinct policy, which is excluded from the next sort.
        is_in_larger_group = ~(is_group_start[:-1] & is_group_start[1:])
        group_ids = is_group_start[:-1].cumsum(0)[is_in_larger_group]
        row_indices = row_indices[is_in_larger_group]
    first_indices = group_ids.new_full((len(is_first) + 1,), len(is_first))
    first_indices.scatter_reduce_(0, group_ids, row_indices, "amin")
    is_first[row_indices] = row_indices == first_indices[group_ids]
    return is_first


def _has_only_valid_actions(mdp: MDP, policies: Tensor) -> bool:
    """Return whether a range check suffices to validate the actions `policies` [N, H, S], and passes."""
    has_valid_layout = policies.is_cpu and policies.shape[1:] == (mdp.horizon, mdp.states)
    if not has_valid_layout or policies.dtype not in _ACTION_DTYPES or has_partial_action_mask(mdp.tensors.allowed):
        return False
    return int(policies.min()) >= 0 and int(policies.max()) < mdp.actions


def _project_actions(mdp: MDP, policy_table: Tensor, projection: Tensor) -> Tensor:
    """Return the products [N, k] of the allowed actions' probabilities with the matrix `projection` [H S A, k]."""
    projection = projection * mdp.tensors.allowed.reshape(-1, 1).to(projection.device)
    chunks = split_policy_table(policy_table, len(projection))
    return torch.cat([convert_to_probabilities(chunk, mdp.actions).flatten(0, 2).T @ projection for chunk in chunks])
