"""Finds what `warm_start_from` names, and reads it piece by piece."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import LATEST, Config
from shardwalk.errors import JobError, UserError
from shardwalk.formats import checkpoint
from shardwalk.formats.checkpoint import Checkpoint, Manifest
from shardwalk.formats.embeddings import EmbeddingsReader, read_manifest
from shardwalk.formats.folders import folder_at, is_remote
from shardwalk.formats.manifest import manifest_in
from shardwalk.formats.publishing import Output
from shardwalk.formats.run_record import RunRecord, remembered
from shardwalk.graph4rec import vectors as vector_text
from shardwalk.ids import Ids
from shardwalk.models.warm_start import PUBLISHED
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.paths import reaching
from shardwalk.training.locate import accepted_checkpoint, output_folder, share_record


@dataclass(frozen=True)
class SourceChunk:
    """Some nodes' rows of each table."""

    node_type: NodeType | None
    """Graph4Rec's embeddings name no types."""
    ids: Ids
    tables: dict[str, Floats]


@dataclass(frozen=True)
class WarmStartSource:
    """The checkpoint or embeddings that a job starts from."""

    place: Path
    columns: dict[str, int]
    """The width of each table."""
    pieces: Callable[[], Iterator[SourceChunk]]
    manifest: Manifest | None = None


def check_source(config: Config) -> None:
    """Refuses a source that cannot be read, before the graph is loaded."""
    if config.warm_start_from not in (None, LATEST):
        _named(config)


def find_earlier(config: Config, servers: CheckpointClient) -> WarmStartSource | None:
    """Returns None for `latest` when the task has no finished job that was not rejected."""
    if config.warm_start_from == LATEST:
        held, records = servers.checkpoints(config.task_name), share_record(config, servers)
        if accepted := accepted_checkpoint(held, records):
            return _of_checkpoint(accepted)
        # The published job's checkpoint may have been deleted, but its vectors are still there.
        is_published = held and records[0].current and manifest_in(output_folder(config))
        return _of_embeddings(output_folder(config)) if is_published else None
    found = _named(config)
    if isinstance(found, Checkpoint):
        served = servers.checkpoint(config.save_dir, found.manifest)
        return _of_checkpoint(replace(served, folder=found.folder))
    return found


def published_by(config: Config, manifest: Manifest, types: Collection[str]) -> WarmStartSource:
    """Opens those types' published embeddings, from the task that a checkpoint belongs to."""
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
        if manifest_in(Output(place).readable()):
            return _of_embeddings(place)
        if (place / checkpoint.MANIFEST).exists():
            return checkpoint.open_checkpoint(place)
        if files := vector_text.files_at(place):
            columns = vector_text.count_columns(files)
            pieces = partial(_text_pieces, files, columns)
            return WarmStartSource(place, {PUBLISHED: columns}, pieces)
        records = [] if is_remote(place) else remembered(place)
        if found := accepted_checkpoint(
            checkpoint.list_checkpoints(place), records or [RunRecord()]
        ):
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
    manifest = read_manifest(folder)

    def pieces() -> Iterator[SourceChunk]:
        with EmbeddingsReader(folder) as stored:
            # This is called more than once, and must give the same rows each time.
            if stored.manifest != manifest:
                raise JobError(folder, "it was replaced while this job read it", "Run this again.")
            for node_type in manifest.nodes:
                if types is None or node_type in types:
                    for vectors in stored.pieces(node_type):
                        yield SourceChunk(node_type, vectors.ids, {PUBLISHED: vectors.values})

    return WarmStartSource(folder, {PUBLISHED: manifest.dim}, pieces)


def _text_pieces(files: list[Path], columns: int) -> Iterator[SourceChunk]:
    for file in files:
        for ids, values in vector_text.read(file, columns):
            yield SourceChunk(None, ids, {PUBLISHED: values})
