"""Random tabular and linear MDPs."""

import numpy as np

from torchmdp.environments.base import RandomEnvironment
from torchmdp.mdp import MDP
from torchmdp.settings import Count


class RandomTabular(RandomEnvironment):
    """The random MDP of the thesis (Section 6.3.1): uniformly sampled transition probabilities and mean losses.

    Losses are Bernoulli variables. Every episode starts in state 0.
    """

    name = "random"

    horizon: Count = 5
    """Number of steps in an episode."""
    states: Count = 2
    """Number of states at each step after the first."""
    actions: Count = 2
    """Number of actions in each state."""

    def _estimate_element_count(self) -> int:
        return self.horizon * self.states**2 * self.actions

    def sample_instance(self, generator: np.random.Generator) -> MDP:
        pair_shape = (self.horizon, self.states, self.actions)
        transitions = generator.dirichlet(np.ones(self.states), pair_shape)
        return MDP(transitions, losses=generator.random(pair_shape), horizon=self.horizon)


class RandomLinear(RandomEnvironment):
    """A linear MDP: sparse features on the simplex, and transitions and Bernoulli rewards that are linear in them."""

    name = "linear"

    horizon: Count = 3
    """Number of steps in an episode."""
    states: Count = 10
    """Number of states."""
    actions: Count = 4
    """Number of actions in each state."""
    dimension: Count = 8
    """Length of a feature vector (d)."""

    def _estimate_element_count(self) -> int:
        return self.horizon * self.states * self.actions * (self.states + self.dimension)

    def sample_instance(self, generator: np.random.Generator) -> MDP:
        features = generator.dirichlet(np.full(self.dimension, 0.1), (self.states, self.actions))
        transition_measures = generator.dirichlet(np.full(self.states, 0.3), (self.horizon, self.dimension))
        reward_weights = generator.uniform(0.05, 0.95, (self.horizon, self.dimension))
        return MDP(
            np.einsum("sad,hdt->hsat", features, transition_measures),
            rewards=np.einsum("sad,hd->hsa", features, reward_weights),
            features=features,
            horizon=self.horizon,
        )
