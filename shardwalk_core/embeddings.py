"""The embeddings folder: writing it whole, and reading it back. docs/formats.md describes it."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import xxhash

from shardwalk_core import _native
from shardwalk_core.arrays import Floats
from shardwalk_core.durable import sync_folder, write_synced, writing_to
from shardwalk_core.errors import JobError, UserError
from shardwalk_core.ids import Ids
from shardwalk_core.parallel import Pool, spans
from shardwalk_core.schema import NodeType
from shardwalk_core.settings import OutputFormat

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
Similarity = Literal["dot", "cosine"]

_FLOATS_PER_TASK = 1 << 17


class EmbeddingsManifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    model: str
    dim: int
    similarity: Similarity
    format: OutputFormat
    fingerprint: str
    job_id: str
    edges: dict[str, int]
    nodes: dict[NodeType, int] = {}
    left_out: dict[NodeType, int] = {}
    files: dict[str, str] = {}
    """Each file's XXH3-64 checksum."""


@dataclass(frozen=True)
class Vectors:
    """Some nodes of one type."""

    node_type: NodeType
    ids: Ids
    values: Floats


class _Files(contextlib.ExitStack):
    """Appends to the files of one folder, and keeps their checksums."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._open: dict[str, int] = {}

    def append(self, name: str, data: bytes | memoryview, position: int | None = None) -> None:
        if name not in self._open:
            self._open[name] = self.enter_context((self.folder / name).open("wb")).fileno()
        with open(self._open[name], "wb", closefd=False) as file:
            if position is not None:
                file.seek(position)
            file.write(data)

    def sync(self) -> dict[str, str]:
        checksums = {}
        for name, descriptor in sorted(self._open.items()):
            os.fsync(descriptor)
            checksums[name] = file_checksum(self.folder / name)
        return checksums


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def check_replaceable(folder: Path) -> None:
    """Refuses to write over a folder that holds anything but embeddings."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        try:
            read_manifest(folder)
        except UserError:
            remedy = "Move it away, or choose another output_dir or task_name."
            raise UserError(
                folder, "this exists, and is not an embeddings folder", remedy
            ) from None
    with writing_to(folder.parent, "output_dir"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _sibling(folder).mkdir()
        _sibling(folder).rmdir()


def write_embeddings(
    folder: Path, manifest: EmbeddingsManifest, pieces: Iterable[Vectors], pool: Pool
) -> EmbeddingsManifest:
    """Writes beside `folder`, and takes its place only when all is on disk."""
    check_replaceable(folder)
    draft = _sibling(folder)
    nodes: dict[NodeType, int] = {}
    try:
        with writing_to(folder.parent, "output_dir"), _Files(draft) as files:
            draft.mkdir()
            for piece in pieces:
                if not np.isfinite(piece.values).all():
                    cause = f"some {piece.node_type} vectors are not finite"
                    raise JobError(folder, cause, "Train again with a lower lr.")
                if manifest.format == "npy" and piece.node_type not in nodes:
                    files.append(f"{piece.node_type}.npy", _npy_header(0, manifest.dim))
                nodes[piece.node_type] = nodes.get(piece.node_type, 0) + len(piece.ids)
                _WRITERS[manifest.format](files, piece, pool)
            if manifest.format == "npy":
                for node_type, count in nodes.items():
                    files.append(f"{node_type}.npy", _npy_header(count, manifest.dim), position=0)
            left_out = {name: count - nodes.get(name, 0) for name, count in manifest.nodes.items()}
            manifest = msgspec.structs.replace(
                manifest, nodes=nodes, left_out=left_out, files=files.sync()
            )
            write_synced(draft / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
            sync_folder(draft)
            _swap_in(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest


def read_manifest(folder: Path) -> EmbeddingsManifest:
    try:
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=EmbeddingsManifest)
    except (OSError, msgspec.DecodeError):
        remedy = "Run `shardwalk run` or `shardwalk infer` first."
        raise UserError(folder, "there are no embeddings here", remedy) from None
    if manifest.format_version > FORMAT_VERSION:
        cause = f"it has format {manifest.format_version}, which is newer than this release"
        raise UserError(folder, cause, "Upgrade Shardwalk.")
    return manifest


def read_vectors(folder: Path, node_type: NodeType) -> Vectors:
    manifest = read_manifest(folder)
    if node_type not in manifest.nodes:
        remedy = f"It has: {', '.join(manifest.nodes)}."
        raise UserError(folder, f"there are no {node_type} vectors here", remedy)
    for name, expected in manifest.files.items():
        path = folder / name
        if name.startswith(f"{node_type}.") and not (
            path.exists() and file_checksum(path) == expected
        ):
            raise UserError(path, "this file has changed or gone", "Run `shardwalk infer` again.")
    if manifest.format == "npy":
        text, offsets, _ = _native.parse_rows((folder / f"{node_type}.ids.txt").read_bytes(), 0)
        return Vectors(node_type, Ids(text, offsets), np.load(folder / f"{node_type}.npy"))
    lines = (folder / f"{node_type}.tsv").read_bytes()
    text, offsets, values = _native.parse_rows(lines, manifest.dim)
    return Vectors(node_type, Ids(text, offsets), values.reshape(-1, manifest.dim))


def _write_tsv(files: _Files, piece: Vectors, pool: Pool) -> None:
    def lines(rows: range) -> memoryview:
        ids = piece.ids.slice(rows.start, rows.stop)
        return _native.format_rows(ids.text, ids.offsets, piece.values[rows.start : rows.stop]).data

    step = _FLOATS_PER_TASK // piece.values.shape[1]
    for text in pool.stream(lines, spans(0, len(piece.ids), step)):
        files.append(f"{piece.node_type}.tsv", text)


def _write_npy(files: _Files, piece: Vectors, _: Pool) -> None:
    files.append(f"{piece.node_type}.npy", piece.values.tobytes())
    files.append(f"{piece.node_type}.ids.txt", piece.ids.lines())


_WRITERS = {"tsv": _write_tsv, "npy": _write_npy}


def _npy_header(rows: int, dim: int) -> bytes:
    """numpy pads it so that the count of rows can grow in place."""
    header = BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


_PROCESS = secrets.token_hex(4)


def _sibling(folder: Path, purpose: str = "draft") -> Path:
    return folder.with_name(f".{folder.name}.{purpose}-{_PROCESS}")


def _swap_in(draft: Path, folder: Path) -> None:
    old = _sibling(folder, "old")
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    sync_folder(folder.parent)
    shutil.rmtree(old, ignore_errors=True)
