"""UOB-REPS-C, the variant of UOB-REPS for corrupted transitions: Algorithm 8 of the thesis."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.mdp.dynamic_programming import normalise_policy
from torchmdp.settings import NonNegative, Positive
from torchmdp.tabular.base import KnownCorruptionMixin, OccupancyLearner, compute_policy_entropy
from torchmdp.tabular.estimation.amortised_bonus import AmortisedBonus
from torchmdp.tabular.estimation.confidence_sets import Bounds, EpochCounter, TransitionEstimate
from torchmdp.tabular.estimation.layers import count_states
from torchmdp.tabular.estimation.loss_estimators import estimate_losses
from torchmdp.tabular.estimation.optimistic_bounds import compute_upper_occupancy_table
from torchmdp.tabular.solvers.log_barrier import Occupancy, solve_mirror_step
from torchmdp.tabular.solvers.newton import SolverStatus
from torchmdp.tabular.solvers.projection import LogOccupancy
from torchmdp.visits import at_visits


class UOBREPSCState(NamedTuple):
    allowed: Tensor
    initial: Tensor
    learning_rate: Tensor
    """The learning rate η at t = 1, before it is clipped to `max_learning_rate`."""
    max_learning_rate: Tensor
    effective_time: Tensor
    """[B] the time t, by whose square root η is divided."""
    bonus: AmortisedBonus
    epoch_counter: EpochCounter
    bounds: Bounds
    occupancy: Occupancy
    solver_status: SolverStatus


class UOBREPSC(KnownCorruptionMixin, OccupancyLearner[UOBREPSCState]):
    """Log-barrier mirror descent with enlarged confidence sets and bonuses, for a known transition corruption."""

    name = "uob-reps-c"
    paper_settings: ClassVar[dict[str, Any]] = (
        OccupancyLearner.paper_settings
        | KnownCorruptionMixin.paper_corruption_settings
        | {"rate_cap": None, "bonus": 1, "anytime": False, "delta": None}
    )

    learning_rate: Positive = 1
    """The learning rate η, as a multiple of √(|S|²|A|ι / (H t))."""
    rate_cap: Positive | None = 0.5
    """The maximum learning rate η. None selects the thesis's 1 / 8H."""
    bonus: NonNegative = 0.03
    """The amortised bonus, as a multiple of 4 H / u."""
    anytime: bool = True
    """Use the current episode as t in η, instead of the episode count T."""

    def init(self, task: Task) -> UOBREPSCState:
        base_rate = count_states(task) * math.sqrt(task.actions * self._compute_log_confidence(task) / task.horizon)
        epoch_counter = self._build_epoch_counter(task)
        uniform_occupancy = LogOccupancy.from_uniform_distribution(task.allowed, task.seeds)
        return UOBREPSCState(
            allowed=task.allowed,
            initial=task.initial,
            learning_rate=task.constant(self.learning_rate * base_rate),
            max_learning_rate=task.constant(self.rate_cap or 1 / (8 * task.horizon)),
            effective_time=task.zeros() + (1 if self.anytime else task.episodes),
            bonus=AmortisedBonus.from_task(task, self.bonus, self._get_corruption(task)),
            epoch_counter=epoch_counter,
            bounds=epoch_counter.estimate_transitions().compute_bounds(),
            occupancy=Occupancy(uniform_occupancy.log_mass.exp(), uniform_occupancy.transition),
            solver_status=SolverStatus(task.zeros(), task.zeros()),
        )

    def policy(self, state: UOBREPSCState) -> Tensor:
        return normalise_policy(state.occupancy.mass)

    def update(self, state: UOBREPSCState, feedback: Feedback) -> UOBREPSCState:
        # The loss estimate (Eq. 2.8) and the amortised bonus (Eq. 5.2).
        upper_occupancy = compute_upper_occupancy_table(feedback.policy, state.bounds, state.initial)
        loss_estimate = estimate_losses(feedback, at_visits(upper_occupancy[:, :, None] * feedback.policy, feedback))
        bonus_state, bonus = state.bonus.record_episode(upper_occupancy)

        # The confidence set (Eq. 2.5) changes if the epoch ends.
        epoch_counter, bounds = state.epoch_counter.record_episode(
            feedback, state.bounds, TransitionEstimate.compute_bounds
        )

        # Eq. 5.3: a log-barrier mirror descent step within the new confidence set.
        learning_rate = torch.minimum(state.learning_rate * state.effective_time.rsqrt(), state.max_learning_rate)
        occupancy, solver_status = solve_mirror_step(
            state.occupancy, learning_rate * (loss_estimate - bonus), bounds, state.initial, state.allowed
        )
        return state._replace(
            effective_time=state.effective_time + self.anytime,
            bonus=bonus_state,
            epoch_counter=epoch_counter,
            bounds=bounds,
            occupancy=occupancy,
            solver_status=solver_status,
        )

    def diagnostics(self, state: UOBREPSCState) -> dict[str, Tensor]:
        entropy = compute_policy_entropy(self.policy(state), state.occupancy.mass)
        return state.solver_status.get_diagnostics() | {"epoch": state.epoch_counter.epoch, "entropy": entropy}
