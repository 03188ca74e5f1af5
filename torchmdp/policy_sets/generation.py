"""Random policies, generated chunk by chunk, so that a rank stores only its own range of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchmdp.mdp import MDP
from torchmdp.mdp.dynamic_programming import solve_mdp
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.policy_sets.enumeration import has_partial_action_mask, select_allowed_actions
from torchmdp.utils import memory
from torchmdp.utils.pytrees import map_tensors

_CHUNK_ELEMENT_COUNT = 2**22


@dataclass(frozen=True)
class PolicyGenerator:
    """A sequence of random policies. `torchmdp.builders` defines the distribution of each alternate constructor.

    Random numbers are sampled on the CPU, so that `seed` gives the same policies on every device and rank count.
    """

    mdp: MDP
    policy_count: int
    seed: int
    sample_parameters: Callable[[MDP, np.random.Generator, int], Tensor]
    """Returns the random parameters [n, ...] of n policies."""
    build_policies: Callable[[MDPTensors, Tensor], Tensor]
    """Maps parameters to actions [n, H, S] or probabilities [n, H, S, A], on their device."""
    is_stochastic: bool = False

    @classmethod
    def from_random(cls, mdp: MDP, policy_count: int, seed: int) -> Self:
        return cls(mdp, policy_count, seed, _sample_actions, lambda _, actions: actions)

    @classmethod
    def from_greedy(cls, mdp: MDP, policy_count: int, seed: int) -> Self:
        return cls(mdp, policy_count, seed, _sample_scores, lambda clean, scores: _mask_scores(clean, scores).argmax(3))

    @classmethod
    def from_softmax(cls, mdp: MDP, policy_count: int, seed: int, temperature: float) -> Self:
        return cls(mdp, policy_count, seed, _sample_scores, partial(_compute_softmax, temperature), is_stochastic=True)

    @classmethod
    def from_perturbed(cls, mdp: MDP, policy_count: int, seed: int, noise: float) -> Self:
        return cls(mdp, policy_count, seed, _sample_scores, partial(_solve_perturbed_mdps, noise))

    def generate_policies(self, policy_slice: slice = slice(None), device: torch.device | str = "cpu") -> Tensor:
        """Return the policies in `policy_slice`, on the CPU. `device` computes them from their parameters."""
        policy_range = range(self.policy_count)[policy_slice]
        element_count = 2 * len(policy_range) * self.mdp.horizon * self.mdp.states / memory.FLOAT64_BYTES  # int8, twice
        memory.check_memory_limit(element_count, f"sampling {len(policy_range):,} policies", "the number of policies")
        clean = map_tensors(lambda tensor: tensor.to(device), self.mdp.tensors)
        chunks = (
            self.mdp.compact_policies(self.build_policies(clean, parameters.to(device))).cpu()
            for parameters in self._iterate_parameters(policy_range)
        )
        return memory.concatenate_chunks(chunks, len(policy_range))

    def _iterate_parameters(self, policy_range: range) -> Iterator[Tensor]:
        """Yield chunks of the parameters in `policy_range`. Those of earlier policies are sampled and discarded."""
        generator = np.random.default_rng(self.seed)
        max_chunk_size = max(1, _CHUNK_ELEMENT_COUNT // self.mdp.tensors.allowed.numel())
        for start_index in range(0, policy_range.stop, max_chunk_size):
            chunk_size = min(max_chunk_size, self.policy_count - start_index)
            parameters = self.sample_parameters(self.mdp, generator, chunk_size)
            if start_index + chunk_size > policy_range.start:
                yield parameters[max(0, policy_range.start - start_index) : policy_range.stop - start_index]


def _sample_actions(mdp: MDP, generator: np.random.Generator, policy_count: int) -> Tensor:
    """Return actions [n, H, S] that are uniform over the allowed ones."""
    allowed = mdp.tensors.allowed
    shape = (policy_count, *allowed.shape[:2])
    if has_partial_action_mask(allowed):
        choice_indices = generator.integers(allowed.sum(2).clamp(min=1).numpy(), size=shape)
        return select_allowed_actions(allowed, torch.from_numpy(choice_indices))
    # A scalar bound is faster, and gives the same samples, because a bound of 1 consumes no random number.
    has_actions = allowed.any(2)
    choice_shape = (policy_count, int(has_actions.sum()))
    choices = mdp.compact_policies(torch.from_numpy(generator.integers(mdp.actions, size=choice_shape)))
    actions = choices.new_zeros(shape)
    actions[:, has_actions] = choices
    return actions


def _sample_scores(mdp: MDP, generator: np.random.Generator, policy_count: int) -> Tensor:
    """Return ⟨φ(s, a), θ_h⟩ [n, H, S, A] for random θ_h."""
    return mdp.features.sample_linear_functions(generator, mdp.horizon, policy_count).movedim(-1, 0)


def _mask_scores(clean: MDPTensors, scores: Tensor) -> Tensor:
    return torch.where(clean.allowed, scores, -torch.inf)


def _compute_softmax(temperature: float, clean: MDPTensors, scores: Tensor) -> Tensor:
    return (_mask_scores(clean, scores) / temperature).softmax(3).nan_to_num(0)


def _solve_perturbed_mdps(noise: float, clean: MDPTensors, scores: Tensor) -> Tensor:
    return solve_mdp(clean.replace_loss(clean.mean_loss + noise * scores.movedim(0, -1))).actions.movedim(-1, 0)
