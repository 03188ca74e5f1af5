"""Each Inductor patch and option has a check on the generated code, which must pass with it and fail without it.

These tests therefore fail after a torch upgrade if a patch no longer applies, or is no longer required.
No library is built.
"""

import platform
import re
import shlex
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest
import torch
from torch._inductor import config, cpp_builder, ir, lowering
from torch._inductor.exc import InductorError

from torchmdp import loops
from torchmdp.backends.cpu_inductor.compiler import INDUCTOR_OPTIONS, compile_graph
from torchmdp.backends.cpu_inductor.matmul import decompose_matmul
from torchmdp.backends.cpu_inductor.patches import PATCHES, AttributePatch, apply_patches
from torchmdp.backends.cpu_inductor.recorder import InductorRecorder
from torchmdp.backends.tracing import trace_function

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or platform.machine() != "x86_64" or not cpp_builder.is_gcc(),
    reason="the checks require GCC on x86-64 Linux",
)


class GeneratedCode(NamedTuple):
    wrapper_source: str
    kernel_source: str
    compile_command: list[str]
    """The compiler and its flags for `kernel_source`, without the input and output files."""


class BuildCancellation(BaseException):
    """Aborts a build. It derives from BaseException, because Inductor would wrap an Exception."""


def create_inputs():
    return {
        "vector": torch.zeros(64, dtype=torch.float64),
        "other_vector": torch.zeros(64, dtype=torch.float64),
        "matrix": torch.zeros(32, 64, dtype=torch.float64),
        "ten_row_matrix": torch.zeros(10, 64, dtype=torch.float64),
        "long_vector": torch.zeros(1024, dtype=torch.float64),
        "large_vector": torch.zeros(2**19, dtype=torch.float64),
        "square_matrix": torch.zeros(128, 128, dtype=torch.float32),
        "index_vector": torch.zeros(64, dtype=torch.int64),
        "mask": torch.zeros(64, dtype=torch.bool),
        "scalar": torch.zeros((), dtype=torch.float64),
    }


def lower_function(traced_function, build_directory, has_valid_indices):
    """Compile `traced_function`, which takes a subset of the inputs by name and returns a dict of replacements."""
    input_tensors = create_inputs()
    graph, _ = trace_function(lambda state: state | traced_function(**state), input_tensors, InductorRecorder())
    compile_graph(graph, list(input_tensors.values()), build_directory / "library.so", has_valid_indices)


@cache
def generate_code(traced_function, disabled_name=None, has_valid_indices=True):
    """Return the generated code for `traced_function`, with the patch or option named `disabled_name` removed."""
    source_files, run_compile_cmd = {}, cpp_builder.run_compile_cmd

    def record_source(command_line, cwd):
        compiler, source_path, *compiler_flags = shlex.split(command_line)
        if source_path.endswith(".wrapper.cpp"):
            source_files["wrapper"] = Path(source_path).read_text()
        elif source_path.endswith(".kernel.cpp"):
            compile_command = [compiler, *compiler_flags[: compiler_flags.index("-c")]]
            raise BuildCancellation(
                GeneratedCode(source_files["wrapper"], Path(source_path).read_text(), compile_command)
            )
        else:
            run_compile_cmd(command_line, cwd)

    # The thread count is set so that a missing "cpp.threads" is detected on any host.
    inductor_options = {"aot_inductor.precompile_headers": False, "cpp.threads": 2}
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        config.patch(inductor_options),
        TemporaryDirectory() as build_directory,
    ):
        monkeypatch.setattr(cpp_builder, "run_compile_cmd", record_source)
        if disabled_name is not None:
            monkeypatch.delitem(PATCHES if disabled_name in PATCHES else INDUCTOR_OPTIONS, disabled_name)
        with pytest.raises(BuildCancellation) as exception_info:
            lower_function(traced_function, Path(build_directory), has_valid_indices)
    return exception_info.value.args[0]


@cache
def _compile_to_gimple(kernel_source, compile_command):
    with TemporaryDirectory() as build_directory:
        Path(build_directory, "kernel.cpp").write_text(kernel_source)
        dump_arguments = ["-S", "kernel.cpp", "-fdump-tree-optimized=gimple.txt"]
        subprocess.run([*compile_command, *dump_arguments], cwd=build_directory, check=True, capture_output=True)
        return Path(build_directory, "gimple.txt").read_text()


def compile_to_gimple(generated_code):
    """Return GCC's intermediate representation of the kernels, after all optimisations."""
    return _compile_to_gimple(generated_code.kernel_source, tuple(generated_code.compile_command))


def count_buffers(generated_code):
    return generated_code.wrapper_source.count(".allocate(")


def has_only_float64_outputs(generated_code):
    return set(re.findall(r"(\w+)\* (?:__restrict__ )?out_ptr", generated_code.kernel_source)) == {"double"}


