"""Builds the initial state of the episode loop, for a batch or for one of its seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.adversaries.base import Adversary, AdversaryContext
from torchmdp.engine.episode_loop import EpisodeLoop
from torchmdp.engine.loop_state import LoopState, SearchResult
from torchmdp.engine.move_cache import MoveCache
from torchmdp.engine.policy_checks import check_mixture_type
from torchmdp.engine.working_set import WorkingSet
from torchmdp.errors import InputError
from torchmdp.feedback.model import FeedbackModel
from torchmdp.learner import Learner, PolicySetLearner, Task
from torchmdp.mdp import MDP
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.policy_sets.policy_set import CorruptionScope, PolicyClass, PolicySet
from torchmdp.regret.corruptions import CorruptionLog
from torchmdp.regret.hindsight import can_enumerate_policies
from torchmdp.regret.metrics import ComparatorTransitions, RegretSums
from torchmdp.utils.pytrees import map_tensors
from torchmdp.utils.random_stream import RandomStream

type SeedTuple = tuple[int, int, int]
"""(experiment seed, instance index, seed index), which determines a seed's random numbers."""

_INIT_STREAM_INDEX = -1


def build_task(
    mdp: MDP,
    learner: Learner[Any],
    adversary: Adversary[Any] | None,
    episode_count: int,
    seeds: Sequence[SeedTuple],
    policies: PolicySet | None,
    device: torch.device,
) -> Task:
    """Return the task, with the transitions and corruption budgets only if the flags of `learner` enable them."""
    clean_tensors = mdp.tensors
    loss_budget, transition_budget = adversary.budgets if adversary and learner.takes_corruption else (0, 0)
    return Task(
        allowed=clean_tensors.allowed,
        initial=clean_tensors.initial,
        features=mdp.features,
        stationary=mdp.stationary,
        episodes=episode_count,
        seeds=len(seeds),
        stream=RandomStream.from_seed_tuples(seeds).fork(_INIT_STREAM_INDEX),
        transitions=clean_tensors.dense_transitions.expand(mdp.horizon, -1, -1, -1, -1)
        if learner.knows_transitions
        else None,
        loss_corruption=loss_budget,
        transition_corruption=transition_budget,
        policies=policies and policies.build_visitation(mdp.features),
        device=device,
        outcome_count=clean_tensors.probability.shape[3],
    )


class SetupResult(NamedTuple):
    """The initial loop state of a batch, and the values computed with it."""

    state: LoopState
    first_move: Any
    corruption_scope: CorruptionScope
    working_set: WorkingSet | None


