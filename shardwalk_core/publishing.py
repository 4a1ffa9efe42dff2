"""Puts a finished folder in its place, on this machine or at a URL, whole or not at all."""

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from shardwalk_core.durable import sync_folder, writing_to
from shardwalk_core.paths import is_url, reaching

# Tells the remains of our own interrupted upload from someone else's files.
UPLOAD_MARK = ".uploading"
_PROCESS = secrets.token_hex(4)


def folder_at(location: str, name: str) -> Path:
    """For a URL, the result is no pathlib.Path, but has the methods of one."""
    if not is_url(location):
        return Path(location, name)
    from upath import UPath

    with reaching(location):
        return cast(Path, UPath(location) / name)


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
def drafting(folder: Path, last_file: str) -> Iterator[Path]:
    """Gives an empty local folder, which takes the place of `folder` if all goes well.

    An object store cannot rename a folder. There, `last_file` goes first and comes back last.
    """
    remote = is_remote(folder)
    draft = _sibling(Path(tempfile.gettempdir(), "shardwalk") if remote else folder, "draft")
    try:
        with writing_to(draft.parent, "TMPDIR" if remote else "output_dir"):
            draft.mkdir()
            yield draft
            if remote:
                _upload(draft, folder, last_file)
            else:
                _swap_in(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sibling(folder: Path, purpose: str) -> Path:
    return folder.with_name(f".{folder.name}.{purpose}-{_PROCESS}")


def _swap_in(draft: Path, folder: Path) -> None:
    sync_folder(draft)
    old = _sibling(folder, "old")
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    sync_folder(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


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
