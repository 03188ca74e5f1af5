"""`make cuda-check`: the checks of the fused backend that require no GPU. Arguments select cases."""

import re
import sys
from dataclasses import dataclass, replace
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from backends.test_kernel_generator import check_random_graph
from cases import LINEAR_MDP
from fused_cases import CASE_BUILDERS, build_case, compute_final_metrics
from screening_cases import BOBW_SETTINGS, FAST_CONVERGENCE_SETTINGS, run_all_episodes
from support import make_runner
from torchmdp import InputError
from torchmdp.adversaries import Switch
from torchmdp.backends.cuda_fused.backend import EmulatedFusedBackend, FusedBackend
from torchmdp.backends.cuda_fused.driver import compile_cubin, read_resource_usage
from torchmdp.backends.cuda_fused.launcher import SeedLayout
from torchmdp.builders import random_policies
from torchmdp.kernels.fused_policy_table import STAGE_COUNT, get_block_sizes, reduce_tiles
from torchmdp.linear import BoBW, EntropyHedge
from torchmdp.policy_sets.policy_set import PolicySet
from torchmdp.policy_sets.sampler import LARGE_GROUP_SIZE

TOLERANCE = 1e-9
SEED_COUNTS = (4, 16384)
RANDOM_GRAPH_COUNT = 200

# CUDA's resource limits. The shared memory limits are from NVIDIA's Ampere and Hopper tuning guides.
SHARED_BYTES_PER_BLOCK = {"sm_80": 163 * 1024, "sm_90": 227 * 1024}
MAX_BLOCK_SIZE, MAX_BLOCK_COUNT, MAX_PARAMETER_BYTES = 1024, 2**31 - 1, 4096
MAX_REGISTERS_PER_THREAD, MAX_REGISTERS_PER_BLOCK = 255, 64 * 1024


def build_kernel(runner, seed_count, architecture):
    """Return the kernel for a GPU of `architecture` and a batch of `seed_count` seeds, and its output count."""
    program, example_carry = runner.build_program(FusedBackend())
    seed_layout = replace(
        SeedLayout.from_examples(program.build_single_seed_example(), example_carry), seed_count=seed_count
    )
    kernel, changed_indices = FusedBackend().build_kernel(
        program, seed_layout, SHARED_BYTES_PER_BLOCK[architecture], lambda _: None
    )
    return kernel, len(changed_indices)


def check_cuda_limits(kernel, output_count, seed_count, architecture):
    """Compile with NVRTC, check the launch against the binary and CUDA's limits, and return the resource usage."""
    cubin_path = compile_cubin(kernel.source, architecture)
    resource_usage = read_resource_usage(cubin_path)
    launch_arguments = kernel.build_launch([torch.empty(1)] * (len(kernel.inputs) + output_count + 2), seed_count)
    parameter_declarations = re.search(r"#define PARAMETERS\(DECLARE\) (.*)", kernel.source)[1]
    assert (
        len(launch_arguments.parameter_values) == parameter_declarations.count("DECLARE(") + 1
        and launch_arguments.parameter_values[-1] == seed_count
    )
    assert launch_arguments.parameter_values.nbytes <= MAX_PARAMETER_BYTES
    assert launch_arguments.block_size <= MAX_BLOCK_SIZE and launch_arguments.block_count <= MAX_BLOCK_COUNT
    assert launch_arguments.block_count * launch_arguments.block_size >= seed_count * kernel.launch_config.group_size
    assert launch_arguments.shared_bytes <= SHARED_BYTES_PER_BLOCK[architecture]
    assert resource_usage.register_count <= min(
        MAX_REGISTERS_PER_THREAD, MAX_REGISTERS_PER_BLOCK // launch_arguments.block_size
    )
    return resource_usage


def check_case(case_name):
    expected_metrics = compute_final_metrics(build_case(case_name))
    for seed_count in SEED_COUNTS:
        table_cells = []
        for architecture in SHARED_BYTES_PER_BLOCK:
            kernel, output_count = build_kernel(build_case(case_name), seed_count, architecture)
            register_count, spill_bytes = check_cuda_limits(kernel, output_count, seed_count, architecture)
            table_cells += [kernel.launch_config.group_size, register_count, spill_bytes, kernel.block_shared_bytes]
        backends = (
            EmulatedFusedBackend(kernel.launch_config, is_lane_order_reversed, 0)
            for is_lane_order_reversed in (False, True)
        )
        max_difference = (
            torch.stack(
                [compute_final_metrics(build_case(case_name), backend) - expected_metrics for backend in backends]
            )
            .abs()
            .max()
        )
        formatted_cells = "".join(f"{table_cell:>13}" for table_cell in table_cells)
        print(f"{case_name:<20}{seed_count:>7}{formatted_cells}{max_difference:>12.1e}", flush=True)
        assert max_difference <= TOLERANCE


