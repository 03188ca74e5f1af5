"""Exponential weights over a policy set, from least-squares estimates that all policies share (Algorithm 4).

Each policy's score is linear in a few cumulative sums, so the state has no per-policy entry. Subclasses define the
rates, in terms of s_k = √(ln(N/δ) / (D k)).
"""

import math
from abc import abstractmethod
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from torchmdp.learner import Feedback, Task
from torchmdp.linear.blocks import BlockLearner, BlockSchedule, get_observed_losses, scale_targets
from torchmdp.linear.certificate import Certificate, ScoreThreshold
from torchmdp.linear.pending_sums import PendingSums, separate_episodes
from torchmdp.linear.regression.geometry import Geometry, build_geometry, count_regression_steps
from torchmdp.linear.regression.softmax_weights import SoftmaxWeights
from torchmdp.linear.screener import SelectRows
from torchmdp.linear.solvers.design import Design, compute_g_optimal_design
from torchmdp.policy_sets.weights import Weights
from torchmdp.settings import Positive
from torchmdp.utils.pytrees import map_tensors, select_tensors

Estimator = Literal["realised", "centred", "paper"]

MAX_EXPLORATION_RATE = 0.5
"""The upper bound on γ (Algorithm 4, line 1)."""


class HedgeTotals(NamedTuple):
    """Sums over all past episodes."""

    episode_count: Tensor
    """[B] the number of completed episodes."""
    estimates: Tensor
    """[R, B] the sum of θ̂, estimated from the centred losses."""
    bonus_coefficients: Tensor
    """[P, B] the sum of `bonus_rate` × the leverage coefficients."""
    entropy: Tensor
    """[B] the sum of the entropy of the exponential weights, in nats."""


class HedgeRates(NamedTuple):
    learning_rate: Tensor
    """[B] η, the learning rate of the exponential weights."""
    exploration_rate: Tensor
    """[B] γ, the weight of the G-optimal design."""
    bonus_rate: Tensor
    """[B] each episode subtracts this multiple of a policy's leverage from its estimated loss."""


class BlockParameters(NamedTuple):
    """The parameters that are constant during a block."""

    rates: HedgeRates
    logit_coefficients: Tensor
    """[P, B] their product with a policy's row is ln w_k(π)."""
    baseline: Tensor
    """[H, B] the value subtracted from each step's loss. It shifts the estimates of all policies equally."""
    min_logit: Tensor | None = None
    """[B] a policy with a lower logit has weight 0. None without a cutoff."""


class HedgeState(NamedTuple):
    constants: Any
    """The result of `_build_constants`."""
    baseline_memory: Tensor
    """0-d, in episodes. It is infinite if the baseline is constant."""
    geometry: Geometry
    design: Design
    block_schedule: BlockSchedule
    totals: HedgeTotals
    next_baseline: Tensor
    """[H, B] the baseline of the next block."""
    block_parameters: BlockParameters
    entropy: Tensor
    """[B] `HedgeMixture.entropy` at the last update."""
    leader_index: Tensor
    """[B] `HedgeMixture.leader_index` at the last update."""
    phase_state: Any = None
    """The `PhaseState` of `BoBW`; None in other learners."""
    logit_cutoff: Tensor | None = None
    """0-d: ln N + `cutoff`, or None if every policy has a positive weight."""
    certificate: Certificate | None = None
    """Set while `geometry` is a working set."""
    pending_sums: PendingSums | None = None
    """The delayed terms of `_exchange_delayed_terms`, or None without a delay."""


class HedgeMixture(NamedTuple):
    weights: Weights
    """[N, B] p_k, the sampling probability of each policy."""
    inverse_covariance: Tensor
    """The inverse covariance Σ_h⁻¹ under `weights`."""
    entropy: Tensor
    """[B] the entropy of the exponential weights, in nats."""
    leader_index: Tensor
    """[B] the index of the policy with the largest exponential weight."""


