"""User-defined policy-set learners, including the EXP3 example of docs/extending.md."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import torchmdp
from support import assert_close, make_irregular_mdp, make_runner
from torchmdp import MDP, Agent, InputError, check_learner
from torchmdp.adversaries import Attacker, Switch, Trap
from torchmdp.environments import RandomLinear, RandomTabular
from torchmdp.testing import Contract

ARM_LOSSES = np.array([0.2, 0.5, 0.9])
BANDIT_MDP = MDP(np.ones((1, 3, 1)), losses=[ARM_LOSSES], horizon=2)
ARM_POLICIES = np.arange(3).repeat(2).reshape(3, 2, 1)
EPISODE_COUNT = 60
BLOCK_LENGTH = 5


def load_documented_exp3():
    page_text = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    (source_code,) = re.findall(r"```python\n(class Exp3State.*?)```", page_text, re.DOTALL)
    namespace = {"__name__": __name__, "math": math, "NamedTuple": NamedTuple, "torch": torch, "torchmdp": torchmdp}
    exec(source_code, namespace)
    return namespace["Exp3"]


Exp3 = load_documented_exp3()


class WrappedWeights(NamedTuple):
    weights: torch.Tensor


class WrappedExp3(Exp3):
    def policy(self, state):
        return WrappedWeights(super().policy(state))

    def update(self, state, feedback):
        return super().update(state, feedback._replace(policy=feedback.policy.weights))


class BlockExp3(Exp3):
    """EXP3 with one policy per block. The state is (current state, state at the start of the block)."""

    max_episodes_per_update: int

    def init(self, task):
        return super().init(task), super().init(task)

    def policy(self, state):
        return super().policy(state[1])

    def update(self, state, feedback):
        current_state, block_state = super().update(state[0], feedback), state[1]
        is_block_end = (feedback.episode + feedback.played.sum()) % BLOCK_LENGTH == 0
        loss_estimates = torch.where(is_block_end, current_state.loss_estimates, block_state.loss_estimates)
        return current_state, block_state._replace(loss_estimates=loss_estimates)

    def get_remaining_block_length(self, state, episode):
        return BLOCK_LENGTH - episode % BLOCK_LENGTH

    def get_episodes_per_update(self, policy_count):
        return self.max_episodes_per_update


def compute_reference_weights(policy_count, policy_indices, episode_losses):
    """Return EXP3's weights [episode, N] before each episode."""
    learning_rate = np.sqrt(2 * np.log(policy_count) / (policy_count * len(policy_indices)))
    loss_estimates, weights = np.zeros(policy_count), []
    for policy_index, loss in zip(policy_indices, episode_losses, strict=True):
        exponentials = np.exp(-learning_rate * loss_estimates)
        weights.append(exponentials / exponentials.sum())
        loss_estimates[policy_index] += loss / weights[-1][policy_index]
    return np.array(weights)


def compute_final_metrics(learner, adversary=None):
    runner = make_runner(RandomLinear().build()[0], learner, adversary, episodes=EPISODE_COUNT, policies=12)
    runner.run_until_episode(EPISODE_COUNT)
    return runner.compute_metrics()


def test_exp3_passes_check_learner_and_is_traceable():
    """tests/reproduce/check_engines.py also compiles the learner."""
    mdp, attacker = RandomTabular().build()[0], Attacker(loss_budget=100, transition_budget=20)
    check_learner(Exp3(), mdp, attacker, compiled=False)
    Contract(Exp3(), mdp, attacker).check_device()


def test_exp3_in_runner_matches_numpy():
    feedback_log = []

    class RecordingExp3(Exp3):
        def update(self, state, feedback):
            feedback_log.append(feedback)
            return super().update(state, feedback)

    runner = make_runner(make_irregular_mdp(), RecordingExp3(), episodes=EPISODE_COUNT, seeds=range(2), policies=8)
    runner.run_until_episode(EPISODE_COUNT)
    policy_losses = runner.state.policies.clean_values[:, 0].numpy()
    for seed_index in range(2):
        policy_indices = [int(feedback.chosen[0, seed_index]) for feedback in feedback_log]
        episode_losses = [feedback.losses[:, 0, seed_index].numpy().mean() for feedback in feedback_log]
        expected_weights = compute_reference_weights(len(policy_losses), policy_indices, episode_losses)
        assert_close(torch.stack([feedback.policy[:, seed_index] for feedback in feedback_log]), expected_weights)
        assert_close(runner.state.regret_sums.expected_loss[seed_index], (expected_weights @ policy_losses).sum())