@dataclass
class MissingBarrierBackend(EmulatedFusedBackend):
    barrier_index: int = 0

    def _load_kernel(self, kernel, device):
        source_sections = kernel.source.split("\nBARRIER;")
        kernel_source = "\nBARRIER;".join(source_sections[: self.barrier_index + 1]) + "\nBARRIER;".join(
            source_sections[self.barrier_index + 1 :]
        )
        return super()._load_kernel(replace(kernel, source=kernel_source), device)


def check_barrier_removal():
    """Remove one barrier per run. The learner is user code, so its indices are bounds-checked."""
    case_name = "user-code"
    expected_metrics, (kernel, _) = (
        compute_final_metrics(build_case(case_name)),
        build_kernel(build_case(case_name), 4, "sm_90"),
    )

    def is_mismatch_detected(backend):
        try:
            return (
                not (compute_final_metrics(build_case(case_name), backend) - expected_metrics).abs().max() <= TOLERANCE
            )
        except (InputError, IndexError):
            return True

    detection_flags = [
        any(
            is_mismatch_detected(MissingBarrierBackend(kernel.launch_config, is_lane_order_reversed, 0, barrier_index))
            for is_lane_order_reversed in (False, True)
        )
        for barrier_index in range(kernel.source.count("\nBARRIER;"))
    ]
    print(f"removing one barrier fails the comparison for {sum(detection_flags)} of {len(detection_flags)} barriers")
    assert any(detection_flags)


def check_triton_kernel():
    """Compile the policy table kernel for each architecture, and check its shared memory."""
    float32_names = ("policy_table", "coefficients", "min_scores", "max_scores", "row_sums", "log_mass_sums")
    signature = dict.fromkeys(reduce_tiles.arg_names, "*fp64") | dict.fromkeys(float32_names, "*fp32")
    signature |= dict.fromkeys(("policy_count", "entry_stride", "seed_count", "tiles_per_program"), "i32")
    for (row_length, seed_count), has_values in product(((82, 8), (82, 64), (256, 64)), (False, True)):
        compile_time_constants = get_block_sizes(row_length, seed_count) | {
            "TILE_SIZE": LARGE_GROUP_SIZE,
            "HAS_VALUES": has_values,
        }
        argument_types = signature | {"leader_indices": "*i64"} | dict.fromkeys(compile_time_constants, "constexpr")
        for architecture, max_shared_bytes in SHARED_BYTES_PER_BLOCK.items():
            gpu_target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
            kernel_source = ASTSource(reduce_tiles, argument_types, compile_time_constants)
            shared_bytes = triton.compile(kernel_source, gpu_target, {"num_stages": STAGE_COUNT}).metadata.shared
            print(f"Triton kernel, P = {row_length}, {seed_count} seeds, {architecture}: {shared_bytes:,} shared bytes")
            assert shared_bytes <= max_shared_bytes


def check_working_set_kernel():
    """Run screened policy sets, whose smallest working set runs in the emulated kernel."""
    separated_policies = PolicySet.from_policies(
        LINEAR_MDP, random_policies(LINEAR_MDP, 100_000), min_gap=0.2, max_count=17_000
    ).policy_table
    cases = [
        (EntropyHedge(**FAST_CONVERGENCE_SETTINGS), 17_000, 3000),
        (BoBW(**BOBW_SETTINGS), separated_policies, 20_000),
    ]
    for learner, policies, episode_count in cases:
        runner_options = {"episodes": episode_count, "seeds": range(3), "policies": policies, "is_set_comparator": True}
        eager_runner, runner = (make_runner(LINEAR_MDP, learner, Switch(at=0.95), **runner_options) for _ in range(2))
        runner.compile_loop([EmulatedFusedBackend()], lambda _: None)
        (expected_metrics, _), (actual_metrics, set_sizes) = map(run_all_episodes, (eager_runner, runner))
        max_difference = (actual_metrics - expected_metrics).abs().max()
        print(f"{learner.name} on working sets of {sorted(set_sizes)} policies: difference {max_difference:.1e}")
        assert min(set_sizes) == 4096 and max_difference <= 1e-6
    assert (runner.compute_diagnostics()["learner/entered_at"] > 0).any()


def check_random_graphs():
    for seed in range(RANDOM_GRAPH_COUNT):
        check_random_graph(seed)
    print(f"{RANDOM_GRAPH_COUNT} random graphs match the eager backend")


if __name__ == "__main__":
    torch.set_num_threads(1)
    column_headings = "".join(
        f"{heading:>13}" for heading in ("group size", "registers", "spill bytes", "shared bytes") * 2
    )
    print(f"{'':<27}{'sm_80':>52}{'sm_90':>52}\n{'case':<20}{'seeds':>7}{column_headings}{'difference':>12}")
    checks_by_name = {
        "barriers": check_barrier_removal,
        "graphs": check_random_graphs,
        "triton": check_triton_kernel,
        "working-set": check_working_set_kernel,
    }
    for case_name in sys.argv[1:] or [*CASE_BUILDERS, *checks_by_name]:
        if case_name in checks_by_name:
            checks_by_name[case_name]()
        else:
            check_case(case_name)
