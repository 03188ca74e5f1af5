import threading
import weakref
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from frozen_lake_case import FROZEN_LAKE_CASE, FROZEN_LAKE_SEED_COUNT
from torch._inductor import config

from support import assert_close, make_runner
from torchmdp import InputError, SolverError
from torchmdp.adversaries import Attacker
from torchmdp.backends.base import CompilationError, run_program
from torchmdp.backends.cache import COMPILING_MESSAGE
from torchmdp.backends.tracing import trace_function
from torchmdp.environments import RandomLinear, RandomTabular, RiverSwim, from_gym
from torchmdp.linear import GeometricHedge
from torchmdp.tabular import UCBVI, UOBREPS
from torchmdp.uniform import Uniform
from torchmdp.utils.linalg import solve_block_tridiagonal, solve_linear_system

RANDOM_MDP = RandomTabular().build()[0]


def start_engine(runner, engine, log_messages):
    runner.start_engine(engine, log_messages.append)
    return runner.backend.name


def test_library_is_reused_across_constants_episodes_and_instances():
    log_messages = []
    make_runner(*FROZEN_LAKE_CASE, seeds=range(FROZEN_LAKE_SEED_COUNT)).start_engine("compiled", print)
    eager_runner, compiled_runner = (
        make_runner(
            from_gym("FrozenLake-v1", 8, success_rate=0.6),
            UCBVI(variance_factor=2, range_factor=0.1),
            Attacker(loss_budget=99, transition_budget=9),
            seeds=range(7, 7 + FROZEN_LAKE_SEED_COUNT),
            episodes=77,
        )
        for _ in range(2)
    )
    assert start_engine(compiled_runner, "compiled", log_messages) == "cpu_inductor"
    eager_runner.run_until_episode(77)
    compiled_runner.run_until_episode(77)
    assert not log_messages
    assert_close(compiled_runner.compute_metrics(), eager_runner.compute_metrics())