class Hedge(BlockLearner[HedgeState]):
    supports_delay = True
    supports_aggregate_feedback = True

    estimator: Estimator = "realised"
    """Regress centred losses on the visited ("realised") or mean ("centred") features, or raw rewards ("paper")."""
    baseline: bool = True
    """Subtract the running mean from the losses. The estimator "paper" ignores this setting."""
    baseline_memory: Positive = 200
    """The approximate window length of that running mean, in episodes."""
    cutoff: Positive | None = 9
    """In a large set, a policy has weight 0 if its logit is more than ln N + `cutoff` below the previous leader's."""

    def init(self, task: Task) -> HedgeState:
        """Return the state with uniform weights and the G-optimal design g (line 2)."""
        geometry = build_geometry(task, self._has_realised_regressors(task), self.precision, self._uses_screening(task))
        has_cutoff, policy_count = self._has_cutoff(task), geometry.moments.policy_count
        has_running_baseline = self.baseline and self.estimator != "paper"
        # With a baseline of 1, the centred losses are the negated rewards, which the paper regresses.
        constant_baseline = 1.0 if self.estimator == "paper" else 0.0
        baseline = task.zeros(count_regression_steps(task)) + (0.5 if has_running_baseline else constant_baseline)
        row_length = geometry.moments.row_length
        initial_rates = HedgeRates(task.zeros() + torch.inf, task.zeros(), task.zeros())
        state = HedgeState(
            constants=self._build_constants(task, geometry),
            baseline_memory=task.constant(self.baseline_memory if has_running_baseline else torch.inf),
            geometry=geometry,
            design=compute_g_optimal_design(geometry, is_sparse=has_cutoff),
            block_schedule=BlockSchedule.from_task(task, self.block),
            totals=HedgeTotals(
                episode_count=task.zeros(),
                estimates=task.zeros(geometry.basis.parameter_count),
                bonus_coefficients=task.zeros(row_length),
                entropy=task.zeros(),
            ),
            next_baseline=baseline,
            block_parameters=BlockParameters(initial_rates, task.zeros(row_length), baseline),
            entropy=task.zeros(),
            leader_index=task.zeros().long(),
            logit_cutoff=task.constant(math.log(policy_count) + (self.cutoff or 0)) if has_cutoff else None,
            pending_sums=PendingSums.from_task(task, self.block, geometry.basis.parameter_count + len(baseline) + 1),
        )
        state = map_tensors(lambda tensor: tensor.to(geometry.rank.device), state)
        return state._replace(block_parameters=self._compute_block_parameters(state))

    def policy(self, state: HedgeState) -> HedgeMixture:
        mixture = self._compute_local_mixture(state)
        if isinstance(mixture.weights, Tensor):
            return mixture._replace(weights=self._export_weights(mixture.weights, state.geometry.moments.shard))
        return mixture

    def update(self, state: HedgeState, feedback: Feedback) -> HedgeState:
        """Accumulate the estimates (line 6) and bonuses (line 7), and update the weights if the block is complete."""
        assert feedback.played is not None
        mixture, episode_count = feedback.policy, feedback.played.sum()
        basis, totals, block_parameters = state.geometry.basis, state.totals, state.block_parameters
        centred_losses = centre_losses(state, feedback)
        block_schedule, is_block_complete = state.block_schedule.advance_episodes(feedback)
        targets = scale_targets(centred_losses, feedback)
        if state.pending_sums is None:
            estimates = basis.estimate_parameters(mixture.inverse_covariance, feedback, targets)
        else:
            state, estimates, baseline_increment = _exchange_delayed_terms(state, feedback, targets)
        leverage_coefficients = basis.compute_leverage_coefficients(mixture.inverse_covariance)
        bonus_coefficients = episode_count * block_parameters.rates.bonus_rate * leverage_coefficients
        if state.pending_sums is None:
            baseline_increment = centred_losses.sum(1) / (state.block_schedule.length + state.baseline_memory)
        state = state._replace(
            block_schedule=block_schedule,
            totals=HedgeTotals(
                episode_count=totals.episode_count + episode_count,
                estimates=totals.estimates + estimates,
                bonus_coefficients=totals.bonus_coefficients + bonus_coefficients,
                entropy=totals.entropy + episode_count * mixture.entropy,
            ),
            next_baseline=state.next_baseline + baseline_increment,
            entropy=mixture.entropy,
            leader_index=mixture.leader_index,
        )
        next_block_parameters = self._compute_block_parameters(state)
        return state._replace(
            block_parameters=select_tensors(is_block_complete, next_block_parameters, block_parameters)
        )

    def diagnostics(self, state: HedgeState) -> dict[str, Tensor]:
        rates = state.block_parameters.rates
        return {
            "entropy": state.entropy,
            "policy_index": state.geometry.get_input_indices(state.leader_index),
            "learning_rate": rates.learning_rate,
            "exploration": rates.exploration_rate,
        }

    def list_sharded_tensors(self, state: HedgeState) -> list[Tensor]:
        return [*super().list_sharded_tensors(state), state.design.weights]

    def get_score_threshold(self, state: HedgeState) -> ScoreThreshold:
        block_parameters = state.block_parameters
        assert block_parameters.min_logit is not None
        return ScoreThreshold(block_parameters.logit_coefficients, block_parameters.min_logit)

    def list_required_policies(self, state: HedgeState) -> Tensor:
        design_indices = state.geometry.moments.shard.find_nonzero_indices(state.design.weights[:, 0])
        return torch.cat([design_indices, state.leader_index])

    def restrict_policy_fields(self, state: HedgeState, policy_indices: Tensor, select_rows: SelectRows) -> HedgeState:
        return state._replace(
            design=state.design._replace(weights=select_rows(state.design.weights)),
            leader_index=torch.searchsorted(policy_indices, state.leader_index),
        )

    def expand_policy_fields(
        self, restricted_state: HedgeState, previous_state: HedgeState, policy_indices: Tensor
    ) -> HedgeState:
        leader_index = policy_indices[restricted_state.leader_index]
        return restricted_state._replace(design=previous_state.design, leader_index=leader_index)

    def get_structure(self) -> Self:
        # The traced graph depends on the settings only through the state and its shapes.
        return self.model_copy(update=dict.fromkeys(type(self).model_fields))

    @property
    def _uses_realised_features(self) -> bool:
        return self.estimator == "realised"

    def _has_cutoff(self, task: Task) -> bool:
        return self.cutoff is not None and task.policies is not None and task.policies.is_large

    def _uses_screening(self, task: Task) -> bool:
        return super()._uses_screening(task) and self._has_cutoff(task)

    def _count_weight_elements(self, task: Task) -> int:
        return 2 if self._uses_float32_rows(task) else super()._count_weight_elements(task)

    def _compute_local_mixture(self, state: HedgeState) -> HedgeMixture:
        """Return p_k = (1 - γ) w_k / W_k + γ g (line 4), with the weights of this rank's policies."""
        moments, block_parameters, design = state.geometry.moments, state.block_parameters, state.design
        softmax = moments.compute_softmax(block_parameters.logit_coefficients, block_parameters.min_logit)
        exploration_rate = block_parameters.rates.exploration_rate
        weights: Weights
        if isinstance(softmax.weights, Tensor):
            weights = (1 - exploration_rate) * softmax.weights + exploration_rate * design.weights
        else:
            weights = SoftmaxWeights(softmax.weights, exploration_rate, design.weights, moments.shard)
        covariance = (1 - exploration_rate) * softmax.covariance + exploration_rate * design.covariance
        inverse_covariance = state.geometry.basis.invert_covariance(covariance)
        return HedgeMixture(weights, inverse_covariance, softmax.entropy, softmax.leader_index)

    def _compute_covariance(self, state: HedgeState, mixture: HedgeMixture) -> Tensor:
        return state.geometry.basis.restore_covariance(mixture.inverse_covariance)

    def _compute_block_parameters(self, state: HedgeState) -> BlockParameters:
        """Return the next block's parameters, with ln w_k = -η × the optimistic cumulative loss (lines 8 and 9)."""
        rates, totals = self._compute_rates(state), state.totals
        loss_coefficients = state.geometry.basis.compute_value_coefficients(totals.estimates)
        logit_coefficients = rates.learning_rate * (totals.bonus_coefficients - loss_coefficients)
        if state.logit_cutoff is None:
            return BlockParameters(rates, logit_coefficients, state.next_baseline)
        # The previous leader's logit is at most the maximum, and is known before the pass over the table.
        leader_logit = (state.geometry.moments.get_rows(state.leader_index).T * logit_coefficients).sum(0)
        return BlockParameters(rates, logit_coefficients, state.next_baseline, leader_logit - state.logit_cutoff)

    @abstractmethod
    def _build_constants(self, task: Task, geometry: Geometry) -> Any:
        """Return the constants of `_compute_rates`, as a named tuple of 0-d tensors."""

    @abstractmethod
    def _compute_rates(self, state: HedgeState) -> HedgeRates:
        """Return the rates of the next block. `state.block_parameters` are still those of the previous block."""


