"""The statistical tests of Algorithm 2: (3) and (4) start phase 2 of `BoBW`, and (8) and (9) end it."""

import torch
from torch import Tensor

from torchmdp.learner import Feedback
from torchmdp.linear.bobw_state import ExitStatistics, PhaseState
from torchmdp.linear.certificate import ScoreThreshold
from torchmdp.linear.hedge import HedgeState
from torchmdp.linear.pending_sums import separate_episodes
from torchmdp.linear.solvers.catoni import compare_catoni_estimate, compute_influence
from torchmdp.tensors import indices
from torchmdp.utils.pytrees import map_tensors

CHUNK_ELEMENT_COUNT = 2**19
"""The approximate number of elements in the largest temporary tensor of `evaluate_catoni_gap_test`."""
_FLOAT32_TOLERANCE = 1e-6


def evaluate_entry_tests(
    state: HedgeState, estimated_losses: Tensor, excluded_loss_bound: Tensor | None = None
) -> Tensor:
    """Return [B] whether k ≥ L and a policy passes tests (3) and (4) (line 5).

    `estimated_losses` [n, B] are each local policy's estimated centred losses, summed over the epoch. On a working
    set, `excluded_loss_bound` [B] is a lower bound on those of the others, and the result may be a false positive.
    """
    phase_state: PhaseState = state.phase_state
    thresholds, episode_count = phase_state.thresholds, state.totals.episode_count
    shard = state.geometry.moments.shard
    loss_differences = estimated_losses - phase_state.centred_loss_sum
    inverse_deviation = (thresholds.deviation_factor * episode_count).rsqrt()
    scaled_differences = loss_differences * inverse_deviation
    min_difference = shard.compute_min(scaled_differences)
    if excluded_loss_bound is not None:
        min_difference = torch.minimum(
            min_difference, (excluded_loss_bound - phase_state.centred_loss_sum) * inverse_deviation
        )
    passes_test_3 = min_difference <= thresholds.entry_slack
    passes_test_4 = shard.compute_sum(scaled_differences < thresholds.entry_margin) <= 1
    return (episode_count >= phase_state.min_phase_1_length) & passes_test_3 & passes_test_4


def accumulate_exit_statistics(
    state: HedgeState, feedback: Feedback, centred_losses: Tensor, estimates: Tensor
) -> ExitStatistics:
    """Return the statistics after `feedback`, with its `centred_losses` [H, E, B] and θ̂ [R, E, B] (line 13)."""
    assert feedback.played is not None
    phase_state: PhaseState = state.phase_state
    op_solution, episode_mask = phase_state.op_solution, feedback.played[:, None]
    baseline_sum = episode_mask.sum() * state.block_parameters.baseline.sum(0)
    # In phase 2, p̃(π̂) ≥ 1/2. The clamp prevents a division by 0 for the seeds in phase 1.
    shard = state.geometry.moments.shard
    best_probability = shard.select_entries(op_solution.weights, op_solution.best_index[None]).clamp(min=0.5)[0]
    episodes = state.totals.episode_count + 1 + indices(len(episode_mask), centred_losses, 1)
    best_centred_loss = (centred_losses.sum(0) * (feedback.chosen == op_solution.best_index)).sum(0)
    increments = ExitStatistics(
        best_loss_sum=baseline_sum + best_centred_loss / best_probability,
        observed_loss_sum=baseline_sum + centred_losses.sum((0, 1)),
        estimate_sum=estimates.sum(1),
        outer_product_sum=(estimates[:, None] * estimates).sum(2),
        episode_over_beta_sum=(episode_mask * episodes / phase_state.thresholds.compute_beta(episodes)).sum(0),
    )
    return map_tensors(torch.add, phase_state.exit_statistics, increments)


def estimate_episode_parameters(state: HedgeState, feedback: Feedback, centred_losses: Tensor) -> Tensor:
    """Return θ̂ [R, E, B] of each episode, including the baseline (Eq. 5), and 0 where `feedback.played` is false."""
    assert feedback.played is not None
    basis, (_, episode_count, seed_count) = state.geometry.basis, centred_losses.shape
    flat_feedback, targets = separate_episodes(feedback, centred_losses)
    inverse_covariance = torch.tile(state.phase_state.op_solution.inverse_covariance, (episode_count,))
    flat_estimates = basis.estimate_parameters(inverse_covariance, flat_feedback, targets)
    estimates = flat_estimates.unflatten(1, (episode_count, seed_count))
    baseline_parameters = basis.compute_constant_parameters(state.block_parameters.baseline)
    return estimates + baseline_parameters[:, None] * feedback.played[:, None]


