"""The contract of `Backend`, on every backend that runs without a GPU, and the fallback between backends."""

from dataclasses import dataclass, replace

import pytest
import torch
from frozen_lake_case import FROZEN_LAKE_CASE, FROZEN_LAKE_SEED_COUNT

from cases import ATTACKER, CASES, RANDOM_MDP
from fused_cases import build_case, compute_final_metrics
from support import assert_close, make_runner
from torchmdp import InputError
from torchmdp.adversaries import Attacker
from torchmdp.backends.cpu_inductor.backend import InductorBackend
from torchmdp.backends.cuda_fused.backend import EmulatedFusedBackend
from torchmdp.backends.cuda_graph import CudaGraphBackend, run_masked_iterations
from torchmdp.backends.eager import EagerBackend
from torchmdp.backends.selection import list_backends
from torchmdp.tabular import UCBVI
from torchmdp.uniform import Uniform
from torchmdp.utils.pytrees import get_named_tensors, map_tensors

EMULATED_BACKEND = EmulatedFusedBackend(optimisation_level=0)
UNCAPTURED_BACKEND = CudaGraphBackend(
    capture_function=lambda run_iterations, _: run_iterations,
    initial_pass_count=3,  # truncates loops
)
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(
    "backend",
    [EagerBackend(), InductorBackend(), EMULATED_BACKEND, UNCAPTURED_BACKEND],
    ids=lambda backend: backend.name,
)
def test_backend_matches_eager_and_preserves_inputs_and_constants(backend):
    runner = make_runner(*FROZEN_LAKE_CASE, seeds=range(FROZEN_LAKE_SEED_COUNT))
    program, example_carry = runner.build_program(backend)
    run_compiled_program = backend.compile_program(program, example_carry, print)
    carry_copy = map_tensors(torch.clone, example_carry)
    first_output, second_output = run_compiled_program(example_carry), run_compiled_program(example_carry)
    expected_output = EagerBackend().compile_program(program, example_carry, print)(example_carry)
    torch.testing.assert_close(get_named_tensors(example_carry), get_named_tensors(carry_copy), rtol=0, atol=0)
    torch.testing.assert_close(get_named_tensors(first_output), get_named_tensors(second_output), rtol=0, atol=0)
    input_tensors, output_tensors = (
        get_named_tensors(example_carry),
        get_named_tensors(program.get_comparable_tensors(first_output)),
    )
    for tensor_name, expected_tensor in get_named_tensors(program.get_comparable_tensors(expected_output)).items():
        assert (output_tensors[tensor_name] is input_tensors[tensor_name]) == (
            expected_tensor is input_tensors[tensor_name]
        ), tensor_name
        assert_close(output_tensors[tensor_name], expected_tensor)


@pytest.mark.parametrize("case_name", ["uob-reps", "ftrl-tsallis", "bobw", "ucbvi"])
def test_masked_iterations_match_eager_without_host_reads(case_name):
    eager_runner, masked_runner, meta_runner = (
        make_runner(*CASES[case_name], policies=40, device=device) for device in ("cpu", "cpu", "meta")
    )
    masked_runner.compile_loop([UNCAPTURED_BACKEND], print)
    eager_runner.run_until_episode(20)
    masked_runner.run_until_episode(20)
    assert_close(masked_runner.compute_metrics(), eager_runner.compute_metrics())
    program, example_carry = meta_runner.build_program(UNCAPTURED_BACKEND)
    assert run_masked_iterations(program, 1, example_carry)[1].is_meta


@pytest.mark.parametrize("case_name", ["corral", "bobw", "schedule", "instances", "unequal-rounds", "user-code"])
def test_fused_kernel_matches_eager(case_name):
    assert_close(
        compute_final_metrics(build_case(case_name), EMULATED_BACKEND), compute_final_metrics(build_case(case_name))
    )


@pytest.mark.parametrize("case_name", ["bobw", "unequal-rounds"])
def test_fused_result_is_invariant_to_resuming(case_name):
    uninterrupted_runner, paused_runner = build_case(case_name, 7), build_case(case_name, 7)
    uninterrupted_runner.compile_loop([EMULATED_BACKEND], print)
    uninterrupted_runner.run_until_episode(200)
    while paused_runner.episode < 200:
        state_dict = paused_runner.state_dict()
        paused_runner = build_case(case_name, 7)
        paused_runner.load_state_dict(state_dict)
        paused_runner.compile_loop([EMULATED_BACKEND], print)
        paused_runner.run_until_episode(200, pause_episode=paused_runner.episode + 13)
    assert torch.equal(paused_runner.compute_metrics(), uninterrupted_runner.compute_metrics())


def test_regret_is_invariant_to_corruption_log_capacity(monkeypatch):
    expected_metrics = compute_final_metrics(build_case("unequal-rounds"))
    monkeypatch.setattr("torchmdp.regret.corruptions._MAX_LOG_CAPACITY", 3)
    for backend in (EagerBackend(), EMULATED_BACKEND, UNCAPTURED_BACKEND):
        assert_close(compute_final_metrics(build_case("unequal-rounds"), backend), expected_metrics)


