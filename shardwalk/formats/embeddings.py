"""The embeddings folder: writing it, and reading it back. docs/formats.md describes it."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import OutputFormat
from shardwalk.durable import sync_file, write_synced
from shardwalk.errors import GateFailed, UserError
from shardwalk.formats import vector_files
from shardwalk.formats.id_check import IdCheck
from shardwalk.formats.publishing import UPLOAD_MARK, check_writable, names_in
from shardwalk.ids import IdIndex, Ids
from shardwalk.parallel import Pool
from shardwalk.paths import reaching

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
Similarity = Literal["dot", "cosine"]


class EmbeddingsManifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    model: str
    dim: int
    similarity: Similarity
    format: OutputFormat
    fingerprint: str
    job_id: str
    graph: str = ""
    """The fingerprint of the edges alone."""
    edges: dict[str, int]
    nodes: dict[NodeType, int] = {}
    inferred: dict[NodeType, int] = {}
    """Those of the nodes that training never saw."""
    left_out: dict[NodeType, int] = {}
    scores: dict[str, float] = {}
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
    inferred: NDArray[np.bool_] | None = None
    labels: Ids | None = None
    """What the model predicts for each."""
    relation: str = ""
    """For a node's further vectors, which are each for one relation."""

    @property
    def stem(self) -> str:
        return ".".join(filter(None, [self.node_type, self.relation]))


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


def write_embeddings(
    draft: Path, manifest: EmbeddingsManifest, pieces: Iterable[Vectors], pool: Pool
) -> EmbeddingsManifest:
    """Fills an empty local folder. The manifest comes with each type's nodes in the input."""
    nodes, inferred = Counter[NodeType](), Counter[NodeType]()
    runs, id_check = [], IdCheck(manifest.format)
    writers: dict[str, vector_files.Writer] = {}
    with contextlib.ExitStack() as stack:
        for piece in (piece for piece in pieces if len(piece.ids)):
            if not np.isfinite(piece.values).all():
                cause = f"some {piece.node_type} vectors are not finite, so nothing is published"
                raise GateFailed("gate", cause, "Train again with a lower lr.")
            form = "tsv" if piece.relation and manifest.format == "graph4rec" else manifest.format
            names = vector_files.file_names(form, piece.stem)
            if names[0] not in writers:
                writer = vector_files.open_writer(
                    form, [draft / n for n in names], manifest.dim, pool
                )
                writers[names[0]] = stack.enter_context(contextlib.closing(writer))
            id_check.add(piece.node_type, piece.ids.slice(0, 0) if piece.relation else piece.ids)
            writers[names[0]].add(piece.ids, piece.values)
            if not piece.relation:
                nodes[piece.node_type] += len(piece.ids)
                runs += [(piece.node_type, len(piece.ids))] * (form == "graph4rec")
                inferred[piece.node_type] += _write_notes(draft, piece)
        id_check.finish()
    left_out = {name: max(0, count - nodes[name]) for name, count in manifest.nodes.items()}
    counted = msgspec.structs.replace(
        manifest, nodes=dict(nodes), inferred=dict(+inferred), left_out=left_out, runs=runs
    )
    return seal(draft, counted)


def seal(draft: Path, manifest: EmbeddingsManifest) -> EmbeddingsManifest:
    """Syncs the files that the manifest does not list yet, and writes it with them."""
    files = dict(manifest.files)
    for path in sorted(draft.iterdir()):
        if path.name not in (*files, MANIFEST):
            sync_file(path)
            files[path.name] = file_checksum(path)
    manifest = msgspec.structs.replace(manifest, files=files)
    write_synced(draft / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    return manifest


def read_manifest(folder: Path) -> EmbeddingsManifest:
    path = folder / MANIFEST
    try:
        with reaching(str(path)):
            text = path.read_bytes() if path.is_file() else b""
        manifest = msgspec.json.decode(text, type=EmbeddingsManifest)
    except (OSError, msgspec.DecodeError):
        remedy = "Run `shardwalk run` or `shardwalk infer` first."
        raise UserError(folder, "there are no embeddings here", remedy) from None
    if manifest.format_version > FORMAT_VERSION:
        cause = f"it has format {manifest.format_version}, which is newer than this release"
        raise UserError(folder, cause, "Upgrade Shardwalk.")
    return manifest


def vector_pieces(folder: Path, node_type: NodeType) -> Iterator[Vectors]:
    manifest = read_manifest(folder)
    if node_type not in manifest.nodes:
        remedy = f"It has: {', '.join(manifest.nodes)}."
        raise UserError(folder, f"there are no {node_type} vectors here", remedy)
    paths = [folder / name for name in vector_files.file_names(manifest.format, node_type)]
    is_wanted = np.repeat(
        [name == node_type for name, _ in manifest.runs], [n for _, n in manifest.runs]
    )
    with reaching(str(folder)):
        for path in paths:
            if not path.is_file() or file_checksum(path) != manifest.files.get(path.name):
                raise UserError(
                    path, "this file has changed or gone", "Run `shardwalk infer` again."
                )
        for ids, values in vector_files.read_pieces(manifest.format, paths, manifest.dim):
            if manifest.runs:
                rows, is_wanted = np.flatnonzero(is_wanted[: len(ids)]), is_wanted[len(ids) :]
                ids, values = ids.take(rows), values[rows]
            yield Vectors(node_type, ids, values)


def read_vectors(folder: Path, node_type: NodeType) -> Vectors:
    manifest = read_manifest(folder)
    values, ids, filled = (
        np.empty((manifest.nodes.get(node_type, 0), manifest.dim), np.float32),
        [],
        0,
    )
    for piece in vector_pieces(folder, node_type):
        values[filled : filled + len(piece.ids)] = piece.values
        filled += len(piece.ids)
        ids.append(piece.ids)
    return Vectors(node_type, Ids.join(ids), values)


def vectors_of(folder: Path, node_type: NodeType, ids: Ids) -> tuple[Floats, NDArray[np.bool_]]:
    """The vectors of some distinct ids, and which of them have one. The rest get zeros."""
    values = np.zeros((len(ids), read_manifest(folder).dim), np.float32)
    index, found = IdIndex(ids), np.zeros(len(ids), bool)
    for piece in vector_pieces(folder, node_type):
        places = index.positions_of(piece.ids)
        wanted = places != NO_ROW
        values[places[wanted]], found[places[wanted]] = piece.values[wanted], True
    return values, found


def side_files(folder: Path) -> dict[str, bytes]:
    """The report and the lists of inferred nodes and labels, which are the same in any format."""
    names = [
        name
        for name in read_manifest(folder).files
        if name.endswith((".html", ".inferred", ".labels"))
    ]
    with reaching(str(folder)):
        return {
            name: (folder / name).read_bytes()
            for name in names
            if "/" not in name and (folder / name).is_file()
        }


def labels_file(node_type: NodeType) -> str:
    return f"{node_type}.labels"


def _write_notes(draft: Path, piece: Vectors) -> int:
    """Adds to the lists of inferred nodes and of predicted labels, and counts the former."""
    inferred = piece.ids.take(np.flatnonzero(piece.inferred if piece.inferred is not None else []))
    notes = {f"{piece.node_type}.inferred": inferred}
    if piece.labels is not None:
        notes[labels_file(piece.node_type)] = piece.ids.beside(piece.labels)
    for name, lines in notes.items():
        if len(lines):
            with (draft / name).open("ab") as file:
                file.write(lines.lines())
    return len(inferred)
