"""Counts what a config's data holds, and points out what is likely to be a mistake."""

import contextlib
import logging
from collections.abc import Iterator
from textwrap import indent

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.config.loading import config_text
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.data.sources import inputs_of
from shardwalk.errors import excerpt
from shardwalk.evaluation.queries import check_held_out, load_held_out, scored_relation
from shardwalk.events import log
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import open_local_graph
from shardwalk.ids import Ids
from shardwalk.models.features.catalogues import Catalogues
from shardwalk.redaction import without_secrets
from shardwalk.training.export import check_output
from shardwalk.units import plural

Counts = NDArray[np.int64]

_PLACEHOLDERS = ("null", "NULL", "None", "nan", "NaN", "NA", "N/A", "undefined", "unknown", "#N/A")
# With fewer nodes or edges than this, an odd share may be chance.
_MIN_SAMPLE = 50
_FEATURE_SAMPLE = 10_000
_MIN_FEATURE_SHARE = 0.1


class DegreeStats(msgspec.Struct, frozen=True):
    """The degrees of the nodes that have an edge at one end of a relation."""

    nodes: int
    median: float
    mean: float
    largest: int
    largest_id: str

    def __str__(self) -> str:
        return (
            f"{self.nodes:,} with an edge; degree median {self.median:g}, mean {self.mean:.1f}, "
            f"largest {self.largest:,} ({excerpt(self.largest_id, 40)})"
        )


class RelationProfile(msgspec.Struct, frozen=True):
    """What one relation's edges are like."""

    edges: int
    weighted: bool
    duplicates: int
    self_loops: int
    sources: DegreeStats
    destinations: DegreeStats


class TypeProfile(msgspec.Struct, frozen=True):
    """How many nodes one type has."""

    nodes: int
    isolated: int
    """Nodes that the input names, but that have no edge."""


class DataProfile(msgspec.Struct, frozen=True):
    """What `check` found in the data. It prints as a report."""

    types: dict[str, TypeProfile]
    relations: dict[str, RelationProfile]
    held_out_edges: int | None
    likely_mistakes: list[str]
    translated_config: str | None
    """A config in Graph4Rec's style, as it would be written with our keys."""

    def __str__(self) -> str:
        lines = []
        if self.translated_config:
            lines += ["Translated config", indent(self.translated_config.rstrip(), "  ")]
        lines.append("Nodes")
        for name, nodes in self.types.items():
            lines.append(f"  {name}: {nodes.nodes:,} with an edge, {nodes.isolated:,} isolated")
        lines.append("Edges")
        for name, found in self.relations.items():
            relation = Relation.parse(name)
            facts = [plural(found.edges, "weighted edge" if found.weighted else "edge")]
            facts.append(plural(found.duplicates, "duplicate"))
            if relation.source == relation.destination:
                facts.append(plural(found.self_loops, "self-loop"))
            lines.append(f"  {name}: {', '.join(facts)}")
            lines.append(f"    from {relation.source}: {found.sources}")
            lines.append(f"    to {relation.destination}: {found.destinations}")
        if self.held_out_edges is not None:
            lines.append(f"  held out: {plural(self.held_out_edges, 'edge')}")
        lines.append("Likely mistakes" if self.likely_mistakes else "No likely mistakes")
        return "\n".join(lines + [f"  - {mistake}" for mistake in self.likely_mistakes])


def profile_data(config: Config) -> DataProfile:
    """Reads every input, and raises any UserError that a run would meet in them."""
    with _collected_warnings() as mistakes:
        check_held_out(config)
        return _profile(config, mistakes)


