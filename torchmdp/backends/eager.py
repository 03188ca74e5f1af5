"""Runs a program from Python, one tensor operation at a time."""

from collections.abc import Callable
from functools import partial

from torchmdp.backends.base import LogMessage, Program, Tiling, run_program


class EagerBackend:
    name = "eager"

    def get_tiling(self, seed_count: int) -> Tiling:
        return Tiling()

    def get_unsupported_reason[Carry](self, program: Program[Carry], example_carry: Carry) -> None:
        return None

    def compile_program[Carry](
        self, program: Program[Carry], example_carry: Carry, log_message: LogMessage
    ) -> Callable[[Carry], Carry]:
        return partial(run_program, program)
