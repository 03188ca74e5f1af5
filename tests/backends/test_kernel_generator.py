"""Compares emulated kernels with eager torch: each operator, and seeded random graphs with nested loops."""

import math
import random
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
import torch.nn.functional as F

from torchmdp.backends.base import CompilationError
from torchmdp.backends.cuda_fused.backend import FusedBackend
from torchmdp.backends.cuda_fused.emulator import load_emulated_kernel
from torchmdp.backends.cuda_fused.kernel import LaunchConfig
from torchmdp.backends.cuda_fused.launcher import KernelRunner, SeedLayout
from torchmdp.loops import scan, when, while_loop
from torchmdp.tensors import at
from torchmdp.utils.pytrees import map_tensors

SEED_COUNT = 3


@dataclass(frozen=True)
class SingleCallProgram:
    """A program for one seed that stores `function(*inputs)` in its carry."""

    function: Any

    def get_structure(self):
        return None

    def should_continue(self, carry):
        return carry[0]

    def run_iteration(self, carry):
        outputs = self.function(*(tensor[..., 0] for tensor in carry[1]))
        return ~carry[0], carry[1], map_tensors(lambda tensor: tensor[..., None], outputs)


def run_kernel_and_eager(function, input_tensors, launch_config, transform_source=lambda kernel_source: kernel_source):
    """Return the kernel output in each lane order, and the eager output. `input_tensors` have the seed axis last."""
    seed_outputs = [function(*(tensor[..., seed] for tensor in input_tensors)) for seed in range(SEED_COUNT)]
    expected_output = map_tensors(lambda *outputs: torch.stack(outputs, -1), *seed_outputs)
    carry = (torch.tensor(True), input_tensors, map_tensors(torch.zeros_like, expected_output))
    seed_layout = SeedLayout.from_examples(
        map_tensors(lambda tensor: tensor[..., :1] if tensor.dim() else tensor, carry), carry
    )
    kernel, changed_indices = FusedBackend(launch_config).build_kernel(
        SingleCallProgram(function), seed_layout, 0, lambda _: None
    )
    kernel = replace(kernel, source=transform_source(kernel.source))
    launchers = (load_emulated_kernel(kernel, is_lane_order_reversed, 0) for is_lane_order_reversed in (False, True))
    return [
        KernelRunner(kernel, launcher, seed_layout, changed_indices, False).launch_kernel(carry)[2]
        for launcher in launchers
    ], expected_output


def assert_kernel_equals_eager(function, input_tensors, launch_config):
    kernel_outputs, expected_output = run_kernel_and_eager(function, input_tensors, launch_config)
    for kernel_output in kernel_outputs:
        torch.testing.assert_close(kernel_output, expected_output, rtol=1e-12, atol=1e-12, equal_nan=True)


def sample_integers(seed, *shape, min_value=-6, exclusive_max_value=7):
    return torch.randint(
        min_value, exclusive_max_value, (*shape, SEED_COUNT), generator=torch.Generator().manual_seed(seed)
    )


UNARY_OPERATOR_NAMES = """abs acos asinh atan ceil cos cosh erf exp exp2 expm1 floor frac isfinite isinf isnan lgamma
log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round rsqrt sigmoid sign sin sqrt square tan tanh
trunc"""
BINARY_OPERATOR_NAMES = """add atan2 div eq floor_divide fmod ge le logaddexp logical_xor maximum minimum mul ne pow
remainder sub"""


