"""Finds what `warm_start_from` names, and reads it piece by piece."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import LATEST, Config
from shardwalk.errors import UserError
from shardwalk.formats import checkpoint, embeddings
from shardwalk.formats.checkpoint import Checkpoint, Manifest
from shardwalk.formats.publishing import folder_at
from shardwalk.graph4rec import vectors as vector_text
from shardwalk.ids import Ids
from shardwalk.models.warm_start import PUBLISHED
from shardwalk.params.client import ParameterClient
from shardwalk.paths import reaching


@dataclass(frozen=True)
class SourceChunk:
    node_type: NodeType | None
    """Graph4Rec's embeddings name no types."""
    ids: Ids
    tables: dict[str, Floats]


@dataclass(frozen=True)
class WarmStartSource:
    place: Path
    columns: dict[str, int]
    """Of each table."""
    pieces: Callable[[], Iterator[SourceChunk]]
    manifest: Manifest | None = None


def check_source(config: Config) -> None:
    """Fails now, and not once the graph has loaded."""
    if config.warm_start_from not in (None, LATEST):
        _named(config)


def find_earlier(config: Config, parameters: ParameterClient) -> WarmStartSource | None:
    """None for `latest` when the task has never finished."""
    if config.warm_start_from == LATEST:
        finished = [c for c in parameters.checkpoints(config.task_name) if c.manifest.finished]
        return _of_checkpoint(finished[0]) if finished else None
    found = _named(config)
    if isinstance(found, Checkpoint):
        served = parameters.checkpoint(config.save_dir, found.manifest)
        return _of_checkpoint(replace(served, folder=found.folder))
    return found


def published_by(config: Config, manifest: Manifest, types: Collection[str]) -> WarmStartSource:
    """Those types' embeddings from a checkpoint's task."""
    folder = folder_at(config.output_dir, manifest.job.task)
    try:
        return _of_embeddings(folder, types)
    except UserError:
        cause = f"{config.model} freezes embeddings, and there are none in {folder}"
        raise UserError("freeze", cause, "Point warm_start_from at the embeddings.") from None


def _named(config: Config) -> WarmStartSource | Checkpoint:
    assert config.warm_start_from is not None
    place = folder_at(config.warm_start_from, "")
    with reaching(str(place)):
        if (manifest := place / checkpoint.MANIFEST).exists():
            is_checkpoint = b'"parts"' in (text := manifest.read_bytes()) and b'"serial"' in text
            return checkpoint.open_checkpoint(place) if is_checkpoint else _of_embeddings(place)
        if files := vector_text.files_at(place):
            columns = vector_text.count_columns(files)
            pieces = partial(_text_pieces, files, columns)
            return WarmStartSource(place, {PUBLISHED: columns}, pieces)
        for found in checkpoint.list_checkpoints(place):
            if found.manifest.finished:
                return found
        cause = "holds no embeddings and no finished checkpoint"
        raise UserError(
            "warm_start_from",
            f"{place} {cause if place.exists() else 'does not exist'}",
            f"Name a checkpoint or an embeddings folder, or use `{LATEST}`, which starts cold if "
            "there is none. Of a Graph4Rec job, name the embeddings.",
        )


def _of_checkpoint(found: Checkpoint) -> WarmStartSource:
    return WarmStartSource(
        found.folder,
        {table.name: table.columns for table in found.manifest.job.layout.tables},
        lambda: (SourceChunk(rows.part.node_type, rows.ids, rows.tables) for rows in found),
        found.manifest,
    )


def _of_embeddings(folder: Path, types: Collection[str] | None = None) -> WarmStartSource:
    manifest = embeddings.read_manifest(folder)

    def pieces() -> Iterator[SourceChunk]:
        for node_type in manifest.nodes:
            if types is None or node_type in types:
                for vectors in embeddings.vector_pieces(folder, node_type):
                    yield SourceChunk(node_type, vectors.ids, {PUBLISHED: vectors.values})

    return WarmStartSource(folder, {PUBLISHED: manifest.dim}, pieces)


def _text_pieces(files: list[Path], columns: int) -> Iterator[SourceChunk]:
    for file in files:
        for ids, values in vector_text.read(file, columns):
            yield SourceChunk(None, ids, {PUBLISHED: values})
