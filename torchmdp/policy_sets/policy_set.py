"""Policy classes, which are a learner's decision set or the comparator of its regret."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchmdp.checkpoint.digest import compute_chunked_digest
from torchmdp.mdp import MDP, convert_to_probabilities
from torchmdp.mdp.dynamic_programming import (
    build_deterministic_policy,
    compute_optimal_value,
    evaluate_policy,
    find_first_optimum,
    solve_mdp,
)
from torchmdp.mdp.features import Features
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.policy_sets import construction
from torchmdp.policy_sets.construction import MergeKey as MergeKey
from torchmdp.policy_sets.generation import PolicyGenerator
from torchmdp.policy_sets.memory_estimate import PolicySetMemory, check_policy_set_memory
from torchmdp.policy_sets.occupancy import (
    LazyOccupancy,
    compute_occupancies,
    compute_weighted_occupancy,
    flatten_losses,
    is_large_set,
)
from torchmdp.policy_sets.visitation import ExactVisitation, SampledVisitation, Visitation
from torchmdp.policy_sets.weights import Weights, select_local_weights
from torchmdp.tensors import sample_index
from torchmdp.utils import memory
from torchmdp.utils.pytrees import map_tensors
from torchmdp.utils.sharding import Shard, exceeds_rank_memory

_UNSCREENED_MEMORY_FACTOR = 3
"""A learner without screening needs up to this multiple of the estimated memory."""

CorruptionScope = Literal["none", "losses", "transitions"]
"""The tensors of an episode that may differ from the uncorrupted MDP's. "transitions" includes the losses."""


class AllPolicies(NamedTuple):
    """The class of all Markov policies."""

    def compute_optimal_value(self, mdp_tensors: MDPTensors, corruption_scope: CorruptionScope) -> Tensor:
        """Return the minimum expected loss [B] of an episode."""
        return compute_optimal_value(mdp_tensors)

    def find_best_policy(self, mdp_tensors: MDPTensors) -> tuple[Tensor, Tensor]:
        """Return the minimum expected loss [B] of an episode, and a policy [H, S, A, B] that attains it."""
        solution = solve_mdp(mdp_tensors)
        return solution.value, build_deterministic_policy(solution.actions, mdp_tensors.allowed.shape[2])


class RolloutSamples(NamedTuple):
    """A set of N neural policies, with Monte Carlo estimates from their rollouts in a simulator."""

    parameters: dict[str, Tensor]
    """The parameters of the N networks, stacked along the first axis."""
    second_moments: Tensor
    """[N, H, d + 1, d + 1] E[φ φᵀ], where φ ends with a constant 1."""
    batch_occupancies: Tensor
    """[N, K, H S A] the occupancy measure, estimated from each of K independent batches of rollouts."""
    feature_tensors: dict[str, Tensor] | None = None
    """The parameters and buffers of the feature module by name. A compiled loop reads only tensors of its state."""

    def compute_values(self, mdp_tensors: MDPTensors) -> Tensor:
        """Return each batch's estimate [N, K] of the expected loss. All seeds must share `mdp_tensors`."""
        return self.batch_occupancies @ mdp_tensors.mean_loss.expand(mdp_tensors.horizon, -1, -1, -1).mean(3).flatten()


class WholeSetSummary(NamedTuple):
    """The properties of a sharded set that one rank reads without communication."""

    min_clean_value: Tensor
    """[1] the minimum of `clean_values`."""
    digest_inputs: tuple[str | Tensor, str]
    """The digests of the whole `policy_table` and `policy_indices`. Formats 1 and 2 hash the table itself."""


