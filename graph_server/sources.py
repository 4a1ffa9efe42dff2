"""Where a load's edges and nodes come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import msgspec

from graph_server.files import list_files
from graph_server.text import TextEdges, TextNodes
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


def edge_source(path: str, config: Config) -> EdgeSource:
    return TextEdges(path, list_files(path), config.encoding)


def inputs_of(config: Config) -> Inputs:
    return Inputs(
        {Relation.parse(name): edge_source(at, config) for name, at in config.etype2files.items()},
        {
            NodeType(name): TextNodes(path, list_files(path), config.encoding)
            for name, path in config.ntype2files.items()
        },
    )
