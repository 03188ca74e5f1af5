"""Built-in MDPs, and MDPs from the transition tables of gymnasium environments."""

from torchmdp.environments.base import Environment
from torchmdp.environments.deep_sea import DeepSea
from torchmdp.environments.gym import from_gym
from torchmdp.environments.inventory import LargeInventory, SmallInventory
from torchmdp.environments.lock import Lock, RichLock
from torchmdp.environments.random import RandomLinear, RandomTabular
from torchmdp.environments.riverswim import RiverSwim

__all__ = [
    "DeepSea",
    "Environment",
    "LargeInventory",
    "Lock",
    "RandomLinear",
    "RandomTabular",
    "RichLock",
    "RiverSwim",
    "SmallInventory",
    "from_gym",
]
