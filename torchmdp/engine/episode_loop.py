"""The loop over the episodes of a learner and an adversary, as a pure `SeedParallelProgram`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from torchmdp.adversaries.base import Adversary, AdversaryObservation
from torchmdp.backends.base import Tiling
from torchmdp.engine.episode_sampler import EpisodeSampler
from torchmdp.engine.lockstep import run_in_lockstep
from torchmdp.engine.loop_state import LoopState
from torchmdp.engine.mixture_evaluator import MixtureEvaluator
from torchmdp.learner import Feedback, Learner, Mixture, PolicySetLearner, get_weights
from torchmdp.loops import while_loop
from torchmdp.mdp.dynamic_programming import evaluate_policy, normalise_policy
from torchmdp.mdp.mdp_tensors import MDPTensors
from torchmdp.mdp.rollout import build_actor, sample_all_losses, sample_trajectory
from torchmdp.policy_sets.policy_set import CorruptionScope, PolicySet
from torchmdp.policy_sets.sampler import PolicySampler
from torchmdp.policy_sets.weights import build_policy_sampler, gather_weights
from torchmdp.regret.corruptions import CorruptionLog, has_corrupted_transitions
from torchmdp.regret.metrics import RegretSums
from torchmdp.tensors import indices
from torchmdp.utils.random_stream import RandomStream

# Indices into each episode's random stream. `sample_trajectory` uses the non-negative indices.
LEARNER_STREAM_INDEX = -1
_ADVERSARY_STREAM_INDEX = -2
POLICY_STREAM_INDEX = -3
_ALL_LOSSES_STREAM_INDEX = -4

_MAX_ROUND_LENGTH = 4096


@dataclass(frozen=True)
class EpisodeLoop:
    """One iteration is a round: consecutive episodes in which the learner's policy and the MDP are constant.

    A `policy` parameter is the result of `Learner.policy`: probabilities [H, S, A, B], or a `Mixture`.
    """

    learner: Learner[Any]
    adversary: Adversary[Any] | None
    episodes_per_update: int
    """E, the number of episodes that are sampled in parallel for one update of a policy-set learner."""
    episode_sampler: EpisodeSampler
    corruption_scope: CorruptionScope = "none"
    max_updates_per_round: int = 1
    single_seed_factory: Callable[[], LoopState] | None = field(default=None, repr=False)

    def get_structure(self) -> Self | None:
        learner, adversary = self.learner, self.adversary
        has_user_adversary = adversary is not None and not adversary.is_built_in
        if not learner.is_built_in or has_user_adversary or self.episode_sampler.can_run_user_code:
            return None
        return replace(self, learner=learner.get_structure(), adversary=adversary and adversary.get_structure())

    def apply_tiling(self, tiling: Tiling) -> Self:
        if tiling.max_episodes_per_update is None or self.episodes_per_update == 1:
            return self
        episodes_per_update = min(self.episodes_per_update, tiling.max_episodes_per_update)
        max_update_count = _MAX_ROUND_LENGTH // episodes_per_update
        return replace(self, episodes_per_update=episodes_per_update, max_updates_per_round=max_update_count)

    def build_single_seed_example(self) -> LoopState:
        assert self.single_seed_factory is not None
        return self.single_seed_factory()

    def run_in_lockstep(self, launch_kernel: Callable[[LoopState], LoopState], state: LoopState) -> LoopState:
        return run_in_lockstep(launch_kernel, state, should_check_copies=self.get_structure() is None)

    def get_comparable_tensors(self, state: LoopState) -> LoopState:
        # The log's rows depend on each seed's round boundaries, and the cache's flags depend on the batch.
        return state._replace(corruption_log=None, move_cache=None)

    def should_continue(self, state: LoopState) -> Tensor:
        """Return false at the end of the chunk, and whenever host code must run before the next round."""
        end_episode = torch.minimum(state.stop_episode, state.pause_episode)
        is_active = self._can_update(state.learner, state.episode, end_episode)
        if isinstance(self.learner, PolicySetLearner):
            needs_screening = self.learner.needs_screening(state.learner)
            is_active = is_active if needs_screening is None else is_active & ~needs_screening.any()
        corruption_log = state.corruption_log
        return is_active if corruption_log is None else is_active & (corruption_log.row_count < corruption_log.capacity)

    def run_iteration(self, state: LoopState) -> LoopState:
        """Run one round."""
        policy = self.learner.policy(state.learner)
        evaluator = self._build_evaluator(state, policy)
        if self.adversary is None or state.move_cache is None:
            move, mdp_tensors = self.apply_adversary(state, policy, evaluator)
        else:
            select_move = partial(self._select_move, self.adversary, state, policy)
            move_cache = state.move_cache.update_move(
                self.adversary, state.adversary, state.clean, state.episode, policy, select_move
            )
            state, move, mdp_tensors = (
                state._replace(move_cache=move_cache),
                move_cache.move,
                move_cache.build_mdp_tensors(state.clean),
            )
        if isinstance(self.learner, PolicySetLearner):
            stop_episode = self._compute_round_stop_episode(self.learner, state, move)
            learner_state, round_length = self._update_policy_set_learner(state, policy, mdp_tensors, stop_episode)
        else:
            learner_state = self._update_markov_learner(state, policy, mdp_tensors)
            round_length = torch.ones_like(state.episode)
        next_state = state._replace(
            regret_sums=self._accumulate_regret(state, policy, evaluator, mdp_tensors, round_length),
            episode=state.episode + round_length,
            learner=learner_state,
        )
        if self.adversary is None:
            return next_state
        return next_state._replace(
            corruption_log=_log_move(state, move, mdp_tensors, round_length),
            adversary=self.adversary.update(state.adversary, move, state.episode, round_length),
        )

    def apply_adversary(
        self, state: LoopState, policy: Any, evaluator: MixtureEvaluator | None = None
    ) -> tuple[Any, MDPTensors]:
        """Return the adversary's move against `policy`, and the resulting MDP. `evaluator` may cache its results."""
        if self.adversary is None:
            return None, state.clean
        move = self._select_move(self.adversary, state, policy, evaluator or self._build_evaluator(state, policy))
        return move, self.adversary.world(state.adversary, state.clean, move)

    def _build_evaluator(self, state: LoopState, policy: Any) -> MixtureEvaluator | None:
        if state.policies is None:
            return None
        assert isinstance(self.learner, PolicySetLearner)
        return MixtureEvaluator(self.learner, state, state.policies, policy)

    def _select_move(
        self, adversary: Adversary[Any], state: LoopState, policy: Any, evaluator: MixtureEvaluator | None = None
    ) -> Any:
        markov_policy, weights = None, None
        if adversary.is_adaptive:
            markov_policy = policy if evaluator is None else normalise_policy(evaluator.compute_occupancy())
        if evaluator is not None and not adversary.is_built_in:
            weights = gather_weights(get_weights(policy))
            if (working_set := state.working_set) is not None:
                zero_weights = weights.new_zeros(working_set.whole_set_size, weights.shape[1])
                weights = zero_weights.index_put((working_set.indices,), weights)
        stream = state.stream.fork(state.episode).fork(_ADVERSARY_STREAM_INDEX)
        observation = AdversaryObservation(state.episode, stream, markov_policy, weights)
        return adversary.move(state.adversary, state.clean, observation)

    def sample_feedback(
        self, state: LoopState, mixture: Mixture, policy_sampler: PolicySampler, mdp_tensors: MDPTensors
    ) -> Feedback:
        """Sample the next E episodes of a policy-set learner. Episodes >= `state.stop_episode` are masked."""
        assert state.policies is not None
        episode_indices = state.episode + indices(self.episodes_per_update, state.episode)
        episode_streams = state.stream.fork(episode_indices[:, None])
        policy_indices = policy_sampler.sample_indices(episode_streams.uniform(POLICY_STREAM_INDEX))
        trajectory, features = self.episode_sampler.sample_episodes(
            state.policies, policy_indices, mdp_tensors, episode_streams
        )
        return Feedback(
            *trajectory,
            policy=mixture,
            episode=state.episode,
            stream=RandomStream(episode_streams.key[0]).fork(LEARNER_STREAM_INDEX),
            chosen=policy_indices,
            played=episode_indices < state.stop_episode,
            features=features,
        )

    def _can_update(self, learner_state: Any, episode: Tensor, stop_episode: Tensor) -> Tensor:
        is_active = episode < stop_episode
        if (residual := self.learner.get_failure_residual(learner_state)) is not None:
            is_active = is_active & (residual == 0).all()
        if (is_pending := self.learner.pending(learner_state)) is not None:
            is_active = is_active & ~is_pending.any()
        return is_active

    def _update_markov_learner(self, state: LoopState, policy: Tensor, mdp_tensors: MDPTensors) -> Any:
        """Sample one episode, and return the learner's next state."""
        episode_stream = state.stream.fork(state.episode)
        trajectory = sample_trajectory(mdp_tensors, build_actor(policy), episode_stream)
        feedback = Feedback(*trajectory, policy, state.episode, episode_stream.fork(LEARNER_STREAM_INDEX))
        if self.learner.full_information:
            all_losses = sample_all_losses(mdp_tensors, trajectory, episode_stream.fork(_ALL_LOSSES_STREAM_INDEX))
            feedback = feedback._replace(all_losses=all_losses)
        return self.learner.update(state.learner, feedback)

    def _compute_round_stop_episode(self, learner: PolicySetLearner[Any], state: LoopState, move: Any) -> Tensor:
        """Return the first episode at which the mixture or the move may change, or at which the chunk ends."""
        max_round_length = self.episodes_per_update * self.max_updates_per_round
        round_length = learner.get_remaining_block_length(state.learner, state.episode).clamp(max=max_round_length)
        if self.adversary is not None:
            round_length = torch.minimum(
                round_length, self.adversary.get_repeat_count(state.adversary, move, state.episode)
            )
        # User code may return a length of 0, with which the loop would not terminate.
        return torch.minimum(state.episode + round_length.clamp(min=1), state.stop_episode)

    def _update_policy_set_learner(
        self, state: LoopState, mixture: Mixture, mdp_tensors: MDPTensors, stop_episode: Tensor
    ) -> tuple[Any, Tensor]:
        """Sample episodes up to `stop_episode`, and return the learner's next state and the number of episodes."""
        policy_sampler = build_policy_sampler(get_weights(mixture))

        def should_update(carry: tuple[Any, Tensor]) -> Tensor:
            return self._can_update(*carry, stop_episode)

        def run_update(carry: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
            learner_state, episode = carry
            update_state = state._replace(episode=episode, stop_episode=stop_episode)
            feedback = self.sample_feedback(update_state, mixture, policy_sampler, mdp_tensors)
            learner_state = self.learner.update(learner_state, feedback)
            return learner_state, torch.minimum(episode + self.episodes_per_update, stop_episode)

        initial_carry = (state.learner, state.episode)
        if self.max_updates_per_round == 1:
            learner_state, end_episode = run_update(initial_carry)
        else:
            learner_state, end_episode = while_loop(should_update, run_update, initial_carry)
        return learner_state, end_episode - state.episode

    def _accumulate_regret(
        self,
        state: LoopState,
        policy: Any,
        evaluator: MixtureEvaluator | None,
        mdp_tensors: MDPTensors,
        round_length: Tensor,
    ) -> RegretSums:
        """Return the regret sums after `round_length` episodes of `policy` in `mdp_tensors`."""
        policy_losses = group_losses = None
        if evaluator is None:
            expected_loss = evaluate_policy(mdp_tensors, policy)
        elif evaluator.policies.is_lazy and self.corruption_scope == "losses":
            expected_loss = evaluator.compute_expected_loss(mdp_tensors.mean_loss)
        else:
            policy_losses = evaluator.policies.compute_values(mdp_tensors, self.corruption_scope)
            expected_loss = evaluator.compute_mean(policy_losses)
            if (group_values := self.episode_sampler.compute_group_values(evaluator.policies, mdp_tensors)) is not None:
                group_losses = group_values.T @ gather_weights(get_weights(policy))
        if self.adversary is None:
            return state.regret_sums.add_terms(round_length, expected_loss=expected_loss, group_losses=group_losses)

        if evaluator is None:
            clean_loss = evaluate_policy(state.clean, policy)
        else:
            clean_loss = evaluator.compute_mean(evaluator.policies.clean_values)
        if state.comparator is None:  # the host adds this term from the log of moves
            optimal_loss = torch.zeros_like(clean_loss)
        elif isinstance(state.comparator, PolicySet):
            if policy_losses is None:  # otherwise the comparator is the learner's policy set
                policy_losses = state.comparator.compute_values(mdp_tensors, self.corruption_scope)
            optimal_loss = state.comparator.shard.compute_min(policy_losses)
            if state.regret_sums.policy_losses is not None:
                policy_losses = state.comparator.shard.gather_rows(policy_losses)
        elif state.move_cache is not None:
            optimal_loss = state.move_cache.optimal_loss
        else:
            optimal_loss = state.comparator.compute_optimal_value(mdp_tensors, self.corruption_scope)
        return state.regret_sums.add_terms(
            round_length,
            expected_loss=expected_loss,
            clean_loss=clean_loss,
            optimal_loss=optimal_loss,
            losses=(state.move_cache or mdp_tensors).mean_loss,
            group_losses=group_losses,
            policy_losses=policy_losses,
        )


def _log_move(state: LoopState, move: Any, mdp_tensors: MDPTensors, round_length: Tensor) -> CorruptionLog | None:
    if state.corruption_log is None:
        return None
    if state.comparator is None:  # `DeferredOptimum` reads every row
        return state.corruption_log.append_move(move, round_length, round_length > 0)
    move_cache = state.move_cache
    is_corrupted = (
        move_cache.corrupts_transitions if move_cache else has_corrupted_transitions(mdp_tensors, state.clean)
    )
    return state.corruption_log.append_move(move, round_length, is_corrupted)
