"""Best of both worlds, by detection of adversarial losses.

Algorithms 1 to 3 of "Simultaneously Learning Stochastic and Adversarial Markov Decision Process with Linear Function
Approximation", in losses. Line numbers refer to Algorithm 2. Phase 1 is Geometric Hedge. Phase 2 exploits the
estimated best policy π̂ and explores according to OP, until an exit test starts a new epoch. k counts the episodes of
the epoch, and k0 those of its phase 1.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from torchmdp.learner import DENSE_WEIGHT_ELEMENT_COUNT, Feedback, Task
from torchmdp.linear.bobw_detection import (
    CHUNK_ELEMENT_COUNT,
    accumulate_exit_statistics,
    compute_gap_test_threshold,
    estimate_episode_parameters,
    evaluate_catoni_gap_test,
    evaluate_entry_tests,
    evaluate_regret_test,
    evaluate_two_moment_gap_test,
)
from torchmdp.linear.bobw_log import EstimateLog, compute_log_lengths
from torchmdp.linear.bobw_state import ExitStatistics, OPSolution, PhaseState, Thresholds
from torchmdp.linear.certificate import ScoreThreshold
from torchmdp.linear.geometric_hedge import GeometricHedge
from torchmdp.linear.hedge import HedgeMixture, HedgeState, centre_losses
from torchmdp.linear.regression.geometry import Geometry
from torchmdp.linear.screener import SelectRows
from torchmdp.linear.solvers.allocation import solve_allocation
from torchmdp.loops import when
from torchmdp.settings import Positive, Probability
from torchmdp.utils.pytrees import map_tensors, select_tensors


class BoBW(GeometricHedge):
    """Geometric Hedge until the best gap is significant, then only the exploration that detects adversarial losses."""

    name = "bobw"
    supports_delay = False  # the thresholds of its tests assume immediate feedback for each step
    supports_aggregate_feedback = False
    paper_settings: ClassVar[dict[str, Any]] = GeometricHedge.paper_settings | {"exit_margin": 20, "resolve_growth": 1}

    deviation: Positive | None = None
    """C1, as a multiple of D ln(N K / δ). By default 2^-12, or 2^-11 with the paper's estimator. Paper: 2^15 H²."""
    beta: Positive | None = None
    """β_k, as a multiple of ln(N k / δ). By default 1.5, or 3 with the paper's estimator. Paper: 2^15 H."""
    first_length: Positive = 4
    """L0, the minimum length of phase 1 in the first epoch, as a multiple of D ln(N/δ)."""
    entry_slack: Positive = 5
    """The factor in test (3)."""
    entry_margin: Positive = 25
    """The factor in test (4)."""
    exit_margin: Positive = 50
    """The factor in test (9)."""
    window_low: Probability = 0.39
    """Test (8) ends the epoch if a gap is below this multiple of its initial estimate."""
    window_high: Annotated[float, Field(gt=1)] = 1.81
    """Test (8) ends the epoch if a gap is above this multiple of its initial estimate."""
    # The default is not in `paper_settings`, which would take precedence over the implied setting of a stored run.
    gap_test: Literal["two-moment", "catoni"] | None = None
    """Test (8). By default "two-moment", in constant memory. Paper: "catoni", which logs θ̂ in each episode."""
    resolve_growth: Annotated[float, Field(ge=1)] = 1.25
    """OP is solved again whenever k has grown by this factor."""

    def init(self, task: Task) -> HedgeState:
        """Return the state at the start of the first epoch, with L = L0 (Algorithm 1, line 1)."""
        state = super().init(task)
        geometry = state.geometry
        policy_count, parameter_count = geometry.moments.shard.local_policy_count, geometry.basis.parameter_count
        thresholds = self._build_thresholds(task, geometry)
        min_length = self.first_length * geometry.rank.item() * thresholds.log_confidence.item()
        phase_state = PhaseState(
            thresholds=thresholds,
            min_phase_1_length=task.zeros() + min_length,
            entry_episode=task.zeros(),
            centred_loss_sum=task.zeros(),
            op_solution=OPSolution(
                best_index=task.zeros().long(),
                gaps=task.zeros(policy_count),
                weights=task.zeros(policy_count),
                inverse_covariance=geometry.basis.invert_covariance(state.design.covariance.repeat(1, task.seeds)),
                relative_excess=task.zeros(),
                solve_episode=task.zeros(),
            ),
            exit_statistics=ExitStatistics(
                best_loss_sum=task.zeros(),
                observed_loss_sum=task.zeros(),
                estimate_sum=task.zeros(parameter_count),
                outer_product_sum=task.zeros(parameter_count, parameter_count),
                episode_over_beta_sum=task.zeros(),
            ),
            needs_solve=task.zeros().bool(),
            exit_counts=task.zeros(2),
            epoch=task.zeros() + 1,
            estimate_log=EstimateLog.from_task(task, parameter_count, self.block) if self._uses_catoni_test else None,
        )
        return state._replace(phase_state=map_tensors(lambda tensor: tensor.to(geometry.rank.device), phase_state))

    def _compute_local_mixture(self, state: HedgeState) -> HedgeMixture:
        """Return the mixture of Geometric Hedge in phase 1 (line 4), and p̃_k in phase 2 (line 12)."""
        hedge_mixture, op_solution = super()._compute_local_mixture(state), state.phase_state.op_solution
        if not isinstance(hedge_mixture.weights, Tensor):
            hedge_mixture = hedge_mixture._replace(weights=hedge_mixture.weights.convert_to_dense())
        op_mixture = hedge_mixture._replace(
            weights=op_solution.weights,
            inverse_covariance=op_solution.inverse_covariance,
            leader_index=op_solution.best_index,
        )
        return select_tensors(state.phase_state.is_phase_2, op_mixture, hedge_mixture)

    def update(self, state: HedgeState, feedback: Feedback) -> HedgeState:
        """Update Hedge (line 4) and the exit statistics (line 13), and evaluate the tests if the block is complete."""
        phase_state: PhaseState = state.phase_state
        is_phase_2, centred_losses = phase_state.is_phase_2, centre_losses(state, feedback)

        def record_episodes(phase_state: PhaseState) -> PhaseState:
            estimates = estimate_episode_parameters(state, feedback, centred_losses)
            statistics = accumulate_exit_statistics(state, feedback, centred_losses, estimates)
            if (estimate_log := phase_state.estimate_log) is not None:
                estimate_log = estimate_log.buffer_estimates(estimates, feedback, state.block_schedule, is_phase_2)
            statistics = select_tensors(is_phase_2, statistics, phase_state.exit_statistics)
            return phase_state._replace(exit_statistics=statistics, estimate_log=estimate_log)

        phase_state = when(is_phase_2.any(), record_episodes, phase_state)._replace(
            centred_loss_sum=phase_state.centred_loss_sum + centred_losses.sum((0, 1))
        )
        _, is_block_complete = state.block_schedule.advance_episodes(feedback)
        updated_state = super().update(state, feedback)._replace(phase_state=phase_state)
        return when(is_block_complete, self._update_phase, updated_state)

    def _update_phase(self, state: HedgeState) -> HedgeState:
        """Enter phase 2 (lines 5 and 6), request a new solution of OP, or evaluate the exit tests that need no log."""
        phase_state: PhaseState = state.phase_state
        geometry, episode_count, is_phase_2 = state.geometry, state.totals.episode_count, phase_state.is_phase_2
        estimate_sum = torch.where(is_phase_2, phase_state.exit_statistics.estimate_sum, state.totals.estimates)
        loss_coefficients = geometry.basis.compute_value_coefficients(estimate_sum)
        estimated_losses = geometry.moments.compute_scores(loss_coefficients)
        needs_update = is_phase_2 & _is_solution_stale(phase_state, episode_count)
        if state.certificate is not None:  # `settle` repeats the tests on the whole set if one may pass
            may_enter = evaluate_entry_tests(state, estimated_losses, _bound_excluded_losses(state, loss_coefficients))
            may_exit = evaluate_regret_test(phase_state) | evaluate_two_moment_gap_test(state, estimated_losses)
            violations = state.certificate.find_violations(geometry.basis, self.get_score_threshold(state))
            needs_solve = torch.where(is_phase_2, needs_update | may_exit | violations.any((0, 1)), may_enter)
            return state._replace(phase_state=phase_state._replace(needs_solve=needs_solve))

        should_enter = ~is_phase_2 & evaluate_entry_tests(state, estimated_losses)
        phase_state = phase_state._replace(
            entry_episode=torch.where(should_enter, episode_count, phase_state.entry_episode),
            needs_solve=should_enter | needs_update,
        )
        state = state._replace(phase_state=phase_state)
        if phase_state.estimate_log is not None:  # `settle` evaluates the exit tests
            return state
        return self._apply_exit_tests(state, evaluate_two_moment_gap_test(state, estimated_losses), is_phase_2)

    def _apply_exit_tests(self, state: HedgeState, gap_test_mask: Tensor, seed_mask: Tensor) -> HedgeState:
        """Start a new epoch for the seeds in `seed_mask` where `gap_test_mask` or test (9) is true (lines 15, 16)."""
        phase_state: PhaseState = state.phase_state
        exit_mask = torch.stack([gap_test_mask, evaluate_regret_test(phase_state)]) & seed_mask
        should_exit = exit_mask.any(0)

        # A new epoch restarts all sums, and sets L = 2 k0 (Algorithm 1, line 4).
        totals, exit_statistics, centred_loss_sum = map_tensors(
            lambda cumulative_sum: torch.where(should_exit, 0.0, cumulative_sum),
            (state.totals, phase_state.exit_statistics, phase_state.centred_loss_sum),
        )
        phase_state = phase_state._replace(
            min_phase_1_length=torch.where(should_exit, 2 * phase_state.entry_episode, phase_state.min_phase_1_length),
            entry_episode=phase_state.entry_episode * ~should_exit,
            centred_loss_sum=centred_loss_sum,
            exit_statistics=exit_statistics,
            needs_solve=phase_state.needs_solve & ~should_exit,
            exit_counts=phase_state.exit_counts + exit_mask,
            epoch=phase_state.epoch + should_exit,
        )
        state = state._replace(totals=totals, phase_state=phase_state)
        return state._replace(block_parameters=self._compute_block_parameters(state))

    def pending(self, state: HedgeState) -> Tensor:
        needs_solve, estimate_log = state.phase_state.needs_solve, state.phase_state.estimate_log
        return needs_solve if estimate_log is None else needs_solve | (estimate_log.pending_count > 0)

    def settle(self, state: HedgeState) -> HedgeState:
        """Evaluate the tests that need the whole set or the log, and then solve OP where it is requested."""
        if state.logit_cutoff is not None and state.phase_state.needs_solve.any():
            state = self._update_phase(state)
        estimate_log = state.phase_state.estimate_log
        if estimate_log is not None and (seed_mask := estimate_log.pending_count > 0).any():
            estimate_log = estimate_log.flush_buffer(int(state.block_schedule.start))
            state = state._replace(phase_state=state.phase_state._replace(estimate_log=estimate_log))
            state = self._apply_exit_tests(state, evaluate_catoni_gap_test(state, seed_mask), seed_mask)
        return self._update_op_solution(state) if state.phase_state.needs_solve.any() else state

    def _update_op_solution(self, state: HedgeState) -> HedgeState:
        """Solve OP for the seeds that have just entered phase 2, or whose solution is stale."""
        phase_state: PhaseState = state.phase_state
        seed_indices = phase_state.needs_solve.nonzero()[:, 0]
        op_solution = map_tensors(
            lambda previous_tensor, solved_tensor: previous_tensor.index_copy(-1, seed_indices, solved_tensor),
            phase_state.op_solution,
            _solve_op(state, seed_indices),
        )
        needs_solve = torch.zeros_like(phase_state.needs_solve)
        return state._replace(phase_state=phase_state._replace(op_solution=op_solution, needs_solve=needs_solve))

    def diagnostics(self, state: HedgeState) -> dict[str, Tensor]:
        phase_state: PhaseState = state.phase_state
        op_solution, is_phase_2 = phase_state.op_solution, phase_state.is_phase_2
        leader_index = torch.where(is_phase_2, op_solution.best_index, state.leader_index)
        shard = state.geometry.moments.shard
        other_gaps = op_solution.gaps.masked_fill(shard.mask_policy(op_solution.best_index), torch.inf)
        min_gap = shard.compute_min(other_gaps).nan_to_num(posinf=0)
        return super().diagnostics(state) | {
            # With a cutoff, a working set of phase 2 omits policies that have an exponential weight.
            "entropy": state.entropy if state.logit_cutoff is None else state.entropy * ~is_phase_2,
            "phase": 1 + is_phase_2,
            "epoch": phase_state.epoch,
            "policy_index": state.geometry.get_input_indices(leader_index),
            "entered_at": phase_state.entry_episode,
            "least_gap": min_gap * is_phase_2,
            "mean_gap": shard.compute_sum(op_solution.gaps) / shard.policy_count * is_phase_2,
            "op_excess": op_solution.relative_excess * is_phase_2,
            "test_8_fired": phase_state.exit_counts[0],
            "test_9_fired": phase_state.exit_counts[1],
        }

    def list_sharded_tensors(self, state: HedgeState) -> list[Tensor]:
        op_solution = state.phase_state.op_solution
        return [*super().list_sharded_tensors(state), op_solution.gaps, op_solution.weights]

    def get_score_threshold(self, state: HedgeState) -> ScoreThreshold:
        """Return two scores [2, B]: Hedge's logit twice in phase 1, and those of test (8) in phase 2."""
        hedge_threshold = map_tensors(lambda tensor: tensor.unsqueeze(-2), super().get_score_threshold(state))
        # The factor η converts losses to logits, so that the margins of both phases are comparable.
        learning_rate = state.block_parameters.rates.learning_rate
        gap_threshold = map_tensors(learning_rate.mul, compute_gap_test_threshold(state))
        return select_tensors(state.phase_state.is_phase_2, gap_threshold, hedge_threshold)

    def list_required_policies(self, state: HedgeState) -> Tensor:
        has_op_weight = ((state.phase_state.op_solution.weights > 0) & state.phase_state.is_phase_2).any(1)
        op_indices = state.geometry.moments.shard.find_nonzero_indices(has_op_weight)
        return torch.cat([super().list_required_policies(state), op_indices])

    def restrict_policy_fields(self, state: HedgeState, policy_indices: Tensor, select_rows: SelectRows) -> HedgeState:
        op_solution = state.phase_state.op_solution
        op_solution = op_solution._replace(
            best_index=torch.searchsorted(policy_indices, op_solution.best_index) * state.phase_state.is_phase_2,
            gaps=select_rows(op_solution.gaps),
            weights=select_rows(op_solution.weights),
        )
        state = state._replace(phase_state=state.phase_state._replace(op_solution=op_solution))
        return super().restrict_policy_fields(state, policy_indices, select_rows)

    def expand_policy_fields(
        self, restricted_state: HedgeState, previous_state: HedgeState, policy_indices: Tensor
    ) -> HedgeState:
        phase_state = restricted_state.phase_state._replace(op_solution=previous_state.phase_state.op_solution)
        state = restricted_state._replace(phase_state=phase_state)
        return super().expand_policy_fields(state, previous_state, policy_indices)

    def _count_weight_elements(self, task: Task) -> int:
        return 2 * DENSE_WEIGHT_ELEMENT_COUNT  # the weights of OP are dense

    def estimate_element_count(self, task: Task) -> int:
        assert task.policies is not None
        policy_count, parameter_count = len(task.policies), task.horizon * task.policies.dimension
        outer_product_count = 4 + self.get_episodes_per_update(policy_count)
        element_count = outer_product_count * parameter_count**2
        if self._uses_catoni_test:
            # An update copies the buffer, and a flush copies pages. The constant feature can add 1 to each step's rank.
            copied_length = 3 * sum(compute_log_lengths(task.episodes, self.block))
            element_count += (task.episodes + copied_length) * (parameter_count + task.horizon)
        return super().estimate_element_count(task) + element_count

    def estimate_shared_element_count(self, task: Task) -> int:
        return super().estimate_shared_element_count(task) + (6 * CHUNK_ELEMENT_COUNT if self._uses_catoni_test else 0)

    @property
    def _uses_catoni_test(self) -> bool:
        return self.constants == "paper" if self.gap_test is None else self.gap_test == "catoni"

    def _build_thresholds(self, task: Task, geometry: Geometry) -> Thresholds:
        if self.constants == "paper":
            default_deviation, default_beta = 2.0**15 * task.horizon**2, 2.0**15 * task.horizon
        elif self.estimator == "paper":
            default_deviation, default_beta = 2.0**-11, 3.0
        else:
            default_deviation, default_beta = 2.0**-12, 1.5
        deviation, rank = self.deviation or default_deviation, geometry.rank.item()
        log_confidence = math.log(geometry.moments.policy_count / self.delta)
        log_episode_count = math.log(max(2, task.episodes))
        return Thresholds(
            log_confidence=task.constant(log_confidence),
            deviation_factor=task.constant(log_episode_count * deviation * rank * (log_confidence + log_episode_count)),
            beta_factor=task.constant(self.beta or default_beta),
            entry_slack=task.constant(self.entry_slack),
            entry_margin=task.constant(self.entry_margin),
            exit_margin=task.constant(self.exit_margin),
            gap_window=torch.tensor([[self.window_low], [self.window_high]], dtype=torch.float64),
            log_resolve_growth=task.constant(max(1e-18, math.log(self.resolve_growth))),
        )


