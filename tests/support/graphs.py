"""Looks inside a loaded graph."""

from collections import Counter

import numpy as np
from harness import config_of, write_edges

from shardwalk.graph.connect import open_local_graph
from shardwalk.models.registry import model_of
from shardwalk.models.walks import WalkConfig


def load_edges(edges, relation="a2b", **settings):
    return open_local_graph(
        config_of(etype2files={relation: write_edges("edges.tsv", edges)}, **settings)
    )


def names_of(graph):
    return [
        f"{rows.name}:{name}" for rows in graph.summary.types for name in graph.all_ids(rows.rows)
    ]


def weighted_edges(graph, direction=None):
    """(source, destination, weight) for each stored edge of a direction, by default the first."""
    relation = (
        graph.summary.relations[0]
        if direction is None
        else next(one for one in graph.summary.directions if one.name == direction)
    ).relation
    sources = list(graph.all_ids(graph.summary.type(relation.source).rows))
    destinations = list(graph.all_ids(graph.summary.type(relation.destination).rows))
    lists = graph.lists(relation)
    weights = np.ones(len(lists.indices)) if lists.weights is None else lists.weights
    edges = zip(lists.rows, lists.indices, weights, strict=True)
    return [
        (sources[owner], destinations[member], float(weight)) for owner, member, weight in edges
    ]


def edges_of(graph, direction=None):
    return Counter(edge[:2] for edge in weighted_edges(graph, direction))


def walks_of(**settings):
    config = config_of(**settings)
    graph = open_local_graph(config)
    walking = WalkConfig.of(config, graph.summary, model_of(config).walks)
    nodes, lengths = graph.walks(walking.plan, range(walking.walks_per_epoch))
    names = np.array(names_of(graph))[nodes]
    return [walk.tolist() for walk in np.split(names, np.cumsum(lengths)[:-1])]