def test_scatter_add_counts_duplicate_indices_with_one_seed(monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor", None)  # a running monitor thread would prevent the creation of another
    initial_threads = set(threading.enumerate())
    runner, eager_runner = (make_runner(RiverSwim(horizon=20).build()[0], UCBVI(), seeds=[0]) for _ in range(2))
    runner.start_engine("compiled", print)
    assert set(threading.enumerate()) <= initial_threads, "compilation started a thread that is still running"
    runner.run_until_episode(50)
    assert runner.state.learner.transition_counts.sum() == runner.state.learner.visit_counts.sum() == 50 * 20
    eager_runner.run_until_episode(50)
    assert_close(runner.compute_metrics(), eager_runner.compute_metrics())


def test_mixed_precision_matches_eager_and_preserves_previous_outputs():
    mdp = RandomLinear().build()[0]
    eager_runner, compiled_runner = (
        make_runner(mdp, GeometricHedge(precision=precision, block=30), seeds=range(9), policies=3001)
        for precision in ("double", "mixed")
    )
    compiled_runner.start_engine("compiled", print)
    compiled_runner.run_until_episode(100)
    previous_estimates = compiled_runner.state.learner.totals.estimates
    estimates_copy = previous_estimates.clone()
    eager_runner.run_until_episode(200)
    compiled_runner.run_until_episode(200)
    assert_close(compiled_runner.compute_metrics(), eager_runner.compute_metrics(), 1e-4)
    assert torch.equal(previous_estimates, estimates_copy)


def test_graph_size_is_independent_of_horizon():
    def count_graph_nodes(horizon):
        runner = make_runner(RandomTabular(horizon=horizon).build()[0], UOBREPS(), Attacker(loss_budget=9))
        graph = trace_function(partial(run_program, runner.loop), runner.state).graph
        return sum(len(module.graph.nodes) for module in graph.modules())

    assert count_graph_nodes(10) == count_graph_nodes(200)


def test_auto_selects_eager_for_short_run_without_message():
    log_messages = []
    assert start_engine(make_runner(RANDOM_MDP, UOBREPS()), "auto", log_messages) == "eager"
    assert not log_messages


@config.patch({"cpp.cxx": (None, "no-such-compiler")})
def test_auto_falls_back_to_eager_without_compiler():
    log_messages, runner = [], make_runner(RANDOM_MDP, UOBREPS(), episodes=10**6, seeds=range(11))
    assert start_engine(runner, "auto", log_messages) == "eager"
    assert log_messages == ["running eagerly: no C++ compiler was found"]
    with pytest.raises(InputError, match="no C"):
        runner.start_engine("compiled", log_messages.append)


class BranchingLearner(Uniform):
    def update(self, state, feedback):
        return state if feedback.losses.sum() > 0 else state * 1


class MutatingLearner(Uniform):
    def update(self, state, feedback):
        return state.mul_(1)


@pytest.mark.parametrize(
    "learner, expected_reason", [(BranchingLearner(), "reads a tensor's value"), (MutatingLearner(), "in place")]
)
def test_untraceable_learner_falls_back_to_eager(learner, expected_reason):
    log_messages = []
    assert start_engine(make_runner(RANDOM_MDP, learner, episodes=10**7), "auto", log_messages) == "eager"
    assert len(log_messages) == 1 and expected_reason in log_messages[0]


class HalvingLearner(Uniform):
    def update(self, state, feedback):
        return state.mul_(0.5)


def test_engine_selection_preserves_state_of_mutating_learner():
    runner = make_runner(RANDOM_MDP, HalvingLearner())
    initial_state = runner.state.learner.clone()
    runner.start_engine("auto", print)
    assert torch.equal(runner.state.learner, initial_state)


def test_runner_is_freed_without_garbage_collection():
    runner = make_runner(RANDOM_MDP, UCBVI(), Attacker(transition_budget=9))
    runner.run_until_episode(5)
    runner_reference = weakref.ref(runner)
    del runner
    assert runner_reference() is None


class ScalingLearner(Uniform):
    scale_factor: float

    def update(self, state, feedback):
        return state * self.scale_factor


def test_cache_key_includes_constants_of_user_learner(monkeypatch):
    monkeypatch.setattr("torchmdp.backends.cpu_inductor.compiler.compile_graph", lambda *args, **_: args[2].touch())
    monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", Mock(side_effect=CompilationError))
    messages_by_case = {case_name: [] for case_name in ("first_factor", "repeated_factor", "different_factor")}
    for scale_factor, case_messages in zip((1, 1, 2), messages_by_case.values(), strict=True):
        start_engine(
            make_runner(RANDOM_MDP, ScalingLearner(scale_factor=scale_factor), episodes=10**7), "auto", case_messages
        )
    assert [case_messages.count(COMPILING_MESSAGE) for case_messages in messages_by_case.values()] == [1, 0, 1]


def test_solver_failure_reports_seed_and_residual(monkeypatch):
    monkeypatch.setattr("torchmdp.tabular.solvers.newton.MAX_ITERATION_COUNT", 1)
    with pytest.raises(SolverError, match=r"seed \d of instance 0 in episode 1: its residual is"):
        make_runner(RANDOM_MDP, UOBREPS()).run_until_episode(5)


@pytest.mark.parametrize("block_size", [1, 2, 5])
def test_linear_solvers_match_lapack(block_size):
    random_blocks = torch.rand(
        3, 4, block_size, block_size, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    lower_blocks, diagonal_blocks, upper_blocks = (
        random_blocks[0],
        random_blocks[1] + 3 * block_size * torch.eye(block_size)[..., None],
        random_blocks[2],
    )
    right_hand_side = lower_blocks[:, 0]
    assert_close(
        solve_linear_system(diagonal_blocks[0], upper_blocks[0])[..., 0],
        torch.linalg.solve(diagonal_blocks[0, ..., 0], upper_blocks[0, ..., 0]),
    )
    dense_matrix = torch.block_diag(*diagonal_blocks[..., 0])
    dense_matrix[block_size:, :-block_size] += torch.block_diag(*lower_blocks[1:, ..., 0])
    dense_matrix[:-block_size, block_size:] += torch.block_diag(*upper_blocks[:-1, ..., 0])
    expected_solution = torch.linalg.solve(dense_matrix, right_hand_side.flatten())
    assert_close(
        solve_block_tridiagonal(lower_blocks, diagonal_blocks, upper_blocks, right_hand_side).flatten(),
        expected_solution,
    )
