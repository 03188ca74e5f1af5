"""Simulators, compared with gymnasium and with the exact values of a finite MDP."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import torchmdp
from support import assert_close
from torchmdp import InputError
from torchmdp.builders import random_policies
from torchmdp.environments import RandomLinear
from torchmdp.simulators import CartPole, PolicyNetworks, Simulation, Simulator
from torchmdp.utils.random_stream import RandomStream

STATE_COUNT = 4
FINITE_MDP = RandomLinear(states=STATE_COUNT, actions=3, dimension=3).build()[0]
POLICY_TABLE = random_policies(FINITE_MDP, 12).long()
POLICY_MODULES = [nn.Embedding.from_pretrained(torch.eye(3)[policy.flatten()]) for policy in POLICY_TABLE]


class FiniteSimulator(Simulator):
    """Simulates `FINITE_MDP`. Its state is a flat index into [H, S]."""

    actions = 3

    def reset(self, stream):
        return torch.zeros_like(stream.key)

    def step(self, flat_index, action, stream):
        step, state = flat_index // STATE_COUNT, flat_index % STATE_COUNT
        cumulative_probabilities = FINITE_MDP.tensors.dense_transitions[step, state, action, :-1, 0].cumsum(1)
        next_state = (cumulative_probabilities <= stream.uniform(0)[:, None]).sum(1)
        return STATE_COUNT * (step + 1) + next_state, 1 - FINITE_MDP.tensors.mean_loss[step, state, action, 0]


class FeatureLookup(nn.Module):
    def forward(self, flat_index, action):
        return FINITE_MDP.features.table[flat_index % STATE_COUNT, action]


def test_cartpole_steps_match_gymnasium():
    env, simulator, generator = gymnasium.make("CartPole-v1"), CartPole(), np.random.default_rng(0)
    for seed in range(20):
        env.reset(seed=seed)
        state = (*torch.from_numpy(env.unwrapped.state)[:, None], torch.ones(1, dtype=torch.float64))
        is_terminated = is_truncated = False
        while not (is_terminated or is_truncated):
            stabilising_action = int(state[2] + 0.5 * state[3] > 0)
            action = stabilising_action if generator.random() < seed / 20 else int(generator.integers(2))
            _, reward, is_terminated, is_truncated, _ = env.step(action)
            state, rewards = simulator.step(state, torch.tensor([action]), None)
            assert_close(simulator.observe(state)[0], env.unwrapped.state, 1e-6)
            assert (rewards[0, 0], state[4]) == (reward, not is_terminated)
        _, next_rewards = simulator.step(state, torch.tensor([0]), None)
        assert is_truncated or not next_rewards.any()


def test_cartpole_initial_state_is_uniform():
    simulator, streams = CartPole(), RandomStream.from_seed_tuples([(0,)]).fork(torch.arange(5000))
    observations = simulator.observe(simulator.reset(streams))
    assert_close([observations.min(), observations.max(), observations.std()], [-0.05, 0.05, 0.1 / 12**0.5], 1e-3)


def test_visitation_estimate_matches_exact_within_standard_error():
    networks, simulator = PolicyNetworks.of(POLICY_MODULES), FiniteSimulator(horizon=3, stages=3, rollouts=4000)
    estimate = Simulation(simulator, networks.module, FeatureLookup()).visitation(networks)
    absolute_errors = (estimate.mean - FINITE_MDP.visitation(POLICY_TABLE)).abs()
    assert (absolute_errors <= 4 * estimate.standard_error + 1e-12).all()
    assert 0.3 < (absolute_errors / estimate.standard_error)[:, 1:].square().mean().sqrt() < 2


@pytest.mark.parametrize("stage_count, estimator", [(3, "realised"), (1, "centred")])
def test_simulator_regret_matches_exact_within_standard_error(stage_count, estimator):
    results = torchmdp.run(
        env=FiniteSimulator(horizon=3, stages=stage_count, rollouts=2000),
        policies=POLICY_MODULES,
        features=FeatureLookup(),
        learner=["uniform", {"name": "entropy-hedge", "estimator": estimator, "block": 2}],
        episodes=2000,
        seeds=2,
        engine="eager",
        progress=False,
    )
    values, uniform_summary = FINITE_MDP.values(POLICY_TABLE), results["uniform"].summary()
    expected_regret = 2000 * (values.max() - values.mean())
    assert abs(uniform_summary["regret_mean"] - expected_regret) < 4 * uniform_summary["regret_standard_error"] < 60
    assert results["entropy-hedge"].summary()["regret_mean"] < uniform_summary["regret_mean"] / 2
    assert "rollout error" in str(results)


def assert_compiled_simulator_equals_eager(learner_name):
    run_settings = {"env": {"name": "cartpole", "horizon": 20, "stages": 2, "rollouts": 8}, "policies": {"mlp": 30}}
    run_settings |= {"adversary": "switch", "learner": learner_name, "episodes": 30, "seeds": 2, "progress": False}
    run_settings["features"] = {"name": "encoder", "dimension": 2, "hidden": 4, "episodes": 8, "steps": 2}
    compiled_regret, eager_regret = (
        torchmdp.run(**run_settings, engine=engine)[learner_name].regret for engine in ("compiled", "eager")
    )
    assert_close(compiled_regret, eager_regret, 1e-3)  # the encoder computes in float32


def test_compiled_simulator_equals_eager():
    assert_compiled_simulator_equals_eager("geometric-hedge")


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"learner": "ucbvi"}, "policy-set learners and `uniform`"),
        ({"adversary": "attacker"}, "finite MDP"),
        ({"policies": {"random": 3}}, "mlp"),
    ],
)
def test_unsupported_settings_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        torchmdp.run(**{"env": "cartpole", "policies": {"mlp": 3}, "learner": "bobw", "episodes": 1} | overrides)
