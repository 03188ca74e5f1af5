"""A policy set that is split over three Gloo ranks, against the same set in one process."""

import multiprocessing
from datetime import timedelta
from unittest.mock import Mock, patch

import pytest
import torch
from torch import distributed as dist
from torch.overrides import TorchFunctionMode

from screening_cases import BOBW_SETTINGS, FAST_CONVERGENCE_SETTINGS, WeightPenaltyAdversary, reduce_size_limits
from support import assert_close
from torchmdp.adversaries import Attacker, Switch
from torchmdp.checkpoint.digest import compute_digest
from torchmdp.engine.batch_runner import BatchRunner
from torchmdp.environments import RandomLinear
from torchmdp.experiments.execution.policy_snapshot import PolicySnapshot
from torchmdp.linear import EXP3, BoBW, EntropyHedge, LinUCB
from torchmdp.policy_sets.generation import PolicyGenerator
from torchmdp.policy_sets.policy_set import PolicySet
from torchmdp.utils.pytrees import list_tensors

RANK_COUNT, POLICY_COUNT, TIMEOUT_SECONDS = 3, 2400, 120
MDP = RandomLinear(horizon=2, states=6, dimension=3).build()[0]
SMALL_MDP = RandomLinear(horizon=2, states=2, actions=2, dimension=2).build()[0]
COLLECTIVE_NAMES = ("all_reduce", "all_gather", "all_to_all_single")


class UserHedge(EntropyHedge):
    """User code whose state contains the rows of one rank."""


RUN_CASES = {
    "hedge": (EntropyHedge(**FAST_CONVERGENCE_SETTINGS), Attacker(loss_budget=900), 3800),
    "bobw": (
        BoBW(**BOBW_SETTINGS | {"block": 8, "deviation": 2.0**-17}, gap_test="catoni", resolve_growth=3),
        None,
        4000,
    ),
    "linucb": (LinUCB(block=4, bonus=0.2), Switch(at=0.7), 2000),
    "mean-regressors": (EntropyHedge(block=4, estimator="centred"), Switch(), 100),
    "transition-attack": (EXP3(block=4), Attacker(transition_budget=40), 100),
    "user-code": (UserHedge(block=4), WeightPenaltyAdversary(), 20),
}
SCREENED_CASE_NAMES = ["hedge", "bobw", "linucb"]


class WholeSetDetector(TorchFunctionMode):
    """Records the operators that return a tensor with an axis as long as the whole set."""

    def __init__(self):
        super().__init__()
        self.operator_names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor) and max(output.shape, default=0) >= POLICY_COUNT:
            self.operator_names.add(function.__name__)
        return output


def allocate_zeros(*shape, device, dtype=torch.float64):
    """Replace `allocate_large_zeros`, whose flat buffer `WholeSetDetector` would report."""
    return torch.zeros(shape, device=device, dtype=dtype)


def build_runner(case_name, should_shard):
    learner, adversary, episode_count = RUN_CASES[case_name]
    generator = PolicyGenerator.from_random(MDP, 6000, seed=0)
    policy_set = PolicySet.from_policies(MDP, generator, 0.2, POLICY_COUNT, should_shard, merge_key="occupancy")
    assert policy_set.policy_count == POLICY_COUNT
    seeds = [(0, 0, 0), (0, 0, 1)]
    return BatchRunner(
        MDP, learner, adversary, episodes=episode_count, seeds=seeds, policies=policy_set, comparator=policy_set
    )


