"""Writes an embeddings folder, and reads one back. docs/formats.md describes it."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import OutputFormat
from shardwalk.durable import file_checksum, flushing_early, sync_file, write_synced
from shardwalk.errors import GateFailed, JobError, UserError
from shardwalk.formats import vector_files
from shardwalk.formats.folders import copy_file, is_remote
from shardwalk.formats.id_check import IdCheck
from shardwalk.formats.manifest import MANIFEST, REPORT, EmbeddingsManifest, manifest_in
from shardwalk.formats.publishing import Output
from shardwalk.ids import IdIndex, Ids
from shardwalk.parallel import Pool

MIN_MAPPED_BYTES = 1 << 22
_MAX_ATTEMPTS = 20


@dataclass(frozen=True)
class Vectors:
    """The vectors of some nodes of one type."""

    node_type: NodeType
    ids: Ids
    values: Floats
    inferred: NDArray[np.bool_] | None = None
    labels: Ids | None = None
    """The class that the model predicts for each node."""
    relation: str = ""
    """Set for the further vectors that a model such as GATNE gives for each relation."""


def write_embeddings(
    draft: Path, manifest: EmbeddingsManifest, pieces: Iterable[Vectors], pool: Pool
) -> EmbeddingsManifest:
    """Fills an empty local folder. `manifest.nodes` counts each type's nodes in the input."""
    nodes, inferred = Counter[NodeType](), Counter[NodeType]()
    runs, id_check = [], IdCheck(manifest.format)
    writers: dict[str, vector_files.Writer] = {}
    with contextlib.ExitStack() as stack:
        flush = stack.enter_context(flushing_early())
        for piece in (piece for piece in pieces if len(piece.ids)):
            if not np.isfinite(piece.values).all():
                cause = f"some {piece.node_type} vectors are not finite"
                raise GateFailed("gate", cause, "Nothing was published. Train with a lower lr.")
            form = _format_of(manifest, piece.relation)
            names = vector_files.file_names(form, piece.node_type, piece.relation)
            if names[0] not in writers:
                writer = vector_files.open_writer(
                    form, [draft / n for n in names], manifest.dim, pool
                )
                writers[names[0]] = stack.enter_context(contextlib.closing(writer))
            id_check.add(piece.node_type, piece.ids.slice(0, 0) if piece.relation else piece.ids)
            writers[names[0]].add(piece.ids, piece.values)
            flush(draft / names[0])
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


