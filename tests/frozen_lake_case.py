"""A case (MDP, learner, adversary) that several tests compile with equal shapes, so that Inductor builds it once."""

from cases import ATTACKER
from torchmdp.environments import from_gym
from torchmdp.tabular import UCBVI

FROZEN_LAKE_CASE = (from_gym("FrozenLake-v1", 8), UCBVI(), ATTACKER)
FROZEN_LAKE_SEED_COUNT = 5
"""The seed count of `Contract.check_compiled_engine`."""
