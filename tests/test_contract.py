"""Conformance of the built-in learners: each computes equal results on every engine, batch and device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from frozen_lake_case import FROZEN_LAKE_CASE

import cases
from cases import ATTACKER, RANDOM_MDP
from support import assert_close, make_runner
from torchmdp import MDP, InputError, PolicySetLearner, check_learner, run
from torchmdp.adversaries import Attacker
from torchmdp.experiments.config.catalogue import LEARNERS
from torchmdp.tabular import UCBVI
from torchmdp.testing import Contract
from torchmdp.uniform import Uniform
from torchmdp.utils.pytrees import get_named_tensors

CASES = cases.CASES | {"ucbvi": FROZEN_LAKE_CASE}
COMPILED_CASE_NAMES = ("ucbvi", "uob-reps", "bobw")
"""Successor lists, nested solver loops, and a policy set with matrix products.

Compiling one case takes up to 60 seconds. tests/reproduce/check_engines.py compiles all cases.
"""
SPARSE_REWARD_CASE_NAMES = ("ucbvi", "ftrl-log-barrier")
"""In these cases, 40 episodes do not detect a learner that reads the losses of another seed."""
parametrize_contracts = pytest.mark.parametrize(
    "contract", [Contract(learner, mdp, adversary) for mdp, learner, adversary in CASES.values()], ids=CASES
)


def test_cases_cover_every_learner():
    assert set(LEARNERS.values()) <= {type(learner) for _, learner, _ in CASES.values()}


@pytest.mark.parametrize("case_name", COMPILED_CASE_NAMES)
def test_compiled_learner_equals_eager(case_name):
    mdp, learner, adversary = CASES[case_name]
    Contract(learner, mdp, adversary).check_compiled_engine()


@parametrize_contracts
@pytest.mark.parametrize("check_name", ["resume", "device", "policies_and_state"])
def test_learner_satisfies_contract(contract, check_name):
    getattr(contract, f"check_{check_name}")()


@pytest.mark.parametrize("case_name", CASES)
def test_seed_is_independent_of_batch(case_name):
    mdp, learner, adversary = CASES[case_name]
    contract = Contract(learner, mdp, adversary)
    # A policy-set learner updates once per block, so it requires all 200 episodes.
    if not isinstance(learner, PolicySetLearner) and case_name not in SPARSE_REWARD_CASE_NAMES:
        contract = replace(contract, episode_count=40)
        if adversary is ATTACKER:  # the budgets scale with `episode_count`
            contract = replace(contract, adversary=Attacker(loss_budget=60, transition_budget=12))
    contract.check_batch_independence()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
@parametrize_contracts
def test_cuda_equals_cpu(contract):
    contract.check_compiled_engine("cuda", 1e-7)


class SeedMixingLearner(UCBVI):
    def update(self, state, feedback):
        return super().update(state, feedback._replace(losses=feedback.losses.roll(1, 1)))


class UnnormalisedLearner(Uniform):
    def policy(self, state):
        return 2 * state


@pytest.mark.parametrize(
    "learner, message_pattern", [(SeedMixingLearner(), "alone and in a batch"), (UnnormalisedLearner(), "sum to 1")]
)
def test_check_learner_reports_violation(learner, message_pattern):
    with pytest.raises(AssertionError, match=message_pattern):
        check_learner(learner, compiled=False)


def test_run_rejects_invalid_policy():
    with pytest.raises(InputError, match="policy of UnnormalisedLearner does not sum to 1"):
        run(env=RANDOM_MDP, learner=UnnormalisedLearner(), episodes=5)


def sample_mdp(generator):
    horizon, state_count, action_count = pair_shape = tuple(generator.integers(1, 5, 3))
    transitions = generator.random((*pair_shape, state_count)) ** 4 * (generator.random(state_count) < 0.8)
    transitions[..., 0] += 1e-3
    allowed_mask = generator.random(pair_shape) < 0.7
    allowed_mask[..., 0] = True
    return MDP(
        transitions / transitions.sum(3, keepdims=True),
        rewards=generator.normal(size=pair_shape) * 10.0 ** generator.integers(-3, 4),
        initial=generator.dirichlet(np.ones(state_count)),
        allowed=allowed_mask,
        features=generator.normal(size=(state_count, action_count, 2)) if generator.random() < 0.5 else None,
        horizon=horizon,
    )


def assert_flow_conserved(learner_state, is_logarithmic):
    occupancy = learner_state.occupancy[0].exp() if is_logarithmic else learner_state.occupancy[0]
    inflow = (occupancy[:, :, :, None] * learner_state.occupancy.transition).sum((1, 2))
    assert_close(occupancy.sum(2), torch.cat([learner_state.initial.expand_as(inflow[:1]), inflow[:-1]]), 1e-8)


@pytest.mark.parametrize("constants", ["practical", "paper"])
@pytest.mark.parametrize("learner_name", LEARNERS)
def test_learner_preserves_invariants_on_random_mdps(learner_name, constants):
    for seed in range(4):
        mdp, learner = (
            sample_mdp(np.random.default_rng([seed, len(learner_name)])),
            LEARNERS[learner_name](constants=constants),
        )
        Contract(learner, mdp, ATTACKER, episode_count=12).check_policies_and_state()
        runner = make_runner(mdp, learner, ATTACKER, episodes=12, policies=20)
        runner.run_until_episode(12)
        learner_state = runner.state.learner
        assert runner.compute_metrics().isfinite().all()
        for tensor_path, tensor in get_named_tensors(learner_state).items():
            # An infinite `baseline_memory` encodes a constant baseline.
            assert (
                tensor.isfinite().all() or "persistent_state" in tensor_path or tensor_path.endswith("baseline_memory")
            ), tensor_path
        if hasattr(learner_state, "occupancy"):
            assert_flow_conserved(learner_state, is_logarithmic=learner_name == "uob-reps")


def test_bobw_case_covers_both_phases():
    runner = make_runner(*CASES["bobw"], policies=40, seeds=range(5))
    runner.run_until_episode(200)
    assert runner.compute_diagnostics()["learner/epoch"].max() > 1
