"""The value of `Task.policies`: the first and second moments of each policy's features at each step.

A constant 1 is always the last feature, so that losses are linear whenever rewards are.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from torchmdp.mdp.features import Features
from torchmdp.policy_sets.occupancy import LazyOccupancy, is_large_set, iterate_local_chunks
from torchmdp.utils.sharding import Shard


def append_constant(features: Tensor) -> Tensor:
    """Return `features` [..., d] with a final coordinate of 1, as [..., d + 1]."""
    return torch.nn.functional.pad(features, (0, 1), value=1.0)


@dataclass(frozen=True)
class _ShardedVisitation:
    local_policy_indices: Tensor
    """[n] the index of each local policy in the user's input."""
    shard: Shard
    """The range of the n policies whose moments this process stores."""

    def __len__(self) -> int:
        """Return N, the number of policies on all ranks."""
        return self.shard.policy_count

    @property
    def policy_indices(self) -> Tensor:
        """[N] the index of each policy in the user's input. For a split set, all ranks must read it together."""
        return self.shard.gather_rows(self.local_policy_indices)


@dataclass(frozen=True)
class ExactVisitation(_ShardedVisitation):
    """The feature moments of N policies on a finite MDP, computed exactly under the uncorrupted transitions.

    The methods cover the n policies of this process. n equals N unless the set is split over several ranks.
    """

    occupancy: Tensor | LazyOccupancy
    """[n, H, S, A] the probability that each policy visits (s, a) at step h."""
    features: Features
    """The MDP's feature map φ(s, a) of dimension d, without the constant."""

    @property
    def dimension(self) -> int:
        """d + 1, the number of features including the constant."""
        return self.features.dimension + 1

    @cached_property
    def feature_table(self) -> Tensor:
        """[S A, d + 1] the features of each state-action pair, including the constant."""
        return append_constant(self.features.table.flatten(0, 1)).to(self.local_policy_indices.device)

    @property
    def is_large(self) -> bool:
        """Whether N exceeds `MAX_SMALL_SET_SIZE`, above which learners screen the set."""
        return is_large_set(len(self))

    def slice_policies(self, policy_slice: slice) -> "ExactVisitation":
        """Return the unsharded visitation of `policy_slice` of the n policies, with stored occupancy measures."""
        policy_indices = self.local_policy_indices[policy_slice]
        return ExactVisitation(policy_indices, Shard(len(policy_indices)), self.occupancy[policy_slice], self.features)

    def select_policies(self, policy_indices: Tensor) -> "ExactVisitation":
        """Return the lazy, unsharded visitation of `policy_indices` of all N policies. `occupancy` must be lazy."""
        assert isinstance(self.occupancy, LazyOccupancy)
        occupancy = self.occupancy.select_policies(policy_indices)
        input_indices = self.shard.select_rows(self.local_policy_indices, policy_indices)
        return ExactVisitation(input_indices, occupancy.shard, occupancy, self.features)

    def compute_occupancy_sum(self) -> Tensor:
        """Return the sum [H, S, A] of the occupancy measures of the n policies."""
        # A list of the chunks' sums would fragment the heap between the chunks' temporaries.
        return reduce(torch.add, (chunk.sum(0) for chunk in iterate_local_chunks(self.occupancy)))

    def compute_means(self) -> Tensor:
        """Return the visitation features φ_{π,h} = E_π[φ(s_h, a_h)], as [n, H, d + 1]."""
        return torch.cat([chunk.flatten(2) @ self.feature_table for chunk in iterate_local_chunks(self.occupancy)])

    def compute_second_moment_sum(self) -> Tensor:
        """Return the sum over the n policies of E_π[φ φᵀ] at each step, as [H, d + 1, d + 1]."""
        return (self.feature_table.T * self.compute_occupancy_sum().flatten(1)[:, None]) @ self.feature_table

    def compute_products(self, step: int, policy_slice: slice, left_vectors: Tensor, right_vectors: Tensor) -> Tensor:
        """Return E_π[⟨φ, l_j⟩ ⟨φ, r_j⟩] at `step` as [k, m], for the k of the n policies in `policy_slice`.

        l_j and r_j are column j of `left_vectors` and `right_vectors`, which are both [d + 1, m].
        """
        return self.occupancy[policy_slice][:, step].flatten(1) @ (
            (self.feature_table @ left_vectors) * (self.feature_table @ right_vectors)
        )


@dataclass(frozen=True)
class SampledVisitation(_ShardedVisitation):
    """The feature moments of N neural policies, estimated from rollouts in a simulator.

    The methods are those of `ExactVisitation`, and cover the n policies of this process.
    """

    second_moments: Tensor
    """[n, H, d + 1, d + 1] the estimate of E_π[φ φᵀ] at each step."""

    @property
    def dimension(self) -> int:
        """d + 1, the number of features including the constant."""
        return self.second_moments.shape[2]

    @property
    def is_large(self) -> bool:
        """Always false, because the rollouts take longer than a pass over the set."""
        return False

    def slice_policies(self, policy_slice: slice) -> "SampledVisitation":
        policy_indices = self.local_policy_indices[policy_slice]
        return SampledVisitation(policy_indices, Shard(len(policy_indices)), self.second_moments[policy_slice])

    def compute_means(self) -> Tensor:
        """Return the estimated visitation features φ_{π,h} = E_π[φ(s_h, a_h)], as [n, H, d + 1]."""
        return self.second_moments[:, :, -1]

    def compute_second_moment_sum(self) -> Tensor:
        """Return the sum over the n policies of the estimated E_π[φ φᵀ] at each step, as [H, d + 1, d + 1]."""
        return self.second_moments.sum(0)

    def compute_products(self, step: int, policy_slice: slice, left_vectors: Tensor, right_vectors: Tensor) -> Tensor:
        """Return the estimated E_π[⟨φ, l_j⟩ ⟨φ, r_j⟩] at `step` as [k, m], for the k policies in `policy_slice`.

        l_j and r_j are column j of `left_vectors` and `right_vectors`, which are both [d + 1, m].
        """
        return self.second_moments[policy_slice, step].flatten(1) @ (left_vectors[:, None] * right_vectors).flatten(
            0, 1
        )


Visitation = ExactVisitation | SampledVisitation
