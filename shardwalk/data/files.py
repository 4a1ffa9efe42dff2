"""Finds the files behind an input path, opens them, and tells when they have changed."""

import contextlib
import importlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO
from urllib.parse import unquote

import fsspec
import xxhash

from shardwalk.errors import ShardwalkError, UserError
from shardwalk.formats.summary import digest
from shardwalk.paths import is_part, is_url, local_matches, reaching

_SAMPLE_BYTES = 1 << 16
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# Each one's open() reads joined members to the end, and refuses a stream that is cut short.
_DECOMPRESSORS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".lz4": "lz4.frame",
    ".zst": _ZSTD,
    ".zstd": _ZSTD,
}


@dataclass(frozen=True)
class InputFile:
    system: Any
    key: str
    """Its name within the file system."""
    path: str
    """Its name in messages."""
    size: int
    version: str
    """Changes whenever the file is written."""

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.key)[1].lower()

    @cached_property
    def partitions(self) -> dict[str, str]:
        """The values of the `key=value` folders that it lies in."""
        pairs = (folder.partition("=") for folder in self.key.split("/")[:-1])
        return {key.casefold(): unquote(value) for key, equals, value in pairs if equals}

    @contextlib.contextmanager
    def stored(self) -> Iterator[BinaryIO]:
        try:
            with reaching(self.path), self.system.open(self.key, "rb") as file:
                yield file
        except OSError as error:
            remedy = "Check that the file is there, and may be read."
            raise UserError(self.path, f"cannot be read: {error.strerror}", remedy) from None

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Gives the decompressed stream, and the stored one to tell progress by."""
        with self.stored() as stored:
            if self.suffix not in _DECOMPRESSORS:
                yield stored, stored
                return
            decompressor = importlib.import_module(_DECOMPRESSORS[self.suffix])
            try:
                yield decompressor.open(stored, "rb"), stored
            except (ShardwalkError, MemoryError):
                raise
            except Exception as error:
                remedy = "Check that the file is whole, and compressed as its name says."
                if self.suffix == ".lz4":
                    remedy += " Hadoop's .lz4 is not an lz4 frame: write gzip or Parquet there."
                raise UserError(self.path, f"cannot be read: {error}", remedy) from None

    def sample(self) -> str:
        """A digest of the size and both ends, which is the same for any copy."""
        ends = b"".join(
            self.read(begin, min(self.size, begin + _SAMPLE_BYTES))
            for begin in (0, max(_SAMPLE_BYTES, self.size - _SAMPLE_BYTES))
            if begin < self.size
        )
        return xxhash.xxh3_64_hexdigest(ends, seed=self.size)

    def read(self, begin: int, end: int) -> bytes:
        """Stored bytes, without the read-ahead that an open remote file makes."""
        if is_url(self.path):
            with reaching(self.path):
                return self.system.cat_file(self.key, start=begin, end=end)
        with self.stored() as file:
            file.seek(begin)
            return file.read(end - begin)


def list_files(path: str) -> list[InputFile]:
    """The file itself, the parts anywhere under a folder, or what a glob matches, in order."""
    try:
        with reaching(path):
            files = list(_remote_files(path) if is_url(path) else _local_files(path))
    except OSError as error:
        remedy = "Check that it is there, and may be read."
        raise UserError(error.filename, f"cannot be read: {error.strerror}", remedy) from None
    if not files:
        cause = "this folder holds no data file"
        raise UserError(path, cause, "Names that start with `.` or `_` are passed over.")
    return sorted({file.key: file for file in files}.values(), key=lambda file: file.key)


def content_digest(files: list[InputFile]) -> str:
    """Cheap, and alike for copies on different machines."""
    return digest(sorted(file.sample() for file in files))


def version_digest(files: list[InputFile]) -> str:
    """Differs once any of the files has been written, even to the same size and date."""
    return digest([(file.path, file.size, file.version, file.sample()) for file in files])


def _local_files(path: str) -> Iterator[InputFile]:
    matches = local_matches(path)
    if not matches:
        remedy = "A relative path is looked for beside the config, then in the working folder."
        raise UserError(path, "no such file or folder", remedy)
    system, folders = fsspec.filesystem("file"), set()
    while matches:
        found = os.stat(name := matches.pop())
        if stat.S_ISREG(found.st_mode):
            version = f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}"
            yield InputFile(system, name, name, found.st_size, version)
        elif not stat.S_ISDIR(found.st_mode):
            cause = "this is a pipe or a device, and inputs are read more than once"
            raise UserError(name, cause, "Write the data to a file.")
        elif (found.st_dev, found.st_ino) not in folders:  # A link may lead back.
            folders.add((found.st_dev, found.st_ino))
            matches += [os.path.join(name, part) for part in os.listdir(name) if is_part(part)]


def _remote_files(url: str) -> Iterator[InputFile]:
    system, root = fsspec.core.url_to_fs(url)
    system.invalidate_cache()
    if system.exists(root):
        matches = {root: system.info(root)}
    else:
        fixed = re.split(r"[^/]*[*?[]", root)[0]
        found = system.glob(root, detail=True).items()
        matches = {key: info for key, info in found if is_part(key.removeprefix(fixed))}
    if not matches:
        raise UserError(url, "no such file or folder", "Check the URL.")
    for match, described in matches.items():
        is_folder = described["type"] == "directory"
        parts = system.find(match, detail=True) if is_folder else {match: described}
        for key, info in parts.items():
            if not key.endswith("/") and is_part(key.removeprefix(match)):
                marks = ("ETag", "etag", "mtime", "LastModified", "last_modified", "created")
                version = " ".join(str(info.get(mark)) for mark in marks)
                yield InputFile(system, key, system.unstrip_protocol(key), info["size"], version)
