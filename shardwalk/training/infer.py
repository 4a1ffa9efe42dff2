"""Checks, before training, that the embeddings will be able to hold the graph's ids."""

from shardwalk.config.settings import Config
from shardwalk.formats.id_check import IdCheck
from shardwalk.graph.client import GraphClient


def check_output(config: Config, graph: GraphClient) -> None:
    """Refuses, before any training, an output format that cannot hold the graph's ids."""
    check = IdCheck(config.output_format)
    for rows in graph.summary.types:
        for ids in graph.ids(rows.rows):
            check.add(rows.name, ids)
    check.finish()
