"""Turns a checkpoint into embeddings."""

import json
from pathlib import Path

from graph_server.client import Graph
from shardwalk_core.checkpoint import Checkpoint
from shardwalk_core.embeddings import EmbeddingsManifest, IdCheck, write_embeddings
from shardwalk_core.events import log
from shardwalk_core.machine import allowed_cores
from shardwalk_core.parallel import Pool
from shardwalk_core.publishing import folder_at
from shardwalk_core.settings import Config
from trainer.models import model_named
from trainer.step import GraphOpener


def output_folder(config: Config) -> Path:
    return folder_at(config.output_dir, config.task_name)


def check_output(config: Config, graph: Graph) -> None:
    """Refuses, before any training, an output format that cannot hold the graph's ids."""
    check = IdCheck(config.output_format)
    for rows in graph.summary.types:
        for ids in graph.ids(rows.rows):
            check.add(rows.name, ids)
    check.finish()


def infer(
    config: Config, checkpoint: Checkpoint, open_graph: GraphOpener, folder: Path
) -> EmbeddingsManifest:
    job = checkpoint.manifest.job
    model = json.loads(job.settings["model"])
    log.info("Reading checkpoint %s", checkpoint.folder)
    draft = EmbeddingsManifest(
        model=model,
        dim=json.loads(job.settings["embed_size"]),
        similarity="dot",
        format=config.output_format,
        fingerprint=checkpoint.manifest.fingerprint,
        job_id=checkpoint.manifest.job_id,
        edges={relation.name: relation.edges for relation in job.graph.relations},
        nodes={rows.name: rows.count + rows.without_edges for rows in job.graph.types},
    )
    with Pool(config.threads or allowed_cores()) as pool:
        pieces = model_named(model).export(checkpoint, open_graph, pool)
        manifest = write_embeddings(folder, draft, (one for one in pieces if len(one.ids)), pool)
    for node_type, count in manifest.left_out.items():
        if count:
            log.info("Left out %d %s nodes that have no edge that training uses", count, node_type)
    counts = ", ".join(f"{count:,} {name}" for name, count in manifest.nodes.items())
    log.info("Wrote %s vectors to %s", counts, folder)
    return manifest
