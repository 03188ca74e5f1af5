"""The learners, batch sizes and episode counts that the unit tests omit. Generated code depends on the batch size."""

import pytest
from engine.test_policy_set_learner import Exp3
from simulators.test_simulators import assert_compiled_simulator_equals_eager
from test_contract import parametrize_contracts

from gpu.test_without_gpu import assert_emulated_run_matches_eager_and_resumes
from torchmdp import check_learner
from torchmdp.adversaries import Attacker
from torchmdp.experiments.config.schema import find_experiment_file


@parametrize_contracts
@pytest.mark.parametrize("seed_count", [1, 2, 5, 8, 64])
def test_compiled_equals_eager(contract, seed_count):
    contract.check_compiled_engine(seed_count=seed_count)


@parametrize_contracts
def test_seed_is_independent_of_batch_for_200_episodes(contract):
    contract.check_batch_independence()


def test_documented_exp3_passes_check_learner_with_compilation():
    check_learner(Exp3(), adversary=Attacker(loss_budget=100, transition_budget=20))


def test_compiled_simulator_equals_eager_with_bobw():
    assert_compiled_simulator_equals_eager("bobw")


def test_emulated_demo_matches_eager_and_resumes_after_sigkill(tmp_path, monkeypatch):
    demo_text = find_experiment_file("demo").read_text().replace("60000", "300").replace("45000", "200")
    assert_emulated_run_matches_eager_and_resumes(demo_text, tmp_path, monkeypatch)