def _bound_excluded_losses(state: HedgeState, loss_coefficients: Tensor) -> Tensor:
    """Return a lower bound [B] on the estimated losses of the policies outside the working set."""
    assert state.certificate is not None
    # The bound is tightest for coefficients near the logits, which are about -η times the losses.
    learning_rate = state.block_parameters.rates.learning_rate
    score_bounds = state.certificate.compute_score_bounds(
        state.geometry.basis, -learning_rate * loss_coefficients[:, None]
    )
    return -score_bounds[:, 0].amax(0) / learning_rate


def _is_solution_stale(phase_state: PhaseState, episode_count: Tensor) -> Tensor:
    """Return [B] whether k is k0, or has reached a new power of `resolve_growth` since OP was solved.

    The powers do not depend on k0, so seeds whose epochs started together are solved as one batch.
    """
    current_exponent, solved_exponent = (
        (episode.clamp(min=1).log() / phase_state.thresholds.log_resolve_growth).floor()
        for episode in (episode_count, phase_state.op_solution.solve_episode)
    )
    return (current_exponent > solved_exponent) | (episode_count == phase_state.entry_episode)


def _solve_op(state: HedgeState, seed_indices: Tensor) -> OPSolution:
    """Return the solution of OP for the seeds `seed_indices`."""
    phase_state: PhaseState = state.phase_state
    geometry, basis, shard = state.geometry, state.geometry.basis, state.geometry.moments.shard
    episode_count, previous_solution, estimate_sum, entry_episode = map_tensors(
        lambda tensor: tensor[..., seed_indices],
        (state.totals.episode_count, phase_state.op_solution, state.totals.estimates, phase_state.entry_episode),
    )

    # Line 6: π̂ and Δ̂ are estimated at k0, and are constant afterwards.
    estimated_losses = geometry.moments.compute_float64_scores(basis.compute_value_coefficients(estimate_sum))
    current_gaps = (estimated_losses - shard.compute_min(estimated_losses)) / episode_count
    best_index, gaps = select_tensors(
        entry_episode == episode_count,
        (shard.find_minimum(estimated_losses, torch.argmin), current_gaps),
        (previous_solution.best_index, previous_solution.gaps),
    )

    # Line 10. The gap in Eq. 11 is squared, as in the paper's lemmas.
    episode = episode_count + 1
    leverage_bounds = episode * gaps.square() / phase_state.thresholds.compute_beta(episode) + 4 * geometry.rank
    allocation = solve_allocation(geometry, state.design, gaps, leverage_bounds)

    # Line 11: p̃_k = (p_k + e_π̂) / 2.
    weights = (allocation.weights + shard.mask_policy(best_index)) / 2
    inverse_covariance = basis.invert_covariance((allocation.covariance + geometry.moments.get_rows(best_index).T) / 2)
    return OPSolution(best_index, gaps, weights, inverse_covariance, allocation.relative_excess, episode_count)
