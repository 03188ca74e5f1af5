"""Compares the tabular learners with single-seed NumPy implementations of the thesis's algorithms."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog

from support import assert_close, make_irregular_mdp, make_runner
from torchmdp import MDP, Feedback
from torchmdp.adversaries import Attacker
from torchmdp.environments import LargeInventory, RandomTabular, RiverSwim, SmallInventory
from torchmdp.linear import LSVIUCB
from torchmdp.mdp.dynamic_programming import compute_optimal_value
from torchmdp.mdp.rollout import build_actor, sample_all_losses, sample_trajectory
from torchmdp.tabular import UCBVI, UCBVIC, UOBREPS, UOBREPSC, Corral, FTRLShannon, FTRLTsallis
from torchmdp.tabular.estimation.amortised_bonus import AmortisedBonus

RANDOM_MDP = RandomTabular().build()[0]
"""H = 5, with 2 states and 2 actions. The first step has one state, so |S| = 10."""
BANDIT_MDP = MDP(np.ones((1, 3, 1)), losses=[[0.2, 0.5, 0.9]], horizon=1)


class Episode(NamedTuple):
    learner_state: Any
    """The state before the episode."""
    policy: np.ndarray
    steps: list[tuple[int, int, float, int]]
    """(state, action, loss, successor) for each step."""
    all_losses: np.ndarray


def generate_episodes(mdp, learner, episode_count):
    """Run `learner` with one seed, and yield each `Episode`."""
    loop_state = make_runner(mdp, learner, episodes=episode_count, seeds=[0]).state
    state = loop_state.learner
    for index in torch.arange(episode_count):
        policy, stream = learner.policy(state), loop_state.stream.fork(index)
        trajectory = sample_trajectory(mdp.tensors, build_actor(policy), stream)
        steps = list(zip(*(column[:, 0].tolist() for column in trajectory), strict=True))
        all_losses = sample_all_losses(mdp.tensors, trajectory, stream.fork(-4))
        yield Episode(state, policy[..., 0].numpy(), steps, all_losses[..., 0].numpy())
        state = learner.update(state, Feedback(*trajectory, policy, index, stream, all_losses=all_losses))


def compute_reference_action_value(samples, next_values, bonus_name, remaining_step_count, episode_index):
    """Return UCBVI's Q for a pair of `RANDOM_MDP` with the (loss, successor) `samples`, for T = 300."""
    if not samples:
        return -np.inf
    visit_count, log_confidence = len(samples), np.log(10 * 2 * 300 / 0.1)
    losses, successors = map(np.array, zip(*samples, strict=True))
    transition = np.bincount(successors, minlength=2) / visit_count
    if bonus_name == "thesis":
        width = np.minimum(
            1, 0.1 * (2 * np.sqrt(transition * log_confidence / visit_count) + 14 * log_confidence / (3 * visit_count))
        )
        bonus = width @ next_values + min(1, 0.3 * np.sqrt((log_confidence + np.log(25)) / visit_count))
    else:
        variance = losses.var() + next_values[successors].var()
        variance_term = np.sqrt(0.7 * np.log(episode_index) * variance / visit_count)
        range_term = max(remaining_step_count, np.log(episode_index)) / visit_count
        bonus = min(remaining_step_count, np.hypot(variance_term, range_term))
    return losses.mean() + transition @ next_values - bonus


@pytest.mark.parametrize("bonus_name", ["thesis", "variance"])
def test_ucbvi_policy_is_greedy_for_optimistic_values(bonus_name):
    samples = {pair: [] for pair in np.ndindex(5, 2, 2)}
    for index, episode in enumerate(generate_episodes(RANDOM_MDP, UCBVI(bonus=bonus_name), 300)):
        values = np.zeros(2)
        for step in reversed(range(5)):
            action_values = np.empty((2, 2))
            for pair in np.ndindex(2, 2):
                action_values[pair] = compute_reference_action_value(
                    samples[step, *pair], values, bonus_name, 5 - step, index
                )
            is_greedy = action_values <= action_values.min(1, keepdims=True) + 1e-9
            expected_policy = is_greedy / is_greedy.sum(1, keepdims=True)
            state_count = 1 if step == 0 else 2
            assert_close(episode.policy[step, :state_count], expected_policy[:state_count])
            values = action_values.min(1).clip(0)
        for step, (state, action, loss, successor) in enumerate(episode.steps):
            samples[step, state, action].append((loss, successor))