@dataclass(frozen=True)
class BatchSetup:
    """The arguments of `BatchRunner`."""

    loop: EpisodeLoop
    mdp: MDP
    seeds: Sequence[SeedTuple]
    episode_count: int
    policies: PolicySet | None
    comparator: PolicyClass
    comparator_transitions: ComparatorTransitions
    device: torch.device
    feedback_model: FeedbackModel

    def build_state(self) -> SetupResult:
        """Return the initial state on `device`. The adversary's first move determines its regret sums."""
        learner, adversary, policies = self.loop.learner, self.loop.adversary, self.policies
        has_large_set = policies is not None and policies.is_lazy
        device_policies = None if policies is None else policies.move_to_device(self.device)
        # For a large set, `init` of a built-in learner runs on the device. User code always initialises on the CPU.
        task_policies = device_policies if has_large_set and learner.is_built_in else policies
        task = build_task(self.mdp, learner, adversary, self.episode_count, self.seeds, task_policies, self.device)
        task = replace(task, feedback_model=self.feedback_model)
        state = self._build_base_state(task)
        if policies is not None:
            check_mixture_type(learner, state.learner, policies.policy_count, len(self.seeds))
        if has_large_set:
            state = self._move_to_device(state, device_policies)
        state, move, corruption_scope = self._add_adversary_fields(state)
        if not has_large_set:
            return SetupResult(self._move_to_device(state, device_policies), move, corruption_scope, None)
        state, working_set = self._prepare_policy_set(state, task, corruption_scope)
        return SetupResult(state, move, corruption_scope, working_set)

    def _move_to_device(self, state: LoopState, device_policies: PolicySet | None) -> LoopState:
        """Return `state` on `device`. A tensor that appears twice, such as a comparator's table, is copied once."""
        comparator = self.comparator
        if device_policies is not None and comparator is self.policies:
            comparator = device_policies
        elif isinstance(comparator, PolicySet):
            comparator = comparator.move_to_device(self.device)
        move_tensor = cache(lambda tensor: tensor.to(self.device).contiguous())
        state = map_tensors(move_tensor, state._replace(comparator=None, policies=None))
        return state._replace(comparator=comparator, policies=device_policies)

    def _add_adversary_fields(self, state: LoopState) -> tuple[LoopState, Any, CorruptionScope]:
        """Return `state` with the regret sums of the adversary, and its first move and corruption scope."""
        learner, adversary, clean_tensors = self.loop.learner, self.loop.adversary, state.clean
        if adversary is None:
            return state, None, "none"
        policy = learner.policy(state.learner)
        move, mdp_tensors = self.loop.apply_adversary(state, policy)
        _check_layout_unchanged(adversary, mdp_tensors, clean_tensors)
        regret_sums = state.regret_sums._replace(
            clean_loss=torch.zeros_like(state.regret_sums.expected_loss),
            optimal_loss=torch.zeros_like(state.regret_sums.expected_loss),
            losses=mdp_tensors.loss.new_zeros(mdp_tensors.mean_loss.shape),
        )
        state = state._replace(regret_sums=regret_sums)
        if mdp_tensors.probability is clean_tensors.probability and mdp_tensors.initial is clean_tensors.initial:
            return state, move, "losses"
        if self.comparator_transitions == "actual":
            state = self._add_comparator_fields(state, mdp_tensors)
        if self.policies is None and not isinstance(self.comparator, PolicySet):
            cached_policy = policy if adversary.is_adaptive else None
            move_cache = MoveCache.from_move(
                move, mdp_tensors, clean_tensors, cached_policy, torch.zeros_like(state.episode)
            )
            state = state._replace(move_cache=move_cache)
        return state, move, "transitions"

    def _prepare_policy_set(
        self, state: LoopState, task: Task, corruption_scope: CorruptionScope
    ) -> tuple[LoopState, WorkingSet | None]:
        """Return the working set of a large set, and `state` with stored occupancy measures if it is not screened."""
        learner, adversary, policies = self.loop.learner, self.loop.adversary, state.policies
        assert policies is not None and isinstance(learner, PolicySetLearner)
        # Under corrupted transitions, each round evaluates every policy of a comparator set.
        can_screen = corruption_scope != "transitions" or not isinstance(state.comparator, PolicySet)
        screener = learner.build_screener(task, state.learner) if can_screen else None
        has_user_adversary = adversary is not None and not adversary.is_built_in
        working_set = WorkingSet(screener, policies, adversary is not None, has_user_adversary) if screener else None
        if adversary is not None and screener is None:
            state = state._replace(policies=policies.store_occupancy())
            if state.comparator is policies:
                state = state._replace(comparator=state.policies)
        return state, working_set

    def build_single_seed_state(self, restrict_state: Callable[[LoopState], LoopState], log_capacity: int) -> LoopState:
        """Return the first seed's initial state on the CPU, with a corruption log unless `log_capacity` is 0.

        `restrict_state` converts it to the form that it has during a chunk.
        """
        mdp = self.mdp
        if len({instance_index for _, instance_index, _ in self.seeds}) > 1:
            mdp = mdp.replace(tensors=mdp.tensors.map_seed_tables(lambda table: table[..., :1]))
        state, move, _, _ = replace(self, mdp=mdp, seeds=self.seeds[:1]).build_state()
        corruption_log = CorruptionLog.from_move(move, log_capacity, state.episode.device) if log_capacity else None
        return map_tensors(Tensor.cpu, restrict_state(state)._replace(corruption_log=corruption_log))

    def _build_base_state(self, task: Task) -> LoopState:
        """Return the initial state with only the regret sums that apply without an adversary."""
        loop, clean_tensors = self.loop, self.mdp.tensors
        group_values = self.policies and loop.episode_sampler.compute_group_values(self.policies, clean_tensors)
        group_losses = None if group_values is None else task.zeros(group_values.shape[1])
        adversary_context = AdversaryContext(self.mdp, self.comparator, self.episode_count, len(self.seeds))
        return LoopState(
            clean=clean_tensors,
            comparator=self.comparator,
            policies=self.policies,
            stream=RandomStream.from_seed_tuples(self.seeds),
            stop_episode=torch.tensor(self.episode_count),
            pause_episode=torch.tensor(self.episode_count),
            episode=torch.tensor(0),
            learner=loop.learner.init(task),
            adversary=loop.adversary and loop.adversary.init(adversary_context),
            regret_sums=RegretSums(task.zeros(), group_losses=group_losses),
        )

    def _add_comparator_fields(self, state: LoopState, mdp_tensors: MDPTensors) -> LoopState:
        """Return `state` with the fields required to find the best fixed policy under corrupted transitions."""
        seed_count = max(table.shape[-1] for table in (mdp_tensors.probability, mdp_tensors.loss, mdp_tensors.initial))
        if isinstance(self.comparator, PolicySet):
            policy_losses = state.regret_sums.expected_loss.new_zeros(self.comparator.policy_count, seed_count)
            return state._replace(regret_sums=state.regret_sums._replace(policy_losses=policy_losses))
        if can_enumerate_policies(state.clean.allowed):
            return state
        initial_actions = state.episode.new_zeros(*state.clean.allowed.shape[:2], seed_count)
        return state._replace(search_result=SearchResult(initial_actions, torch.zeros_like(state.episode)))


def _check_layout_unchanged(adversary: Adversary[Any], mdp_tensors: MDPTensors, clean_tensors: MDPTensors) -> None:
    if not (
        torch.equal(mdp_tensors.successor, clean_tensors.successor)
        and torch.equal(mdp_tensors.allowed, clean_tensors.allowed)
    ):
        raise InputError(
            f"{type(adversary).__name__}.world changes `successor` or `allowed`; list every outcome in `prepare`, "
            "and change only `probability`, `initial` and `loss`"
        )
