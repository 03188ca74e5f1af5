"""LinUCB over a policy set: ridge regression at each step, then the policy with the lowest optimistic loss."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.linear.blocks import BlockLearner, BlockSchedule, get_observed_losses, scale_targets
from torchmdp.linear.certificate import Certificate, ScoreThreshold
from torchmdp.linear.pending_sums import PendingSums, separate_episodes
from torchmdp.linear.regression.covariance import DenseBasis
from torchmdp.linear.regression.geometry import Geometry, build_geometry
from torchmdp.linear.screener import SelectRows
from torchmdp.loops import when
from torchmdp.policy_sets.weights import Weights
from torchmdp.settings import NonNegative, Positive
from torchmdp.tensors import MIN_POSITIVE
from torchmdp.utils.pytrees import map_tensors

_PRIOR_MEAN_LOSS = 0.5
_SCORE_MARGIN = 1e-5
"""Exceeds the tie tolerance and the float32 rounding of an optimistic loss."""


class LinUCBState(NamedTuple):
    bonus_factor: Tensor
    """0-d: the setting `bonus`."""
    log_confidence: Tensor
    """0-d: ln(N/δ), for the policy count N and the failure probability δ."""
    geometry: Geometry
    block_schedule: BlockSchedule
    gram: Tensor
    """[P, B] the ridge term plus the sum of φ φᵀ."""
    loss_sums: Tensor
    """[R, B] the sum of φ × (loss - prior mean)."""
    selected_index: Tensor
    """[B] the index of the current block's policy."""
    threshold: ScoreThreshold | None = None
    """Set if the learner screens. A policy with a lower score has a higher optimistic loss than the selected one."""
    certificate: Certificate | None = None
    """Set while `geometry` is a working set."""
    pending_sums: PendingSums | None = None
    """The delayed terms of `gram` and `loss_sums`, or None without a delay."""


class OneHotMixture(NamedTuple):
    weights: Weights
    """[N, B] 1 for the selected policy, and 0 for the others."""


