"""RiverSwim, a standard exploration benchmark."""

from typing import Annotated

import numpy as np
from pydantic import Field

from torchmdp.environments.base import Environment
from torchmdp.mdp import MDP
from torchmdp.settings import Count
from torchmdp.utils import memory

_LEFT, _RIGHT = 0, 1


class RiverSwim(Environment):
    """A chain with reward 0.005 in the first state and 1 in the last. Action 0 is deterministic; 1 is stochastic."""

    name = "riverswim"

    horizon: Count = 20
    """Number of steps in an episode."""
    states: Annotated[Count, Field(ge=2)] = 6
    """Number of states in the chain."""

    def build(self) -> list[MDP]:
        memory.check_memory_limit(24 * self.states**2, "the environment riverswim", "its `states`")
        identity, right_shift, left_shift = (np.eye(self.states, k=offset) for offset in (0, 1, -1))
        transitions = np.stack([left_shift, 0.6 * identity + 0.35 * right_shift + 0.05 * left_shift], axis=1)
        transitions[0, _LEFT, 0] = 1
        transitions[0, _RIGHT, :2] = transitions[-1, _RIGHT, -2:] = 0.4, 0.6
        rewards = np.zeros((self.states, 2))
        rewards[0, _LEFT], rewards[-1, _RIGHT] = 0.005, 1
        return [MDP(transitions, rewards=rewards, horizon=self.horizon)]
