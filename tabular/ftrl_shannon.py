"""FTRL with the Shannon entropy (Eq. 4.11): Algorithm 6 of the thesis, and Algorithm 5 with full information.

The `regulariser_state` [B] is cHλ + M, the denominator of η². M is the sum of the episodes' second moments.
"""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.mdp.dynamic_programming import compute_advantages, compute_occupancy
from torchmdp.settings import NonNegative, Positive
from torchmdp.tabular.estimation.confidence_sets import TransitionEstimate
from torchmdp.tabular.estimation.layers import count_states
from torchmdp.tabular.estimation.optimistic_bounds import compute_value_bonus
from torchmdp.tabular.ftrl import EpochModel, FTRLIterate, FTRLState, LossBonusFTRL
from torchmdp.tabular.solvers.newton import SolverStatus
from torchmdp.tabular.solvers.regularised_leader import RegularisedLeader, solve_shannon_leader


class ShannonConstants(NamedTuple):
    bonus_factor: Tensor
    rate_numerator: Tensor
    """Hλ, the numerator of η²."""


class LossTotals(NamedTuple):
    """The `persistent_state` of the value bonus."""

    loss_sums: Tensor
    """[H, S, A, B] the sum of the observed losses of all episodes, without bonuses."""
    episode_count: Tensor


class FTRLShannon(LossBonusFTRL):
    """Best-of-both-worlds FTRL with full information: every pair's loss is observed after each episode."""

    name = "ftrl-shannon"
    delta_exponent = 2
    full_information = True
    paper_settings: ClassVar[dict[str, Any]] = LossBonusFTRL.paper_settings | {"stability": None, "optimism": "thesis"}

    width: Positive = 0.2
    """The confidence width B of the transitions, as a multiple of the thesis's width."""
    optimism: Literal["value", "thesis"] = "value"
    """The bonus: "value" is the maximum decrease of the next value in the confidence set; "thesis" is H min(1, Σ B)."""
    bonus: NonNegative = 1
    """With unknown transitions, this multiple of the bonus is subtracted from each pair's loss."""
    stability: Positive | None = 1
    """c in η = √(Hλ / (cHλ + M)), with λ = ln |S||A|. None selects 64 H⁴, or 64 H² with known transitions."""

    def _init_components(self, task: Task) -> tuple[ShannonConstants, Tensor, LossTotals | None]:
        rate_numerator = task.horizon * math.log(count_states(task) * task.actions)
        stability = self.stability or 64 * task.horizon ** (2 if self.knows_transitions else 4)
        has_value_bonus = self.optimism == "value" and not self.knows_transitions
        bonus_factor = self.bonus * (1 if has_value_bonus else task.horizon)
        constants = ShannonConstants(task.constant(bonus_factor), task.constant(rate_numerator))
        loss_totals = LossTotals(task.zeros(*task.allowed.shape), task.constant(0)) if has_value_bonus else None
        return constants, task.zeros() + stability * rate_numerator, loss_totals

    def _build_model(self, estimate: TransitionEstimate, state: FTRLState) -> EpochModel:
        model, loss_totals = super()._build_model(estimate, state), state.persistent_state
        if loss_totals is None:
            return model
        mean_losses = loss_totals.loss_sums / loss_totals.episode_count.clamp(min=1)
        value_bonus = compute_value_bonus(estimate, mean_losses, state.allowed)
        return model._replace(bonus=state.constants.bonus_factor * value_bonus)

    def _transfer_iterate(self, state: FTRLState, model: EpochModel) -> FTRLIterate:
        # The new transitions apply to all past losses, so the bonus that bounds their error applies to them too.
        if (loss_totals := state.persistent_state) is None:
            return state.iterate
        return state.iterate._replace(cumulative_losses=loss_totals.loss_sums - loss_totals.episode_count * model.bonus)

    def _process_feedback(self, state: FTRLState, feedback: Feedback) -> tuple[Tensor, Tensor, LossTotals | None]:
        assert feedback.all_losses is not None
        adjusted_losses = self._subtract_bonus(feedback.all_losses, state.model)  # Eq. 4.9

        # M increases by the smaller of the second moments of the losses and of the advantages Q - V.
        mdp_tensors = state.build_mdp_tensors(adjusted_losses)
        occupancy = compute_occupancy(mdp_tensors, feedback.policy)
        advantages = compute_advantages(mdp_tensors, feedback.policy)
        loss_moment = (occupancy * adjusted_losses.square()).sum((0, 1, 2))
        advantage_moment = (occupancy * advantages.square()).sum((0, 1, 2))
        rate_denominator = state.iterate.regulariser_state + torch.minimum(loss_moment, advantage_moment)

        if (loss_totals := state.persistent_state) is not None:
            loss_totals = LossTotals(loss_totals.loss_sums + feedback.all_losses, loss_totals.episode_count + 1)
        return adjusted_losses, rate_denominator, loss_totals

    def _solve_leader(self, state: FTRLState) -> tuple[RegularisedLeader, SolverStatus]:
        cumulative_losses, rate_denominator, leader = state.iterate
        learning_rate = (state.constants.rate_numerator / rate_denominator).sqrt()
        return solve_shannon_leader(
            leader, cumulative_losses, learning_rate, state.model.polytope, state.initial, state.allowed
        )
