"""An Inductor CPU wrapper that allocates each buffer once.

The original wrapper creates and frees a tensor for every buffer in every iteration, which takes ten times as long as
the arithmetic of a small loop body. Here each loop owns the buffers of its carry, and updates them by pointer swaps.
"""

import math
import mmap
import sys
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.wrapper import EnterSubgraphLine, ExitSubgraphLine
from torch._inductor.virtualized import V

_MAX_BUFFER_COUNT = 2**13
_HUGE_PAGE_MIN_BYTES = 2**22
"""An output of at least this size is remapped in every call. Huge pages reduce its page fault time tenfold."""

_PREAMBLE = f"""
// A data_ptr() call into torch takes as long as an MDP step of one seed, so Buffer and Operand cache the pointer.
struct Buffer : RAIIAtenTensorHandle {{
    void* data;
    void* data_ptr() const {{ return data; }}
    AOTI_NOINLINE void allocate(
        int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype, int32_t device, int32_t device_id
    ) {{
        AtenTensorHandle handle;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, sizes, strides, dtype, device, device_id, &handle));
        RAIIAtenTensorHandle owner(handle);
        void* owner_data = owner.data_ptr();
        *this = Buffer{{std::move(owner), owner_data}};
    }}
}};
struct Operand {{
    AtenTensorHandle handle; void* data;
    void* data_ptr() const {{ return data; }}
    AtenTensorHandle get() const {{ return handle; }}
    operator AtenTensorHandle() const {{ return handle; }}
}};
// The model's member for GPU kernels owns the buffers, so they persist across calls and are freed with the model.
struct BufferPool : AOTInductorModelKernels {{ Buffer buffers[{_MAX_BUFFER_COUNT}]; }};
if (!dynamic_cast<BufferPool*>(kernels_.get())) kernels_ = std::make_unique<BufferPool>();
auto& buffer_pool = static_cast<BufferPool&>(*kernels_).buffers;
"""


