"""Adversaries change the losses or transitions from episode to episode."""

from torchmdp.adversaries.attacker import Attacker
from torchmdp.adversaries.base import Adversary, AdversaryContext, AdversaryObservation
from torchmdp.adversaries.phases import Phases
from torchmdp.adversaries.policy_dependent import Tax, Threshold
from torchmdp.adversaries.schedule import Schedule
from torchmdp.adversaries.single_pair import Drop, Pulse
from torchmdp.adversaries.switch import Switch, Trap

__all__ = [
    "Adversary",
    "AdversaryContext",
    "AdversaryObservation",
    "Attacker",
    "Drop",
    "Phases",
    "Pulse",
    "Schedule",
    "Switch",
    "Tax",
    "Threshold",
    "Trap",
]
