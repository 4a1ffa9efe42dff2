"""What a config's data holds, and what in it is likely to be a mistake."""

import contextlib
import logging
from collections.abc import Iterator
from itertools import combinations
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
from shardwalk.evaluation.queries import load_held_out, scored_relation
from shardwalk.events import log
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids
from shardwalk.training.infer import check_output
from shardwalk.units import plural

Counts = NDArray[np.int64]

_PLACEHOLDERS = ("null", "NULL", "None", "nan", "NaN", "NA", "N/A", "undefined", "unknown", "#N/A")
# Below this many nodes, a share says little.
_FEW = 50


class DegreeStats(msgspec.Struct, frozen=True):
    """Of the nodes that have an edge at this end of the relation."""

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
    edges: int
    weighted: bool
    duplicates: int
    self_loops: int
    sources: DegreeStats
    destinations: DegreeStats


class TypeProfile(msgspec.Struct, frozen=True):
    nodes: int
    isolated: int
    """Named in the input, but left with no edge."""


class DataProfile(msgspec.Struct, frozen=True):
    types: dict[str, TypeProfile]
    relations: dict[str, RelationProfile]
    held_out_edges: int | None
    likely_mistakes: list[str]
    translated_config: str | None
    """For a config in Graph4Rec's style, the same in ours."""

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
    """Reads every input. It raises the UserError that a run would meet over its data."""
    # One way only, so that each edge is seen as the files have it, and takes half the memory.
    one_way = msgspec.structs.replace(config, symmetry=False, meta_path=[])
    with _warnings() as mistakes:
        graph = GraphClient.load(one_way, inputs_of(config))
    check_output(config, graph)
    ids = {rows.name: graph.all_ids(rows.rows) for rows in graph.summary.types}
    relations, ends = {}, {}
    for counted in graph.summary.relations:
        relation = counted.relation
        out, into, duplicates, loops = _count(graph, relation)
        ends[relation, relation.source, "sources"] = out
        ends[relation, relation.destination, "destinations"] = into
        relations[counted.name] = RelationProfile(
            counted.edges,
            counted.weighted,
            duplicates,
            loops,
            _degrees(out, ids[relation.source]),
            _degrees(into, ids[relation.destination]),
        )
        mistakes += _odd_degrees(relation, relations[counted.name])
    for node_type, of_type in ids.items():
        mistakes += _odd_ids(node_type, of_type)
    mistakes += _unshared_nodes(ends)
    held_out = _held_out(config, graph, ids, mistakes)
    return DataProfile(
        {rows.name: TypeProfile(rows.count, rows.without_edges) for rows in graph.summary.types},
        relations,
        held_out,
        mistakes,
        config_text(config) if config.model_type else None,
    )


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Keeps the readers' warnings for the profile, so that they are shown once."""
    kept: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            kept.append(record.getMessage())
        return record.levelno != logging.WARNING

    log.addFilter(keep)
    try:
        yield kept
    except BaseException:
        log.removeFilter(keep)
        for text in kept:
            log.warning("%s", text)
        raise
    log.removeFilter(keep)


def _count(graph: GraphClient, relation: Relation) -> tuple[Counts, Counts, int, int]:
    """The sources' degrees, the destinations', and the numbers of duplicates and self-loops."""
    out = np.zeros(graph.summary.type(relation.source).count, np.int64)
    into = np.zeros(graph.summary.type(relation.destination).count, np.int64)
    duplicates = loops = 0
    for first, lists in graph.list_pieces(relation):
        owners, members = lists.rows + first, lists.indices
        out[first : first + len(lists)] = lists.sizes
        np.add.at(into, members, 1)
        # Each list is sorted.
        duplicates += int(np.sum((members[1:] == members[:-1]) & (owners[1:] == owners[:-1])))
        if relation.source == relation.destination:
            loops += int(np.sum(owners == members))
    return out, into, duplicates, loops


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
        if end.nodes >= _FEW and end.largest > max(found.edges / 4, 20 * end.mean):
            yield (
                f"{relation}: {node_type} {excerpt(end.largest_id)} is in "
                f"{end.largest / found.edges:.0%} of the edges. It may be a default value or a bot."
            )
    if found.sources.nodes >= _FEW and found.sources.largest == 1 and found.weighted:
        yield (
            f"{relation}: no source has two edges. If the first column numbers the rows, "
            "set `columns: [2, 3]`."
        )
    if found.edges >= _FEW and found.self_loops > found.edges / 2:
        yield f"{relation}: most edges are self-loops. Check that `columns` are the right two."
    if found.edges >= _FEW and found.duplicates >= found.edges / 2:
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
    if len(names) < len(texts) <= len(ids) / _FEW:
        shown = ", ".join(map(excerpt, ids.take(texts[:3])))
        yield (
            f"{node_type} ids are integers, but for {len(texts):,}, such as {shown}. They may "
            "come from a header, a total or a float."
        )


def _unshared_nodes(ends: dict[tuple[Relation, NodeType, str], Counts]) -> Iterator[str]:
    for (first, ours), (second, theirs) in combinations(ends.items(), 2):
        if first[0] != second[0] and first[1] == second[1]:
            fewer = min(np.count_nonzero(ours), np.count_nonzero(theirs))
            if fewer >= _FEW and not np.any((ours > 0) & (theirs > 0)):
                yield (
                    f"the {first[2]} of {first[0]} and the {second[2]} of {second[0]} have no "
                    f"{first[1]} in common. Columns may be swapped, or ids spelt in two ways."
                )


def _held_out(
    config: Config, graph: GraphClient, ids: dict[NodeType, Ids], mistakes: list[str]
) -> int | None:
    if not (config.eval and config.eval.has_edges):
        return None
    relation = scored_relation(config)
    with _warnings() as doubts:
        test = load_held_out(config)
    mistakes += doubts
    lists = test.lists(relation)
    places = []
    for node_type, rows in ((relation.source, lists.rows), (relation.destination, lists.indices)):
        places.append(
            ids[node_type].positions_of(test.all_ids(test.summary.type(node_type).rows))[rows]
        )
        if (unknown := np.mean(places[-1] == NO_ROW)) > 0.5:
            mistakes.append(
                f"{unknown:.0%} of the held-out edges have a {node_type} that is in no training "
                "edge. Columns may be swapped, or ids spelt in two ways."
            )
    if str(relation) in config.etype2files:
        held = np.unique(places[0].astype(np.uint64) << np.uint64(32) | places[1])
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
