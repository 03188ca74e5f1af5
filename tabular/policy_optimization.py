"""Policy optimisation for adversarial losses, bandit feedback and unknown transitions: the settings of both variants.

It follows Luo, Wei and Lee, "Policy Optimization in Adversarial MDPs: Improved Exploration via Dilated Bonuses". The
default variant also draws on Dann, Wei and Zimmert, "Best of Both Worlds Policy Optimization", and has no proof.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.settings import NonNegative, Positive
from torchmdp.tabular.base import KnownCorruptionMixin, TabularLearner
from torchmdp.tabular.estimation.confidence_sets import EpochCounter
from torchmdp.tabular.estimation.layers import get_count_table_shape
from torchmdp.tabular.estimation.successor_counts import get_list_length
from torchmdp.tabular.policy_optimization_ftrl import Coefficients, FTRLPolicyState
from torchmdp.tabular.policy_optimization_hedge import HedgePolicyState

type PolicyOptimizationState = FTRLPolicyState | HedgePolicyState


class PolicyOptimization(KnownCorruptionMixin, TabularLearner[PolicyOptimizationState]):
    """Online learning in each state on action values with dilated bonuses. It scales to large, sparse MDPs."""

    name = "policy-optimization"
    paper_settings: ClassVar[dict[str, Any]] = {"variant": "hedge", "pool_steps": False, "corruption_width": 64}

    variant: Literal["ftrl", "hedge"] = "ftrl"
    """FTRL on re-planned action values, in O(H S A K) per episode; or the paper's Algorithm 1, in O(H² S⁴ A)."""
    learning_rate: Positive = 1
    """For "hedge": η, as a multiple of min(1 / 24H³, 1 / √(|S||A|HT))."""
    width: Positive = 2
    """For "hedge": the confidence width of the transitions, as a multiple of the thesis's. The paper's is 2."""
    state_variance: NonNegative = 0.55
    """c_S, the weight of a state's squared loss residuals in the Tsallis regulariser."""
    pair_variance: NonNegative = 0.75
    """c_A, the weight of a pair's squared loss residuals in the Tsallis regulariser."""
    barrier: Positive = 0.008
    """c_B. The log-barrier's weight is c_B √t / (n + 1) in a state with n visits."""
    dilation: Annotated[NonNegative, Field(le=1)] = 0.2
    """ρ, the fraction of a state's regularisation that is a bonus for the previous step."""
    variance_factor: NonNegative = 0.1
    """c_P. With m visits and r later steps, the transition bonus is √(c_P ln t Var V / m + (b_P (r + 1) / m)²)."""
    range_factor: NonNegative = 0.08
    """b_P, the coefficient of the 1/m term of the transition bonus."""
    staleness: NonNegative = 0.75
    """c_τ. A pair that was not visited in the last fraction u of the episodes has the bonus min(u, c_τ u²) ℓ."""
    staleness_offset: NonNegative = 20
    """With pooled steps, this multiple of H is added to the episode count in u."""
    implicit_exploration: NonNegative = 0.006
    """c_γ. An episode in which a pair has occupancy q counts as loss 0 with weight γ / (q + γ), for γ = c_γ / √t."""
    weight_offset: Positive = 2.5
    """ξ. A visit has the importance weight 1 / (q + ξ / t)."""
    interval_weight: NonNegative = 0.3
    """λ. A visit's weight is at least λ times the number of episodes since the pair's previous visit."""
    iid_shrinkage: NonNegative = 2
    """The squared z-score up to which an importance-weighted mean loss is replaced by the unweighted mean."""
    step_shrinkage: NonNegative = 3
    """The squared z-score up to which one step's mean loss is replaced by the mean over the pooled steps."""
    heterogeneity_threshold: Positive = 1.4
    """The mean squared z-score above which the adversarial weight is positive. It is 1 at twice this value."""
    replan_interval: NonNegative = 0.1
    """A policy is used for 1 + ⌊`replan_interval` √t⌋ episodes."""

    def estimate_element_count(self, task: Task) -> int:
        if self.variant == "hedge":
            return task.allowed.numel() * task.states * (3 * task.states**2 + 16)
        step_count, state_count, action_count = get_count_table_shape(task, self.pool_steps)
        return 40 * task.allowed.numel() + 6 * step_count * state_count * action_count * get_list_length(task)

    def init(self, task: Task) -> PolicyOptimizationState:
        if self.variant == "hedge":
            width_coefficients = self._build_width_coefficients(task)
            epoch_counter = EpochCounter.from_task(task, width_coefficients, self.pool_steps, visit_offset=0)
            return HedgePolicyState.from_task(task, self.learning_rate, epoch_counter)
        coefficients = Coefficients(*(task.constant(getattr(self, name)) for name in Coefficients._fields))
        step_count, _, _ = get_count_table_shape(task, self.pool_steps)
        return FTRLPolicyState.from_task(task, coefficients, self._get_corruption(task), step_count)

    def policy(self, state: PolicyOptimizationState) -> Tensor:
        return state.get_policy()

    def update(self, state: PolicyOptimizationState, feedback: Feedback) -> PolicyOptimizationState:
        return state.record_episode(feedback)

    def diagnostics(self, state: PolicyOptimizationState) -> dict[str, Tensor]:
        return state.get_diagnostics()