def apply_pointwise_operators(float_matrix, other_float_matrix, int_matrix, other_int_matrix):
    """Return the outputs of each pointwise operator on two float matrices and two integer matrices."""
    non_finite_vector = torch.cat([float_matrix.flatten(), float_matrix[0] / 0])
    nonzero_divisors = other_int_matrix + (other_int_matrix == 0)
    return {
        **{
            operator_name: getattr(torch, operator_name)(non_finite_vector)
            for operator_name in UNARY_OPERATOR_NAMES.split()
        },
        **{
            f"binary {operator_name}": getattr(torch, operator_name)(non_finite_vector[:, None], other_float_matrix[0])
            for operator_name in BINARY_OPERATOR_NAMES.split()
        },
        "integer": [
            int_matrix // nonzero_divisors,
            int_matrix % nonzero_divisors,
            int_matrix.fmod(nonzero_divisors),
            int_matrix.div(nonzero_divisors, rounding_mode="trunc"),
            int_matrix ** other_int_matrix.abs(),
        ],
        "bits": [
            int_matrix & other_int_matrix,
            int_matrix | 5,
            int_matrix ^ other_int_matrix,
            ~int_matrix,
            int_matrix << 61,
            int_matrix >> 1,
            int_matrix * (2**62 + 1),
            int_matrix.to(torch.uint8) + 250,
            int_matrix.sign(),
        ],
        "masks": [
            (int_matrix > 0) + (other_int_matrix > 0),
            (int_matrix > 0) * float_matrix,
            ~(int_matrix > 0),
            float_matrix.masked_fill(int_matrix > 0, -math.inf),
            torch.where(int_matrix > other_int_matrix, 1, float_matrix),
        ],
        "scalars": [
            2 - float_matrix,
            float_matrix.add(other_float_matrix, alpha=3),
            2.0**float_matrix,
            float_matrix**3,
            float_matrix.abs() ** -0.5,
            float_matrix**-1,
            int_matrix < 0.5,
            float_matrix.long(),
            (int_matrix / 2).double(),
        ],
        "clamps": [
            non_finite_vector.clamp(-1, 1),
            float_matrix.clamp(other_float_matrix, other_float_matrix + 1),
            int_matrix.clamp(max=2),
            float_matrix.lerp(other_float_matrix, 0.25),
            F.softplus(float_matrix),
            F.gelu(float_matrix),
        ],
    }


def apply_structural_operators(float_matrix, other_float_matrix, int_matrix, other_int_matrix):
    """Return the outputs of each non-pointwise operator on two float matrices and two integer matrices."""
    row_indices, column_indices, tensor_3d = (
        int_matrix.abs() % 4,
        other_int_matrix % 5,
        float_matrix[:, None] * other_float_matrix[:3],
    )
    matrix_with_nan = torch.where(int_matrix > 4, math.nan, float_matrix)
    return {
        "reductions": [
            float_matrix.sum(),
            float_matrix.mean(0),
            float_matrix.prod(1),
            float_matrix.var(1),
            float_matrix.std(),
            tensor_3d.amax((0, 2), True),
            int_matrix.amin(1),
            float_matrix.norm(),
        ],
        "mask reductions": [
            (int_matrix > 0).sum(),
            (int_matrix > 5).any(),
            (int_matrix > -6).all(1),
            (int_matrix > 0).any(0, True),
            int_matrix.count_nonzero(),
        ],
        "extrema": [
            matrix_with_nan.argmax(1),
            matrix_with_nan.argmin(),
            *float_matrix.max(0),
            *int_matrix.min(1, True),
            float_matrix.max(),
            int_matrix.argmax(0, True),
        ],
        "normalisers": [
            float_matrix.softmax(1),
            float_matrix.log_softmax(0),
            float_matrix.logsumexp(1),
            F.normalize(float_matrix),
            torch.special.entr(float_matrix.abs()),
        ],
        "scans": [
            float_matrix.cumsum(0),
            int_matrix.cumprod(1),
            (int_matrix > 0).cumsum(-1),
            (tensor_3d.flatten().repeat(5)).cumsum(0),
            float_matrix[0, 0].cumsum(0),
        ],
        "sorts": [
            *matrix_with_nan.sort(stable=True),
            *int_matrix.sort(dim=0, descending=True, stable=True),
            float_matrix.topk(2).values,
        ],
        "products": [
            float_matrix @ other_float_matrix.T,
            float_matrix @ other_float_matrix[0],
            float_matrix[0] @ other_float_matrix[1],
            tensor_3d @ tensor_3d.mT,
            torch.einsum("ab,cb->ca", float_matrix, other_float_matrix),
            F.linear(float_matrix, other_float_matrix, other_float_matrix[:, 0]),
        ],
        "views": [
            float_matrix.T.reshape(2, 10)[:, 1::3],
            float_matrix.flip(0, 1),
            float_matrix.diagonal(1),
            tensor_3d.permute(2, 0, 1).flatten(),
            float_matrix[:0].sum(0),
        ],
        "concatenations": [
            torch.stack([float_matrix, int_matrix]),
            torch.cat([float_matrix[:0], other_float_matrix, float_matrix[:1]]),
            *float_matrix.split(3, 1),
            *float_matrix.unbind(1),
            float_matrix.repeat(2, 1, 2),
        ],
        "shifts": [
            float_matrix.roll(2, 1),
            F.pad(float_matrix, (1, -2, 0, 2), value=7),
            float_matrix.tril(),
            float_matrix[0].diag(),
            float_matrix.diff(),
            float_matrix.repeat_interleave(2),
        ],
        "factories": [
            torch.eye(3) * float_matrix[0, 0],
            torch.arange(9, 0, -2) + int_matrix,
            torch.ones_like(float_matrix),
            float_matrix.new_zeros(2),
        ],
        "gathers": [
            float_matrix[row_indices, -column_indices],
            tensor_3d[row_indices, :, column_indices],
            tensor_3d[:, :, column_indices[0]],
            float_matrix.gather(0, row_indices),
            float_matrix.index_select(1, column_indices[0]),
        ],
        "scatters": [
            float_matrix.index_put((row_indices, column_indices), other_float_matrix, accumulate=True),
            tensor_3d.index_put((row_indices[0],), other_float_matrix[0], accumulate=True),
            float_matrix.scatter_add(0, row_indices, other_float_matrix),
            float_matrix.scatter(1, column_indices[:, :1], 9.0),
            float_matrix.index_add(1, column_indices[0], other_float_matrix),
            float_matrix[:1, 0].index_put((0 * row_indices[0],), other_float_matrix[0], accumulate=True),
        ],
    }


