"""The covariances Σ_h and their least-squares estimators, for dense and for one-hot features.

A covariance is packed as [P, B], like a row of `Moments`. The parameters of all steps are [R, B]. Coefficients are
[P, B], and their product with a policy's row is a linear function of its moments, such as its value or its leverage.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.learner import Feedback
from torchmdp.policy_sets.feature_means import FeatureMeans
from torchmdp.tensors import indices
from torchmdp.utils.linalg import build_identity, multiply_matrices, solve_linear_system
from torchmdp.utils.sharding import Shard
from torchmdp.visits import add_at_visits, compute_importance_weighted_losses


class DenseBasis(NamedTuple):
    """Features that are whitened on their span at each step, and padded with zeros to the largest rank r."""

    pair_features: Tensor | None
    """[H, S, A, r] the regressors, if they are the realised features of a finite MDP."""
    policy_means: Tensor | None
    """[n, H, r] the regressors, if they are the mean features of the sampled policy."""
    whitening_maps: Tensor
    """[H, d + 1, r] the maps from a simulator's features to regressors."""
    constant_parameters: Tensor
    """[r, H, 1] the parameters of the constant function 1. Their product with a second moment is the mean."""
    pack_indices: Tensor
    """[P] the index of each upper-triangular entry in the flattened [r, r, H]."""
    multiplicity: Tensor
    """[P, 1] 1 for a diagonal entry, and 2 for an off-diagonal entry."""
    unpack_indices: Tensor
    """[r, r, H] the index of each entry in the packed covariance, or P for padding."""
    shard: Shard | None
    """The range of the n policies in `policy_means`."""

    @property
    def parameter_count(self) -> int:
        """R, the number of parameters of all steps."""
        return self.constant_parameters.numel()

    @property
    def identity_covariance(self) -> Tensor:
        """[P, 1] the packed identity matrix."""
        return 2 - self.multiplicity

    def invert_covariance(self, covariance: Tensor) -> Tensor:
        """Return the inverse covariance Σ_h⁻¹ [r, r, H, B]."""
        return solve_linear_system(self._unpack_covariance(covariance), self._build_identity(covariance))

    def invert_with_lapack(self, covariance: Tensor) -> Tensor:
        """Return `invert_covariance(covariance)` from one library call, which is faster in an eager loop."""
        matrices = self._unpack_covariance(covariance).permute(2, 3, 0, 1)
        return torch.linalg.inv_ex(matrices).inverse.permute(2, 3, 0, 1).contiguous()

    def restore_covariance(self, inverse_covariance: Tensor) -> Tensor:
        """Return the packed covariance [P, B] that has the `inverse_covariance`."""
        covariance = solve_linear_system(inverse_covariance, self._build_identity(inverse_covariance))
        return covariance.flatten(0, 2)[self.pack_indices]

    def compute_sandwich_product(self, inverse_covariance: Tensor, packed_matrix: Tensor) -> Tensor:
        """Return Σ_h⁻¹ M_h Σ_h⁻¹ [r, r, H, B], where M is the `packed_matrix` [P, B]."""
        left_product = multiply_matrices(inverse_covariance, self._unpack_covariance(packed_matrix))
        return multiply_matrices(left_product, inverse_covariance)

    def apply_inverse(self, inverse_covariance: Tensor, vectors: Tensor) -> Tensor:
        """Return the product [R, B] of Σ_h⁻¹ and `vectors` [R, B] at each step."""
        return (inverse_covariance * self._unflatten_steps(vectors)).sum(1).flatten(0, 1)

    def compute_leverage_coefficients(self, inverse_covariance: Tensor) -> Tensor:
        """Return the coefficients of the leverage, the sum over h of E[φᵀ Σ_h⁻¹ φ]."""
        return inverse_covariance.flatten(0, 2)[self.pack_indices] * self.multiplicity

    def compute_value_coefficients(self, parameters: Tensor) -> Tensor:
        """Return the coefficients of the value, the sum over h of ⟨φ_{π,h}, θ_h⟩, for θ = `parameters`."""
        outer_product = self._unflatten_steps(parameters)[:, None] * self.constant_parameters
        return self.compute_leverage_coefficients((outer_product + outer_product.transpose(0, 1)) / 2)

    def compute_pair_scores(self, coefficients: Tensor) -> Tensor:
        """Return the rewards [H, S, A, B] for which each policy's value is its row's product with `coefficients`.

        They exist only if the regressors are the realised features of a finite MDP.
        """
        assert self.pair_features is not None
        matrices = self._unpack_covariance(coefficients / self.multiplicity).permute(2, 0, 1, 3)[:, None, None]
        transformed_features = (self.pair_features[..., None, None] * matrices).sum(3)
        return (self.pair_features[..., None] * transformed_features).sum(3)

    def compute_mean_features(self, moment_rows: Tensor) -> Tensor:
        """Return φ_{π,h} [R, B] of the policies that have the `moment_rows` [P, B]."""
        return (self._unpack_covariance(moment_rows) * self.constant_parameters).sum(1).flatten(0, 1)

    def build_feature_means(self, covariance: Tensor) -> FeatureMeans | None:
        """Return the mean features of a mixture with `covariance`, or None unless they are realised features."""
        if self.pair_features is None:
            return None
        return FeatureMeans(self.pair_features, self._unflatten_steps(self.compute_mean_features(covariance)))

    def compute_constant_parameters(self, step_losses: Tensor) -> Tensor:
        """Return the parameters under which all state-action pairs have the `step_losses` [H, B]."""
        return (self.constant_parameters * step_losses).flatten(0, 1)

    def estimate_parameters(self, inverse_covariance: Tensor, feedback: Feedback, targets: Tensor) -> Tensor:
        """Return the sum over the episodes of θ̂_h = Σ_h⁻¹ φ × target (Algorithm 4, line 6), for `targets` [H, E, B]."""
        target_sums = (self._get_regressors(feedback) * targets).sum(2).flatten(0, 1)
        return self.apply_inverse(inverse_covariance, target_sums)

    def compute_gram(self, feedback: Feedback, sample_weights: Tensor) -> Tensor:
        """Return the packed sum [P, B] over the episodes of φ φᵀ, weighted by `sample_weights` [H, E, B]."""
        regressors = self._get_regressors(feedback)
        return (regressors[:, None] * (regressors * sample_weights)).sum(3).flatten(0, 2)[self.pack_indices]

    def _get_regressors(self, feedback: Feedback) -> Tensor:
        """Return the regressors φ [r, H, E, B]."""
        max_rank, horizon, _ = self.constant_parameters.shape
        steps = indices(horizon, self.constant_parameters, 2)
        components = indices(max_rank, self.constant_parameters, 3)
        if self.pair_features is not None:
            return self.pair_features[steps, feedback.states, feedback.actions, components]
        if (policy_means := self.policy_means) is not None:
            assert self.shard is not None and feedback.chosen is not None
            policy_indices = feedback.chosen.expand(max_rank, horizon, -1, -1)
            return self.shard.compute_rows(lambda rows: policy_means[rows, steps, components], policy_indices)
        assert feedback.features is not None
        return (self.whitening_maps.permute(1, 2, 0)[..., None, None] * feedback.features[:, None]).sum(0)

    def _unflatten_steps(self, vectors: Tensor) -> Tensor:
        """Return `vectors` [R, B] as [r, H, B]."""
        return vectors.unflatten(0, self.constant_parameters.shape[:2])

    def _unpack_covariance(self, covariance: Tensor) -> Tensor:
        """Return `covariance` as [r, r, H, B], padded with the identity."""
        is_padding = (self.unpack_indices == len(covariance))[..., None]
        entries = covariance[self.unpack_indices.clamp(max=len(covariance) - 1)]
        return torch.where(is_padding, self._build_identity(covariance), entries)

    def _build_identity(self, covariance: Tensor) -> Tensor:
        """Return the identity [r, r, 1, 1] on the device of `covariance`."""
        return build_identity(len(self.unpack_indices), covariance, 2)