def _profile(config: Config, mistakes: list[str]) -> DataProfile:
    # Without symmetry, each edge is seen as the files have it, and takes half the memory.
    graph = open_local_graph(msgspec.structs.replace(config, symmetry=False), inputs_of(config))
    check_output(config, graph)
    Catalogues.read(config).check(graph)
    ids = {rows.name: graph.ids_of(rows.name) for rows in graph.summary.types}
    relations = {}
    ends: dict[NodeType, dict[str, Counts]] = {name: {} for name in ids}
    for counted in graph.summary.relations:
        relation = counted.relation
        out_degrees, in_degrees, duplicates, loops = _count(graph, relation)
        if relation.source == relation.destination:
            ends[relation.source][f"the nodes of {relation}"] = out_degrees + in_degrees
        else:
            ends[relation.source][f"the sources of {relation}"] = out_degrees
            ends[relation.destination][f"the destinations of {relation}"] = in_degrees
        relations[counted.name] = RelationProfile(
            counted.edges,
            counted.weighted,
            duplicates,
            loops,
            _degrees(out_degrees, ids[relation.source]),
            _degrees(in_degrees, ids[relation.destination]),
        )
        mistakes += _odd_degrees(relation, relations[counted.name])
    for node_type, of_type in ids.items():
        mistakes += _odd_ids(node_type, of_type)
        mistakes += _unshared_nodes(node_type, ends[node_type])
        mistakes += _sparse_features(graph, node_type)
    held_out = _held_out(config, graph, ids, mistakes)
    return DataProfile(
        {rows.name: TypeProfile(rows.count, rows.without_edges) for rows in graph.summary.types},
        relations,
        held_out,
        mistakes,
        without_secrets(config_text(config)) if config.model_type else None,
    )


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Collects warnings in place of logging them. No line is repeated when a file is read again."""
    warnings: list[str] = []
    seen: set[str] = set()

    def is_shown(record: logging.LogRecord) -> bool:
        if getattr(record, "progress", None):
            return True
        if (text := record.getMessage()) in seen:
            return False
        seen.add(text)
        if record.levelno == logging.WARNING:
            warnings.append(without_secrets(text))
        return record.levelno != logging.WARNING

    log.addFilter(is_shown)
    try:
        yield warnings
    except BaseException:
        # There will be no profile to show them in, and one may explain the error.
        log.removeFilter(is_shown)
        for text in warnings:
            log.warning("%s", text)
        raise
    log.removeFilter(is_shown)


def _count(graph: GraphClient, relation: Relation) -> tuple[Counts, Counts, int, int]:
    """Returns the out-degrees, the in-degrees, and the numbers of duplicates and self-loops."""
    out_degrees = np.zeros(graph.summary.type(relation.source).count, np.int64)
    in_degrees = np.zeros(graph.summary.type(relation.destination).count, np.int64)
    duplicates = loops = 0
    for first, lists in graph.list_pieces(relation):
        sources, destinations = lists.rows + first, lists.indices
        out_degrees[first : first + len(lists)] = lists.sizes
        np.add.at(in_degrees, destinations, 1)
        # Each adjacency list is sorted, so duplicates are next to each other.
        duplicates += int(
            np.sum((destinations[1:] == destinations[:-1]) & (sources[1:] == sources[:-1]))
        )
        if relation.source == relation.destination:
            loops += int(np.sum(sources == destinations))
    return out_degrees, in_degrees, duplicates, loops


def _degrees(counts: Counts, ids: Ids) -> DegreeStats:
    linked = counts[counts > 0]
    if not len(linked):
        return DegreeStats(0, 0, 0, 0, "")
    median, largest = float(np.median(linked)), int(counts.argmax())
    return DegreeStats(
        len(linked), median, float(linked.mean()), int(linked.max()), ids.at(largest)
    )


def _odd_degrees(relation: Relation, found: RelationProfile) -> Iterator[str]:
    for node_type, end in (
        (relation.source, found.sources),
        (relation.destination, found.destinations),
    ):
        if end.nodes >= _MIN_SAMPLE and end.largest > max(found.edges / 4, 20 * end.mean):
            yield (
                f"{relation}: {node_type} {excerpt(end.largest_id)} is in "
                f"{end.largest / found.edges:.0%} of the edges. It may be a default value or a bot."
            )
    if found.sources.nodes >= _MIN_SAMPLE and found.sources.largest == 1 and found.weighted:
        yield (
            f"{relation}: no source has two edges. If the first column numbers the rows, "
            "set `columns: [2, 3]`."
        )
    if found.edges >= _MIN_SAMPLE and found.self_loops > found.edges / 2:
        yield f"{relation}: most edges are self-loops. Check that `columns` are the right two."
    if found.edges >= _MIN_SAMPLE and found.duplicates >= found.edges / 2:
        yield (
            f"{relation}: {found.duplicates / found.edges:.0%} of the edges repeat another. Each "
            "one counts, so check that no file is there twice."
        )


def _odd_ids(node_type: NodeType, ids: Ids) -> Iterator[str]:
    present = ids.positions_of(Ids.of(_PLACEHOLDERS)) != NO_ROW
    if names := [name for name, is_there in zip(_PLACEHOLDERS, present, strict=True) if is_there]:
        yield (
            f"{node_type} has the id {', '.join(map(excerpt, names))}. It is a node like any "
            "other, so remove its rows if it stands for a missing value."
        )
    is_other = ((ids.text < ord("0")) | (ids.text > ord("9"))) & (ids.text != ord("-"))
    texts = np.flatnonzero(np.logical_or.reduceat(is_other, ids.offsets[:-1].astype(np.intp)))
    if len(names) < len(texts) <= len(ids) / _MIN_SAMPLE:
        shown = ", ".join(map(excerpt, ids.take(texts[:3])))
        yield (
            f"{node_type} ids are integers, but for {len(texts):,}, such as {shown}. They may "
            "come from a header or a total."
        )


def _unshared_nodes(node_type: NodeType, ends: dict[str, Counts]) -> Iterator[str]:
    """Finds groups of relations that have no node of this type in common with the others."""
    groups: list[tuple[str, NDArray[np.bool_]]] = []
    for name, degrees in ends.items():
        nodes = degrees > 0
        if np.count_nonzero(nodes) >= _MIN_SAMPLE:
            joined = [(name, nodes), *(group for group in groups if np.any(group[1] & nodes))]
            groups = [group for group in groups if not np.any(group[1] & nodes)]
            groups.append((name, np.logical_or.reduce([nodes for _, nodes in joined])))
    for name, _ in groups[1:]:
        yield (
            f"{groups[0][0]} and {name} have no {node_type} in common. Columns may be swapped, or "
            "ids spelt in two ways."
        )


def _sparse_features(graph: GraphClient, node_type: NodeType) -> Iterator[str]:
    features = graph.summary.features
    if features is None or node_type not in features.types:
        return
    # Rows are in the order of their ids' hashes, so the first ones are a random sample.
    count = graph.summary.type(node_type).count
    sample = np.arange(min(count, _FEATURE_SAMPLE), dtype=np.uint32)
    slots, dense = graph.features(node_type, sample)
    share = np.mean((slots.sizes > 0) | ~np.isnan(dense).all(axis=1))
    if share < _MIN_FEATURE_SHARE:
        yield (
            f"only {'about ' * (count > len(sample))}{round(share * count):,} of the {count:,} "
            f"{node_type} nodes with an edge have features. The node file may be cut short, or "
            "spell its ids in another way."
        )


def _held_out(
    config: Config, graph: GraphClient, ids: dict[NodeType, Ids], mistakes: list[str]
) -> int | None:
    """Returns the number of held-out edges, and adds what is odd about them to `mistakes`."""
    if not (config.eval and config.eval.has_edges):
        return None
    relation = scored_relation(config)
    test = load_held_out(config)
    lists = test.lists(relation)
    positions = []
    for node_type, rows in ((relation.source, lists.rows), (relation.destination, lists.indices)):
        positions.append(ids[node_type].positions_of(test.ids_of(node_type))[rows])
        if (unknown := np.mean(positions[-1] == NO_ROW)) > 0.5:
            cause = "Columns may be swapped, or ids spelt in two ways."
            if config.eval.hold_out:
                cause = "A smaller eval.hold_out would leave more of them some history."
            mistakes.append(
                f"{unknown:.0%} of the held-out edges have a {node_type} that is in no training "
                f"edge. {cause}"
            )
    if str(relation) in config.etype2files:
        held = np.unique(positions[0].astype(np.uint64) << np.uint64(32) | positions[1])
        seen = np.zeros(len(held), bool)
        for first, piece in graph.list_pieces(relation):
            keys = (piece.rows + first).astype(np.uint64) << np.uint64(32) | piece.indices
            at = np.minimum(np.searchsorted(held, keys), len(held) - 1)
            seen[at[held[at] == keys]] = True
        if seen.any() and config.eval.test:
            mistakes.append(
                f"the training edges hold {plural(int(seen.sum()), 'held-out edge')}. Training "
                "edges are never ranked, so these count as misses."
            )
    return len(lists.indices)
