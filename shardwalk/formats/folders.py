"""File operations that work alike on a disk and in an object store.

A folder at a URL is a `UPath`, which has the methods of a `Path`. Every call to a store is retried
after a failure that may pass.
"""

import os
from pathlib import Path
from typing import Any, cast

from shardwalk.durable import sync_file, write_synced
from shardwalk.paths import is_url, reaching, retrying

_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "az")


def folder_at(location: str, name: str) -> Path:
    if not is_url(location):
        return Path(location, name)
    from upath import UPath

    with reaching(location):
        return cast(Path, UPath(location) / name)


def named_folder(location: str) -> Path:
    """Takes a path or a URL as a user typed it."""
    location = location.removeprefix("file://")
    if is_url(location):
        parent, _, name = location.rstrip("/").rpartition("/")
        return folder_at(parent, name)
    return Path(os.path.abspath(os.path.expanduser(location)))


def is_remote(folder: Path) -> bool:
    return is_url(str(folder))


def beside(folder: Path, purpose: str) -> Path:
    """Names a hidden sibling of the folder. If the folder is a link, it is its target's sibling."""
    real = folder if is_remote(folder) else folder.resolve()
    return real.with_name(f".{real.name}.{purpose}")


def names_in(folder: Path) -> set[str]:
    """Lists a folder. One that does not exist is empty."""
    if not is_remote(folder):
        return set(os.listdir(folder)) if folder.is_dir() else set()
    remote = cast(Any, folder)

    def listed() -> set[str]:
        remote.fs.invalidate_cache()
        try:
            keys = remote.fs.ls(remote.path, detail=False)
        except FileNotFoundError:
            return set()
        # Some tools mark a folder with an empty object that has the folder's own name.
        return {key.rstrip("/").rpartition("/")[2] for key in keys if not same(key, remote.path)}

    def same(key: str, other: str) -> bool:
        return key.strip("/") == other.strip("/")

    return retrying(str(folder), listed)


def read_file(path: Path) -> bytes | None:
    """Returns None if there is no such file."""
    remote = cast(Any, path)

    def read() -> bytes | None:
        try:
            return remote.fs.cat_file(remote.path) if is_remote(path) else path.read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            # fsspec reports a broken HTTP connection as a missing file.
            if isinstance(error.__cause__, OSError):
                raise
            return None

    return retrying(str(path), read)


def write_file(path: Path, data: bytes) -> None:
    """Replaces a file in one step, durably."""
    if is_remote(path):
        make_folder(path.parent)
        retrying(str(path), lambda: cast(Any, path).fs.pipe_file(cast(Any, path).path, data))
    else:
        write_synced(path, data)
        sync_file(path.parent)


def copy_file(source: Any, target: Any) -> bool:
    """Uploads, downloads, or copies within a store. Returns False if there is no such source."""

    def copy() -> bool:
        if is_remote(source):
            source.fs.invalidate_cache()
        try:
            if not is_remote(source):
                target.fs.put_file(str(source), target.path)
            elif is_remote(target):
                source.fs.cp_file(source.path, target.path)
            else:
                source.fs.get_file(source.path, str(target))
        except FileNotFoundError:
            if source.exists():
                raise
            return False
        return True

    return retrying(str(target if is_remote(target) else source), copy)


def remove_file(path: Path) -> None:
    if is_remote(path):
        cast(Any, path).fs.invalidate_cache()
    retrying(str(path), lambda: path.unlink(missing_ok=True))


def make_folder(folder: Path) -> None:
    """An object store has no folders to make, and a misspelt bucket must not be created."""
    if not (is_remote(folder) and cast(Any, folder).protocol in _OBJECT_STORES):
        retrying(str(folder), lambda: folder.mkdir(parents=True, exist_ok=True))
