"""Functions that generate the policies of a policy set, as actions [N, H, S] or probabilities [N, H, S, A].

The result may contain equivalent policies, which are merged when the set is constructed.
"""

import math

import torch
from torch import Tensor

from torchmdp.errors import InputError
from torchmdp.mdp import MDP
from torchmdp.mdp.dynamic_programming import compute_occupancy, normalise_policy
from torchmdp.policy_sets.enumeration import decode_policies
from torchmdp.policy_sets.generation import PolicyGenerator
from torchmdp.policy_sets.memory_estimate import check_policy_set_memory
from torchmdp.settings import Count, GeneratorSeed, NonNegative, Positive, validate_arguments

MAX_ENUMERATED_POLICIES = 2**22
"""The maximum number of policies that `all_policies` enumerates."""
_CHUNK_ELEMENT_COUNT = 2**22


@validate_arguments
def random_policies(mdp: MDP, count: Count, seed: GeneratorSeed = 0) -> Tensor:
    """Return `count` deterministic policies as actions [N, H, S], each sampled uniformly from the allowed actions.

    The result is a function of `seed`.
    """
    return PolicyGenerator.from_random(mdp, count, seed).generate_policies()


@validate_arguments
def all_policies(mdp: MDP) -> Tensor:
    """Return every deterministic policy, as actions [N, H, S]. Unreachable states have their first allowed action.

    Raises InputError if N would exceed 2^22.
    """
    action_counts = _count_enumerated_actions(mdp)
    log10_policy_count = action_counts.double().log10().sum().item()
    if log10_policy_count > math.log10(MAX_ENUMERATED_POLICIES) + 1e-9:
        raise InputError(
            f"the MDP has about 10^{log10_policy_count:.1f} deterministic policies, and at most "
            f"{MAX_ENUMERATED_POLICIES:,} can be enumerated; sample a subset with `random` or `perturbed`"
        )
    index_chunks = torch.arange(int(action_counts.prod())).split(max(1, _CHUNK_ELEMENT_COUNT // action_counts.numel()))
    chunks = (decode_policies(mdp.tensors.allowed, action_counts, policy_indices) for policy_indices in index_chunks)
    return torch.cat([mdp.compact_policies(actions) for actions in chunks])


@validate_arguments
def greedy_policies(mdp: MDP, count: Count, seed: GeneratorSeed = 0) -> Tensor:
    """Return `count` deterministic policies as actions [N, H, S], each the allowed argmax of ⟨φ(s, a), θ_h⟩.

    φ is the MDP's feature map. Each policy has random parameters θ_h, which are a function of `seed`.
    """
    return PolicyGenerator.from_greedy(mdp, count, seed).generate_policies()


@validate_arguments
def softmax_policies(mdp: MDP, count: Count, seed: GeneratorSeed = 0, temperature: Positive = 0.2) -> Tensor:
    """Return `count` policies as probabilities [N, H, S, A], proportional to exp(⟨φ(s, a), θ_h⟩ / `temperature`).

    The parameters θ_h are those of `greedy_policies` with the same `seed`. Disallowed actions have probability 0.
    """
    check_policy_set_memory(mdp, count, is_stochastic=True)
    return PolicyGenerator.from_softmax(mdp, count, seed, temperature).generate_policies()


@validate_arguments
def perturbed_policies(mdp: MDP, count: Count, seed: GeneratorSeed = 0, noise: NonNegative = 0.3) -> Tensor:
    """Return `count` deterministic policies as actions [N, H, S], each optimal for randomly perturbed losses.

    The perturbation `noise` ⟨φ(s, a), θ_h⟩ is added to the mean losses on [0, 1]. Each policy has random parameters
    θ_h, which are a function of `seed`.
    """
    return PolicyGenerator.from_perturbed(mdp, count, seed, noise).generate_policies()


def _count_enumerated_actions(mdp: MDP) -> Tensor:
    """Return the number [H, S] of allowed actions at each reachable state, and 1 at other states and at the sink."""
    allowed = mdp.tensors.allowed
    uniform_policy = normalise_policy(allowed[..., None].double())
    is_reachable = compute_occupancy(mdp.tensors, uniform_policy).sum((2, 3)) > 0
    if mdp.has_sink:
        is_reachable[:, -1] = False
    return torch.where(is_reachable, allowed.sum(2), 1)
