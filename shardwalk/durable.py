"""Files that survive a crash whole, or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash

from shardwalk.errors import JobError, UserError


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def write_synced(path: Path, data: bytes) -> None:
    """The file takes its name only once it is whole. Its folder still needs sync_file()."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def sync_file(path: Path) -> None:
    """Or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing_to(folder: Path | str, key: str) -> Iterator[None]:
    """Explains a failed write. `key` is the setting that chose the folder."""
    try:
        yield
    except OSError as error:
        wrong_path = isinstance(
            error, PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError
        )
        remedy = f"Set {key} to a folder that can be written to and has room."
        kind = UserError if wrong_path else JobError
        raise kind(folder, f"cannot write here: {error.strerror}", remedy) from None
