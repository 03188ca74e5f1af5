"""Geometric Hedge and Entropy Hedge."""

import numpy as np
import pytest
import torch

from support import assert_close, make_irregular_mdp, make_runner, sample_feedback
from torchmdp import Feedback
from torchmdp.environments import RandomLinear
from torchmdp.linear import EntropyHedge, GeometricHedge
from torchmdp.mdp.features import FeatureTable
from torchmdp.tabular.estimation.loss_estimators import estimate_losses

LINEAR_MDP = RandomLinear().build()[0]


def test_paper_constants_match_algorithm_4():
    episode_count, policy_count, horizon = 400, 15, LINEAR_MDP.horizon
    learner = GeometricHedge(constants="paper")
    runner = make_runner(LINEAR_MDP, learner, episodes=episode_count, seeds=[0], policies=policy_count)
    features = LINEAR_MDP.visitation(runner.state.policies.policy_table).numpy().swapaxes(0, 1)
    design_weights = runner.state.learner.design.weights[:, 0].numpy()
    rank, log_confidence = np.linalg.matrix_rank(features).sum(), np.log(policy_count / 0.05)
    exploration_rate = min(0.5, np.sqrt(rank * log_confidence / episode_count))
    learning_rate = exploration_rate / (4 * rank * horizon)
    bonus_rate = 2 * horizon * np.sqrt(log_confidence / (rank * episode_count))
    scores = np.zeros(policy_count)
    for episode in range(50):
        mixture = learner.policy(runner.state.learner)
        softmax = np.exp(learning_rate * scores) / np.exp(learning_rate * scores).sum()
        expected_weights = (1 - exploration_rate) * softmax + exploration_rate * design_weights
        assert_close(mixture.weights[:, 0], expected_weights)
        feedback = sample_feedback(runner, mixture, 1)
        for step_features, loss in zip(features, feedback.losses, strict=True):
            inverse_covariance = np.linalg.pinv(step_features.T * expected_weights @ step_features, rcond=1e-11)
            scores += step_features @ inverse_covariance @ step_features[feedback.chosen.item()] * (1 - loss.item())
            scores += bonus_rate * (step_features @ inverse_covariance * step_features).sum(1)
        runner.run_until_episode(episode + 1)


@pytest.mark.parametrize("estimator", ["realised", "centred", "paper"])
def test_regret_is_invariant_to_scaled_and_redundant_features(estimator):
    features = LINEAR_MDP.features.table
    scaled_features = features * torch.logspace(-6, 6, 8, dtype=torch.float64)
    redundant_features = torch.cat([scaled_features, features[..., :2], 0 * features[..., :1]], 2)
    runners = [
        make_runner(mdp, GeometricHedge(estimator=estimator), policies=30)
        for mdp in (LINEAR_MDP, LINEAR_MDP.replace(features=FeatureTable(redundant_features)))
    ]
    for runner in runners:
        runner.run_until_episode(200)
    assert_close(runners[0].compute_metrics(), runners[1].compute_metrics(), 1e-6)


def test_regret_is_below_quarter_of_uniform_sampling():
    episode_count = 20_000
    runner = make_runner(LINEAR_MDP, GeometricHedge(), episodes=episode_count, policies=100, is_set_comparator=True)
    runner.run_until_episode(episode_count)
    policy_losses = runner.state.policies.clean_values
    uniform_regret = episode_count * (policy_losses.mean() - policy_losses.min())
    assert runner.compute_metrics()[0].mean() < uniform_regret / 4


def test_one_hot_least_squares_equals_importance_weighting():
    mdp, learner = make_irregular_mdp(), GeometricHedge(baseline=False, block=0)
    runner = make_runner(mdp, learner, policies=30)
    runner.run_until_episode(5)
    state = runner.state.learner
    mixture = learner.policy(state)
    feedback = sample_feedback(runner, mixture, 1)
    estimates = learner.update(state, feedback).totals.estimates - state.totals.estimates

    occupancy = runner.state.policies.compute_mixture_occupancy(runner.state.clean, mixture.weights)
    episode_feedback = Feedback(*(tensor[:, 0] for tensor in feedback[:4]), occupancy, None, None)
    steps, seed_indices = torch.arange(mdp.horizon)[:, None], torch.arange(occupancy.shape[-1])
    visit_probability = occupancy[steps, episode_feedback.states, episode_feedback.actions, seed_indices]
    expected_estimates = estimate_losses(episode_feedback, visit_probability).flatten(0, 2)
    assert estimates.any()
    assert_close(estimates, expected_estimates[state.geometry.basis.pair_indices])


def test_entropy_hedge_rates_depend_on_cumulative_entropy():
    policy_count = 25
    runner = make_runner(RandomLinear(dimension=4).build()[0], EntropyHedge(block=0), seeds=[0], policies=policy_count)
    geometry = runner.state.learner.geometry
    rank, inverse_learning_rate, entropy_sum = geometry.rank.item(), 0, 0
    for episode in range(80):
        block_parameters = runner.state.learner.block_parameters
        inverse_learning_rate += np.sqrt(rank / (np.log(policy_count) + entropy_sum)) / 8
        learning_rate = 1 / inverse_learning_rate
        rate_scale = np.sqrt(np.log(policy_count / 0.05) / rank / (episode + 1))
        expected_rates = [learning_rate, min(0.5, 0.05 * rank * learning_rate), 0.025 * max(learning_rate, rate_scale)]
        assert_close(torch.cat(block_parameters.rates), expected_rates)
        weights = geometry.moments.compute_float64_scores(block_parameters.logit_coefficients).softmax(0)
        entropy_sum += torch.special.entr(weights).sum().item()
        runner.run_until_episode(episode + 1)