@pytest.mark.parametrize("learner", [UCBVI(), UCBVIC(), LSVIUCB()], ids=lambda learner: learner.name)
def test_greedy_learner_explores_overestimated_action(learner):
    """The optimal action has mean loss 0.5, and a loss sum of 21 in 25 visits, which has probability 5e-4."""
    mdp = MDP(np.ones((1, 2, 1)), losses=[[0.5, 0.53]], horizon=1)
    state = make_runner(mdp, learner, episodes=50_000, seeds=[0]).state.learner
    for action, samples in enumerate([np.arange(25) < 21, np.arange(20_000) < 10_600]):
        # With pooled steps, a trajectory of n steps is equivalent to n episodes.
        zero_indices, losses = torch.zeros(len(samples), 1, dtype=torch.long), torch.tensor(samples[:, None]).double()
        state = learner.update(
            state, Feedback(zero_indices, zero_indices + action, losses, zero_indices, None, torch.tensor(20_024), None)
        )
    assert learner.policy(state).flatten().tolist() == [1, 0]


def test_pool_steps_reduces_regret_on_stationary_mdp():
    def compute_mean_regret(pool_steps):
        runner = make_runner(RiverSwim(horizon=8, states=3).build()[0], UCBVI(pool_steps=pool_steps), episodes=150)
        runner.run_until_episode(150)
        return runner.compute_metrics()[0].mean()

    assert compute_mean_regret(True) < compute_mean_regret(False) / 2


def test_uob_reps_equals_exp3_ix_on_bandit():
    learning_rate = np.sqrt(np.log(2 * 3 / 0.1) / (2 * 3 * 100))
    weights = np.ones(3) / 3
    for episode in generate_episodes(BANDIT_MDP, UOBREPS(constants="paper"), 100):
        assert_close(episode.policy[0, 0], weights)
        [(_, action, loss, _)] = episode.steps
        weights[action] *= np.exp(-learning_rate * loss / (weights[action] + learning_rate))
        weights /= weights.sum()


def test_confidence_set_changes_when_visit_count_doubles():
    transition_counts, epoch_start_counts, epoch = np.zeros((5, 2, 2, 2)), np.zeros((5, 2, 2, 2)), 1
    log_confidence = np.log(10 * 2 * 200 / 0.1)
    for episode in generate_episodes(RANDOM_MDP, UOBREPS(), 200):
        visit_counts = epoch_start_counts.sum(3, keepdims=True)
        transition = epoch_start_counts / visit_counts.clip(1)
        log_confidence_per_visit = log_confidence / (visit_counts - 1).clip(1)
        width = 0.1 * (2 * np.sqrt(transition * log_confidence_per_visit) + 14 / 3 * log_confidence_per_visit)
        width = np.where(visit_counts > 0, width, 1)
        low, high = episode.learner_state.bounds
        assert episode.learner_state.epoch_counter.epoch == epoch
        assert_close(low[:-1, ..., 0], (transition - width).clip(0)[:-1])
        assert_close(high[:-1, ..., 0].clamp(max=1), (transition + width).clip(max=1)[:-1])
        for step, (state, action, _, successor) in enumerate(episode.steps):
            transition_counts[step, state, action, successor] += 1
        if (transition_counts.sum(3) >= (2 * epoch_start_counts.sum(3)).clip(1)).any():
            epoch_start_counts, epoch = transition_counts.copy(), epoch + 1
    assert epoch > 10


