"""Sharding of a policy set across the ranks of `torch.distributed`.

Each rank stores the rows of a contiguous range of n policies. A tensor whose name starts with `local_` has those n
rows on its first axis. Policy indices refer to the whole set of N policies.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from torchmdp.tensors import find_first_minimum, indices
from torchmdp.utils import memory

_GATHER_CHUNK_BYTES = 2**24


class Shard(NamedTuple):
    """The range of policies that one rank stores, and the collective operations over all ranks.

    Every rank must call a collective operation with the same arguments, except the local ones. With one rank, the
    operations do not communicate, and can be compiled.
    """

    policy_count: int
    """N, the number of policies over all ranks."""
    rank: int = 0
    rank_count: int = 1

    @staticmethod
    def from_policy_count(policy_count: int, should_shard: bool) -> "Shard":
        """Create this rank's shard. It covers all policies without a process group, or if ranks outnumber policies."""
        is_sharded = should_shard and dist.is_initialized() and policy_count >= dist.get_world_size()
        return Shard(policy_count, dist.get_rank(), dist.get_world_size()) if is_sharded else Shard(policy_count)

    @property
    def local_slice(self) -> slice:
        return slice(self._get_start_index(self.rank), self._get_start_index(self.rank + 1))

    @property
    def local_policy_count(self) -> int:
        return self._get_row_count(self.rank)

    def mask_policy(self, policy_index: Tensor) -> Tensor:
        """Return the local mask [n, ...] that is true at `policy_index` [...]."""
        row_indices = indices(self.local_policy_count, policy_index, policy_index.dim())
        return row_indices == policy_index - self.local_slice.start

    def list_local_rows(self, policy_indices: Tensor) -> Tensor:
        """Return the indices into the shard of those of `policy_indices` that it contains."""
        row_indices, is_local = self._convert_to_row_indices(policy_indices)
        return row_indices[is_local]

    def reduce_sum(self, rank_tensor: Tensor) -> Tensor:
        """Return the sum of `rank_tensor` over all ranks."""
        if self.rank_count == 1:
            return rank_tensor
        global_sum = rank_tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(global_sum)
        return global_sum

    def compute_sum(self, local_values: Tensor) -> Tensor:
        """Return the sum [...] of `local_values` [n, ...] over all policies."""
        return self.reduce_sum(local_values.sum(0))

    def compute_min(self, local_values: Tensor) -> Tensor:
        """Return the minimum [...] of `local_values` [n, ...] over all policies."""
        rank_min = local_values.amin(0)
        return rank_min if self.rank_count == 1 else self.gather_stacked_tensors(rank_min).amin(0)

    def compute_max(self, local_values: Tensor) -> Tensor:
        """Return the maximum [...] of `local_values` [n, ...] over all policies."""
        rank_max = local_values.amax(0)
        return rank_max if self.rank_count == 1 else self.gather_stacked_tensors(rank_max).amax(0)

    def find_minimum(
        self, local_values: Tensor, find_index: Callable[[Tensor, int], Tensor] = find_first_minimum
    ) -> Tensor:
        """Return the index [...] of the policy that minimises `local_values` [n, ...]. `find_index` breaks ties."""
        row_index = find_index(local_values, 0)
        if self.rank_count == 1:
            return row_index
        rank = find_index(self.gather_stacked_tensors(local_values.amin(0)), 0)
        return self.gather_stacked_tensors(self.local_slice.start + row_index).gather(0, rank[None])[0]

    def find_top_indices(self, local_values: Tensor, index_count: int, is_sorted: bool = True) -> Tensor:
        """Return the indices [`index_count`, ...] of the policies with the largest `local_values` [n, ...]."""
        top_values, row_indices = local_values.topk(min(index_count, len(local_values)), 0, sorted=is_sorted)
        if self.rank_count == 1:
            return row_indices
        candidate_indices = self.gather_rows(self.local_slice.start + row_indices)
        return candidate_indices.gather(0, self.gather_rows(top_values).topk(index_count, 0, sorted=is_sorted).indices)

    def find_nonzero_indices(self, local_values: Tensor) -> Tensor:
        """Return the ascending indices of the policies whose `local_values` [n] are not 0."""
        return self.gather_rows(self.local_slice.start + local_values.nonzero()[:, 0])

    def compute_rows(self, compute_local_rows: Callable[[Tensor], Tensor], policy_indices: Tensor) -> Tensor:
        """Return the rows at `policy_indices`. `compute_local_rows` maps indices into the shard to their rows."""
        if self.rank_count == 1:
            return compute_local_rows(policy_indices)
        row_indices, is_local = self._convert_to_row_indices(policy_indices)
        rows = compute_local_rows(row_indices)
        return self.reduce_sum(rows.masked_fill(~is_local[(..., *[None] * (rows.dim() - is_local.dim()))], 0))

    def select_rows(self, local_table: Tensor, policy_indices: Tensor) -> Tensor:
        """Return `table[policy_indices]` of the whole table."""
        return self.compute_rows(local_table.__getitem__, policy_indices)

    def select_entries(self, local_table: Tensor, policy_indices: Tensor) -> Tensor:
        """Return `table.gather(0, policy_indices)` of the whole table."""
        return self.compute_rows(lambda row_indices: local_table.gather(0, row_indices), policy_indices)

    def add_entries(self, local_table: Tensor, policy_indices: Tensor, terms: Tensor) -> Tensor:
        """Return the local rows of `table.scatter_add(0, policy_indices, terms)` of the whole table."""
        row_indices, is_local = self._convert_to_row_indices(policy_indices)
        return local_table.scatter_add(0, row_indices, terms * is_local)

    def gather_stacked_tensors(self, rank_tensor: Tensor) -> Tensor:
        """Return the `rank_tensor` of every rank, stacked along a new first axis."""
        if self.rank_count == 1:
            return rank_tensor[None]
        rank_tensors = [rank_tensor.new_empty(rank_tensor.shape) for _ in range(self.rank_count)]
        dist.all_gather(rank_tensors, rank_tensor.contiguous())
        return torch.stack(rank_tensors)

    def gather_rows(self, rank_rows: Tensor) -> Tensor:
        """Return the concatenation of the `rank_rows` of every rank, which may differ in length."""
        if self.rank_count == 1:
            return rank_rows
        return self.exchange_rows(torch.cat([rank_rows] * self.rank_count), [len(rank_rows)] * self.rank_count)[0]

    def gather_rows_on_rank_zero(self, rank_rows: Tensor) -> Tensor:
        """Return `gather_rows(rank_rows)` on rank 0, and no rows on the other ranks."""
        return self.exchange_rows(rank_rows, [len(rank_rows)] + [0] * (self.rank_count - 1))[0]

    def exchange_rows(self, rank_rows: Tensor, send_counts: list[int]) -> tuple[Tensor, list[int]]:
        """Send the next `send_counts[r]` rows to each rank r. Return the received rows, and their counts by rank."""
        if self.rank_count == 1:
            return rank_rows, send_counts
        receive_counts = self.gather_stacked_tensors(torch.tensor(send_counts))[:, self.rank].tolist()
        received_rows = rank_rows.new_empty(sum(receive_counts), *rank_rows.shape[1:])
        dist.all_to_all_single(received_rows, rank_rows.contiguous(), receive_counts, send_counts)
        return received_rows, receive_counts

    def count_preceding_rows(self, row_count: int) -> int:
        """Return the sum of `row_count` over the lower ranks."""
        return int(self.gather_stacked_tensors(torch.tensor(row_count))[: self.rank].sum())

    def redistribute_rows(self, rank_rows: Tensor, target_shard: "Shard") -> Tensor:
        """Return the rows of `target_shard` in the concatenation of the `rank_rows` of every rank."""
        if target_shard.rank_count == 1:
            return self.gather_rows(rank_rows)
        start_indices = torch.tensor([target_shard._get_start_index(rank) for rank in range(self.rank_count + 1)])
        send_counts = (start_indices - self.count_preceding_rows(len(rank_rows))).clamp(0, len(rank_rows)).diff()
        return self.exchange_rows(rank_rows, send_counts.tolist())[0]

    def iterate_chunks(self, local_table: Tensor) -> Iterator[Tensor]:
        """Yield consecutive chunks of the rows of the whole table."""
        chunk_size = max(1, _GATHER_CHUNK_BYTES // local_table[0].nbytes)
        for start_index in range(-self.local_slice.start, self.policy_count - self.local_slice.start, chunk_size):
            yield self.gather_rows(local_table[max(0, start_index) : max(0, start_index + chunk_size)])

    def _convert_to_row_indices(self, policy_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices into the shard, which are 0 for other ranks' policies, and the mask of local policies."""
        row_indices = policy_indices - self.local_slice.start
        is_local = (row_indices >= 0) & (row_indices < self.local_policy_count)
        return row_indices * is_local, is_local

    def _get_start_index(self, rank: int) -> int:
        return self.policy_count * rank // self.rank_count

    def _get_row_count(self, rank: int) -> int:
        return self._get_start_index(rank + 1) - self._get_start_index(rank)


def exceeds_rank_memory(element_count: float) -> bool:
    """Return whether `element_count` float64 values exceed the memory capacity of any rank.

    This is a collective operation with the same result on all ranks. It returns False without a process group.
    """
    if not dist.is_initialized():
        return False
    device = torch.device("cuda") if "nccl" in dist.get_backend() else None
    exceeds_capacity = element_count * memory.FLOAT64_BYTES > memory.get_memory_capacity(device)
    exceeding_rank_count = torch.tensor([exceeds_capacity]).long()
    dist.all_reduce(exceeding_rank_count)
    return bool(exceeding_rank_count)
