"""Finds the files behind an input path, opens them, and tells when they have changed."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import fsspec
import xxhash

from shardwalk_core.errors import UserError
from shardwalk_core.summary import digest

_SAMPLE_BYTES = 1 << 16


@dataclass(frozen=True)
class InputFile:
    system: Any
    path: str
    size: int
    version: str
    """Changes whenever the file is written."""

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Gives the decompressed stream, and the stored one to tell progress by."""
        decompress = fsspec.compression.compr[fsspec.utils.infer_compression(self.path)]
        try:
            with self.system.open(self.path, "rb") as stored:
                yield decompress(stored, mode="rb"), stored
        except (OSError, EOFError, zlib.error) as error:
            remedy = "Check that the file is whole, readable and compressed as its name says."
            raise UserError(self.path, f"cannot be read: {error}", remedy) from None

    def sample(self) -> str:
        """A digest of the size and both ends, which is the same for any copy."""
        with self.open() as (_, stored):
            head = stored.read(_SAMPLE_BYTES)
            stored.seek(max(len(head), self.size - _SAMPLE_BYTES))
            return xxhash.xxh3_64_hexdigest(head + stored.read(), seed=self.size)


def list_files(path: str) -> list[InputFile]:
    """The file itself, or the parts anywhere under a folder, in order."""
    system, root = fsspec.core.url_to_fs(path)
    if not system.exists(root):
        remedy = "A relative path is looked for beside the config, then in the working folder."
        raise UserError(path, "no such file or folder", remedy)
    names = [root]
    if system.isdir(root):
        names = [name for name in system.find(root) if _is_part(name.removeprefix(root))]
    if not names:
        raise UserError(path, "this folder holds no data file", "Check the path.")
    return [_describe(system, name) for name in sorted(names)]


def content_digest(files: list[InputFile]) -> str:
    """Cheap, and alike for copies on different machines."""
    return digest(sorted(file.sample() for file in files))


def version_digest(files: list[InputFile]) -> str:
    """Differs once any of the files has been written, even to the same size and date."""
    return digest([(file.path, file.size, file.version, file.sample()) for file in files])


def _describe(system: Any, name: str) -> InputFile:
    info = system.info(name)
    if info.get("islink"):
        info = system.info(os.path.realpath(name))
    version = [str(info.get(key)) for key in ("ino", "mtime", "created", "ETag")]
    return InputFile(system, name, info["size"], " ".join(version))


def _is_part(relative: str) -> bool:
    """Spark's rule, which passes over markers, checksums and files still being written."""
    return not any(
        name.startswith(".")
        or (name.startswith("_") and "=" not in name)
        or name.endswith("._COPYING_")
        for name in relative.split("/")
    )
