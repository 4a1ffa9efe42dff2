"""Turns a checkpoint into embeddings."""

import json
from collections.abc import Iterator
from pathlib import Path

from shardwalk.config.settings import Config
from shardwalk.events import log
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.embeddings import EmbeddingsManifest, Vectors
from shardwalk.formats.id_check import IdCheck
from shardwalk.formats.publishing import folder_at
from shardwalk.graph.client import GraphClient
from shardwalk.models.export import Export
from shardwalk.models.registry import model_of


def output_folder(config: Config) -> Path:
    return folder_at(config.output_dir, config.task_name)


def check_output(config: Config, graph: GraphClient) -> None:
    """Refuses, before any training, an output format that cannot hold the graph's ids."""
    check = IdCheck(config.output_format)
    for rows in graph.summary.types:
        for ids in graph.ids(rows.rows):
            check.add(rows.name, ids)
    check.finish()


def describe(checkpoint: Checkpoint, config: Config) -> EmbeddingsManifest:
    """The manifest of a checkpoint's embeddings, before they are written."""
    job = checkpoint.manifest.job
    return EmbeddingsManifest(
        model=json.loads(job.settings["model"]),
        dim=json.loads(job.settings["embed_size"]),
        similarity="dot",
        format=config.output_format,
        fingerprint=checkpoint.manifest.fingerprint,
        job_id=checkpoint.manifest.job_id,
        graph=job.graph.fingerprint,
        edges={relation.name: relation.edges for relation in job.graph.relations},
        nodes={rows.name: rows.count + rows.without_edges for rows in job.graph.types},
    )


def infer(export: Export) -> Iterator[Vectors]:
    log.info("Reading checkpoint %s", export.checkpoint.folder)
    return model_of(export.config).export(export)
