"""Keeps what the report shows of the vectors, as they go by on their way to the files."""

from shardwalk.config.schema import NodeType
from shardwalk.formats.embeddings import Vectors
from shardwalk.serving.nearest import Nearest

_MAPPED_NODES = 800
_PROBES = 3
_NEIGHBOURS = 5


class Sampler:
    """Keeps each type's first nodes, which are a random sample as rows are in hash order."""

    def __init__(self) -> None:
        self.mapped: dict[NodeType, Vectors] = {}
        self.probes: dict[NodeType, Nearest] = {}

    def watch(self, piece: Vectors) -> Vectors:
        if len(piece.ids) and not piece.relation:
            if piece.node_type not in self.mapped:
                self.mapped[piece.node_type] = _first(piece, _MAPPED_NODES)
                self.probes[piece.node_type] = Nearest(_first(piece, _PROBES), _NEIGHBOURS)
            self.probes[piece.node_type].look_at(piece)
        return piece


def _first(piece: Vectors, count: int) -> Vectors:
    return Vectors(piece.node_type, piece.ids.slice(0, count), piece.values[:count].copy())
