"""Where a load's edges and nodes come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import msgspec

from graph_server.columns import Wanted
from graph_server.tables import TableEdges, TableNodes
from shardwalk_core._native import EdgeBatch, NodeBatch
from shardwalk_core.schema import NodeType, Relation
from shardwalk_core.settings import Config

Batch = TypeVar("Batch", EdgeBatch, NodeBatch, covariant=True)


class Source(Protocol, Generic[Batch]):
    """Can be read again, and gives the same each time."""

    @property
    def size(self) -> int:
        """In any unit. It only drives the progress bar."""

    def batches(self) -> Iterator[tuple[int, Callable[[], Batch]]]:
        """Each batch's share of the size, and a call that makes it on any thread."""


class EdgeSource(Source[EdgeBatch], Protocol):
    @property
    def weighted(self) -> bool: ...


@dataclass(frozen=True)
class Inputs:
    edges: dict[Relation, EdgeSource]
    nodes: dict[NodeType, Source[NodeBatch]] = field(default_factory=dict)


def reading_settings(config: Config) -> dict[str, str]:
    """Every key that changes how the same files are read."""
    keys = ("encoding", "separator", "header", "columns", "where", "max_bad_lines")
    return {key: msgspec.json.encode(getattr(config, key), order="sorted").decode() for key in keys}


def edge_source(path: str, config: Config, relation: str = "") -> EdgeSource:
    """Reads `path` with that relation's columns and rows, by default those of its own relation."""
    own = (name for name, files in config.etype2files.items() if files == path)
    relation = relation or next(own, next(iter(config.etype2files)))
    return TableEdges(path, _wanted(config, relation), config)


def held_out_source(config: Config, relation: Relation) -> EdgeSource:
    """Held-out edges are read as their relation's are, unless they have columns of their own."""
    assert config.eval is not None
    wanted = replace(_wanted(config, str(relation)), key="eval.columns")
    if config.eval.columns:
        wanted = replace(wanted, columns=config.eval.columns, where=None)
    return TableEdges(config.eval.test, wanted, config)


def inputs_of(config: Config) -> Inputs:
    edges, nodes = config.etype2files.items(), config.ntype2files.items()
    return Inputs(
        {Relation.parse(name): edge_source(path, config, name) for name, path in edges},
        {NodeType(name): TableNodes(path, name, config) for name, path in nodes},
    )


def _wanted(config: Config, name: str) -> Wanted:
    relation = Relation.parse(name)
    column, _, value = config.where.get(name, "").partition("=")
    where = (column.strip(), value.strip()) if column else None
    types = (relation.source, relation.destination)
    return Wanted("columns", types, config.columns.get(name, ()), where)
