"""Counter-based random numbers. A sample is a hash of a key and an index, so batching and resuming do not change it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood), as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_SHIFTS_AND_MULTIPLIERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def _shift_bits_right(bits: Tensor, shift: int) -> Tensor:
    """Return the logical right shift of the int64 tensor `bits`. The operator `>>` is an arithmetic shift."""
    return (bits >> shift) & ((1 << (64 - shift)) - 1)


class RandomStream(NamedTuple):
    """Independent, stateless random streams, one for each entry of `key`."""

    key: Tensor
    """The int64 keys, of any shape."""

    @staticmethod
    def from_seed_tuples(seed_tuples: Iterable[tuple[int, ...]]) -> "RandomStream":
        """Create one stream for each seed tuple, a tuple of non-negative integers that seeds a NumPy `SeedSequence`."""
        keys = [np.random.SeedSequence(seed_tuple).generate_state(1, np.uint64) for seed_tuple in seed_tuples]
        return RandomStream(torch.from_numpy(np.concatenate(keys).view(np.int64)))

    def fork(self, index: Tensor | int) -> "RandomStream":
        """Return the child streams at `index`, which broadcasts against `key`."""
        bits = (self.key + index) * _INCREMENT
        for shift, multiplier in _SHIFTS_AND_MULTIPLIERS:
            bits = (bits ^ _shift_bits_right(bits, shift)) * multiplier
        return RandomStream(bits ^ _shift_bits_right(bits, 31))

    def uniform(self, index: Tensor | int) -> Tensor:
        """Return the float64 samples at `index`, uniform on [0, 1). Equal indices yield equal samples."""
        return _shift_bits_right(self.fork(index).key, 11).double() * 2.0**-53