def iterate_cumsum(vector, scalar, **_):
    def run_iteration(carry):
        return (carry[0] * 2).cumsum(0).cumsum(0) + 1, carry[1] + 1

    vector, scalar = loops.while_loop(lambda carry: carry[1] < 5, run_iteration, (vector, scalar))
    return {"vector": vector, "scalar": scalar}


def reduce_and_exponentiate_inputs(matrix, long_vector, other_vector, **_):
    return {
        "vector": matrix.sum(0),
        "scalar": long_vector.sum(),
        "other_vector": torch.where(other_vector > 1, other_vector.exp(), other_vector.sqrt()),
    }


def multiply_matrices(square_matrix, **_):
    return {"square_matrix": decompose_matmul(square_matrix, square_matrix)}


def broadcast_quotient(matrix, vector, other_vector, **_):
    return {"matrix": matrix * (vector / (other_vector + 1))}


def scatter_add_vector(vector, other_vector, index_vector, **_):
    return {"vector": vector.index_put((index_vector,), other_vector, accumulate=True)}


def gather_and_clamp_vector(vector, index_vector, **_):
    return {"vector": vector[index_vector].clamp(min=0.0).clamp(max=1.0)}


def reuse_mask(vector, other_vector, matrix, **_):
    mask = vector.exp() > other_vector
    return {"vector": torch.where(mask, vector, 0.0), "matrix": torch.where(mask, matrix, 1.0)}


def combine_row_masks(vector, matrix, index_vector, **_):
    """Build a mask that has one user, and exceeds Inductor's limits on the reads and operations of one expression."""
    mask = matrix[0] > 0
    for row in matrix[1:]:
        mask = mask & (row > 0)
    return {"vector": torch.where(mask[index_vector], vector, 0.0)}


def broadcast_input_mask(mask, matrix, **_):
    return {"matrix": torch.where(mask, matrix, 0.0)}


def cast_mask(vector, **_):
    return {"vector": (vector > 0).double()}


def sum_ten_rows(ten_row_matrix, **_):
    return {"vector": ten_row_matrix.sum(0)}


def scale_large_vector(large_vector, **_):
    return {"large_vector": large_vector * 2}


def chain_cumsums(vector, **_):
    return {"vector": (((vector * 2).cumsum(0) * 3).cumsum(0) * 4).cumsum(0)}


def normalise_product(square_matrix, **_):
    product = square_matrix.double().T @ square_matrix.double().T
    return {"square_matrix": (product / product.sum()).cumsum(0).float()}


def add_constant_cumsum(vector, **_):
    return {"vector": vector + torch.full((64,), 2.0, dtype=torch.float64).cumsum(0)}


def has_reduction_tiling(generated_code):
    """Return whether reductions have several accumulators, and the elementwise loop is emitted as scalar code."""
    vector_counts = re.findall(r"VectorizedN<double,(\d+)> tmp_acc\d+_vec =", generated_code.kernel_source)
    return sorted(vector_counts) == ["4", "8"] and "std::exp(" in generated_code.kernel_source


def is_vectoriser_enabled(generated_code):
    return [flag for flag in generated_code.compile_command if flag.endswith("tree-loop-vectorize")][-1:] == [
        "-ftree-loop-vectorize"
    ]


class PatchCheck(NamedTuple):
    traced_function: Callable
    is_patch_effective: Callable[[GeneratedCode], bool]
    min_required_torch_version: str = "2.11"
    """The minimum torch version in which the check must fail without the patch."""