class PersistentBufferWrapper(CppWrapperCpu):
    def __init__(self) -> None:
        super().__init__()
        self._buffer_count = 0
        self._carry_names: set[str] = set()
        self.writeline(_PREAMBLE)

    @staticmethod
    def create(*_: Any, **__: Any) -> "PersistentBufferWrapper":
        return PersistentBufferWrapper()

    def make_allocation(self, buffer_name: str, device: Any, dtype: Any, shape: Any, stride: Any, *_: Any) -> str:
        self._buffer_count += 1
        if self._buffer_count > _MAX_BUFFER_COUNT:
            raise OverflowError(f"the graph's buffer count exceeds the maximum of {_MAX_BUFFER_COUNT}")
        size_literals, stride_literals = (
            ", ".join(map(str, [*dimension_values, 0])) for dimension_values in (shape, stride)
        )
        dtype_and_device = f"{self.codegen_dtype(dtype)}, {self.codegen_device(device)}"
        byte_count, madvise_call = int(math.prod(shape)) * dtype.itemsize, ""
        if byte_count >= _HUGE_PAGE_MIN_BYTES and sys.platform == "linux":
            self.include_extra_header("sys/mman.h")
            page_address = f"(void*)((uintptr_t){buffer_name}.data & -{mmap.PAGESIZE})"
            madvise_call = f"madvise({page_address}, {byte_count}, MADV_HUGEPAGE); "
        return (
            f"auto& {buffer_name} = buffer_pool[{self._buffer_count - 1}]; if (!{buffer_name}.get()) {{ "
            f"static const int64_t sizes[] = {{{size_literals}}}, strides[] = {{{stride_literals}}}; "
            f"{buffer_name}.allocate({len(shape)}, sizes, strides, {dtype_and_device}); {madvise_call}}}"
        )

    def generate_input_output_runtime_checks(self) -> None:
        """Omit the optional input checks, which are slow to compile. The cache key contains the shapes and dtypes."""
        self.prefix.writeline("static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}")

    def make_buffer_free(self, buffer: Any) -> str:
        return ""

    def codegen_while_loop(self, while_loop: Any, stack_output: bool = False) -> None:
        scheduler_node: Any = V.graph.scheduler.current_node
        carry_names = [output.get_name() for output in while_loop.outputs]
        operand_names = [operand.get_name() for operand in (*while_loop.carried_inputs, *while_loop.additional_inputs)]
        for carry_name, initial_buffer in zip(carry_names, while_loop.carried_inputs, strict=True):
            buffer_layout = (
                initial_buffer.get_device(),
                initial_buffer.get_dtype(),
                initial_buffer.get_size(),
                initial_buffer.get_stride(),
            )
            self.writeline(self.make_allocation(carry_name, *buffer_layout))
            is_last_use = initial_buffer.get_name() in scheduler_node.last_usage
            self._move_buffer(
                initial_buffer, carry_name, can_swap=is_last_use and operand_names.count(initial_buffer.get_name()) == 1
            )
        constant_names = [f"{while_loop.get_name()}_{index}" for index in range(len(while_loop.additional_inputs))]
        for constant_name, operand in zip(constant_names, while_loop.additional_inputs, strict=True):
            self.writeline(f"auto&& {constant_name}_owner = {operand.codegen_reference()};")
            self.writeline(f"Operand {constant_name}{{{constant_name}_owner, {constant_name}_owner.data_ptr()}};")
        self._carry_names.update(carry_names, list(while_loop.body_subgraph.graph.graph_inputs)[: len(carry_names)])

        self.writeline("while (1) {")
        for subgraph, output_names in ((while_loop.cond_subgraph, []), (while_loop.body_subgraph, carry_names)):
            self.writeline(EnterSubgraphLine(self, subgraph.graph))
            self.codegen_subgraph(subgraph, carry_names + constant_names, output_names)
            self.writeline(ExitSubgraphLine(self))
        self.writeline("}")

    def codegen_subgraph_prefix(self, subgraph: Any, outer_inputs: Any, outer_outputs: Any) -> None:
        for inner_name, outer_name in zip(subgraph.graph.graph_inputs, outer_inputs, strict=True):
            self.writeline(f"auto& {inner_name} = {outer_name};")

    def codegen_subgraph_suffix(self, subgraph: Any, outer_inputs: Any, outer_outputs: Any) -> None:
        subgraph_outputs, input_names = subgraph.graph.graph_outputs, list(subgraph.graph.graph_inputs)
        if not outer_outputs:  # the loop's condition
            self.writeline(f"if (!*static_cast<bool*>({subgraph_outputs[0].codegen_reference()}.data_ptr())) break;")
            return
        for subgraph_output, input_name, carry_name in zip(subgraph_outputs, input_names, outer_outputs, strict=False):
            if subgraph_output.codegen_reference() != input_name:  # otherwise it was mutated in place
                if subgraph_output.get_name() in input_names:
                    raise NotImplementedError(
                        f"the loop output {carry_name} aliases the input {subgraph_output.get_name()}"
                    )
                self._move_buffer(subgraph_output, carry_name, can_swap=True)

    def _move_buffer(self, source_buffer: Any, target_name: str, can_swap: bool) -> None:
        """Move the contiguous `source_buffer` to `target_name`: by a pointer swap if possible, else by a copy."""
        source_name, source_reference = source_buffer.get_name(), source_buffer.codegen_reference()
        while isinstance(source_buffer, ir.MutableBox):
            source_buffer = source_buffer.data
        if (
            can_swap
            and source_reference == source_name
            and (isinstance(source_buffer, ir.ComputedBuffer) or source_name in self._carry_names)
        ):
            self.writeline(f"std::swap({target_name}, {source_name});")
        else:
            byte_count = int(source_buffer.get_numel()) * source_buffer.get_dtype().itemsize
            self.writeline(f"memcpy({target_name}.data_ptr(), {source_reference}.data_ptr(), {byte_count});")
