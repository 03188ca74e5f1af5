"""Baselines with a constant, uniformly random policy."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.adversaries.base import MAX_EPISODE_COUNT
from torchmdp.learner import Feedback, Learner, PolicySetLearner, Task
from torchmdp.mdp.dynamic_programming import normalise_policy

_EPISODES_PER_UPDATE = 1024


class Uniform(Learner[Tensor]):
    """Samples uniformly from the allowed actions, or from the policy set if that is the comparator."""

    name = "uniform"
    uses_features = False
    uses_feedback_policy = False
    supports_delay = True
    supports_aggregate_feedback = True

    def init(self, task: Task) -> Tensor:
        return normalise_policy(task.allowed[..., None] + task.zeros())

    def policy(self, state: Tensor) -> Tensor:
        return state

    def update(self, state: Tensor, feedback: Feedback) -> Tensor:
        return state


class UniformMixture(NamedTuple):
    weights: Tensor
    """[N, B] the sampling probability 1 / N of each policy."""


class UniformOverSet(PolicySetLearner[UniformMixture]):
    """Samples uniformly from the policy set."""

    name = "uniform"
    uses_features = False
    supports_delay = True
    supports_aggregate_feedback = True

    def init(self, task: Task) -> UniformMixture:
        assert task.policies is not None
        policy_count = len(task.policies)
        return UniformMixture(task.zeros(policy_count) + 1 / policy_count)

    def policy(self, state: UniformMixture) -> UniformMixture:
        return state

    def update(self, state: UniformMixture, feedback: Feedback) -> UniformMixture:
        return state

    def get_remaining_block_length(self, state: UniformMixture, episode: Tensor) -> Tensor:
        return torch.full_like(episode, MAX_EPISODE_COUNT)

    def get_episodes_per_update(self, policy_count: int) -> int:
        return _EPISODES_PER_UPDATE
