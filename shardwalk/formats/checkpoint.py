"""Reads and writes checkpoints. docs/formats.md describes their format."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import safetensors.numpy
from msgspec import Meta

from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.durable import checksum, file_checksum, sync_file, write_synced
from shardwalk.errors import JobError, UserError
from shardwalk.events import log
from shardwalk.formats.job import JobSpec, Position, WorkerRecord
from shardwalk.formats.manifest import require_known_format
from shardwalk.ids import Ids

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# A part is built in memory, and read whole.
PART_BYTES = 16 << 20
# With so many under way, the disk is busy while a part is copied or checked.
PARTS_AT_ONCE = 3
NAME = r"^\d{8}-\d{6}-[0-9a-f]{6}-\d{4,9}\Z"
PART_NAME = r"^part-\d{5}-\d{5,9}\.safetensors\Z"


class Part(msgspec.Struct, frozen=True):
    """One part file: the rows of some consecutive nodes of one type."""

    file: Annotated[str, Meta(pattern=PART_NAME)]
    node_type: NodeType
    first_row: int
    rows: int
    size: int
    checksum: str


class Manifest(msgspec.Struct, frozen=True):
    """Lists a checkpoint's parts, and says which job it is of and how far that had come."""

    format_version: int
    name: Annotated[str, Meta(pattern=NAME)]
    job_id: str
    run: str
    """Names the `shardwalk run` that trained it, if one did."""
    serial: int
    """Rises with each checkpoint of the task, whatever the clock does."""
    fingerprint: str
    finished: bool
    job: JobSpec
    position: Position
    workers: dict[str, WorkerRecord]
    parts: list[Part]

    @property
    def pairs(self) -> int:
        return sum(worker.tally.pairs for worker in self.workers.values())


class _Versioned(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class PartRows:
    """The contents of a part file."""

    part: Part
    ids: Ids
    tables: dict[str, Floats]


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint, whose parts are read one at a time."""

    folder: Path
    manifest: Manifest
    fetch: Callable[[Part], bytes | None] | None = None
    """Gets a part that is not in the folder from the server that has it."""

    @property
    def is_all_here(self) -> bool:
        return all((self.folder / part.file).exists() for part in self.manifest.parts)

    def read(self, part: Part) -> PartRows:
        path = self.folder / part.file
        data = path.read_bytes() if path.exists() else self.fetch and self.fetch(part)
        if data is None:
            remedy = "Copy it from the parameter server that wrote it, or pass --ip_config."
            raise UserError(path, "this part of the checkpoint is missing", remedy)
        if checksum(data) != part.checksum:
            remedy = "Restore the file, or train again."
            raise JobError(path, "this part is damaged: its checksum is wrong", remedy)
        arrays = safetensors.numpy.load(data)
        return PartRows(part, Ids(arrays.pop("id-text"), arrays.pop("id-offsets")), arrays)

    def __iter__(self) -> Iterator[PartRows]:
        return map(self.read, self.manifest.parts)


def write_part(
    path: Path, node_type: NodeType, first_row: int, ids: Ids, tables: dict[str, Floats]
) -> Part:
    """Writes contiguous tables, which must not change meanwhile.

    safetensors' own writer would copy them twice, and hold the GIL for longer than the disk takes.
    """
    # The widest elements come first, so that all are aligned.
    arrays: dict[str, Any] = {"id-offsets": ids.offsets, **tables, "id-text": ids.text}
    index: dict[str, Any] = {"__metadata__": {"format_version": str(FORMAT_VERSION)}}
    end = 0
    for name, array in arrays.items():
        begin, end = end, end + array.nbytes
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        index[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [begin, end]}
    header = msgspec.json.encode(index)
    header += b" " * (-len(header) % 8)
    pieces = [len(header).to_bytes(8, "little"), header, *(one.data for one in arrays.values())]
    write_synced(path, *pieces)
    size = 8 + len(header) + end
    return Part(path.name, node_type, first_row, len(ids), size, checksum(*pieces))


def is_intact(folder: Path, part: Part) -> bool:
    path = folder / part.file
    return path.exists() and file_checksum(path) == part.checksum


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Commits the checkpoint. Every part must be synced already."""
    write_synced(folder / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    sync_file(folder)
    sync_file(folder.parent)


def decode_manifest(data: bytes, place: object) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        require_known_format(place, version, FORMAT_VERSION)
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        cause = f"this is not a whole checkpoint manifest ({error})"
        raise JobError(place, cause, "Use another checkpoint.") from None


def open_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(folder, decode_manifest((folder / MANIFEST).read_bytes(), folder / MANIFEST))


def list_checkpoints(task_folder: Path) -> list[Checkpoint]:
    """Lists the task's whole checkpoints, the newest first."""
    found = []
    for folder in _folders(task_folder):
        try:
            found.append(open_checkpoint(folder))
        except FileNotFoundError:
            continue
        except JobError as damage:
            log.warning("passing over %s: %s", damage.place, damage.cause)
    return sorted(found, key=lambda checkpoint: checkpoint.manifest.serial, reverse=True)


def prune(task_folder: Path, keep: Collection[str]) -> None:
    """Deletes the task's checkpoints, but for those named in `keep`."""
    for folder in _folders(task_folder):
        if folder.name not in keep:
            # With the manifest gone first, a half-deleted checkpoint is no checkpoint.
            (folder / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _folders(task_folder: Path) -> list[Path]:
    return [path for path in task_folder.glob("*") if re.search(NAME, path.name)]