class PolicySet(NamedTuple):
    """N distinct policies on one MDP, with their occupancy measures and values under the uncorrupted transitions.

    The tensors have the rows of the n policies in `shard`. The methods of a sharded set are collective operations.
    """

    policy_table: Tensor
    """Actions [n, H, S] or probabilities [n, H, S, A]."""
    policy_indices: Tensor
    """[n] the index of each policy in the input of `from_policies`."""
    occupancy: Tensor | LazyOccupancy
    """[n, H, S, A] the occupancy measures. They are lazy for a large set."""
    clean_values: Tensor
    """[n, 1] the expected loss of an episode in the uncorrupted MDP."""
    shard: Shard
    samples: RolloutSamples | None = None
    """None unless the policies are networks in a simulator."""
    whole_set_summary: WholeSetSummary | None = None
    """None unless the set is sharded."""

    @staticmethod
    def from_policies(
        mdp: MDP,
        policies: Any,
        min_gap: float = 0,
        max_count: int | None = None,
        should_shard: bool | None = False,
        merge_key: MergeKey = "features",
        device: torch.device | str = "cpu",
    ) -> "PolicySet":
        """Return the set of the distinct `policies`: actions [N, H, S], probabilities [N, H, S, A] or a generator.

        Args:
            min_gap: if positive, retain only one optimal policy and those with at least this gap, in the user's units.
            max_count: the maximum number of policies that `min_gap` retains.
            should_shard: whether to shard the set over the ranks of `torch.distributed`. With None, only if it
                exceeds the memory of one rank.
            merge_key: of the policies that are equal in this quantity, only the first is retained.
            device: generates, evaluates and merges the policies of a large set. The result is always on the CPU.
        """
        if isinstance(policies, PolicyGenerator):
            input_count, is_stochastic = policies.policy_count, policies.is_stochastic
        else:
            policies = construction.read_policy_table(mdp, policies)
            input_count, is_stochastic = len(policies), policies.is_floating_point()
        max_policy_count = min(max_count or input_count, input_count)
        if should_shard is None:
            memory_estimate = PolicySetMemory.from_policy_count(mdp, max_policy_count, is_stochastic)
            required_bytes = memory_estimate.compute_rank_bytes(rank_count=1)
            should_shard = exceeds_rank_memory(_UNSCREENED_MEMORY_FACTOR * required_bytes / memory.FLOAT64_BYTES)
        input_shard = Shard.from_policy_count(input_count, should_shard)
        check_policy_set_memory(mdp, max_policy_count, is_stochastic, input_shard.rank_count)

        device = device if is_large_set(input_count) else "cpu"
        if isinstance(policies, PolicyGenerator):
            local_table = construction.read_policy_table(
                mdp, policies.generate_policies(input_shard.local_slice, device)
            )
        else:
            local_table = policies[input_shard.local_slice]
        summary = construction.summarise_policies(
            mdp, local_table.to(device), merge_key, is_large_set(max_policy_count)
        )
        is_retained = construction.mask_distinct_policies(mdp, summary.signatures, input_shard)
        if min_gap:
            is_retained = construction.filter_by_gap(
                mdp, summary, is_retained, input_shard, merge_key, min_gap, max_policy_count
            )

        shard = Shard.from_policy_count(int(input_shard.compute_sum(is_retained)), should_shard)
        row_indices = is_retained.nonzero()[:, 0]
        values, row_indices = summary.values[row_indices, None].cpu(), row_indices.cpu()
        policy_table, policy_indices, values = (
            input_shard.redistribute_rows(rows, shard)
            for rows in (local_table[row_indices], input_shard.local_slice.start + row_indices, values)
        )
        policy_set = PolicySet(
            policy_table, policy_indices, LazyOccupancy(mdp.tensors, policy_table, values, shard), values, shard
        )
        if shard.rank_count > 1:
            policy_set = policy_set._replace(whole_set_summary=policy_set._summarise_shards())
        return policy_set if is_large_set(shard.policy_count) else policy_set.store_occupancy()

    @property
    def policy_count(self) -> int:
        """N, the number of policies on all ranks."""
        return self.shard.policy_count

    @property
    def is_lazy(self) -> bool:
        """Whether the occupancy measures are recomputed when they are read."""
        return isinstance(self.occupancy, LazyOccupancy)

    def store_occupancy(self) -> "PolicySet":
        """Return the same set with its occupancy measures as a tensor."""
        if isinstance(self.occupancy, Tensor):
            return self
        clean, policy_table = self.occupancy.clean, self.policy_table
        description = f"the occupancy measures of {len(policy_table):,} policies"
        element_count = len(policy_table) * clean.allowed.numel()
        memory.check_memory_limit(element_count, description, "the number of policies", policy_table.device)
        return self._replace(
            occupancy=compute_occupancies(clean, policy_table, can_scatter=is_large_set(self.policy_count))
        )

    def select_policies(self, policy_indices: Tensor) -> "PolicySet":
        """Return the lazy, unsharded set of the policies at `policy_indices` of this lazy set."""
        assert isinstance(self.occupancy, LazyOccupancy)
        occupancy = self.occupancy.select_policies(policy_indices)
        input_indices = self.shard.select_rows(self.policy_indices, policy_indices)
        return PolicySet(occupancy.policy_table, input_indices, occupancy, occupancy.clean_values, occupancy.shard)

    def move_to_device(self, device: torch.device) -> "PolicySet":
        """Return a copy on `device`, with a separate cache of values if `is_lazy`."""
        policy_set = map_tensors(lambda tensor: tensor.to(device).contiguous(), self)
        if isinstance(self.occupancy, Tensor):
            return policy_set
        clean = map_tensors(lambda tensor: tensor.to(device), self.occupancy.clean)
        return policy_set._replace(
            occupancy=LazyOccupancy(clean, policy_set.policy_table, policy_set.clean_values, self.shard)
        )

    def build_visitation(self, features: Features) -> Visitation:
        """Return the value of `Task.policies`."""
        if self.samples is None:
            return ExactVisitation(self.policy_indices, self.shard, self.occupancy, features)
        return SampledVisitation(self.policy_indices, self.shard, self.samples.second_moments)

    def compute_values(self, mdp_tensors: MDPTensors, corruption_scope: CorruptionScope) -> Tensor:
        """Return the expected loss [n, B] of an episode of each local policy in `mdp_tensors`."""
        if corruption_scope == "transitions":
            return self._evaluate_policies(mdp_tensors)
        return self.clean_values if corruption_scope == "none" else self._compute_expected_losses(mdp_tensors)

    def compute_optimal_value(self, mdp_tensors: MDPTensors, corruption_scope: CorruptionScope) -> Tensor:
        """Return the minimum over the set of the expected loss [B] of an episode."""
        if corruption_scope == "none" and self.whole_set_summary is not None:
            return self.whole_set_summary.min_clean_value
        if corruption_scope == "losses" and isinstance(self.occupancy, LazyOccupancy):
            return self.occupancy.find_best_policy(mdp_tensors)[0]
        return self.shard.compute_min(self.compute_values(mdp_tensors, corruption_scope))

    def find_best_policy(self, mdp_tensors: MDPTensors) -> tuple[Tensor, Tensor]:
        """Return the minimum expected loss [B] over the set, and the first policy [H, S, A, B] that attains it.

        `mdp_tensors` must have the uncorrupted transitions.
        """
        if isinstance(self.occupancy, LazyOccupancy):
            min_value, best_index = self.occupancy.find_best_policy(mdp_tensors)
        else:
            values = self._compute_expected_losses(mdp_tensors)
            min_value, best_index = self.shard.compute_min(values), self.shard.find_minimum(values, find_first_optimum)
        best_policy = self.shard.select_rows(self.policy_table, best_index)
        return min_value, convert_to_probabilities(best_policy, mdp_tensors.allowed.shape[2])

    def compute_mixture_value(self, weights: Weights, local_values: Tensor) -> Tensor:
        """Return the mean [B] of `local_values` [n, B or 1] over all policies, under `weights`."""
        return self.shard.reduce_sum(select_local_weights(weights, self.shard).compute_local_sum(local_values))

    def compute_mixture_occupancy(self, clean: MDPTensors, weights: Weights) -> Tensor:
        """Return the occupancy measure [H, S, A, B] of the mixture with `weights`, in the uncorrupted MDP `clean`."""
        occupancy, local_weights = self.occupancy, select_local_weights(weights, self.shard)
        dense_weights = local_weights.convert_to_dense()
        if isinstance(occupancy, LazyOccupancy):
            local_sum = compute_weighted_occupancy(clean, self.policy_table, dense_weights, local_weights.dtype)
        else:
            local_sum = (occupancy.flatten(1).T @ dense_weights).unflatten(0, occupancy.shape[1:])
        return self.shard.reduce_sum(local_sum)

    def sample_actions(self, policy_indices: Tensor, step: Tensor, state: Tensor, uniform_samples: Tensor) -> Tensor:
        """Return the actions of the `policy_indices` at `step` and `state`, at the quantiles `uniform_samples`."""
        table_entries = self.shard.compute_rows(
            lambda row_indices: self.policy_table[row_indices, step.expand(state.shape), state], policy_indices
        )
        return (
            table_entries.long()
            if self.policy_table.dim() == 3
            else sample_index(table_entries.movedim(-1, 0), uniform_samples)
        )

    def _summarise_shards(self) -> WholeSetSummary:
        table_digest, index_digest = (
            compute_chunked_digest(self.shard.iterate_chunks(table), self.policy_count)
            for table in (self.policy_table, self.policy_indices)
        )
        return WholeSetSummary(self.shard.compute_min(self.clean_values), (table_digest, index_digest))

    def _compute_expected_losses(self, mdp_tensors: MDPTensors) -> Tensor:
        """Return the values [n, B] for the losses of `mdp_tensors` and the uncorrupted transitions."""
        if isinstance(self.occupancy, LazyOccupancy):
            return self.occupancy.compute_values(mdp_tensors)
        return self.occupancy.flatten(1) @ flatten_losses(mdp_tensors)

    def _evaluate_policies(self, mdp_tensors: MDPTensors) -> Tensor:
        """Return the values [n, B] for the losses and transitions of `mdp_tensors`, by dynamic programming."""
        tensors_with_policy_axis = mdp_tensors._replace(
            probability=mdp_tensors.probability[..., None, :],
            loss=mdp_tensors.loss[..., None, :],
            initial=mdp_tensors.initial[:, None],
        )
        local_policies = convert_to_probabilities(self.policy_table, mdp_tensors.allowed.shape[2])
        return evaluate_policy(tensors_with_policy_axis, local_policies[..., None])


PolicyClass = AllPolicies | PolicySet
