"""SHA-256 of nested data. Digests are stored, so the encoding is part of the format."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def compute_digest(value: Any) -> str:
    """Return the digest of mappings, sequences, arrays, tensors and scalars. It ignores key order and devices."""
    digest = hashlib.sha256()
    for chunk in _encode_value(value):
        digest.update(chunk)
    return digest.hexdigest()


def compute_chunked_digest(chunks: Iterable[Tensor], row_count: int) -> str:
    """Return `compute_digest` of the concatenation of the CPU tensors `chunks`, which has `row_count` rows."""
    digest = hashlib.sha256()
    for chunk_index, chunk in enumerate(map(Tensor.numpy, chunks)):
        if chunk_index == 0:
            digest.update(_encode_array_type(chunk.dtype, (row_count, *chunk.shape[1:])))
        digest.update(np.ascontiguousarray(chunk).data)
    return digest.hexdigest()


def _encode_array_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return f"{dtype}{list(shape)}".encode()


def _encode_value(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    if isinstance(value, np.ndarray):
        yield _encode_array_type(value.dtype, value.shape)
        yield np.ascontiguousarray(value)
    elif isinstance(value, bytes):
        yield f"bytes[{len(value)}]".encode()
        yield value
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _encode_value([(key, value[key]) for key in sorted(value)])
    elif isinstance(value, list | tuple):
        yield f"list[{len(value)}]".encode()
        for element in value:
            yield from _encode_value(element)
    else:
        yield f"{int(value) if isinstance(value, float) and value.is_integer() else value!a};".encode()
