"""Describes the embeddings that a checkpoint will give, and checks that they can be written."""

import json

from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Checkpoint
from shardwalk.formats.id_check import IdCheck
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.graph.client import GraphClient


def check_output(config: Config, graph: GraphClient) -> None:
    """Refuses, before any training, an output format that cannot hold the graph's ids."""
    check = IdCheck(config.output_format)
    for rows in graph.summary.types:
        for ids in graph.ids(rows.rows):
            check.add(rows.name, ids)
    check.finish()


def describe(checkpoint: Checkpoint, config: Config) -> EmbeddingsManifest:
    """Returns the manifest of a checkpoint's embeddings as it stands before they are written."""
    job = checkpoint.manifest.job
    return EmbeddingsManifest(
        model=config.model,
        dim=json.loads(job.settings["embed_size"]),
        similarity="dot",
        format=config.output_format,
        fingerprint=checkpoint.manifest.fingerprint,
        job_id=checkpoint.manifest.job_id,
        checkpoint=checkpoint.manifest.name,
        graph=job.graph.fingerprint,
        edges={relation.name: relation.edges for relation in job.graph.relations},
        rows_left_out={relation.name: relation.left_out for relation in job.graph.relations},
        nodes={rows.name: rows.count + rows.without_edges for rows in job.graph.types},
    )
