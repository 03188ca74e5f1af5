"""Computes the occupancy measure and the expected loss of a policy-set learner's mixture in one round."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from torchmdp.engine.loop_state import LoopState
from torchmdp.learner import Mixture, PolicySetLearner, get_weights
from torchmdp.loops import when
from torchmdp.policy_sets.feature_means import FeatureMeans
from torchmdp.policy_sets.policy_set import PolicySet


@dataclass
class MixtureEvaluator:
    """Uses the learner's mean features where they are exact, and otherwise one pass over a large set per round."""

    learner: PolicySetLearner[Any]
    state: LoopState
    policies: PolicySet
    mixture: Mixture
    _occupancy: Tensor | None = None

    def compute_occupancy(self) -> Tensor:
        """Return the mixture's occupancy measure [H, S, A, B] in the uncorrupted MDP."""
        if self._occupancy is None:
            feature_means = self._feature_means
            self._occupancy = feature_means if isinstance(feature_means, Tensor) else self._sum_occupancies()
        return self._occupancy

    def compute_expected_loss(self, losses: Tensor) -> Tensor:
        """Return the mixture's value [B] for the mean `losses` [H, S, A, B] and the uncorrupted transitions."""
        if self._occupancy is not None or not isinstance(self._feature_means, FeatureMeans):
            return (self.compute_occupancy() * losses).sum((0, 1, 2))
        linear_loss, is_exact = self._feature_means.compute_expected_loss(self.state.clean, losses)
        return when(~is_exact, lambda _: (self._sum_occupancies() * losses).sum((0, 1, 2)), linear_loss)

    def compute_mean(self, local_values: Tensor) -> Tensor:
        """Return the mixture's mean [B] of the `local_values` [n, B or 1] of the policies."""
        return self.policies.compute_mixture_value(get_weights(self.mixture), local_values)

    @cached_property
    def _feature_means(self) -> FeatureMeans | Tensor | None:
        return self.learner.compute_feature_means(self.state.learner, self.mixture) if self.policies.is_lazy else None

    def _sum_occupancies(self) -> Tensor:
        return self.policies.compute_mixture_occupancy(self.state.clean, get_weights(self.mixture))