@pytest.mark.parametrize(
    "function, launch_config",
    [
        (apply_pointwise_operators, LaunchConfig(8, 2**16)),
        (apply_structural_operators, LaunchConfig(4, 256)),
        (apply_structural_operators, LaunchConfig(64, 2**16)),
    ],
)
def test_operators_match_eager(function, launch_config):
    float_matrix, other_float_matrix, int_matrix, other_int_matrix = (sample_integers(seed, 4, 5) for seed in range(4))
    assert_kernel_equals_eager(
        function,
        [float_matrix.double() / 4, other_float_matrix.double() / 4, int_matrix, other_int_matrix],
        launch_config,
    )


def quantise_tensor(tensor):
    """Round to a multiple of 1/4. Arithmetic is then exact, so the order of a sum cannot change a comparison."""
    return (tensor * 4).round().remainder(17) / 4 - 2


def resize_tensor(tensor, shape):
    return tensor.flatten().repeat(-(-math.prod(shape) // tensor.numel()))[: math.prod(shape)].view(shape)


def apply_random_operator(random_generator, candidate_operands, max_loop_depth):
    operand, other_operand = (
        random_generator.choice(candidate_operands[-4:]),
        random_generator.choice(candidate_operands),
    )
    operand = operand if operand.dim() else operand[None]
    axis = random_generator.randrange(operand.dim())
    axis_size, resized_operand, index_tensor = (
        operand.shape[axis],
        resize_tensor(other_operand, operand.shape),
        (other_operand * 4).long().abs(),
    )

    def build_loop_body():
        seed = random_generator.random()
        return lambda carry, *extra_inputs: tuple(
            resize_tensor(new_tensor, old_tensor.shape) if new_tensor.shape != old_tensor.shape else new_tensor
            for old_tensor, new_tensor in zip(
                carry,
                run_random_graph(seed, [other_operand, *extra_inputs, *carry], 5, max_loop_depth - 1)[-2:],
                strict=True,
            )
        )

    def run_scan(loop_body):
        def run_iteration(carry, step_index):
            return loop_body(carry, at(operand, step_index)), carry[0]

        carry, stacked_outputs = scan(
            run_iteration, (operand, resized_operand), len(operand), reverse=random_generator.random() < 0.5
        )
        return [*carry, stacked_outputs[:2]]

    def run_while_loop(loop_body):
        def run_iteration(carry):
            return carry[0] - 1, loop_body(carry[1])[::-1]

        return while_loop(
            lambda carry: carry[0] > 0, run_iteration, (index_tensor.sum() % 4, (operand, resized_operand))
        )[1]

    operator_functions = [
        lambda: [quantise_tensor(operand * resized_operand + 1)],
        lambda: [torch.where(operand > resized_operand, operand, -resized_operand)],
        lambda: [quantise_tensor(operand - operand.amax(axis, keepdim=True))],
        lambda: [quantise_tensor(operand.sum(axis))],
        lambda: [quantise_tensor(operand + operand.sum())],
        lambda: [quantise_tensor(operand.cumsum(axis))],
        lambda: [operand.movedim(axis, 0)],
        lambda: [operand.flip(axis)],
        lambda: [operand.roll(1, axis)],
        lambda: [operand.narrow(axis, axis_size // 3, axis_size - axis_size // 3)],
        lambda: [operand.reshape(operand.shape[::-1])],
        lambda: [torch.cat([operand, resized_operand], axis).narrow(axis, 1, axis_size + 1 - (axis_size == 1))],
        lambda: [
            quantise_tensor(
                operand.reshape(axis_size, -1) @ resize_tensor(other_operand, (operand.numel() // axis_size, 3))
            )
        ],
        lambda: [operand.gather(axis, resize_tensor(index_tensor, operand.shape) % axis_size)],
        lambda: [
            quantise_tensor(
                operand.index_put((index_tensor.flatten()[:7] % len(operand),), resized_operand[0], accumulate=True)
            )
        ],
        lambda: [operand.index_put((index_tensor.sum()[None] % len(operand),), resized_operand[:1])],
    ]
    loop_functions = [
        run_scan,
        run_while_loop,
        lambda loop_body: when(other_operand.sum() > 0, loop_body, (operand, resized_operand)),
    ]
    if max_loop_depth and random_generator.random() < 0.2:
        return list(random_generator.choice(loop_functions)(build_loop_body()))
    return random_generator.choice(operator_functions)()


def run_random_graph(seed, candidate_operands, operator_count, max_loop_depth):
    random_generator, candidate_operands = random.Random(seed), list(candidate_operands)
    for _ in range(operator_count):
        candidate_operands += apply_random_operator(random_generator, candidate_operands, max_loop_depth)
    return candidate_operands


def check_random_graph(seed):
    random_generator = random.Random(seed)
    input_shapes = [
        [random_generator.choice([1, 2, 3, 5, 7]) for _ in range(random_generator.randrange(4))] for _ in range(3)
    ]
    input_tensors = [
        sample_integers(seed + index, *shape).double() / 4 for index, shape in enumerate([*input_shapes, [70]])
    ]
    launch_config = LaunchConfig(random_generator.choice([1, 2, 8, 32, 128]), random_generator.choice([0, 300, 2**16]))
    assert_kernel_equals_eager(
        lambda *candidate_operands: run_random_graph(seed, candidate_operands, 14, 2)[len(candidate_operands) :: 2],
        input_tensors,
        launch_config,
    )


@pytest.mark.parametrize("seed", [seed for seed in range(13) if seed != 9])
def test_random_graphs_match_eager(seed):
    """Seed 9 takes 15 seconds. `make cuda-check` runs the seeds 0 to 199."""
    check_random_graph(seed)


def test_emulation_detects_missing_barrier():
    def centre_and_scale_matrix(tensor):
        centred_matrix = tensor.exp() - tensor.exp().sum(0)
        return centred_matrix / centred_matrix.amax(1, keepdim=True)

    def remove_barrier(kernel_source):
        return kernel_source.replace("\nBARRIER;", "", 1)

    input_tensors = [sample_integers(0, 6, 6).double()]
    kernel_outputs, expected_output = run_kernel_and_eager(
        centre_and_scale_matrix, input_tensors, LaunchConfig(32, 2**16), remove_barrier
    )
    assert not all(kernel_output.allclose(expected_output) for kernel_output in kernel_outputs)


def test_out_of_range_index_raises():
    def shift_index(kernel_source):
        return kernel_source.replace(", 6, index_error_flag)", " + 9, 6, index_error_flag)")

    with pytest.raises(IndexError, match="out of range"):
        run_kernel_and_eager(
            lambda tensor: tensor[tensor],
            [sample_integers(0, 6, min_value=0, exclusive_max_value=6)],
            LaunchConfig(32, 2**16),
            shift_index,
        )


@pytest.mark.parametrize(
    "function, expected_name", [(torch.special.i0, "i0"), (torch.Tensor.half, "float16"), (torch.linalg.det, "det")]
)
def test_unsupported_operator_error_includes_operator_name(function, expected_name):
    with pytest.raises(CompilationError, match=f"does not support .*{expected_name}"):
        run_kernel_and_eager(function, [sample_integers(0, 3, 3).double()], LaunchConfig(32, 2**16))
