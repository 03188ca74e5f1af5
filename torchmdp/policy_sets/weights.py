"""Operations on a distribution over a policy set, given as the weights [N, B] of all policies or in a sharded form."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchmdp.policy_sets.sampler import CategoricalSampler, PolicySampler, ShardedSampler
from torchmdp.utils.sharding import Shard


class LocalWeights(Protocol):
    """A distribution of which each rank represents only the weights of its n policies."""

    @property
    def shard(self) -> Shard: ...

    @property
    def dtype(self) -> torch.dtype:
        """The precision in which the weights were computed."""

    def build_local_sampler(self) -> CategoricalSampler: ...

    def compute_local_sum(self, local_values: Tensor) -> Tensor:
        """Return the weighted sum [B] of `local_values` [n, B or 1]."""

    def convert_to_dense(self) -> Tensor:
        """Return the weights [n, B]."""


class DenseLocalWeights(NamedTuple):
    """`LocalWeights` that are stored as a tensor."""

    values: Tensor
    """[n, B] the weights."""
    shard: Shard

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def build_local_sampler(self) -> CategoricalSampler:
        return CategoricalSampler.from_weights(self.values)

    def compute_local_sum(self, local_values: Tensor) -> Tensor:
        return (self.values * local_values).sum(0)

    def convert_to_dense(self) -> Tensor:
        return self.values


type Weights = Tensor | LocalWeights


def build_policy_sampler(weights: Weights) -> PolicySampler:
    if isinstance(weights, Tensor):
        return CategoricalSampler.from_weights(weights)
    local_sampler = weights.build_local_sampler()
    return local_sampler if weights.shard.rank_count == 1 else ShardedSampler(local_sampler, weights.shard)


def select_local_weights(weights: Weights, shard: Shard) -> LocalWeights:
    """Return the weights of the policies in `shard`."""
    return DenseLocalWeights(weights[shard.local_slice], shard) if isinstance(weights, Tensor) else weights


def gather_weights(weights: Weights) -> Tensor:
    """Return the weights [N, B] of all policies."""
    return weights if isinstance(weights, Tensor) else weights.shard.gather_rows(weights.convert_to_dense())
