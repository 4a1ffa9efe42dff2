"""Writes files that survive a crash whole or not at all, and locks them against other writers."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from shardwalk.errors import JobError, UserError

Bytes = bytes | memoryview
_EARLY_FLUSH_BYTES = 16 << 20


def checksum(*pieces: Bytes) -> str:
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_synced(path: Path, *pieces: Bytes) -> None:
    """Writes a file that takes its name only once it is whole. The caller syncs its folder."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def sync_file(path: Path) -> None:
    """Flushes a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def flushing_early() -> Iterator[Callable[[Path], None]]:
    """Gives a function that has a growing file flushed in the background, unless one is already.

    The system would keep gigabytes in memory, and leave the disk idle until the last sync.
    """
    with ThreadPoolExecutor(1) as thread:
        last = thread.submit(lambda: None)

        def flush(path: Path) -> None:
            nonlocal last
            if last.done() and path.exists() and path.stat().st_size >= _EARLY_FLUSH_BYTES:
                # A failed write is reported only once, so its error must not be lost.
                last.result()
                last = thread.submit(sync_file, path)

        yield flush
        last.result()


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


@contextlib.contextmanager
def locked(path: Path, when_busy: Callable[[], None]) -> Iterator[None]:
    """Holds an exclusive lock on a file, which the system releases if the process dies.

    If another holds it, this calls `when_busy`, which may raise, and then waits. Some file systems,
    such as Lustre by default, have no locks. There the work goes ahead without one.
    """
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                when_busy()
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            # Each holder deletes the file as it leaves, so a lock on a deleted file is no lock.
            if os.fstat(file.fileno()).st_nlink and path.exists():
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
