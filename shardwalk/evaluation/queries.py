"""Loads the held-out edges, and turns them into queries with their right answers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import RowArray
from shardwalk.config.schema import Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.data.sources import held_out_source
from shardwalk.errors import UserError
from shardwalk.evaluation.labels import read_labels
from shardwalk.events import in_log_files_only, log
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import open_held_out_graph
from shardwalk.ids import IdIndex, Ids
from shardwalk.units import plural


def check_held_out(config: Config) -> None:
    """Reads the held-out data before training, when a mistake in it costs only seconds."""
    if config.eval and config.eval.labels:
        read_labels(config)
    if config.eval and config.eval.test:
        source = held_out_source(config, scored_relation(config))
        if not sum(len(parse()) for _, parse in source.batches()):
            raise UserError(config.eval.test, "there is no edge here", "Check eval.test.")


def scored_relation(config: Config) -> Relation:
    return Schema.of(config).relation(config.eval.etype if config.eval else "", "eval.etype")


def load_held_out(config: Config, training: GraphClient | None = None) -> GraphClient:
    """With the training graph, edges that were held out of it need not be read again."""
    kept_scan = training.kept_scan if training else None
    with in_log_files_only():
        return open_held_out_graph(config, scored_relation(config), kept_scan)


@dataclass(frozen=True)
class HeldOutQueries:
    """The sources to rank for. Items have the graph's numbers, and unknown ones follow."""

    ids: Ids
    rows: RowArray
    """Each source's row in the graph, or NO_ROW."""
    items: Ids
    answers: Csr
    seen: Csr
    """What must not be ranked: a source's own edges, and itself."""
    degrees: NDArray[np.int64]
    pairs_in_training: int

    @staticmethod
    def of(config: Config, graph: GraphClient, more_items: Ids) -> "HeldOutQueries":
        assert config.eval is not None
        relation, test = scored_relation(config), load_held_out(config, graph)
        asking = np.flatnonzero(test.weighted_degrees(relation))
        if len(asking) > config.eval.max_queries:
            log.info(
                "Scoring a sample of %s of the %s",
                f"{config.eval.max_queries:,}",
                plural(len(asking), "source"),
            )
            # Rows are in the order of their ids' hashes.
            asking = asking[: config.eval.max_queries]
        ids, held = test.ids_of(relation.source).take(asking), test.lists_of(relation, asking)
        held_ids = test.ids_of(relation.destination)
        items, places = Ids.join(
            [graph.ids_of(relation.destination), more_items, held_ids]
        ).distinct()
        answers = Csr.of_pairs(held.rows, places[-len(held_ids) :][held.indices], len(ids))

        rows = graph.ids_of(relation.source).positions_of(ids)
        own = graph.lists_of(relation, rows)
        own = Csr.of_pairs(own.rows, own.indices, len(ids))
        is_known = own.holds(answers.rows, answers.indices)
        seen = own
        if relation.source == relation.destination:
            seen = own.with_pairs(np.arange(len(ids)), IdIndex(items).positions_of(ids))
        if config.eval.hold_out:
            # A pair that comes again after the cut is nothing to find.
            answers = Csr.of_pairs(answers.rows[~is_known], answers.indices[~is_known], len(ids))
        elif is_known.any():
            pairs = plural(int(is_known.sum()), "held-out edge")
            log.warning(
                "the training edges hold %s. They are never ranked, and count as misses.", pairs
            )
        kept = np.flatnonzero(answers.sizes)
        if not np.any(rows[kept] != NO_ROW):
            remedy = (
                f"Check that its columns are a {relation.source} and then a {relation.destination}."
            )
            if config.eval.hold_out:
                remedy = "Hold out another share, or leave eval.time_column out."
            raise UserError(
                config.eval.test or "eval.hold_out", "none of its sources has a vector", remedy
            )
        return HeldOutQueries(
            ids.take(kept),
            rows[kept],
            items,
            answers.take(kept),
            seen.take(kept),
            own.sizes[kept],
            int(is_known.sum()),
        )