PATCH_CHECKS = {
    "persistent_buffers": PatchCheck(
        iterate_cumsum, lambda generated_code: re.search(r"std::swap\(buf\d+, subgraph_", generated_code.wrapper_source)
    ),
    "onednn_matmul": PatchCheck(
        multiply_matrices,
        lambda generated_code: (
            "_linear_pointwise(" in generated_code.wrapper_source and count_buffers(generated_code) == 0
        ),
    ),
    "vectoriser_flags": PatchCheck(reduce_and_exponentiate_inputs, is_vectoriser_enabled),
    "counted_ranges": PatchCheck(
        reduce_and_exponentiate_inputs,
        lambda generated_code: not re.search(r"struct VectorizedN tmp_acc\d+_vec;", compile_to_gimple(generated_code)),
        min_required_torch_version="2.16",
    ),
    "reduction_tiling": PatchCheck(reduce_and_exponentiate_inputs, has_reduction_tiling),
    "realize_reused": PatchCheck(broadcast_quotient, lambda generated_code: count_buffers(generated_code) == 2),
    "scalar_scatter_add": PatchCheck(
        scatter_add_vector,
        lambda generated_code: re.search(r'\] \+= \w+;\s+asm volatile\(""\);', generated_code.kernel_source),
    ),
    "float64_lane_reduction": PatchCheck(
        reduce_and_exponentiate_inputs,
        lambda generated_code: (
            "VecReduceAllSIMD<double" in generated_code.kernel_source
            and "at::vec::vec_reduce_all<double" in generated_code.kernel_source
        ),
    ),
    "non_negative_indices": PatchCheck(
        gather_and_clamp_vector, lambda generated_code: "< 0;" not in generated_code.kernel_source
    ),
    "clamp_as_select": PatchCheck(
        gather_and_clamp_vector, lambda generated_code: "propagate_nan" not in generated_code.kernel_source
    ),
    "widen_reused_masks": PatchCheck(reuse_mask, has_only_float64_outputs),
    "widen_hinted_masks": PatchCheck(combine_row_masks, has_only_float64_outputs),
    "widen_broadcast_masks": PatchCheck(
        broadcast_input_mask, lambda generated_code: count_buffers(generated_code) == 2
    ),
    "mask_cast_as_select": PatchCheck(
        cast_mask, lambda generated_code: "? double(1) : double(0)" in generated_code.kernel_source
    ),
    "cpp.threads": PatchCheck(
        scale_large_vector, lambda generated_code: "#pragma omp" not in generated_code.kernel_source
    ),
    "unroll_reductions_threshold": PatchCheck(
        sum_ten_rows, lambda generated_code: "tmp_acc" not in generated_code.kernel_source
    ),
    "allow_buffer_reuse": PatchCheck(
        chain_cumsums, lambda generated_code: "// reuse" not in generated_code.wrapper_source
    ),
    "inplace_buffers": PatchCheck(
        normalise_product, lambda generated_code: "in_out_ptr" not in generated_code.kernel_source
    ),
    "size_asserts": PatchCheck(
        iterate_cumsum,
        lambda generated_code: not re.search(r"assert_size_stride\(\w*buf", generated_code.wrapper_source),
        min_required_torch_version="2.16",
    ),
    "alignment_asserts": PatchCheck(
        iterate_cumsum,
        lambda generated_code: not re.search(r"assert_alignment\(\w*buf", generated_code.wrapper_source),
        min_required_torch_version="2.16",
    ),
    "pattern_matcher": PatchCheck(
        add_constant_cumsum, lambda generated_code: "aoti_torch_cpu_cumsum(" in generated_code.wrapper_source
    ),
}
OPTIONS_WITHOUT_CHECK = {
    "cpp_wrapper",  # also an argument of compile_fx_inner
    "compile_threads",  # only prevents Inductor from starting a process pool
}


def test_every_patch_and_option_has_check():
    assert set(PATCH_CHECKS) == set(PATCHES) | set(INDUCTOR_OPTIONS) - OPTIONS_WITHOUT_CHECK


@pytest.mark.parametrize("patch_name", PATCH_CHECKS)
def test_check_passes_only_with_patch(patch_name):
    traced_function, is_patch_effective, min_required_torch_version = PATCH_CHECKS[patch_name]
    assert is_patch_effective(generate_code(traced_function)), f"{patch_name} has no effect"
    if torch.__version__ >= min_required_torch_version:
        with suppress(InductorError):  # the patch may be required for code generation to succeed
            assert not is_patch_effective(generate_code(traced_function, disabled_name=patch_name)), (
                f"{patch_name} is not required, or its check does not detect its removal"
            )


def test_gcc_vectorises_select_between_exp_and_sqrt():
    assert re.search(r"exp\.simdclone|_ZGV\w+_exp", compile_to_gimple(generate_code(reduce_and_exponentiate_inputs)))


def test_lane_reduction_specialises_torch_template():
    gimple = compile_to_gimple(generate_code(reduce_and_exponentiate_inputs))
    assert "acc_arr" not in gimple  # the array of torch's generic implementation


def test_untrusted_code_checks_indices_and_propagates_nan_bounds():
    trusted_code, untrusted_code = (
        generate_code(gather_and_clamp_vector),
        generate_code(gather_and_clamp_vector, has_valid_indices=False),
    )
    assert "index out of bounds" not in trusted_code.kernel_source
    assert all(
        expected_fragment in untrusted_code.kernel_source
        for expected_fragment in ("index out of bounds", "< 0;", "propagate_nan")
    )


def test_only_large_buffers_request_huge_pages():
    assert "MADV_HUGEPAGE" in generate_code(scale_large_vector).wrapper_source
    assert "MADV_HUGEPAGE" not in generate_code(iterate_cumsum).wrapper_source


def test_patches_are_removed_after_error():
    def get_patched_objects():
        patches = [patch for patch in PATCHES.values() if isinstance(patch, AttributePatch)]
        return [vars(patch.target_object)[patch.attribute_name] for patch in patches], dict(lowering.lowerings)

    original_objects = get_patched_objects()
    with pytest.raises(ZeroDivisionError), apply_patches(has_valid_indices=True):
        assert get_patched_objects() != original_objects
        raise ZeroDivisionError
    assert get_patched_objects() == original_objects


def test_missing_attribute_error_includes_tested_torch_range(monkeypatch):
    monkeypatch.delattr(ir.StorageBox, "mark_reuse")
    with (
        pytest.raises(AttributeError, match=r"'mark_reuse'.*tested with torch 2\.\d+ to"),
        apply_patches(has_valid_indices=True),
    ):
        pass
