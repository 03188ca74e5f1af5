"""Estimates the memory of a policy set before it is sampled, and the number of ranks that it requires."""

import math
from typing import NamedTuple

import torch
from torch import distributed as dist

from torchmdp.mdp import MDP
from torchmdp.policy_sets.occupancy import is_large_set
from torchmdp.policy_sets.screening import count_working_set_policies
from torchmdp.utils import memory

_VECTOR_BYTES = 64
"""The bytes per policy for its index, value and design weight, and the temporaries of merging and screening."""
_ROW_OVERHEAD_FACTOR = 1.1
"""The memory of the rows and of the masses of a pass, as a multiple of that of the rows."""


class PolicySetMemory(NamedTuple):
    replicated_bytes: float
    """The bytes of the working sets, which every rank needs."""
    sharded_bytes: float
    """The bytes that are sharded over the ranks."""

    @staticmethod
    def from_policy_count(mdp: MDP, policy_count: int, is_stochastic: bool) -> "PolicySetMemory":
        """Estimate the memory for the linear learner that needs the least. The job planner checks each learner."""
        pair_count = mdp.tensors.allowed.numel()
        table_bytes = memory.FLOAT64_BYTES * pair_count if is_stochastic else mdp.horizon * mdp.states
        row_bytes = memory.FLOAT64_BYTES * pair_count
        working_policy_count = 0
        if is_large_set(policy_count):
            row_bytes = torch.float32.itemsize * min(pair_count, mdp.horizon * math.comb(mdp.features.dimension + 1, 2))
            working_policy_count = count_working_set_policies(policy_count)
        policy_bytes = table_bytes + _VECTOR_BYTES + _ROW_OVERHEAD_FACTOR * row_bytes
        return PolicySetMemory(working_policy_count * policy_bytes, policy_count * policy_bytes)

    def compute_rank_bytes(self, rank_count: int) -> float:
        return self.replicated_bytes + self.sharded_bytes / rank_count


def check_policy_set_memory(
    mdp: MDP, policy_count: int, is_stochastic: bool = False, rank_count: int | None = None
) -> None:
    """Raise an InputError if the set exceeds the memory of `rank_count` ranks, by default the world size."""
    rank_count = rank_count or (dist.get_world_size() if dist.is_initialized() else 1)
    memory_estimate = PolicySetMemory.from_policy_count(mdp, policy_count, is_stochastic)
    rank_bytes = memory_estimate.compute_rank_bytes(rank_count)
    available_bytes = memory.get_memory_capacity() - memory_estimate.replicated_bytes
    reduction_hint = "the number of policies or the horizon"
    if available_bytes > 0:
        min_rank_count = math.ceil(memory_estimate.sharded_bytes / available_bytes)
        reduction_hint += (
            f", or use torchrun to split the set over {min_rank_count:,} ranks, each with that memory capacity"
        )
    memory.check_memory_limit(rank_bytes / memory.FLOAT64_BYTES, f"a set of {policy_count:,} policies", reduction_hint)