def compute_tsallis_inf_weights(cumulative_losses, learning_rate):
    gaps = cumulative_losses - cumulative_losses.min()

    def compute_weights(multiplier):
        return (2 * learning_rate * (gaps + multiplier)) ** -2

    search_interval = 0.49 / learning_rate, 1 / learning_rate
    root = brentq(lambda multiplier: compute_weights(multiplier).sum() - 1, *search_interval, xtol=1e-13)
    return compute_weights(root)


@pytest.mark.parametrize("transitions", ["known", "unknown"])
def test_ftrl_tsallis_equals_tsallis_inf_on_bandit(transitions):
    learner, cumulative_losses = FTRLTsallis(barrier=0, baseline=False, transitions=transitions), np.zeros(3)
    for index, episode in enumerate(generate_episodes(BANDIT_MDP, learner, 200)):
        expected_weights = compute_tsallis_inf_weights(cumulative_losses, learning_rate=2 / np.sqrt(index + 1))
        assert_close(episode.policy[0, 0], expected_weights, 1e-7)
        [(_, action, loss, _)] = episode.steps
        cumulative_losses[action] += loss / episode.policy[0, 0, action]


@pytest.mark.parametrize("transitions", ["known", "unknown"])
def test_ftrl_shannon_equals_exponential_weights_on_bandit(transitions):
    cumulative_losses, cumulative_variance = np.zeros(3), 0
    for episode in generate_episodes(BANDIT_MDP, FTRLShannon(transitions=transitions), 200):
        learning_rate = np.sqrt(np.log(6) / (np.log(6) + cumulative_variance))
        weights = np.exp(-learning_rate * (cumulative_losses - cumulative_losses.min()))
        weights /= weights.sum()
        assert_close(episode.policy[0, 0], weights)
        losses = episode.all_losses[0, 0]
        cumulative_losses += losses
        cumulative_variance += weights @ (losses - weights @ losses) ** 2


def test_ftrl_shannon_explores_action_with_misestimated_transitions():
    """Action 0 has expected loss 0.4, through a successor of loss 0 or 1. Action 1 has a deterministic loss of 0.7."""
    transitions = np.broadcast_to([[0.6, 0.4, 0], [0, 0, 1]], (3, 2, 3))
    mdp = MDP(transitions, losses=[np.zeros((3, 2)), [[0, 0], [1, 1], [0.7, 0.7]]], noise="none")

    def compute_min_optimal_action_count(learner):
        runner = make_runner(mdp, learner, episodes=100, seeds=range(64))
        runner.run_until_episode(100)
        return runner.state.learner.epoch_counter.transition_counts[0, 0, 0].sum(0).min()

    assert compute_min_optimal_action_count(FTRLShannon(optimism="thesis", bonus=0.1, width=0.1)) < 10
    assert compute_min_optimal_action_count(FTRLShannon()) > 30


def list_epoch_starts(episodes):
    """Return the index of the first episode of each epoch after the first."""
    epochs = [episode.learner_state.epoch_counter.epoch for episode in episodes]
    return [index for index, (previous, current) in enumerate(pairwise(epochs), start=1) if current > previous]


def test_value_bonus_matches_extended_value_iteration():
    episodes = list(generate_episodes(make_irregular_mdp(), FTRLShannon(width=0.05), 60))
    episode_count = list_epoch_starts(episodes)[-1]
    state = episodes[episode_count].learner_state
    mean_losses = np.mean([episode.all_losses for episode in episodes[:episode_count]], axis=0)
    transition, width, _ = (table[..., 0].numpy() for table in state.epoch_counter.estimate_transitions())
    bounds, values = np.stack([(transition - width).clip(0), transition + width], axis=-1), np.zeros(3)
    for step in reversed(range(3)):
        action_values = np.full((3, 2), np.inf)
        for pair in map(tuple, np.argwhere(state.allowed[step].numpy())):
            min_expectation = linprog(values, A_eq=np.ones((1, 3)), b_eq=[1], bounds=bounds[step][pair]).fun
            action_values[pair] = mean_losses[step][pair] + min_expectation
        values = np.nan_to_num(action_values.min(1), posinf=0)
    assert episode_count > 20 and state.model.bonus.max() > 0.01
    mdp_tensors = state.build_mdp_tensors(state.iterate.cumulative_losses / episode_count)
    assert_close(compute_optimal_value(mdp_tensors), values @ state.initial.numpy())


