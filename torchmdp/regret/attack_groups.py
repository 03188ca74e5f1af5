"""Groups each seed's episodes by the move of an `Attacker`, and stores each group as masks instead of tables."""

import torch
from torch import Tensor

from torchmdp.adversaries.attacker import Attack
from torchmdp.regret.episode_groups import assign_group_indices, create_hash_keys


class AttackGroups:
    """Each seed's G distinct moves that corrupt a transition, in the order of their first episodes.

    All counts are integers in float64, so the result does not depend on how the input is divided into calls.
    """

    def __init__(self, horizon: int, state_count: int, seed_count: int, device: torch.device) -> None:
        self.masks = torch.zeros(2, horizon, seed_count, state_count, 0, dtype=torch.bool, device=device)
        """[2, H, B, S, at least G] the loss masks and the transition masks. Unused groups are false."""
        self.episode_counts = torch.zeros(seed_count, 0, dtype=torch.float64, device=device)
        """[B, G] the number of episodes in each group."""
        self.group_counts = torch.zeros(seed_count, dtype=torch.long, device=device)
        """[B] the number of groups in use."""
        self.corruption_counts = self.episode_counts.new_zeros(2, horizon, state_count, seed_count)
        """[2, H, S, B] the number of grouped episodes that corrupt each state's loss, and its transition."""
        self._hashes = self.episode_counts.T.long()
        self._hash_keys = create_hash_keys(2 * horizon * state_count, self._hashes)[:, None]

    def add_moves(self, moves: Attack, episode_counts: Tensor) -> None:
        """Add n stacked `moves`, which occur in `episode_counts` [n] episodes."""
        assert moves.transition_mask is not None
        masks = torch.stack([moves.loss_mask, moves.transition_mask], 1)
        is_grouped = moves.transition_mask.flatten(1, 2).any(1)
        hashes = ((masks.flatten(1, 3) * self._hash_keys).sum(1) | 1) * is_grouped
        row_indices, seed_indices = is_grouped.nonzero().unbind(1)
        group_indices = assign_group_indices(torch.cat([self._hashes, hashes]))[len(self._hashes) :][is_grouped]
        self.group_counts = self.group_counts.scatter_reduce(0, seed_indices, group_indices + 1, "amax")
        self._resize_tensors(int(self.group_counts.max()))

        self._hashes[group_indices, seed_indices] = hashes[is_grouped]
        self.masks[:, :, seed_indices, :, group_indices] = masks[row_indices, ..., seed_indices]
        self.episode_counts.index_put_((seed_indices, group_indices), episode_counts[row_indices], accumulate=True)
        self.corruption_counts += (masks * (episode_counts[:, None] * is_grouped)[:, None, None, None]).sum(0)

    def _resize_tensors(self, group_count: int) -> None:
        added_count, capacity = group_count - len(self._hashes), self.masks.shape[-1]
        self._hashes = torch.nn.functional.pad(self._hashes, (0, 0, 0, added_count))
        self.episode_counts = torch.nn.functional.pad(self.episode_counts, (0, added_count))
        if group_count > capacity:
            self.masks = torch.nn.functional.pad(self.masks, (0, group_count * 3 // 2 - capacity))
