"""Continuous states: policy-set learners on a batched simulator, with visitation features from rollouts."""

from torchmdp.simulators.base import Simulator
from torchmdp.simulators.cartpole import CartPole
from torchmdp.simulators.networks import PolicyNetworks
from torchmdp.simulators.simulation import Simulation

__all__ = ["CartPole", "PolicyNetworks", "Simulation", "Simulator"]