class LinUCB(BlockLearner[LinUCBState]):
    """Optimism over a policy set: the lowest regret for i.i.d. losses, but an adversary can cause linear regret."""

    name = "linucb"
    supports_delay = True
    supports_aggregate_feedback = True
    paper_settings: ClassVar[dict[str, Any]] = {"regressors": "mean", "block": 0}

    regressors: Literal["realised", "mean"] = "realised"
    """Regress on the visited features, or on the policy's mean features."""
    bonus: NonNegative = 0.5
    """The bonus, as a multiple of √(2 ln(N k / δ) × leverage)."""
    ridge: Positive = 1
    """λ, the ridge penalty on whitened features."""

    def init(self, task: Task) -> LinUCBState:
        geometry = build_geometry(task, self._has_realised_regressors(task), self.precision, self._uses_screening(task))
        term_count = geometry.moments.row_length + geometry.basis.parameter_count
        state = LinUCBState(
            bonus_factor=task.constant(self.bonus),
            log_confidence=task.constant(math.log(geometry.moments.policy_count / self.delta)),
            geometry=geometry,
            block_schedule=BlockSchedule.from_task(task, self.block),
            gram=self.ridge * geometry.basis.identity_covariance.repeat(1, task.seeds),
            loss_sums=task.zeros(geometry.basis.parameter_count),
            selected_index=task.zeros().long(),
            pending_sums=PendingSums.from_task(task, self.block, term_count),
        )
        if self._uses_screening(task):
            state = state._replace(threshold=ScoreThreshold(task.zeros(geometry.moments.row_length), task.zeros()))
        return _select_optimistic_policy(map_tensors(lambda tensor: tensor.to(geometry.rank.device), state))

    def policy(self, state: LinUCBState) -> OneHotMixture:
        shard = state.geometry.moments.shard
        return OneHotMixture(self._export_weights(shard.mask_policy(state.selected_index).double(), shard))

    def update(self, state: LinUCBState, feedback: Feedback) -> LinUCBState:
        """Add the episodes to the regression, and select a new policy if the block is complete."""
        assert feedback.played is not None
        basis = state.geometry.basis
        step_count = len(basis.whitening_maps) if isinstance(basis, DenseBasis) else len(feedback.losses)
        losses = get_observed_losses(feedback, step_count)
        episode_mask = feedback.played[:, None].double().expand_as(losses)
        block_schedule, is_block_complete = state.block_schedule.advance_episodes(feedback)
        # With Σ⁻¹ = I, `estimate_parameters` returns the sum of φ × target.
        identity = basis.invert_covariance(basis.identity_covariance).tile(len(state.selected_index))
        targets = scale_targets((losses - _PRIOR_MEAN_LOSS) * episode_mask, feedback)
        if (pending_sums := state.pending_sums) is None:
            gram = state.gram + basis.compute_gram(feedback, episode_mask)
            loss_sums = state.loss_sums + basis.estimate_parameters(identity, feedback, targets)
        else:
            gram_terms = basis.compute_gram(*separate_episodes(feedback, episode_mask))
            loss_terms = basis.estimate_parameters(
                identity.tile(len(feedback.played)), *separate_episodes(feedback, targets)
            )
            terms = torch.cat([gram_terms, loss_terms])
            pending_sums, arrived_sum = pending_sums.exchange_terms(terms, feedback, state.block_schedule)
            gram = state.gram + arrived_sum[: len(gram_terms)]
            loss_sums = state.loss_sums + arrived_sum[len(gram_terms) :]
        state = state._replace(block_schedule=block_schedule, gram=gram, loss_sums=loss_sums, pending_sums=pending_sums)
        return when(is_block_complete, _select_optimistic_policy, state)

    def diagnostics(self, state: LinUCBState) -> dict[str, Tensor]:
        return {"policy_index": state.geometry.get_input_indices(state.selected_index)}

    def list_required_policies(self, state: LinUCBState) -> Tensor:
        return state.selected_index

    def restrict_policy_fields(
        self, state: LinUCBState, policy_indices: Tensor, select_rows: SelectRows
    ) -> LinUCBState:
        return state._replace(selected_index=torch.searchsorted(policy_indices, state.selected_index))

    def expand_policy_fields(
        self, restricted_state: LinUCBState, previous_state: LinUCBState, policy_indices: Tensor
    ) -> LinUCBState:
        return restricted_state._replace(selected_index=policy_indices[restricted_state.selected_index])

    def reselect_policies(self, state: LinUCBState) -> LinUCBState:
        # The threshold changes only at the start of a block, so only then can a working set become invalid.
        return state._replace(selected_index=_select_optimistic_policy(state).selected_index)

    def get_score_threshold(self, state: LinUCBState) -> ScoreThreshold:
        assert state.threshold is not None
        return state.threshold

    def _compute_covariance(self, state: LinUCBState, mixture: OneHotMixture) -> Tensor:
        return state.geometry.moments.get_rows(state.selected_index).T

    @property
    def _uses_realised_features(self) -> bool:
        return self.regressors == "realised"


def _select_optimistic_policy(state: LinUCBState) -> LinUCBState:
    """Return `state` with the policy that minimises estimated loss - `bonus` √(2 ln(N k / δ) × leverage)."""
    basis, shard = state.geometry.basis, state.geometry.moments.shard
    inverse_gram = basis.invert_covariance(state.gram)
    loss_coefficients = basis.compute_value_coefficients(basis.apply_inverse(inverse_gram, state.loss_sums))
    # Concatenated coefficients need only one pass over the policy table.
    leverage_coefficients = basis.compute_leverage_coefficients(inverse_gram)
    coefficients = torch.cat([loss_coefficients, leverage_coefficients], 1)
    estimated_losses, leverages = state.geometry.moments.compute_scores(coefficients).chunk(2, 1)
    squared_radius = 2 * (state.log_confidence + (state.block_schedule.start + 1).double().log())
    bonuses = state.bonus_factor * (squared_radius * leverages.clamp(min=0)).sqrt()
    optimistic_losses = estimated_losses - bonuses
    state = state._replace(selected_index=shard.find_minimum(optimistic_losses))
    if state.threshold is None:
        return state
    # √leverage ≤ (leverage / t + t) / 2 for any t > 0, so a linear function of the row bounds the optimistic loss.
    tangent_point = (shard.compute_sum(leverages) / shard.policy_count).clamp(min=MIN_POSITIVE).sqrt()
    half_radius = state.bonus_factor * squared_radius.sqrt() / 2
    threshold = ScoreThreshold(
        coefficients=half_radius / tangent_point * leverage_coefficients - loss_coefficients,
        min_score=-shard.compute_min(optimistic_losses) - half_radius * tangent_point - _SCORE_MARGIN,
    )
    return state._replace(threshold=threshold)