def evaluate_two_moment_gap_test(state: HedgeState, estimated_losses: Tensor) -> Tensor:
    """Return [B] a sufficient condition for test (8), which needs no log of θ̂.

    `estimated_losses` [n, B] are each local policy's estimated losses, summed over phase 2. For each bound of the
    window, only the policy with the most extreme sample mean is tested with Catoni's estimator. The result is true only
    if that estimate is provably beyond the bound.
    """
    phase_state: PhaseState = state.phase_state
    statistics, gaps = phase_state.exit_statistics, phase_state.op_solution.gaps
    moments, is_suboptimal = state.geometry.moments, gaps > 0
    gap_ratios = (estimated_losses - statistics.best_loss_sum) / torch.where(is_suboptimal, gaps, 1.0)
    # The first axis of the following tensors has length 2: the lower bound, then the upper bound.
    candidate_indices = torch.stack(
        [moments.shard.find_minimum(torch.where(is_suboptimal, sign * gap_ratios, torch.inf)) for sign in (1, -1)]
    )

    candidate_gaps = moments.shard.select_entries(gaps, candidate_indices)
    sample_count, alpha, mean_loss_bounds = _compute_catoni_arguments(state, candidate_gaps)
    features = torch.stack(
        [state.geometry.basis.compute_mean_features(rows.T) for rows in moments.get_rows(candidate_indices)]
    )
    square_sum = (features[:, :, None] * statistics.outer_product_sum * features[:, None]).sum((1, 2))
    sample_sum = (features * statistics.estimate_sum).sum(1)
    signs = compare_catoni_estimate(sample_count, sample_sum, square_sum, alpha, mean_loss_bounds)
    return (candidate_gaps[0] > 0) & ((signs[0] < 0) | (signs[1] > 0))


def compute_gap_test_threshold(state: HedgeState) -> ScoreThreshold:
    """Return two scores [2, B], which reach their thresholds if a policy's sample mean is outside `gap_window`.

    That is necessary for the policy to trigger the two-moment test. The result is valid only in phase 2.
    """
    phase_state: PhaseState = state.phase_state
    basis, statistics, entry_episode = state.geometry.basis, phase_state.exit_statistics, phase_state.entry_episode
    loss_coefficients = basis.compute_value_coefficients(statistics.estimate_sum)
    # The difference of the sums is that of phase 1, up to a baseline that is equal for all policies.
    entry_parameters = (state.totals.estimates - statistics.estimate_sum) / entry_episode.clamp(min=1)
    gap_factors = phase_state.thresholds.gap_window * state.totals.episode_count - entry_episode
    bound_coefficients = gap_factors * basis.compute_value_coefficients(entry_parameters)[:, None]
    # In float32, the row of π̂ is equal in all working sets.
    best_row = state.geometry.moments.get_rows(phase_state.op_solution.best_index).T.float()
    best_terms = best_row[:, None] * bound_coefficients
    signs = 1 - 2 * indices(2, gap_factors, 1)
    return ScoreThreshold(
        signs * (bound_coefficients - loss_coefficients[:, None]),
        signs * (best_terms.sum(0) - statistics.best_loss_sum) - _FLOAT32_TOLERANCE * best_terms.abs().sum(0),
    )


