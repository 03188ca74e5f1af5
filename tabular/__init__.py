"""Learners for tabular MDPs, and their solvers.

Algorithm and equation numbers refer to Tiancheng Jin's thesis, "Robust and Adaptive Online Reinforcement Learning",
which writes L for the horizon H. A pair is a state-action pair (s, a) at one step.
"""

from torchmdp.tabular.corral import Corral
from torchmdp.tabular.estimation.confidence_sets import Bounds
from torchmdp.tabular.estimation.optimistic_bounds import compute_upper_occupancy
from torchmdp.tabular.ftrl_log_barrier import FTRLLogBarrier
from torchmdp.tabular.ftrl_shannon import FTRLShannon
from torchmdp.tabular.ftrl_tsallis import FTRLTsallis
from torchmdp.tabular.policy_optimization import PolicyOptimization
from torchmdp.tabular.psrl import PSRL
from torchmdp.tabular.q_learning import QLearning
from torchmdp.tabular.solvers.projection import LogOccupancy, project_occupancy
from torchmdp.tabular.ucbvi import UCBVI, UCBVIC
from torchmdp.tabular.uob_reps import UOBREPS
from torchmdp.tabular.uob_reps_c import UOBREPSC

__all__ = [
    "PSRL",
    "UCBVI",
    "UCBVIC",
    "UOBREPS",
    "UOBREPSC",
    "Bounds",
    "Corral",
    "FTRLLogBarrier",
    "FTRLShannon",
    "FTRLTsallis",
    "LogOccupancy",
    "PolicyOptimization",
    "QLearning",
    "compute_upper_occupancy",
    "project_occupancy",
]