class DiagonalBasis(NamedTuple):
    """Realised one-hot features, with the methods of `DenseBasis`. P, R and D are equal.

    Σ_h is diagonal and contains the occupancy measure, so least squares equals importance weighting.
    """

    pair_indices: Tensor
    """[R] the index in the flattened [H, S, A] of each state-action pair that at least one policy reaches."""
    parameter_indices: Tensor
    """[H, S, A] the index in `pair_indices` of each of those pairs."""

    @property
    def parameter_count(self) -> int:
        return len(self.pair_indices)

    @property
    def identity_covariance(self) -> Tensor:
        return torch.ones_like(self.pair_indices, dtype=torch.float64)[:, None]

    def invert_covariance(self, covariance: Tensor) -> Tensor:
        return 1 / covariance

    def invert_with_lapack(self, covariance: Tensor) -> Tensor:
        return self.invert_covariance(covariance)

    def restore_covariance(self, inverse_covariance: Tensor) -> Tensor:
        return 1 / inverse_covariance

    def compute_sandwich_product(self, inverse_covariance: Tensor, packed_matrix: Tensor) -> Tensor:
        return inverse_covariance * packed_matrix * inverse_covariance

    def apply_inverse(self, inverse_covariance: Tensor, vectors: Tensor) -> Tensor:
        return inverse_covariance * vectors

    def compute_leverage_coefficients(self, inverse_covariance: Tensor) -> Tensor:
        return inverse_covariance

    def compute_value_coefficients(self, parameters: Tensor) -> Tensor:
        return parameters

    def compute_pair_scores(self, coefficients: Tensor) -> Tensor:
        return coefficients[self.parameter_indices]

    def compute_mean_features(self, moment_rows: Tensor) -> Tensor:
        return moment_rows

    def build_feature_means(self, covariance: Tensor) -> Tensor:
        pair_indices = indices(self.parameter_indices.numel(), covariance).view(self.parameter_indices.shape)
        is_reachable = self.pair_indices[self.parameter_indices] == pair_indices
        return covariance[self.parameter_indices] * is_reachable[..., None]

    def compute_constant_parameters(self, step_losses: Tensor) -> Tensor:
        pairs_per_step = self.parameter_indices[0].numel()
        return step_losses[self.pair_indices // pairs_per_step]

    def estimate_parameters(self, inverse_covariance: Tensor, feedback: Feedback, targets: Tensor) -> Tensor:
        horizon, _, seed_count = targets.shape
        visited_indices = self.parameter_indices[indices(horizon, targets, 2), feedback.states, feedback.actions]
        visit_probability = 1 / inverse_covariance[visited_indices, indices(seed_count, visited_indices)]
        losses = compute_importance_weighted_losses(feedback, targets, visit_probability, self.parameter_indices.shape)
        return losses.flatten(0, 2)[self.pair_indices]

    def compute_gram(self, feedback: Feedback, sample_weights: Tensor) -> Tensor:
        zeros = sample_weights.new_zeros(*self.parameter_indices.shape, sample_weights.shape[-1])
        return add_at_visits(zeros, feedback, sample_weights).flatten(0, 2)[self.pair_indices]


Basis = DenseBasis | DiagonalBasis
