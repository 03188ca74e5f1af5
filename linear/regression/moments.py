"""Matrix products over a whole policy set, in chunks that fit the CPU cache.

Each policy has one row: its packed second moments at all steps. Covariances, leverages and value estimates are all
linear in the rows, so they share one table. Axes: L policies of this rank, C chunks, n policies per chunk.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchmdp.kernels.policy_table import ChunkMoments, compute_softmax_moments, get_chunk
from torchmdp.linear.regression.softmax_weights import Probabilities, RecomputedProbabilities, StoredProbabilities
from torchmdp.loops import scan
from torchmdp.policy_sets.sampler import LARGE_GROUP_SIZE
from torchmdp.tensors import find_first_minimum, indices
from torchmdp.utils import memory
from torchmdp.utils.sharding import Shard

Precision = Literal["auto", "double", "mixed"]

_ENTRIES_PER_CHUNK = 2**17
_MIN_CHUNK_SIZE = 256
_TILE_SIZE = 128
"""The number of policies that compiled code processes in registers at once. The chunk size is a multiple of it."""
_MIN_MIXED_PRECISION_ENTRY_COUNT = 2**22
_CPU_ENTRIES_PER_SLICE, _GPU_ENTRIES_PER_SLICE = 2**19, 2**26
"""The size of the float64 temporaries with which a table is built or converted."""
_MAX_FUSED_ROW_LENGTH = 256
"""A longer row exceeds the shared memory of the Triton kernel."""


class Softmax(NamedTuple):
    weights: Tensor | Probabilities
    """[L, B], or their implicit form if the table has no float64 rows."""
    covariance: Tensor
    """[P, B] the mean row under `weights`."""
    entropy: Tensor
    """[B] the entropy of `weights`, in nats."""
    leader_index: Tensor
    """[B] the index of the policy with the largest weight."""


class Moments(NamedTuple):
    """The table of the rows of this rank. Policy indices and sums refer to all N policies."""

    rows_float64: Tensor | None
    """[C, n, P] padded with zeros after the last policy. None for a screened set under mixed precision."""
    columns_float32: Tensor | None
    """[C, P, n] the transposed table for mixed precision, or None for double precision."""
    shard: Shard

    @staticmethod
    def from_row_function(
        compute_rows: Callable[[slice], Tensor],
        shard: Shard,
        row_length: int,
        precision: Precision,
        device: torch.device,
        is_screened: bool = False,
    ) -> "Moments":
        """Build the table from `compute_rows`, which returns the rows of a slice of the local policies, on its device.

        `device` is where the table will be used. A screened table needs no float64 rows under mixed precision, because
        its weights are concentrated only once a float64 working set has replaced it.
        """
        is_large = shard.policy_count * row_length >= _MIN_MIXED_PRECISION_ENTRY_COUNT
        is_mixed = precision == "mixed" or (precision == "auto" and is_large)
        has_float64 = not (is_mixed and is_screened)
        local_count, table_device = shard.local_policy_count, compute_rows(slice(0, 1)).device
        chunk_size = _compute_chunk_size(local_count, row_length, device, needs_whole_tiles=not has_float64)
        chunk_count = math.ceil(local_count / chunk_size)
        allocate_table = partial(memory.allocate_large_zeros, chunk_count, device=table_device)
        rows = allocate_table(chunk_size, row_length) if has_float64 else None
        columns = allocate_table(row_length, chunk_size, dtype=torch.float32) if is_mixed else None
        chunked_tables = [table for table in (rows, None if columns is None else columns.mT) if table is not None]
        slice_length = _get_slice_length(row_length, table_device)
        for start_index in range(0, local_count, slice_length):
            slice_rows = compute_rows(slice(start_index, min(local_count, start_index + slice_length)))
            for table in chunked_tables:
                _write_rows(table, start_index, slice_rows)
        return Moments(rows, columns, shard)

    @property
    def policy_count(self) -> int:
        """N, the number of policies on all ranks."""
        return self.shard.policy_count

    @property
    def row_length(self) -> int:
        """P, the number of entries in a row."""
        return self._columns.shape[1]

    def get_rows(self, policy_indices: Tensor) -> Tensor:
        """Return the float64 rows [..., P] at `policy_indices` [...]."""
        return self.shard.compute_rows(self.get_local_rows, policy_indices)

    def get_local_rows(self, row_indices: Tensor) -> Tensor:
        """Return the float64 rows [..., P] at `row_indices` [...] into the shard."""
        if self.rows_float64 is not None:
            return self._local_rows[row_indices]
        chunk_indices = row_indices // self._chunk_size
        return self._columns.mT[chunk_indices, row_indices - chunk_indices * self._chunk_size].double()

    def copy_rows(self, row_indices: Tensor) -> Tensor:
        """Return the rows [k, P] at the ascending `row_indices` of an unsharded table, in the products' precision."""
        chunk_indices, rows_per_chunk = (row_indices // self._chunk_size).unique_consecutive(return_counts=True)
        offsets = (row_indices % self._chunk_size).split(rows_per_chunk.cpu().tolist())
        chunks = zip(chunk_indices.cpu().tolist(), offsets, strict=True)
        return torch.cat([self._columns[chunk_index].index_select(1, offset) for chunk_index, offset in chunks], 1).T

    def iterate_float64_columns(self) -> Iterator[Tensor]:
        """Yield consecutive slices [P, k] of the local policies' transposed rows."""
        if self.rows_float64 is not None:
            yield from self._local_rows.T.split(_get_slice_length(self.row_length, self.rows_float64.device), 1)
            return
        for columns in self._iterate_local_chunks():
            yield from map(Tensor.double, columns.split(_get_slice_length(self.row_length, columns.device), 1))

    def compute_covariance(self, local_weights: Tensor) -> Tensor:
        """Return the float64 sum [P, B] of all rows, weighted by `local_weights` [L, B]."""
        if self.rows_float64 is not None:
            return self.shard.reduce_sum(self._local_rows.T @ local_weights)
        covariance, start_index = local_weights.new_zeros(self.row_length, local_weights.shape[1]), 0
        for columns in self.iterate_float64_columns():
            covariance += columns @ local_weights[start_index : start_index + columns.shape[1]]
            start_index += columns.shape[1]
        return self.shard.reduce_sum(covariance)

    def compute_float64_scores(self, coefficients: Tensor) -> Tensor:
        """Return each row's product [L, B] with `coefficients` [P, B], computed in float64."""
        if self.rows_float64 is not None:
            return self._local_rows @ coefficients
        score_chunks = (columns.T @ coefficients for columns in self.iterate_float64_columns())
        return memory.concatenate_chunks(score_chunks, self.shard.local_policy_count)

    def compute_scores_by_seed(self, coefficients: Tensor) -> Tensor:
        """Return the scores [B, L] in the precision of the products. This runs only eagerly."""
        seed_coefficients = coefficients.T.to(self._columns.dtype).contiguous()
        scores = memory.allocate_large_zeros(
            len(seed_coefficients), self.shard.local_policy_count, device=coefficients.device, dtype=self._columns.dtype
        )
        for columns, chunk_scores in zip(self._iterate_local_chunks(), scores.split(self._chunk_size, 1), strict=True):
            chunk_scores.copy_(seed_coefficients @ columns)
        return scores

    def compute_scores(self, coefficients: Tensor) -> Tensor:
        """Return each row's product [L, B] with `coefficients` [P, B], computed in float32 under mixed precision."""
        table = self._columns
        seed_coefficients = coefficients.T.to(table.dtype).contiguous()
        _, scores = scan(
            lambda carry, chunk_index: (carry, seed_coefficients @ get_chunk(table, chunk_index)),
            seed_coefficients,
            len(table),
        )
        return self._merge_chunks(scores.double())

    def compute_softmax(self, coefficients: Tensor, min_score: Tensor | None = None) -> Softmax:
        """Return the softmax of the scores of `coefficients` [P, B], and its covariance, in one pass over the table.

        A policy whose score is below `min_score` [B] has weight 0. Sums over chunks are in float64.
        """
        shard, is_fused = self.shard, min_score is not None and self._can_use_fused_kernel
        chunks = self._reduce_chunks(coefficients, min_score, is_fused)
        shard_max_scores = shard.gather_stacked_tensors(chunks.max_score.amax(0))
        shard_leader_indices = shard.gather_stacked_tensors(self._find_shard_leader(chunks, is_fused))
        max_score = shard_max_scores.amax(0)
        # `scale` [C, B] converts each chunk's masses to probabilities.
        log_scale = chunks.max_score.double() - max_score
        log_total_mass = shard.reduce_sum((log_scale.exp() * chunks.mass_sum).sum(0)).log()
        log_scale = log_scale - log_total_mass
        scale = log_scale.exp()
        weights: Tensor | Probabilities
        if self.rows_float64 is not None:
            weights = self._merge_chunks(chunks.mass * scale[..., None])
        elif is_fused and min_score is not None:
            log_normaliser = max_score + log_total_mass
            weights = RecomputedProbabilities(self._columns[0], coefficients, min_score, log_normaliser, chunks.mass)
        else:
            weights = StoredProbabilities(chunks.mass, scale)
        return Softmax(
            weights=weights,
            covariance=shard.reduce_sum((chunks.row_sum * scale[..., None]).sum(0).T),
            entropy=shard.reduce_sum(-(scale * (chunks.log_mass_sum + chunks.mass_sum * log_scale)).sum(0)),
            leader_index=shard_leader_indices.gather(0, find_first_minimum(-shard_max_scores, 0)[None])[0],
        )

    @property
    def _columns(self) -> Tensor:
        """[C, P, n] the transposed table, in the precision of the products."""
        if self.columns_float32 is not None:
            return self.columns_float32
        assert self.rows_float64 is not None
        return self.rows_float64.mT

    @property
    def _chunk_size(self) -> int:
        return self._columns.shape[2]

    @property
    def _local_rows(self) -> Tensor:
        """The float64 rows [L, P], without padding."""
        assert self.rows_float64 is not None
        return self.rows_float64.flatten(0, 1)[: self.shard.local_policy_count]

    @property
    def _can_use_fused_kernel(self) -> bool:
        return self.rows_float64 is None and self._columns.is_cuda and self.row_length <= _MAX_FUSED_ROW_LENGTH

    def _iterate_local_chunks(self) -> Iterator[Tensor]:
        """Yield the chunks [P, k] of `_columns`, without padding."""
        for chunk_index, columns in enumerate(self._columns):
            yield columns[:, : self.shard.local_policy_count - chunk_index * self._chunk_size]

    def _reduce_chunks(self, coefficients: Tensor, min_score: Tensor | None, is_fused: bool) -> ChunkMoments:
        """Run the pass over the local table.

        If the table has both precisions, each chunk's leader is added in float64. In float32, its rounding error would
        exceed the small eigenvalues of a concentrated Σ, and the inverse would amplify it.
        """
        columns, local_count = self._columns, self.shard.local_policy_count
        if is_fused and min_score is not None:
            from torchmdp.kernels.fused_policy_table import compute_fused_moments

            return compute_fused_moments(columns[0], coefficients, local_count, min_score, LARGE_GROUP_SIZE)[0]
        if self.rows_float64 is None or self.columns_float32 is None:
            return compute_softmax_moments(columns, coefficients, local_count, min_score, should_exclude_leader=False)
        chunks = compute_softmax_moments(columns, coefficients, local_count, min_score, should_exclude_leader=True)
        leader_rows = self.rows_float64[indices(len(columns), chunks.leader_index, 1), chunks.leader_index]
        if min_score is not None:
            leader_rows = leader_rows * (chunks.mass_sum > 0)[..., None]
        return chunks._replace(row_sum=chunks.row_sum + leader_rows)

    def _find_shard_leader(self, chunks: ChunkMoments, is_fused: bool) -> Tensor:
        """Return the index [B] in the whole set of the local policy with the largest score."""
        chunk_index = find_first_minimum(-chunks.max_score, 0)
        chunk_start = self.shard.local_slice.start + chunk_index * (0 if is_fused else self._chunk_size)
        return chunk_start + chunks.leader_index.gather(0, chunk_index[None])[0]

    def _merge_chunks(self, chunk_values: Tensor) -> Tensor:
        """Return `chunk_values` [C, B, n] as [L, B], in which each seed is contiguous."""
        return chunk_values.transpose(0, 1).flatten(1)[:, : self.shard.local_policy_count].T


def _compute_chunk_size(policy_count: int, row_length: int, device: torch.device, needs_whole_tiles: bool) -> int:
    """Return the number n of policies per chunk. Chunks fit the CPU cache; other devices use one chunk."""
    target_chunk_size = max(_MIN_CHUNK_SIZE, _ENTRIES_PER_CHUNK // row_length)
    chunk_count = max(1, round(policy_count / target_chunk_size)) if device.type == "cpu" else 1
    if chunk_count == 1 and not needs_whole_tiles:
        return policy_count
    return math.ceil(policy_count / (_TILE_SIZE * chunk_count)) * _TILE_SIZE


def _get_slice_length(row_length: int, device: torch.device) -> int:
    return max(1, (_CPU_ENTRIES_PER_SLICE if device.type == "cpu" else _GPU_ENTRIES_PER_SLICE) // row_length)


def _write_rows(table: Tensor, start_index: int, rows: Tensor) -> None:
    """Copy `rows` [k, P] into `table` [C, n, P], starting at the policy index `start_index`."""
    chunk_size = table.shape[1]
    while len(rows):
        chunk_index, offset = divmod(start_index, chunk_size)
        row_count = min(len(rows), chunk_size - offset)
        table[chunk_index, offset : offset + row_count] = rows[:row_count]
        start_index, rows = start_index + row_count, rows[row_count:]
