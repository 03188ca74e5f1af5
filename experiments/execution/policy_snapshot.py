"""The policy of the first seed of a batch, reduced to the action probabilities and top weights for TensorBoard."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchmdp.engine.batch_runner import BatchRunner
from torchmdp.learner import get_weights
from torchmdp.mdp.dynamic_programming import normalise_policy
from torchmdp.policy_sets.occupancy import is_large_set
from torchmdp.policy_sets.weights import DenseLocalWeights, select_local_weights
from torchmdp.utils.sharding import Shard

IMAGE_DESCRIPTION = (
    "The first seed's policy. Rows are states, from the top. Each panel is a step, from the left, with one column for "
    "each action. White is probability 0, and dark blue is probability 1."
)
_TOP_POLICY_COUNT = 3
_MAX_IMAGE_CELL_COUNT = 2**13
"""A policy with more entries (H S A) has no image."""
_MIN_IMAGE_SIZE = 256
_PALETTE = np.vstack([np.linspace((255, 255, 255), (8, 48, 107), 255).round(), (230, 159, 0)]).astype(np.uint8)
"""RGB colours: 255 probability levels, followed by the colour of the separators."""
_SEPARATOR_COLOUR_INDEX = 255


@dataclass(frozen=True)
class PolicySnapshot:
    episode: int
    probabilities: np.ndarray | None
    """The action probabilities [H, S, A]; None for a simulator or a large MDP."""
    top_policies: list[tuple[int, float]]
    """The (index in the user's policy array, weight) pairs with the largest positive weights, in descending order."""

    @classmethod
    def from_runner(cls, runner: BatchRunner) -> Self | None:
        """Return the next episode's policy. If the policy set is sharded, every rank must call this.

        Return None while a screened set is large, because its dense weights would raise the peak memory.
        """
        if runner.working_set is not None and is_large_set(runner.working_set.policy_count):
            return None
        state = runner.restrict_state(runner.state)
        policy, policy_set = runner.loop.learner.policy(state.learner), state.policies
        if policy_set is None:
            return cls(runner.episode, _copy_small_policy(policy), [])
        shard = policy_set.shard
        local_weights = select_local_weights(get_weights(policy), shard).convert_to_dense()[:, :1]
        probabilities = None
        if policy_set.samples is None and state.clean.allowed.numel() <= _MAX_IMAGE_CELL_COUNT:
            occupancy = policy_set.compute_mixture_occupancy(state.clean, DenseLocalWeights(local_weights, shard))
            probabilities = _copy_small_policy(normalise_policy(occupancy))
        return cls(runner.episode, probabilities, _find_top_policies(local_weights, policy_set.policy_indices, shard))

    @classmethod
    def from_export(cls, episode: int, exported_policy: dict[str, Tensor]) -> Self:
        """Convert the result of `BatchRunner.export_policy`."""
        policy, weights = exported_policy.get("policy"), exported_policy.get("weights")
        probabilities = None if policy is None else _copy_small_policy(policy)
        if weights is None:
            return cls(episode, probabilities, [])
        input_indices = exported_policy.get("weight_indices", torch.arange(len(weights))[:, None])[:, 0]
        return cls(episode, probabilities, _find_top_policies(weights, input_indices, Shard(len(weights))))


def encode_policy_image(probabilities: np.ndarray) -> bytes:
    """Return the PNG of a policy [H, S, A] that `IMAGE_DESCRIPTION` describes."""
    from PIL import Image

    horizon, state_count, action_count = probabilities.shape
    colour_indices = (probabilities.clip(0, 1) * (_SEPARATOR_COLOUR_INDEX - 1)).round().astype(np.uint8)
    cell_width, cell_height = (
        max(2, _MIN_IMAGE_SIZE // cell_count) for cell_count in (horizon * action_count, 2 * state_count)
    )
    panel_width = action_count * cell_width
    pixels = np.full((state_count, horizon, panel_width + 1), _SEPARATOR_COLOUR_INDEX, np.uint8)
    pixels[..., :panel_width] = colour_indices.transpose(1, 0, 2).repeat(cell_width, 2)
    image = Image.fromarray(pixels.reshape(state_count, -1)[:, :-1].repeat(cell_height, 0))
    image.putpalette(_PALETTE.tobytes())
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _copy_small_policy(policy: Tensor) -> np.ndarray | None:
    """Return a copy of the first seed of `policy` [H, S, A, B], or None if it is too large for an image."""
    return policy[..., 0].numpy(force=True).copy() if policy.shape[:3].numel() <= _MAX_IMAGE_CELL_COUNT else None


def _find_top_policies(local_weights: Tensor, input_indices: Tensor, shard: Shard) -> list[tuple[int, float]]:
    """Return the (input index, weight) pairs of the largest positive weights of the first seed of `local_weights`."""
    policy_indices = shard.find_top_indices(local_weights[:, 0], min(_TOP_POLICY_COUNT, shard.policy_count))
    columns = (shard.select_rows(table, policy_indices).tolist() for table in (input_indices, local_weights[:, 0]))
    return [(input_index, weight) for input_index, weight in zip(*columns, strict=True) if weight > 0]
