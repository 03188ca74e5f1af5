"""Evaluates a mixture of policies from its mean features, without a pass over the policy set."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmdp.mdp.dynamic_programming import compute_occupancy
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.utils.linalg import build_identity, solve_linear_system

_MAX_RESIDUAL = 1e-12
"""Losses on [0, 1] are linear in the features if no residual of their regression is larger."""


class FeatureMeans(NamedTuple):
    """The expected features of a mixture at each step, under the uncorrupted transitions."""

    pair_features: Tensor
    """[H, S, A, r] the features. Those of a step are linearly independent, except for padding with zeros."""
    means: Tensor
    """[r, H, B] their expectation under each seed's mixture."""

    def compute_expected_loss(self, clean: MDPTensors, losses: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixture's value [B] for the linear fit of `losses` [H, S, A, B], and whether (0-d) it is exact."""
        # Unnormalised action weights cannot underflow in a long episode. After an overflow, NaN counts as reachable.
        is_reachable = compute_occupancy(clean, clean.allowed[..., None].double()) != 0
        features = (self.pair_features * is_reachable).flatten(1, 2).permute(2, 0, 1)[..., None]  # [r, H, S A, 1]
        targets = (losses * is_reachable).flatten(1, 2)
        gram = (features[:, None] * features).sum(3)
        identity = build_identity(len(gram), gram, 2)
        inverse_gram = solve_linear_system(torch.where(gram == 0, identity, gram), identity)
        parameters = (inverse_gram * (features * targets).sum(2)).sum(1)
        residuals = (features * parameters[:, :, None]).sum(0) - targets
        return (self.means * parameters).sum((0, 1)), residuals.abs().amax() <= _MAX_RESIDUAL