def centre_losses(state: HedgeState, feedback: Feedback) -> Tensor:
    """Return the losses [H, E, B] minus the block's baseline, and 0 where `feedback.played` is false."""
    assert feedback.played is not None
    baseline = state.block_parameters.baseline
    return (get_observed_losses(feedback, len(baseline)) - baseline[:, None]) * feedback.played[:, None]


def _exchange_delayed_terms(
    state: HedgeState, feedback: Feedback, targets: Tensor
) -> tuple[HedgeState, Tensor, Tensor]:
    """Store each episode's θ̂ and losses, and return the state, and the sum of θ̂ and baseline increment that arrive."""
    assert state.pending_sums is not None and feedback.played is not None
    basis, baseline = state.geometry.basis, state.next_baseline
    inverse_covariance = feedback.policy.inverse_covariance.tile(len(feedback.played))
    estimates = basis.estimate_parameters(inverse_covariance, *separate_episodes(feedback, targets))
    # The losses are stored uncentred: increments relative to an old baseline would make the baseline oscillate.
    losses = get_observed_losses(feedback, len(baseline))
    losses_and_counts = torch.cat([losses, torch.ones_like(losses[:1])]) * feedback.played[:, None]
    terms = torch.cat([estimates, losses_and_counts.flatten(1)])
    pending_sums, arrived_sum = state.pending_sums.exchange_terms(terms, feedback, state.block_schedule)
    estimate_sum, loss_sum, arrival_count = arrived_sum.split([len(estimates), len(baseline), 1])
    baseline_increment = (loss_sum - arrival_count * baseline) / (arrival_count + state.baseline_memory)
    return state._replace(pending_sums=pending_sums), estimate_sum, baseline_increment