def test_exp3_in_agent_matches_numpy():
    agent = Agent(Exp3(), BANDIT_MDP, episodes=EPISODE_COUNT, policies=ARM_POLICIES)
    arm_indices, weights = [], []
    for _ in range(EPISODE_COUNT):
        weights.append(agent.learner.policy(agent.state)[:, 0])
        arm_indices.append(agent.act(0, 0))
        agent.update([0, 0, 0], [arm_indices[-1]] * 2, [ARM_LOSSES[arm_indices[-1]]] * 2)
    losses = BANDIT_MDP.units.convert_to_loss(torch.from_numpy(ARM_LOSSES)).numpy()
    assert_close(torch.stack(weights), compute_reference_weights(3, arm_indices, losses[arm_indices]))


@pytest.mark.parametrize("adversary", [None, Switch(), Trap(), Attacker(loss_budget=50, transition_budget=10)])
def test_tensor_and_wrapped_weights_have_equal_metrics(adversary):
    assert torch.equal(compute_final_metrics(Exp3(), adversary), compute_final_metrics(WrappedExp3(), adversary))


@pytest.mark.parametrize("max_episodes_per_update", [3, 8])
def test_block_results_are_independent_of_episodes_per_update(max_episodes_per_update):
    expected_metrics = compute_final_metrics(BlockExp3(max_episodes_per_update=1))
    assert_close(compute_final_metrics(BlockExp3(max_episodes_per_update=max_episodes_per_update)), expected_metrics)


@pytest.mark.parametrize(
    "env, policies",
    [(BANDIT_MDP, ARM_POLICIES), ({"name": "cartpole", "horizon": 4}, {"mlp": 3})],
    ids=["mdp", "simulator"],
)
def test_run_accepts_tensor_weights(env, policies):
    results = torchmdp.run(env=env, policies=policies, learner=Exp3(), episodes=10, seeds=2, progress=False)
    assert results["Exp3"].regret.isfinite().all()


@pytest.mark.parametrize(
    "convert_weights, message_pattern",
    [
        (lambda weights: weights[:, 0], r"is torch.float64 \[\d+\]; expected torch.float64 \[\d+, \d+\]"),
        (lambda weights: WrappedWeights(weights.T), r"is torch.float64 \[\d+, \d+\]; expected"),
        (torch.Tensor.float, "is torch.float32"),
        (torch.Tensor.tolist, "has type list"),
    ],
    ids=["no-seed-axis", "transposed", "float32", "list"],
)
def test_invalid_weights_are_rejected(convert_weights, message_pattern):
    class InvalidExp3(Exp3):
        def policy(self, state):
            return convert_weights(super().policy(state))

    shared_arguments = {"learner": InvalidExp3(), "policies": ARM_POLICIES, "episodes": 5}
    expected_message = f"the policy of InvalidExp3 {message_pattern}"
    with pytest.raises(InputError, match=expected_message):
        torchmdp.run(env=BANDIT_MDP, adversary=Attacker(loss_budget=5), seeds=2, progress=False, **shared_arguments)
    with pytest.raises(InputError, match=expected_message):
        Agent(mdp=BANDIT_MDP, **shared_arguments)
    with pytest.raises(InputError, match=expected_message):
        check_learner(InvalidExp3(), compiled=False)


def test_unnormalised_weights_fail_check_learner():
    class UnnormalisedExp3(Exp3):
        def policy(self, state):
            return 2 * super().policy(state)

    with pytest.raises(AssertionError, match="does not sum to 1"):
        check_learner(UnnormalisedExp3(), compiled=False)
