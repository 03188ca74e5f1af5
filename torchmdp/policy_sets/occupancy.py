"""The occupancy measures of a policy set: stored for a small set, and computed chunk by chunk for a large one."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmdp.loops import scan
from torchmdp.mdp import convert_to_probabilities
from torchmdp.mdp.dynamic_programming import (
    compute_next_distribution,
    compute_occupancy,
    compute_optimal_value,
    find_first_optimum,
)
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.tensors import TIE_TOLERANCE, at, indices
from torchmdp.utils import memory
from torchmdp.utils.sharding import Shard

MAX_SMALL_SET_SIZE = 2**14
"""A set with more policies is large: it stores no occupancy measures, and learners screen it."""

_CPU_CHUNK_ELEMENT_COUNT = 2**18
_CPU_STEP_ELEMENT_COUNT = 2**17
_GPU_CHUNK_ELEMENT_COUNT = 2**24
_MIN_CHUNK_POLICY_COUNT = 64
_MAX_CANDIDATE_PASS_COUNT = 4
"""Once searches have evaluated this multiple of the set, all policies are evaluated, which tightens later bounds."""
_MAX_RECENT_OPTIMUM_COUNT = 512


def is_large_set(policy_count: int) -> bool:
    return policy_count > MAX_SMALL_SET_SIZE


def split_policy_table(policy_table: Tensor, elements_per_policy: int) -> tuple[Tensor, ...]:
    """Split the policies of `policy_table` into chunks whose temporaries fit the device's cache or memory."""
    element_count = _CPU_CHUNK_ELEMENT_COUNT if policy_table.is_cpu else _GPU_CHUNK_ELEMENT_COUNT
    return policy_table.split(max(_MIN_CHUNK_POLICY_COUNT, element_count // elements_per_policy))


def iterate_occupancy_chunks(clean: MDPTensors, policy_table: Tensor, can_scatter: bool = True) -> Iterator[Tensor]:
    """Yield the occupancy measures [n, H, S, A] of consecutive chunks of the policies in `policy_table`.

    `can_scatter` permits a faster method, which rounds differently. It is false for a small set, whose stored runs
    must continue with identical results.
    """
    if can_scatter and clean.is_dense and not policy_table.is_floating_point():
        yield from (
            _scatter_occupancies(clean, chunk) for chunk in split_policy_table(policy_table, clean.allowed.numel())
        )
        return
    step_tensor = clean.allowed[0] if clean.is_dense else clean.successor[0]
    for chunk in split_policy_table(policy_table, step_tensor.numel()):
        probabilities = convert_to_probabilities(chunk, clean.allowed.shape[2]).contiguous()
        yield compute_occupancy(clean, probabilities).movedim(-1, 0)


def _scatter_occupancies(clean: MDPTensors, actions: Tensor) -> Tensor:
    """Return the occupancy measures [n, H, S, A] of `actions` [n, H, S], for dense transitions without a seed axis."""
    occupancies = clean.initial.new_zeros(len(actions), *clean.allowed.shape)
    transition_matrices = clean.probability.squeeze(4).flatten(1, 2).expand(clean.horizon, -1, -1)
    state_distributions = clean.initial.T.expand(len(actions), -1)
    for step in range(clean.horizon):
        if step > 0:
            state_distributions = occupancies[:, step - 1].flatten(1) @ transition_matrices[step - 1]
        occupancies[:, step].scatter_(2, actions[:, step, :, None].long(), state_distributions[..., None])
    return occupancies


def compute_occupancies(clean: MDPTensors, policy_table: Tensor, can_scatter: bool = True) -> Tensor:
    """Return the occupancy measures [n, H, S, A] of the n policies in `policy_table`."""
    return memory.concatenate_chunks(iterate_occupancy_chunks(clean, policy_table, can_scatter), len(policy_table))


def compute_expected_losses(
    clean: MDPTensors, policy_table: Tensor, losses: Tensor, can_scatter: bool = True
) -> Tensor:
    """Return the values [n, k] of the n policies in `policy_table`, for the k flattened `losses` [H S A, k]."""
    value_chunks = (chunk.flatten(1) @ losses for chunk in iterate_occupancy_chunks(clean, policy_table, can_scatter))
    return memory.concatenate_chunks(value_chunks, len(policy_table))


def compute_weighted_occupancy(clean: MDPTensors, policy_table: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the sum [H, S, A, B] of the occupancy measures of `policy_table`, weighted by `weights` [n, B].

    It can be compiled. Each chunk is computed in `dtype`, and the sum over the chunks in float64.
    """
    policy_count, pair_shape = len(policy_table), clean.allowed.shape
    element_count = _CPU_STEP_ELEMENT_COUNT if policy_table.is_cpu else _GPU_CHUNK_ELEMENT_COUNT
    chunk_count = math.ceil(policy_count / max(_MIN_CHUNK_POLICY_COUNT, element_count // clean.probability[0].numel()))
    chunk_size = math.ceil(policy_count / (chunk_count * _MIN_CHUNK_POLICY_COUNT)) * _MIN_CHUNK_POLICY_COUNT
    padded_weights = pad(weights.T.to(dtype), (0, chunk_count * chunk_size - policy_count))
    chunk_weights = padded_weights.unflatten(1, (chunk_count, chunk_size)).transpose(0, 1)
    clean = clean._replace(probability=clean.probability.to(dtype), initial=clean.initial.to(dtype))

    def add_chunk(weighted_sum: Tensor, chunk_index: Tensor) -> tuple[Tensor, None]:
        row_indices = (chunk_index * chunk_size + indices(chunk_size, chunk_index)).clamp(max=policy_count - 1)
        # Floating-point actions have the vector width of the probabilities.
        policies = policy_table[row_indices].movedim(0, -1).to(dtype).contiguous()

        def propagate_distributions(distributions: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
            probabilities = at(policies, step)
            if probabilities.dim() == 2:
                is_selected = probabilities[:, None] == indices(pair_shape[2], step, 1).to(dtype)
                occupancies = torch.where(is_selected, distributions[:, None], 0.0)
            else:
                occupancies = probabilities * distributions[:, None]
            step_sum = at(chunk_weights, chunk_index) @ occupancies.flatten(0, 1).T
            return compute_next_distribution(clean, step, occupancies), step_sum

        _, chunk_sum = scan(propagate_distributions, clean.initial.expand(-1, chunk_size), clean.horizon)
        return weighted_sum + chunk_sum, None

    initial_sum = weights.new_zeros(clean.horizon, weights.shape[1], pair_shape[1:].numel())
    return scan(add_chunk, initial_sum, chunk_count)[0].mT.unflatten(1, pair_shape[1:])


def flatten_losses(mdp_tensors: MDPTensors) -> Tensor:
    """Return the mean losses as [H S A, B], whose product with a flattened occupancy measure is its value."""
    return mdp_tensors.mean_loss.expand(mdp_tensors.horizon, -1, -1, -1).flatten(0, 2)


class LazyOccupancy:
    """The occupancy measures of the n policies in `policy_table`, which are recomputed whenever they are read.

    `clean_values` [n, 1] are their values in `clean`. The methods run only eagerly. Their caches affect no result.
    """

    def __init__(self, clean: MDPTensors, policy_table: Tensor, clean_values: Tensor, shard: Shard) -> None:
        self.clean, self.policy_table, self.clean_values, self.shard = clean, policy_table, clean_values, shard
        self._cached_losses, self._cached_values = flatten_losses(clean), clean_values
        self._recent_optima = clean_values.argmin(0)
        self._candidate_count = 0

    def __repr__(self) -> str:
        return type(self).__name__  # part of the key of compiled programs, which never read this object

    def __getitem__(self, local_indices: slice) -> Tensor:
        return compute_occupancies(self.clean, self.policy_table[local_indices])

    def select_policies(self, policy_indices: Tensor) -> "LazyOccupancy":
        """Return the unsharded occupancy measures of `policy_indices` of all N policies."""
        policy_table, clean_values = (
            self.shard.select_rows(table, policy_indices) for table in (self.policy_table, self.clean_values)
        )
        return LazyOccupancy(self.clean, policy_table, clean_values, Shard(len(policy_table)))

    def compute_values(self, mdp_tensors: MDPTensors) -> Tensor:
        """Return the expected losses [n, B] for the losses of `mdp_tensors` and the uncorrupted transitions."""
        losses = flatten_losses(mdp_tensors)
        if not torch.equal(losses, self._cached_losses):
            self._cached_values = compute_expected_losses(self.clean, self.policy_table, losses)
            self._cached_losses, self._candidate_count = losses, 0
        return self._cached_values

    def find_best_policy(self, mdp_tensors: MDPTensors) -> tuple[Tensor, Tensor]:
        """Return the minimum expected loss [B] over all shards, and the index [B] of the first policy that has it."""
        losses = flatten_losses(mdp_tensors)
        candidate_indices = self._find_candidates(losses)
        self._candidate_count += len(candidate_indices)
        policy_count = len(self.policy_table)
        if (
            2 * len(candidate_indices) > policy_count
            or self._candidate_count > _MAX_CANDIDATE_PASS_COUNT * policy_count
        ):
            local_best_index = find_first_optimum(self.compute_values(mdp_tensors), 0)
        else:
            local_best_index = candidate_indices[find_first_optimum(self._evaluate_rows(candidate_indices, losses), 0)]
        self._recent_optima = torch.cat([self._recent_optima, local_best_index.unique()])[-_MAX_RECENT_OPTIMUM_COUNT:]
        # Each rank's best policy is evaluated again, so that the rounding does not depend on the caches.
        values = self.shard.gather_stacked_tensors(self._evaluate_rows(local_best_index, losses).diagonal())
        best_indices = self.shard.gather_stacked_tensors(self.shard.local_slice.start + local_best_index)
        return values.amin(0), best_indices.gather(0, find_first_optimum(values, 0)[None])[0]

    def _evaluate_rows(self, local_indices: Tensor, losses: Tensor) -> Tensor:
        return compute_expected_losses(self.clean, self.policy_table[local_indices], losses)

    def _find_candidates(self, losses: Tensor) -> Tensor:
        """Return the local indices of all policies that may be optimal for `losses`.

        A policy's value is at least its uncorrupted or cached value, plus the optimal value of the loss change.
        """
        upper_bound = self._evaluate_rows(self._recent_optima, losses).amin(0)

        def compute_max_value(reference_losses: Tensor) -> Tensor:
            loss_change = (losses - reference_losses).unflatten(0, self.clean.allowed.shape)
            return upper_bound - compute_optimal_value(self.clean.replace_loss(loss_change)) + TIE_TOLERANCE

        max_clean_value = compute_max_value(flatten_losses(self.clean))
        row_indices = (self.clean_values[:, 0] <= max_clean_value.max()).nonzero()[:, 0]
        if self._cached_losses.shape[1] not in (1, losses.shape[1]):
            return row_indices
        is_candidate = self._cached_values[row_indices] <= compute_max_value(self._cached_losses)
        return row_indices[(is_candidate & (self.clean_values[row_indices] <= max_clean_value)).any(1)]


def iterate_local_chunks(occupancy: Tensor | LazyOccupancy) -> Iterator[Tensor]:
    """Yield consecutive chunks [n, H, S, A] of `occupancy`. A stored tensor is a single chunk."""
    if isinstance(occupancy, Tensor):
        yield occupancy
    else:
        yield from iterate_occupancy_chunks(occupancy.clean, occupancy.policy_table)
