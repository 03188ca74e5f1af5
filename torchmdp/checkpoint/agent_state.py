"""The format of `Agent.state_dict`: named tensors, with metadata and a checksum as byte tensors."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmdp.checkpoint.digest import compute_digest
from torchmdp.checkpoint.migrations import Tensors
from torchmdp.checkpoint.state_dict import check_format_version
from torchmdp.errors import InputError


class AgentMetadata(NamedTuple):
    """The non-tensor fields of an agent's state. The defaults apply to formats 1 and 2, which store no metadata.

    Both are read as format 1, whose migration leaves a state of format 2 unchanged.
    """

    format_version: int = 1
    origin_version: int = 2
    """The format version in which the agent was created, which determines its default settings."""
    learner: dict[str, Any] | None = None
    """The learner's serialised settings."""
    non_tensors: dict[str, str] | None = None
    """The result of `digest_non_tensors`."""


def pack_agent_state(tensors: Tensors, metadata: AgentMetadata) -> Tensors:
    content = tensors | {"metadata": _encode_text(json.dumps(metadata._asdict()))}
    return content | {"checksum": _encode_text(compute_digest(content))}


def unpack_agent_state(saved_state: Mapping[str, Tensor]) -> tuple[Tensors, AgentMetadata]:
    """Return the arguments of `pack_agent_state`, or raise InputError if the checksum does not match."""
    if not isinstance(saved_state, Mapping):
        raise InputError(f"the state is a {type(saved_state).__name__}; expected the dict that `state_dict` returned")
    content = dict(saved_state)
    if not content.keys() & {"metadata", "checksum"}:
        return content, AgentMetadata()
    checksum = content.pop("checksum", None)
    if checksum is None or not torch.equal(checksum.cpu(), _encode_text(compute_digest(content))):
        raise InputError("the state does not match its checksum: it is damaged, or was modified after `state_dict`")
    metadata = json.loads(bytes(content.pop("metadata").tolist()))
    check_format_version(metadata["format_version"], "the state")
    return content, AgentMetadata(**metadata)


def _encode_text(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8)
