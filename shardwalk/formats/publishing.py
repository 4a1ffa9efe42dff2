"""Puts a finished folder in its place, on this machine or at a URL, whole or not at all."""

import contextlib
import ctypes
import glob
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from shardwalk.durable import sync_file, writing_to
from shardwalk.errors import UserError
from shardwalk.paths import is_url, reaching

# Tells the remains of our own interrupted upload from someone else's files.
UPLOAD_MARK = ".uploading"
_PROCESS = secrets.token_hex(4)
# A draft this old is what a killed process left.
_ABANDONED_SECONDS = 2 * 24 * 3600
_HERE, _RENAME_EXCHANGE = -100, 2


def folder_at(location: str, name: str) -> Path:
    """For a URL, the result is no pathlib.Path, but has the methods of one."""
    if not is_url(location):
        return Path(location, name)
    from upath import UPath

    with reaching(location):
        return cast(Path, UPath(location) / name)


def named_folder(location: str) -> Path:
    """A path or a URL, as a user typed it."""
    location = location.removeprefix("file://")
    if is_url(location):
        parent, _, name = location.rstrip("/").rpartition("/")
        return folder_at(parent, name)
    return Path(os.path.abspath(os.path.expanduser(location)))


def is_remote(folder: Path) -> bool:
    return is_url(str(folder))


def names_in(folder: Path) -> set[str] | None:
    """None if it is a file."""
    with reaching(str(folder)):
        if is_remote(folder):
            cast(Any, folder).fs.invalidate_cache()
        if not folder.exists():
            return set()
        return {entry.name for entry in folder.iterdir()} if folder.is_dir() else None


def check_writable(folder: Path) -> None:
    if is_remote(folder):
        with reaching(str(folder)):
            _make_remote(folder.parent)
            _sibling(folder, "trial").write_bytes(b"")
            _sibling(folder, "trial").unlink()
        return
    with writing_to(folder.parent, "output_dir"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _sibling(folder, "trial").mkdir()
        _sibling(folder, "trial").rmdir()


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Gives an empty local folder, for publish(). It is removed afterwards."""
    remote = is_remote(folder)
    draft = _sibling(Path(tempfile.gettempdir(), "shardwalk") if remote else folder, "draft")
    try:
        with writing_to(draft.parent, "TMPDIR" if remote else "output_dir"):
            for left in draft.parent.glob(glob.escape(draft.name.removesuffix(_PROCESS)) + "*"):
                if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(left, ignore_errors=True)
            draft.mkdir()
            yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, folder: Path, last_file: str, keep: int | None) -> None:
    """The draft takes the folder's place, and up to `keep` earlier ones stay beside it.

    With None, this adds none to those and removes none. An object store cannot rename a folder.
    There, `last_file` goes first and comes back last.
    """
    earlier = _earlier_outputs(folder)
    number = int(earlier[-1].name) + 1 if earlier else 1
    has_old = last_file in (names_in(folder) or ())
    _replace(
        draft, folder, last_file, _history(folder) / f"{number:06}" if keep and has_old else None
    )
    for old in [] if keep is None else _earlier_outputs(folder)[: -keep or None]:
        _remove(old)


def set_aside(draft: Path, folder: Path, last_file: str) -> Path:
    """Keeps a draft that is not to be published, until the next such."""
    _replace(draft, _held_back(folder), last_file, None)
    return _held_back(folder)


def roll_back(folder: Path, last_file: str) -> Path:
    """Brings the newest earlier output back. Returns where the present one has gone."""
    earlier = [one for one in _earlier_outputs(folder) if last_file in (names_in(one) or ())]
    if not earlier:
        raise UserError(folder, "no earlier output is kept", "keep_outputs says how many to keep.")
    _remove(_held_back(folder))
    if not is_remote(folder):
        with writing_to(folder.parent, "output_dir"):
            _replace(earlier[-1], folder, last_file, _held_back(folder))
        return _held_back(folder)
    with drafting(folder) as draft, reaching(str(folder)):
        for file in cast(Any, earlier[-1]).iterdir():
            file.fs.get_file(file.path, str(draft / file.name))
        _replace(draft, folder, last_file, _held_back(folder))
    _remove(earlier[-1])
    return _held_back(folder)


def _sibling(folder: Path, purpose: str) -> Path:
    return folder.with_name(f".{folder.name}.{purpose}-{_PROCESS}")


def _history(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.earlier")


def _held_back(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.held-back")


def _earlier_outputs(folder: Path) -> list[Path]:
    """The oldest first."""
    names = names_in(_history(folder)) or ()
    return [_history(folder) / name for name in sorted(names) if name.isdecimal()]


def _remove(folder: Any) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif names_in(folder):
        with reaching(str(folder)):
            folder.fs.rm(folder.path, recursive=True)


def _replace(draft: Path, folder: Path, last_file: str, old_goes_to: Path | None) -> None:
    if is_remote(folder):
        if old_goes_to:
            _copy_remote(folder, old_goes_to, last_file)
        _upload(draft, folder, last_file)
        return
    sync_file(draft)
    if not folder.exists():
        draft.rename(folder)
    else:
        _exchange(draft, folder)
        if old_goes_to:
            old_goes_to.parent.mkdir(exist_ok=True)
            draft.rename(old_goes_to)
    sync_file(folder.parent)


def _exchange(first: Path, second: Path) -> None:
    """In one step, so that no reader finds the name missing, where the file system can."""
    if ctypes.CDLL(None).renameat2(_HERE, bytes(first), _HERE, bytes(second), _RENAME_EXCHANGE):
        aside = _sibling(second, "old")
        second.rename(aside)
        first.rename(second)
        aside.rename(first)


def _copy_remote(folder: Any, target: Any, last_file: str) -> None:
    with reaching(str(folder)):
        _make_remote(target)
        for name in sorted(names_in(folder) or (), key=lambda name: name == last_file):
            folder.fs.cp_file((folder / name).path, (target / name).path)


def _make_remote(folder: Any) -> None:
    """An object store has no folders to make, and a misspelt bucket must not be made."""
    if folder.protocol not in ("s3", "s3a", "gs", "gcs", "abfs", "az"):
        folder.mkdir(parents=True, exist_ok=True)


def _upload(draft: Path, folder: Any, last_file: str) -> None:
    old = (names_in(folder) or set()) - {UPLOAD_MARK}
    new = {file.name for file in draft.iterdir()}
    with reaching(str(folder)):
        _make_remote(folder)
        (folder / UPLOAD_MARK).write_bytes(b"")
        for name in sorted(old & {last_file}) + sorted(old - new):
            folder.fs.rm((folder / name).path, recursive=True)
        for name in sorted(new, key=lambda name: name == last_file):
            folder.fs.put_file(str(draft / name), (folder / name).path)
        (folder / UPLOAD_MARK).unlink()
