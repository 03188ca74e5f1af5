"""Hedge's distribution over a large set, without a float64 [N, B] tensor.

Indices are local to the shard. Axes: C chunks, n policies per chunk, G groups of
`LARGE_GROUP_SIZE` consecutive policies.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.policy_sets.sampler import (
    LARGE_GROUP_SIZE,
    CategoricalSampler,
    compute_group_sums,
)
from torchmdp.tensors import indices
from torchmdp.utils.sharding import Shard

_SCORE_TOLERANCE = 1e-2
"""Exceeds the difference between the kernel's float32 scores and recomputed ones."""


class StoredProbabilities(NamedTuple):
    """Softmax probabilities, as the float32 masses of `compute_softmax_moments`."""

    mass: Tensor
    """[C, B, n] each policy's exp(score), relative to the maximum in its chunk."""
    scale: Tensor
    """[C, B] converts each chunk's masses to probabilities."""

    def compute_group_sums(self) -> Tensor:
        """Return the probability [B, G] of each group."""
        group_mass = self.mass.unflatten(2, (-1, LARGE_GROUP_SIZE)).sum(3)
        return (group_mass * self.scale[..., None]).transpose(0, 1).flatten(1)

    def get_probabilities(self, policy_indices: Tensor) -> Tensor:
        """Return the probabilities [..., B] of the policies at `policy_indices` [..., B]."""
        _, seed_count, chunk_size = self.mass.shape
        chunk_indices, seed_indices = policy_indices // chunk_size, indices(seed_count, policy_indices)
        mass = self.mass[chunk_indices, seed_indices, policy_indices - chunk_indices * chunk_size]
        return mass * self.scale[chunk_indices, seed_indices]

    def compute_weighted_sum(self, values: Tensor) -> Tensor:
        """Return the sum [B] of probability × value, for the `values` [local size, B or 1]."""
        chunk_count, _, chunk_size = self.mass.shape
        leading_values, last_values = values.T.tensor_split([(chunk_count - 1) * chunk_size], 1)
        last_sum = (self.mass[-1, :, : last_values.shape[1]] * last_values).sum(1) * self.scale[-1]
        if chunk_count == 1:
            return last_sum
        chunk_values = leading_values.unflatten(1, (chunk_count - 1, chunk_size)).transpose(0, 1)
        return ((self.mass[:-1] * chunk_values).sum(2) * self.scale[:-1]).sum(0) + last_sum

    def convert_to_dense(self) -> Tensor:
        """Return the probabilities [C n, B], including those of the padding."""
        return (self.mass * self.scale[..., None]).transpose(0, 1).flatten(1).T


class RecomputedProbabilities(NamedTuple):
    """Softmax probabilities, recomputed from the table. The methods are those of `StoredProbabilities`."""

    columns: Tensor
    """[P, n] the float32 table, with one column per policy."""
    coefficients: Tensor
    """[P, B] their product with a policy's column is its score."""
    min_score: Tensor
    """[B] a policy with a lower score has probability 0."""
    log_normaliser: Tensor
    """[B] the log of the sum of exp(score) over all shards."""
    group_log_mass: Tensor
    """[G, B] the log of the sum of exp(score) over each group."""

    def compute_group_sums(self) -> Tensor:
        return (self.group_log_mass - self.log_normaliser).exp().T

    def get_probabilities(self, policy_indices: Tensor) -> Tensor:
        scores = torch.einsum("p...b,pb->...b", self.columns[:, policy_indices], self.coefficients.float())
        return self._convert_scores(scores, self.min_score - _SCORE_TOLERANCE)

    def compute_weighted_sum(self, values: Tensor) -> Tensor:
        from torchmdp.kernels.fused_policy_table import compute_fused_moments

        if values.shape[1] > 1:
            return (self.convert_to_dense()[: len(values)] * values).sum(0)
        moments, value_sum = compute_fused_moments(
            self.columns, self.coefficients, len(values), self.min_score, LARGE_GROUP_SIZE, values.flatten()
        )
        return (value_sum * (moments.max_score - self.log_normaliser).exp()).sum(0)

    def convert_to_dense(self) -> Tensor:
        return self._convert_scores(self.columns.T @ self.coefficients.float(), self.min_score)

    def _convert_scores(self, scores: Tensor, min_score: Tensor) -> Tensor:
        return torch.where(scores >= min_score, (scores - self.log_normaliser).exp(), 0.0)


type Probabilities = StoredProbabilities | RecomputedProbabilities


class SoftmaxWeights(NamedTuple):
    """The `LocalWeights` (1 - γ) softmax + γ design."""

    probabilities: Probabilities
    exploration_rate: Tensor
    """[B] γ, the weight of the G-optimal design."""
    design_weights: Tensor
    """[local size, 1] each policy's weight in the G-optimal design."""
    shard: Shard

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def build_local_sampler(self) -> CategoricalSampler:
        design_weights = self.design_weights[:, 0]

        def get_weights(policy_indices: Tensor) -> Tensor:
            return self._add_exploration(
                self.probabilities.get_probabilities(policy_indices), design_weights[policy_indices]
            )

        design_sums = compute_group_sums(self.design_weights, LARGE_GROUP_SIZE)
        softmax_sums = self.probabilities.compute_group_sums()[:, : design_sums.shape[1]]
        cumulative_weights = self._add_exploration(softmax_sums.T, design_sums.T).T.cumsum(1).T
        return CategoricalSampler(get_weights, cumulative_weights, LARGE_GROUP_SIZE, len(design_weights))

    def compute_local_sum(self, local_values: Tensor) -> Tensor:
        softmax_sum = self.probabilities.compute_weighted_sum(local_values)
        return self._add_exploration(softmax_sum, (self.design_weights * local_values).sum(0))

    def convert_to_dense(self) -> Tensor:
        probabilities = self.probabilities.convert_to_dense()[: len(self.design_weights)]
        return self._add_exploration(probabilities, self.design_weights)

    def _add_exploration(self, softmax_term: Tensor, design_term: Tensor) -> Tensor:
        return (1 - self.exploration_rate) * softmax_term + self.exploration_rate * design_term