def run_case(case_name, should_shard):
    """Return the results of a run that is resumed from the state of rank 0 after 80% of its episodes."""
    first_runner, runner = (build_runner(case_name, should_shard) for _ in range(2))
    with WholeSetDetector() as detector:
        first_runner.run_until_episode(runner.episode_count, pause_episode=runner.episode_count * 4 // 5)
        first_runner.compute_metrics(), first_runner.compute_diagnostics(), PolicySnapshot.from_runner(first_runner)
    payload = [first_runner.state_dict()]
    if should_shard:
        dist.broadcast_object_list(payload, 0)
    runner.load_state_dict(payload[0])
    runner.run_until_episode(runner.episode_count)
    return {
        "outputs": [runner.compute_metrics(), runner.compute_diagnostics(), runner.export_policy()],
        "whole_set_operators": detector.operator_names,
        "max_axis_length": max(max(tensor.shape, default=0) for tensor in list_tensors(runner.state)),
        "does_round_communicate": does_round_communicate(runner),
    }


def does_round_communicate(runner):
    loop, chunk_state = runner.build_program(runner.backend)
    collectives = {name: Mock(wraps=getattr(dist, name)) for name in COLLECTIVE_NAMES}
    with patch.multiple(dist, **collectives):
        loop.run_iteration(chunk_state)
    return any(collective.called for collective in collectives.values())


def describe_set(generator, should_shard, **options):
    policy_set = PolicySet.from_policies(generator.mdp, generator, should_shard=should_shard, **options)
    if policy_set.whole_set_summary is not None:
        return policy_set.whole_set_summary.digest_inputs
    return compute_digest(policy_set.policy_table), compute_digest(policy_set.policy_indices)


def compute_results(should_shard):
    set_descriptions = [
        describe_set(PolicyGenerator.from_random(SMALL_MDP, 100, 0), should_shard),
        describe_set(PolicyGenerator.from_random(SMALL_MDP, 100, 0), should_shard, min_gap=1e-3, max_count=2),
        describe_set(PolicyGenerator.from_greedy(MDP, 900, 1), should_shard, merge_key="actions", min_gap=0.1),
        describe_set(PolicyGenerator.from_softmax(MDP, 700, 2, temperature=1), should_shard),
        describe_set(PolicyGenerator.from_perturbed(MDP, 700, 3, noise=0.3), should_shard),
    ]
    return {"sets": set_descriptions} | {case_name: run_case(case_name, should_shard) for case_name in RUN_CASES}


def run_rank(rank, directory):
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=RANK_COUNT, rank=rank)
    torch.save(compute_results(should_shard=True), directory / f"rank-{rank}.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The results of one process, followed by those of each rank."""
    directory = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_size_limits(monkeypatch, size_ratio=5)
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setattr("torchmdp.utils.memory.allocate_large_zeros", allocate_zeros)
        monkeypatch.setattr("torchmdp.policy_sets.generation._CHUNK_ELEMENT_COUNT", 2**13)
        monkeypatch.setattr("torchmdp.utils.sharding._GATHER_CHUNK_BYTES", 2**12)
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=run_rank, args=(rank, directory), daemon=True) for rank in range(RANK_COUNT)
        ]
        for process in processes:
            process.start()
        expected = compute_results(should_shard=False)
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return [expected, *(torch.load(directory / f"rank-{rank}.pt") for rank in range(RANK_COUNT))]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_sharded_set_matches_single_process(results):
    expected, *rank_results = results
    assert all(actual["sets"] == expected["sets"] for actual in rank_results)
    for case_name in RUN_CASES:
        tensor_lists = (list_tensors(result[case_name]["outputs"]) for result in (rank_results[0], expected))
        for actual_tensor, expected_tensor in zip(*tensor_lists, strict=True):
            assert_close(actual_tensor, expected_tensor, 1e-6)
    assert (expected["bobw"]["outputs"][1]["learner/phase"] == 2).any()
    for case_name in SCREENED_CASE_NAMES:
        assert expected[case_name]["whole_set_operators"]
        for actual in rank_results:
            assert not actual[case_name]["whole_set_operators"] and actual[case_name]["max_axis_length"] < POLICY_COUNT
            assert not actual[case_name]["does_round_communicate"]
    assert rank_results[0]["mean-regressors"]["does_round_communicate"]
