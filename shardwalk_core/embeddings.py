"""The embeddings folder: writing it whole, and reading it back. docs/formats.md describes it."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO
from itertools import combinations
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import xxhash

from shardwalk_core import _native
from shardwalk_core.arrays import Floats
from shardwalk_core.durable import checksum, write_synced
from shardwalk_core.errors import JobError, UserError, excerpt
from shardwalk_core.ids import Ids
from shardwalk_core.parallel import Pool, spans
from shardwalk_core.paths import reaching
from shardwalk_core.publishing import UPLOAD_MARK, check_writable, drafting, names_in
from shardwalk_core.schema import NodeType
from shardwalk_core.settings import OutputFormat
from shardwalk_core.units import plural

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
    runs: list[tuple[NodeType, int]] = []
    """For graph4rec's one file, the type and the count of each run of lines."""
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
    names = names_in(folder)
    if names is None or (names and UPLOAD_MARK not in names):
        try:
            read_manifest(folder)
        except UserError:
            remedy = "Move it away, or choose another output_dir or task_name."
            raise UserError(
                folder, "this exists, and is not an embeddings folder", remedy
            ) from None
    check_writable(folder)


class IdCheck:
    """Refuses ids that a format cannot hold. Give it every id, and then call finish()."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._pieces: dict[NodeType, list[Ids]] = {}

    def add(self, node_type: NodeType, ids: Ids) -> None:
        marks = [("\n", "a line end"), ("\r", "a line end")]
        for mark, name in marks if self._format == "npy" else [*marks, ("\t", "a tab")]:
            if (found := np.flatnonzero(ids.text == ord(mark))).size:
                at = int(np.searchsorted(ids.offsets, np.uint64(found[0]), "right")) - 1
                shown = excerpt(next(iter(ids.slice(at, at + 1))))
                cause = f"{self._format} cannot hold the {node_type} id {shown}, which has {name}"
                remedy = "Set `output_format: npy`." if mark == "\t" else "Change that id."
                raise UserError("output_format", cause, remedy)
        if self._format == "graph4rec":
            self._pieces.setdefault(node_type, []).append(ids)

    def finish(self) -> None:
        by_type = {name: Ids.join(pieces) for name, pieces in self._pieces.items()}
        for (first, ours), (second, theirs) in combinations(by_type.items(), 2):
            if (shared := np.flatnonzero(ours.positions_of(theirs) != _native.NO_ROW)).size:
                shown = excerpt(next(iter(theirs.take(shared[:1]))))
                raise UserError(
                    "output_format",
                    f"graph4rec's one file cannot tell types apart, and {first} and {second} "
                    f"share {plural(len(shared), 'id')}, such as {shown}",
                    "Set `output_format: tsv`, which writes a file for each type.",
                )


def write_embeddings(
    folder: Path, manifest: EmbeddingsManifest, pieces: Iterable[Vectors], pool: Pool
) -> EmbeddingsManifest:
    """Writes a draft, which takes the place of `folder` only when all is on disk."""
    check_replaceable(folder)
    nodes: dict[NodeType, int] = {}
    runs, id_check = [], IdCheck(manifest.format)
    with drafting(folder, MANIFEST) as draft, _Files(draft) as files:
        for piece in pieces:
            if not np.isfinite(piece.values).all():
                cause = f"some {piece.node_type} vectors are not finite"
                raise JobError(folder, cause, "Train again with a lower lr.")
            id_check.add(piece.node_type, piece.ids)
            if manifest.format == "npy" and piece.node_type not in nodes:
                files.append(f"{piece.node_type}.npy", _npy_header(0, manifest.dim))
            nodes[piece.node_type] = nodes.get(piece.node_type, 0) + len(piece.ids)
            if manifest.format == "graph4rec":
                runs.append((piece.node_type, len(piece.ids)))
            if manifest.format == "npy":
                _write_npy(files, piece)
            else:
                _write_text(files, _text_name(manifest, piece.node_type), piece, pool)
        id_check.finish()
        if manifest.format == "npy":
            for node_type, count in nodes.items():
                files.append(f"{node_type}.npy", _npy_header(count, manifest.dim), position=0)
        left_out = {name: count - nodes.get(name, 0) for name, count in manifest.nodes.items()}
        manifest = msgspec.structs.replace(
            manifest, nodes=nodes, left_out=left_out, runs=runs, files=files.sync()
        )
        write_synced(draft / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def read_manifest(folder: Path) -> EmbeddingsManifest:
    try:
        manifest = msgspec.json.decode(_read(folder / MANIFEST), type=EmbeddingsManifest)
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

    def checked(name: str) -> bytes:
        data = _read(folder / name)
        if checksum(data) != manifest.files.get(name):
            remedy = "Run `shardwalk infer` again."
            raise UserError(folder / name, "this file has changed or gone", remedy)
        return data

    if manifest.format == "npy":
        text, offsets, _ = _native.parse_rows(checked(f"{node_type}.ids.txt"), 0)
        return Vectors(node_type, Ids(text, offsets), np.load(BytesIO(checked(f"{node_type}.npy"))))
    lines = checked(_text_name(manifest, node_type))
    text, offsets, values = _native.parse_rows(lines, manifest.dim)
    ids, values = Ids(text, offsets), values.reshape(-1, manifest.dim)
    if manifest.format == "graph4rec":
        is_wanted = [name == node_type for name, _ in manifest.runs]
        rows = np.flatnonzero(np.repeat(is_wanted, [count for _, count in manifest.runs]))
        ids, values = ids.take(rows), values[rows]
    return Vectors(node_type, ids, values)


def _read(path: Path) -> bytes:
    """Empty for a file that is not there."""
    with reaching(str(path)):
        return path.read_bytes() if path.is_file() else b""


def _text_name(manifest: EmbeddingsManifest, node_type: NodeType) -> str:
    return "embedding.txt" if manifest.format == "graph4rec" else f"{node_type}.tsv"


def _write_text(files: _Files, name: str, piece: Vectors, pool: Pool) -> None:
    def lines(rows: range) -> memoryview:
        ids = piece.ids.slice(rows.start, rows.stop)
        return _native.format_rows(ids.text, ids.offsets, piece.values[rows.start : rows.stop]).data

    step = _FLOATS_PER_TASK // piece.values.shape[1]
    for text in pool.stream(lines, spans(0, len(piece.ids), step)):
        files.append(name, text)


def _write_npy(files: _Files, piece: Vectors) -> None:
    files.append(f"{piece.node_type}.npy", piece.values.tobytes())
    files.append(f"{piece.node_type}.ids.txt", piece.ids.lines())


def _npy_header(rows: int, dim: int) -> bytes:
    """numpy pads it so that the count of rows can grow in place."""
    header = BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": (rows, dim)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()
