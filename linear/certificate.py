"""An upper bound on the scores of the policies outside a working set, valid for arbitrary losses.

A policy's score is the product of its row with coefficients, which equals its value for a reward at each state-action
pair. Since a screening, no score has increased by more than the optimal value for the change in those rewards, which
one backward induction computes. Axes: L nested working sets; "..." is empty, or one axis over several scores.
"""

from typing import NamedTuple

from torch import Tensor

from torchmdp.linear.regression.covariance import Basis
from torchmdp.mdp.dynamic_programming import compute_optimal_value
from torchmdp.mdp.mdp_tensors import MDPTensors


class ScoreThreshold(NamedTuple):
    """A policy whose scores are below `min_score` cannot affect the current block."""

    coefficients: Tensor
    """[P, ..., B] their product with a policy's row is its score."""
    min_score: Tensor
    """[..., B] the minimum score of a policy that can affect the block."""


class Certificate(NamedTuple):
    clean: MDPTensors
    """The transitions under which the rows were computed."""
    pair_scores: Tensor
    """[H, S, A, L, ..., B] the rewards at each screening."""
    max_excluded_scores: Tensor
    """[L, ..., B] at each screening, the maximum score of the policies that it excluded."""

    def compute_score_bounds(self, basis: Basis, coefficients: Tensor) -> Tensor:
        """Return upper bounds [L, ..., B] on the scores of `coefficients` of each screening's excluded rows."""
        score_decreases = self.pair_scores - compute_pair_scores(basis, coefficients[:, None])
        min_decreases = compute_optimal_value(self.clean.replace_loss(score_decreases.flatten(3)))
        return self.max_excluded_scores - min_decreases.view(self.max_excluded_scores.shape)

    def find_violations(self, basis: Basis, threshold: ScoreThreshold) -> Tensor:
        """Return the mask [L, ..., B] of the screenings that may have excluded a policy at or above `threshold`."""
        return self.compute_score_bounds(basis, threshold.coefficients) >= threshold.min_score


def compute_pair_scores(basis: Basis, coefficients: Tensor) -> Tensor:
    """Return the rewards [H, S, A, ...] whose values are the scores of `coefficients` [P, ...]."""
    return basis.compute_pair_scores(coefficients.flatten(1)).unflatten(3, coefficients.shape[1:])
