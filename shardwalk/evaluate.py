"""Scores embeddings by how well they rank held-out edges."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from graph_server.client import Graph
from graph_server.sources import Inputs, edge_source, held_out_source
from shardwalk_core._native import NO_ROW
from shardwalk_core.embeddings import Vectors, read_vectors
from shardwalk_core.errors import UserError
from shardwalk_core.events import log
from shardwalk_core.lists import Lists
from shardwalk_core.machine import allowed_cores
from shardwalk_core.parallel import Pool
from shardwalk_core.ranking import score_lists, top_k
from shardwalk_core.schema import Relation, Schema
from shardwalk_core.settings import Config
from trainer.infer import output_folder


class Scores(msgspec.Struct, frozen=True):
    etype: str
    k: int
    recall: float
    ndcg: float
    hit_rate: float
    queries: int
    queries_without_vector: int
    items_without_vector: int

    def __str__(self) -> str:
        return (
            f"Recall@{self.k} {self.recall:.4f}, NDCG@{self.k} {self.ndcg:.4f}, "
            f"hit rate@{self.k} {self.hit_rate:.4f}, on {self.etype} for {self.queries:,} nodes"
        )


def evaluate(config: Config) -> Scores:
    """Ranks every destination for each held-out source, but for those it has a training edge to.

    A held-out node with no vector counts as a miss.
    """
    if config.eval is None:
        remedy = "Add `eval: {test: held_out.tsv}` to it."
        raise UserError("eval", "the config names no held-out data", remedy)
    relation = Schema.of(config).relation(config.eval.etype, "eval.etype")
    sources = read_vectors(output_folder(config), relation.source)
    items = read_vectors(output_folder(config), relation.destination)

    training = {
        known: edge_source(path, config, name)
        for name, path in config.etype2files.items()
        if (known := Relation.parse(name)) == relation
        or (config.symmetry and known == relation.reversed)
    }
    log.info("Scoring on %s", config.eval.test)
    test = Inputs({relation: held_out_source(config, relation)})
    # A node that is rare in these files may well have a vector.
    every_node = msgspec.structs.replace(config, min_count=1, meta_path=[])
    one_way = msgspec.structs.replace(every_node, symmetry=False)
    test_sources, test_items = _pairs(Graph.load(one_way, test), relation, sources, items)
    seen_sources, seen_items = _pairs(
        Graph.load(every_node, Inputs(training)), relation, sources, items
    )

    queries, query_of_pair = np.unique(test_sources, return_inverse=True)
    held_out = Lists.of_pairs(query_of_pair, test_items, len(queries))
    known_queries = queries[queries < len(sources.ids)]
    if not len(known_queries):
        remedy = (
            f"Check that its columns are a {relation.source} and then a {relation.destination}."
        )
        raise UserError(config.eval.test, "none of its sources has a vector", remedy)
    if relation.source == relation.destination:
        seen_sources = np.concatenate([seen_sources, known_queries])
        seen_items = np.concatenate([seen_items, known_queries])
    seen = Lists.of_pairs(seen_sources, seen_items, len(sources.ids)).take(known_queries)

    best = np.full((len(queries), config.eval.k), NO_ROW, np.uint32)
    with Pool(config.threads or allowed_cores()) as pool:
        ranked = top_k(sources.values[known_queries], items.values, seen, config.eval.k, pool)
    best[: len(known_queries)] = ranked
    scores = score_lists(best, held_out)
    return Scores(
        etype=str(relation),
        k=config.eval.k,
        recall=scores.recall,
        ndcg=scores.ndcg,
        hit_rate=scores.hit_rate,
        queries=len(queries),
        queries_without_vector=len(queries) - len(known_queries),
        items_without_vector=len(np.unique(test_items[test_items >= len(items.ids)])),
    )


def _pairs(
    graph: Graph, relation: Relation, sources: Vectors, items: Vectors
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A relation's edges by their nodes' places among the vectors. Others follow after those."""

    def places(vectors: Vectors) -> NDArray[np.int64]:
        ids = graph.all_ids(graph.summary.type(vectors.node_type).rows)
        found = vectors.ids.positions_of(ids).astype(np.int64)
        return np.where(found == NO_ROW, len(vectors.ids) + np.arange(len(ids)), found)

    lists = graph.lists(relation)
    return places(sources)[lists.owners], places(items)[lists.members]