class EmbeddingsReader(contextlib.ExitStack):
    """Reads one run's embeddings, whatever is published or deleted while it is open.

    It holds every local file open from the start, and downloads remote ones. Each file is checked
    against its checksum before it is read.
    """

    manifest: EmbeddingsManifest

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._paths: dict[str, Path] = {}
        self._verified: set[str] = set()
        output, last = Output(folder), None
        for _ in range(_MAX_ATTEMPTS):
            place = output.readable()
            manifest = self._download(place) if is_remote(place) else self._open(place)
            # If the same files are missing twice, no publisher is the cause.
            found = (place, manifest, sorted(self._paths))
            if manifest and (found == last or len(self._paths) == len(manifest.file_names)):
                self.manifest = manifest
                return
            self.close()
            if found == last:
                raise _no_embeddings(folder)
            self._paths, self._verified, last = {}, set(), found
        raise JobError(folder, "it kept changing while it was being read", "Try again.")

    def relations(self, node_type: NodeType) -> list[str]:
        """The relations for which this type has further vectors."""
        parts = (name.split(".") for name in self.manifest.files)
        return sorted({one[1] for one in parts if one[0] == node_type and "2" in "".join(one[1:2])})

    def pieces(self, node_type: NodeType, relation: str = "") -> Iterator[Vectors]:
        manifest = self.manifest
        if node_type not in manifest.nodes:
            remedy = f"It has: {', '.join(manifest.nodes)}."
            raise UserError(self.folder, f"there are no {node_type} vectors here", remedy)
        form = _format_of(manifest, relation)
        names = vector_files.file_names(form, node_type, relation)
        is_wanted = np.repeat(
            [name == node_type for name, _ in manifest.runs], [n for _, n in manifest.runs]
        )
        for ids, values in vector_files.read_pieces(form, [*map(self.path, names)], manifest.dim):
            if form == "graph4rec":
                rows, is_wanted = np.flatnonzero(is_wanted[: len(ids)]), is_wanted[len(ids) :]
                ids, values = ids.take(rows), values[rows]
            yield Vectors(node_type, ids, values, relation=relation)

    def read(self, node_type: NodeType, relation: str = "") -> Vectors:
        """Reads all of one type's vectors. A large npy file is mapped, and not copied."""
        size = 4 * self.manifest.nodes.get(node_type, 0) * self.manifest.dim
        if self.manifest.format == "npy" and size >= MIN_MAPPED_BYTES:
            names = vector_files.file_names("npy", node_type, relation)
            return Vectors(
                node_type, *vector_files.map_npy([*map(self.path, names)]), relation=relation
            )
        values = np.empty((self.manifest.nodes.get(node_type, 0), self.manifest.dim), np.float32)
        ids, filled = [], 0
        for piece in self.pieces(node_type, relation):
            values[filled : filled + len(piece.ids)] = piece.values
            filled += len(piece.ids)
            ids.append(piece.ids)
        return Vectors(node_type, Ids.join(ids), values[:filled], relation=relation)

    def look_up(self, node_type: NodeType, ids: Ids) -> tuple[Floats, NDArray[np.bool_]]:
        """Returns the vectors of some distinct ids, and which ids have one. The rest get zeros."""
        values = np.zeros((len(ids), self.manifest.dim), np.float32)
        index, found = IdIndex(ids), np.zeros(len(ids), bool)
        for piece in self.pieces(node_type):
            places = index.positions_of(piece.ids)
            wanted = places != NO_ROW
            values[places[wanted]], found[places[wanted]] = piece.values[wanted], True
        return values, found

    def side_files(self) -> dict[str, bytes]:
        """Reads the files that hold no vectors. One that the user has deleted is left out."""
        endings = (".html", ".inferred", ".labels", ".json", ".safetensors")
        names = [name for name in self._paths if name.endswith(endings)]
        # People annotate a report, but a file that queries depend on must be as it was written.
        return {n: (self._paths[n] if n == REPORT else self.path(n)).read_bytes() for n in names}

    def path(self, name: str) -> Path:
        """Gives a local path from which one of this run's files can be read."""
        if not self._is_intact(name):
            remedy = "Run `shardwalk infer` again."
            raise UserError(self.folder / name, "this file has changed or gone", remedy)
        return self._paths[name]

    def _is_intact(self, name: str) -> bool:
        return name in self._verified or self._verify(name, self.manifest)

    def _verify(self, name: str, manifest: EmbeddingsManifest) -> bool:
        if name in self._paths and file_checksum(self._paths[name]) == manifest.files[name]:
            self._verified.add(name)
        return name in self._verified

    def _open(self, folder: Path) -> EmbeddingsManifest | None:
        # An open folder stays the same one when another takes its name.
        held = self._hold(folder)
        manifest = manifest_in(held) if held else None
        for name in manifest.file_names if manifest else ():
            if held and (path := self._hold(held / name)):
                self._paths[name] = path
        return manifest

    def _hold(self, path: Path) -> Path | None:
        """Opens a file, and returns a path that leads to it even after it has been deleted."""
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        self.callback(os.close, descriptor)
        return Path(f"/proc/self/fd/{descriptor}")

    def _download(self, folder: Path) -> EmbeddingsManifest | None:
        if manifest := manifest_in(folder):
            scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shardwalk-")))
            for name in manifest.file_names:
                self._paths[name] = scratch / name
                if not (copy_file(folder / name, scratch / name) and self._verify(name, manifest)):
                    del self._paths[name]
        return manifest


def read_manifest(folder: Path) -> EmbeddingsManifest:
    """Reads the manifest of the run that is published in a folder."""
    if manifest := manifest_in(Output(folder).readable()):
        return manifest
    raise _no_embeddings(folder)


def read_vectors(folder: Path, node_type: NodeType) -> Vectors:
    """Reads one type. For several types of the same run, use one EmbeddingsReader."""
    with EmbeddingsReader(folder) as reader:
        return reader.read(node_type)


def _no_embeddings(folder: Path) -> UserError:
    remedy = "Run `shardwalk run` or `shardwalk infer` first."
    return UserError(folder, "there are no embeddings here", remedy)


def _format_of(manifest: EmbeddingsManifest, relation: str) -> OutputFormat:
    """graph4rec's one file has no place for a relation's vectors."""
    return "tsv" if relation and manifest.format == "graph4rec" else manifest.format


def _write_notes(draft: Path, piece: Vectors) -> int:
    """Adds to the lists of inferred nodes and of predicted labels, and counts the former."""
    inferred = piece.ids.take(np.flatnonzero(piece.inferred if piece.inferred is not None else []))
    notes = {f"{piece.node_type}.inferred": inferred}
    if piece.labels is not None:
        notes[f"{piece.node_type}.labels"] = piece.ids.beside(piece.labels)
    for name, lines in notes.items():
        if len(lines):
            with (draft / name).open("ab") as file:
                file.write(lines.lines())
    return len(inferred)
