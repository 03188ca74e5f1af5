"""The state that `BoBW` adds to that of Hedge. k counts the episodes of the epoch, and k0 those of its phase 1."""

from typing import NamedTuple

from torch import Tensor

from torchmdp.linear.bobw_log import EstimateLog


class Thresholds(NamedTuple):
    """The constants of Algorithms 2 and 3. All except `gap_window` are 0-d."""

    log_confidence: Tensor
    """ln(N/δ), for the policy count N and the failure probability δ."""
    deviation_factor: Tensor
    """f_K C1. The thresholds of tests (3), (4) and (9) are multiples of √(f_K C1 k)."""
    beta_factor: Tensor
    """β_k / ln(N k / δ), the constant factor of the confidence parameter β_k."""
    entry_slack: Tensor
    """The factor in test (3)."""
    entry_margin: Tensor
    """The factor in test (4)."""
    exit_margin: Tensor
    """The factor in test (9)."""
    gap_window: Tensor
    """[2, 1] the lower and upper factors in test (8)."""
    log_resolve_growth: Tensor
    """The interval of ln k between two solutions of OP."""

    def compute_beta(self, episode: Tensor) -> Tensor:
        """Return β_k for k = `episode` (Algorithm 3, line 1)."""
        return self.beta_factor * (self.log_confidence + episode.log())


class OPSolution(NamedTuple):
    """The inputs and the result of the last solution of OP. They are valid only for the seeds in phase 2."""

    best_index: Tensor
    """[B] the index of π̂, the policy with the lowest estimated loss at k0."""
    gaps: Tensor
    """[n, B] each local policy's gap Δ̂, as estimated at k0."""
    weights: Tensor
    """[n, B] p̃_k, the sampling probability of each local policy in phase 2."""
    inverse_covariance: Tensor
    """The inverse covariance Σ_h⁻¹ under `weights`."""
    relative_excess: Tensor
    """[B] a certified upper bound on objective / optimum - 1."""
    solve_episode: Tensor
    """[B] the episode count k when OP was solved."""


class ExitStatistics(NamedTuple):
    """The sums over the episodes of phase 2 that tests (8) and (9) use."""

    best_loss_sum: Tensor
    """[B] the sum of the importance-weighted estimates of the loss of π̂ (Eq. 6)."""
    observed_loss_sum: Tensor
    """[B] the sum of the observed losses."""
    estimate_sum: Tensor
    """[R, B] the sum of θ̂ (Eq. 5)."""
    outer_product_sum: Tensor
    """[R, R, B] the sum of θ̂ θ̂ᵀ."""
    episode_over_beta_sum: Tensor
    """[B] the sum of k / β_k."""


class PhaseState(NamedTuple):
    thresholds: Thresholds
    min_phase_1_length: Tensor
    """[B] L, the minimum length of phase 1, in episodes."""
    entry_episode: Tensor
    """[B] k0, the episode count at the start of phase 2, or 0 in phase 1."""
    centred_loss_sum: Tensor
    """[B] the sum over the epoch of the observed losses, which are centred like those of `HedgeTotals.estimates`."""
    op_solution: OPSolution
    exit_statistics: ExitStatistics
    needs_solve: Tensor
    """[B] whether OP must be solved before the next episode."""
    exit_counts: Tensor
    """[2, B] the number of epochs that tests (8) and (9) have ended."""
    epoch: Tensor
    """[B] the 1-based index of the epoch."""
    estimate_log: EstimateLog | None = None
    """None under the two-moment version of test (8)."""

    @property
    def is_phase_2(self) -> Tensor:
        """[B] whether each seed is in phase 2."""
        return self.entry_episode > 0