class BesselLearner(Uniform):
    def update(self, state, feedback):
        return state + 0 * torch.special.i0(feedback.losses[0])


class SeedMixingLearner(UCBVI):
    def update(self, state, feedback):
        return super().update(state, feedback._replace(losses=feedback.losses.roll(1, 1)))


class SharedStateLearner(UCBVI):
    def update(self, state, feedback):
        return super().update(state, feedback)._replace(log_episode_count=feedback.losses.mean())


class MutatingLearner(Uniform):
    def update(self, state, feedback):
        return state.mul_(1)


@pytest.mark.parametrize(
    "learner, backend_name, expected_prefix",
    [
        (BesselLearner(), "cuda_graph", "running as CUDA graphs: the fused kernel does not support prims.bessel_i0"),
        (
            SeedMixingLearner(),
            "cuda_graph",
            "running as CUDA graphs: the fused kernel and eager execution compute different",
        ),
        (
            SharedStateLearner(),
            "cuda_graph",
            "running as CUDA graphs: `.learner.log_episode_count` has no seed axis but depends",
        ),
        (MutatingLearner(), "eager", "running eagerly: traced code changes a tensor in place"),
    ],
)
def test_unfusable_program_falls_back_with_one_message(learner, backend_name, expected_prefix):
    runner, log_messages = make_runner(RANDOM_MDP, learner), []
    runner.compile_loop([EMULATED_BACKEND, UNCAPTURED_BACKEND, EagerBackend()], log_messages.append)
    (fallback_message,) = (log_line for log_line in log_messages if not log_line.startswith("compiling"))
    assert runner.backend.name == backend_name and fallback_message.startswith(expected_prefix)


def test_large_policy_set_falls_back_to_cuda_graphs():
    mdp, learner, _ = CASES["entropy-hedge"]
    runner, log_messages = make_runner(mdp, learner, policies=20_000, seeds=[0]), []
    runner.compile_loop([EMULATED_BACKEND, UNCAPTURED_BACKEND], log_messages.append)
    assert runner.backend is UNCAPTURED_BACKEND and "a fused kernel supports at most 16,384" in log_messages[0]


@dataclass
class IncorrectSquareRootBackend(EmulatedFusedBackend):
    def _load_kernel(self, kernel, device):
        incorrect_source = kernel.source.replace("const T nonzero_root = sqrt(", "const T nonzero_root = 0.5 * sqrt(")
        return super()._load_kernel(replace(kernel, source=incorrect_source), device)


def test_verification_rejects_incorrect_kernel():
    for _ in range(2):  # the second iteration loads the kernel from the cache
        with pytest.raises(InputError, match="cannot compile: the fused kernel and eager execution compute different"):
            make_runner(*CASES["uob-reps"]).compile_loop([IncorrectSquareRootBackend(optimisation_level=0)], print)


def test_kernel_is_reused_across_constants_and_similar_seed_counts():
    log_messages = []
    make_runner(RANDOM_MDP, UCBVI(), ATTACKER, seeds=range(3)).compile_loop([EMULATED_BACKEND], print)
    other_runner = make_runner(
        RANDOM_MDP, UCBVI(variance_factor=2), Attacker(loss_budget=5, transition_budget=7), episodes=999
    )
    other_runner.compile_loop([EMULATED_BACKEND], log_messages.append)
    assert not log_messages


class FailingBackend(EagerBackend):
    def compile_program(self, program, example_carry, log_message):
        raise AttributeError("missing private attribute")


def test_internal_error_is_not_an_input_error():
    runner, log_messages = make_runner(RANDOM_MDP, Uniform()), []
    with pytest.raises(AttributeError):
        runner.compile_loop([FailingBackend(), UNCAPTURED_BACKEND], print)
    runner.compile_loop([FailingBackend(), EagerBackend()], log_messages.append)
    assert log_messages == ["running eagerly: missing private attribute"]


@pytest.mark.parametrize(
    "list_arguments, backend_variable, expected_names",
    [
        (("auto", CUDA), "", ["cuda_fused", "cuda_graph", "eager"]),
        (("compiled", CUDA), "cuda_graph", ["cuda_graph"]),
        (("auto", CUDA, "cuda_graph"), "", ["cuda_graph"]),
        (("eager", CPU, "cuda_fused"), "", ["cpu_inductor"]),
        (("compiled", CPU, "eager"), "cuda_emulator", ["eager"]),
    ],
)
def test_backend_precedence_is_checkpoint_environment_default(
    list_arguments, backend_variable, expected_names, monkeypatch
):
    monkeypatch.setenv("TORCHMDP_BACKEND", backend_variable)
    assert [backend.name for backend in list_backends(*list_arguments)] == expected_names


def test_backend_of_other_device_is_rejected(monkeypatch):
    monkeypatch.setenv("TORCHMDP_BACKEND", "cuda_graph")
    with pytest.raises(InputError, match="TORCHMDP_BACKEND: unknown cpu backend 'cuda_graph'"):
        list_backends("auto", CPU)
