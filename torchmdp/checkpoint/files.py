"""Atomic file writes, and records with a format version and a checksum."""

import errno
import json
import os
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization_config

from torchmdp.checkpoint.digest import compute_digest
from torchmdp.checkpoint.migrations import FORMAT_VERSION
from torchmdp.checkpoint.state_dict import check_format_version
from torchmdp.errors import InputError


class DamagedFileError(InputError):
    """A stored file is unreadable, or does not match its checksum."""


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Write `content`, which may be a sequence of chunks, to `path`. On failure, `path` is unchanged."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = "; the last checkpoint is intact, so free disk space and repeat the command" if is_disk_full else ""
        raise OSError(f"cannot write {path}: {error.strerror}{hint}") from error
    finally:
        with suppress(OSError):  # it exists only after a failure
            partial_path.unlink()


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write `record` with the format version and a checksum: as JSON for a .json path, else with `torch.save`."""
    record = {"format_version": FORMAT_VERSION} | record
    if path.suffix == ".json":
        record = json.loads(json.dumps(record))
    record["checksum"] = compute_digest(record)
    if path.suffix == ".json":
        write_atomically(path, json.dumps(record, indent=2).encode())
        return
    with BytesIO() as buffer, serialization_config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save(record, buffer)
        write_atomically(path, buffer.getvalue())


def read_record(path: Path) -> dict[str, Any]:
    """Return a record of any format version, or raise DamagedFileError. Formats 1 and 2 have no checksum."""
    content = path.read_bytes()
    try:
        record = json.loads(content) if path.suffix == ".json" else _load_archive(content)
        version, checksum = record["format_version"], record.pop("checksum", None)
        is_intact = version in (1, 2) if checksum is None else checksum == compute_digest(record)
        is_newer_version = version > FORMAT_VERSION
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and the unpickler raise many types
        raise DamagedFileError(f"{path} is damaged ({type(error).__name__})") from error
    if is_newer_version and (is_intact or checksum is None):
        check_format_version(version, path)
    if not is_intact:
        raise DamagedFileError(f"{path} is damaged (it does not match its checksum)")
    return record


def _load_archive(content: bytes) -> Any:
    """Load a `torch.save` archive from a copy. Copying verifies the CRCs, which `torch.load` ignores.

    It also replaces the ZIP headers, which have no CRC.
    """
    buffer = BytesIO()
    with zipfile.ZipFile(BytesIO(content)) as archive, zipfile.ZipFile(buffer, "w") as archive_copy:
        for name in archive.namelist():
            archive_copy.writestr(name, archive.read(name))
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)