def evaluate_catoni_gap_test(state: HedgeState, seed_mask: Tensor) -> Tensor:
    """Return [B] whether any policy's gap (Eq. 7) is outside `gap_window`, which is test (8). It runs eagerly.

    The result is exact for the seeds in `seed_mask` [B], and false elsewhere. The first two moments of θ̂
    determine most comparisons of Catoni's estimate with a bound, and the log is read only for undecided ones.
    """
    phase_state: PhaseState = state.phase_state
    statistics, gaps = phase_state.exit_statistics, phase_state.op_solution.gaps
    parameter_count, seed_count = statistics.estimate_sum.shape
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // (parameter_count * max(seed_count, parameter_count)))
    is_outside = torch.zeros_like(seed_mask)
    basis, moments = state.geometry.basis, state.geometry.moments
    for chunk_indices in indices(len(gaps), gaps).split(chunk_size):
        chunk_gaps, features = (
            gaps[chunk_indices],
            basis.compute_mean_features(moments.get_local_rows(chunk_indices).T).T,
        )
        # `mean_loss_bounds` and `signs` are [n, 2, B]: the lower bound, then the upper bound, of each policy.
        sample_count, alpha, mean_loss_bounds = _compute_catoni_arguments(state, chunk_gaps[:, None])
        sample_sum = (features @ statistics.estimate_sum)[:, None]
        square_sum = features[:, None] @ torch.tensordot(features, statistics.outer_product_sum, 1)
        signs = compare_catoni_estimate(sample_count, sample_sum, square_sum, alpha, mean_loss_bounds)
        is_tested = (chunk_gaps > 0) & seed_mask & ~is_outside
        is_undecided = (signs == 0) & is_tested[:, None]
        for seed_index in is_undecided.any((0, 1)).nonzero()[:, 0].tolist():
            row_indices, bound_indices = is_undecided[..., seed_index].nonzero().unbind(1)
            signs[row_indices, bound_indices, seed_index] = _compute_influence_sums(
                state,
                seed_index,
                features[row_indices],
                alpha[row_indices, 0, seed_index],
                mean_loss_bounds[row_indices, bound_indices, seed_index],
            ).sign()
        is_outside |= (is_tested & ((signs[:, 0] < 0) | (signs[:, 1] > 0))).any(0)
    return moments.shard.reduce_sum(is_outside.long()) > 0


def _compute_influence_sums(
    state: HedgeState, seed_index: int, features: Tensor, alpha: Tensor, locations: Tensor
) -> Tensor:
    """Return Catoni's f [n] at `locations` [n] over one seed's phase 2, for the policies with `features` [n, R]."""
    phase_state: PhaseState = state.phase_state
    assert phase_state.estimate_log is not None
    stop_episode = int(state.block_schedule.start)
    start_episode = stop_episode - int((state.totals.episode_count - phase_state.entry_episode)[seed_index])
    influence_sums = torch.zeros_like(locations)
    for page_estimates in phase_state.estimate_log.iterate_estimates(seed_index, start_episode, stop_episode):
        for estimates in page_estimates.split(max(1, CHUNK_ELEMENT_COUNT // max(features.shape)), 1):
            influence_sums += compute_influence(alpha[:, None] * (features @ estimates - locations[:, None])).sum(1)
    return influence_sums


def _compute_catoni_arguments(state: HedgeState, gaps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return k - k0 [B], α, and the values [..., 2, B] of Catoni's estimate at which Eq. 7 is at the window's bounds.

    `gaps` are Δ̂, as [..., 1, B] or [..., 2, B]. α has the same shape.
    """
    phase_state: PhaseState = state.phase_state
    thresholds, statistics = phase_state.thresholds, phase_state.exit_statistics
    episode_count = state.totals.episode_count
    sample_count = (episode_count - phase_state.entry_episode).clamp(min=1)
    gap_sum_bounds = (thresholds.gap_window * episode_count - phase_state.entry_episode) * gaps
    variance = 2 * gaps.square() * statistics.episode_over_beta_sum + 9 * state.geometry.rank * sample_count
    alpha = (4 * (thresholds.log_confidence + episode_count.log()) / variance).sqrt()
    return sample_count, alpha, (statistics.best_loss_sum + gap_sum_bounds) / sample_count


def evaluate_regret_test(phase_state: PhaseState) -> Tensor:
    """Return [B] whether the estimated regret against π̂ in phase 2 reaches the threshold of test (9)."""
    thresholds, statistics = phase_state.thresholds, phase_state.exit_statistics
    regret = statistics.observed_loss_sum - statistics.best_loss_sum
    return regret >= thresholds.exit_margin * (thresholds.deviation_factor * phase_state.entry_episode).sqrt()