@pytest.mark.parametrize("restart", [True, False])
def test_restart_resets_cumulative_losses(restart):
    episodes = list(generate_episodes(RANDOM_MDP, FTRLTsallis(restart=restart), 60))
    iterates = [episodes[index].learner_state.iterate for index in list_epoch_starts(episodes)]
    assert len(iterates) > 5
    assert all(bool(iterate.cumulative_losses.any()) != restart for iterate in iterates)


def test_amortised_bonus_applies_to_first_episodes_of_each_bin():
    bonus_state = AmortisedBonus(
        numerator=torch.tensor(8.0),
        max_episode_count=torch.tensor(2.0),
        bin_counts=torch.zeros(1, 1, 40, 1, dtype=torch.float64),
    )
    bonuses = []
    for upper_occupancy in (1, 0.6, 0.7, 0.5, 0.3, 0.26, 0.2):
        bonus_state, bonus = bonus_state.record_episode(torch.full((1, 1, 1), upper_occupancy, dtype=torch.float64))
        bonuses.append(bonus.item())
    assert_close(bonuses, [8, 8 / 0.6, 0, 16, 8 / 0.3, 0, 40])


def make_initial_state(learner, budget):
    return make_runner(RANDOM_MDP, learner, Attacker(transition_budget=budget, loss_budget=budget)).state.learner


def test_corruption_defaults_to_adversary_budget():
    assert_close(make_initial_state(UOBREPSC(), 100).bonus.max_episode_count, 10)
    assert_close(make_initial_state(UOBREPSC(corruption=30), 100).bonus.max_episode_count, 3)
    range_factors = {budget: make_initial_state(UCBVIC(range_factor=0), budget).range_factor for budget in (50, 100)}
    assert range_factors[100] == 2 * range_factors[50] > 0


def test_corral_guesses_ignore_adversary_budget():
    max_counts = [make_initial_state(Corral(), budget).base_states.bonus.max_episode_count for budget in (1, 1000)]
    assert torch.equal(*max_counts)
    level_1_guesses = max_counts[0].view(6, 3, 4)[1, :, 0] * 10
    assert_close(level_1_guesses, (5 * 200**0.5) ** np.array([0, 0.5, 1]))


@pytest.mark.parametrize(
    "base", ["uob-reps-c", "ftrl-log-barrier", "policy-optimization", {"name": "ucbvi-c", "width": 0.2}]
)
def test_corral_runs_with_each_base_learner(base):
    runner = make_runner(RANDOM_MDP, Corral(base=base), episodes=60)
    runner.run_until_episode(60)
    assert_close(runner.state.learner.master.weights.sum(0), 1)
    assert runner.compute_metrics()[0].std() > 0


@pytest.mark.parametrize(
    "base, expected_message",
    [(UOBREPS(), "must accept a corruption guess"), (UOBREPSC(corruption=30), "`corruption` is 30")],
    ids=["takes_corruption", "corruption"],
)
def test_corral_rejects_invalid_base_learner(base, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Corral(base=base)


def test_stabilise_update_frequency_matches_level():
    runner = make_runner(RANDOM_MDP, Corral(learning_rate=1e-9), episodes=200, seeds=range(16))
    runner.run_until_episode(200)
    update_counts = (runner.state.learner.base_states.effective_time - 1).view(6, 3, 16).mean(2)
    assert_close(update_counts[1], 200 / 4, 5)  # The weight 1/3 has level 1.
    assert update_counts.sum() == update_counts[1].sum()


@pytest.mark.parametrize("environment_class, expected_value", [(SmallInventory, 3.71631), (LargeInventory, 4.06042)])
def test_inventory_optimal_value_matches_reference(environment_class, expected_value):
    assert_close(environment_class().build()[0].optimal_value(), expected_value, 1e-5)
