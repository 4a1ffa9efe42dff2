"""Node types, relations and metapaths, as a config declares them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NewType

from shardwalk.config.settings import Config
from shardwalk.errors import UserError, excerpt, nearest_hint

NodeType = NewType("NodeType", str)

# A type names a file and prefixes an id, and `-` joins the steps of a metapath.
_NAME_PART = r"[^\W2]{1,64}"


@dataclass(frozen=True, order=True)
class Relation:
    source: NodeType
    verb: str
    destination: NodeType

    @staticmethod
    def parse(name: str, place: str = "etype2files") -> "Relation":
        match = re.fullmatch(f"({_NAME_PART})2(?:({_NAME_PART})2)?({_NAME_PART})", name)
        if not match:
            raise UserError(
                place,
                f"{excerpt(name)} is not a relation's name",
                "Write srctype2dsttype or srctype2name2dsttype, such as user2click2item. "
                "Each part takes letters, underscores and any digit but 2.",
            )
        return Relation(NodeType(match[1]), match[2] or "", NodeType(match[3]))

    @property
    def reversed(self) -> "Relation":
        return Relation(self.destination, self.verb, self.source)

    def __str__(self) -> str:
        return "2".join(filter(None, [self.source, self.verb, self.destination]))


Metapath = tuple[Relation, ...]


@dataclass(frozen=True)
class Schema:
    relations: tuple[Relation, ...]
    """Those that have files, sorted, so that the config's order changes nothing."""
    directions: tuple[Relation, ...]
    """Those that can be followed: the relations, and with symmetry their reverses."""
    metapaths: tuple[Metapath, ...]
    """Empty when walks take any edge."""

    @staticmethod
    def of(config: Config, place_of: Callable[[str], str] = str) -> "Schema":
        relations = sorted(
            Relation.parse(name, place_of(f"etype2files.{name}")) for name in config.etype2files
        )
        directions = directions_of(relations, config.symmetry)
        metapaths = [
            _parse_metapath(text, directions, place_of("meta_path")) for text in config.meta_path
        ]
        if not metapaths and config.model not in ("deepwalk", "node2vec"):
            metapaths = [_there_and_back(direction, directions) for direction in directions]
        schema = Schema(tuple(relations), directions, tuple(metapaths))
        for name in config.ntype2files.keys() - set(schema.types):
            cause = f"no relation has the node type {excerpt(name)}"
            raise UserError(place_of("ntype2files"), cause, nearest_hint(name, schema.types))
        for name in config.names:
            schema.node_type(name, place_of("names"))
        if config.eval and config.eval.has_edges:
            schema.relation(config.eval.etype, place_of("eval.etype"))
        if config.labels or (config.eval and config.eval.labels):
            schema.node_type(config.label_type, place_of("label_type"))
        return schema

    @property
    def types(self) -> list[NodeType]:
        return sorted({end for r in self.relations for end in (r.source, r.destination)})

    def node_type(self, name: str | None, place: str) -> NodeType:
        """With no name, the only type."""
        if not name and len(self.types) == 1:
            return self.types[0]
        if name not in self.types:
            cause = f"there is no node type {excerpt(name)}" if name else "label_type is not set"
            raise UserError(place, cause, nearest_hint(name or "", self.types))
        return NodeType(name)

    def relation(self, name: str, place: str) -> Relation:
        """The direction of that name. With no name, the only relation."""
        if not name and len(self.relations) == 1:
            return self.relations[0]
        by_name = {str(direction): direction for direction in self.directions}
        if name not in by_name:
            cause = f"there is no relation {excerpt(name)}" if name else "eval.etype is not set"
            raise UserError(place, cause, nearest_hint(name, by_name))
        return by_name[name]


def directions_of(relations: list[Relation], symmetry: bool) -> tuple[Relation, ...]:
    return tuple(sorted({*relations, *(r.reversed for r in relations if symmetry)}))


def _there_and_back(first: Relation, directions: tuple[Relation, ...]) -> Metapath:
    returns = first.reversed != first and first.reversed in directions
    return (first, first.reversed) if returns else (first,)


def _parse_metapath(text: str, directions: tuple[Relation, ...], place: str) -> Metapath:
    by_name = {str(direction): direction for direction in directions}
    names = [name.strip() for name in text.split("-")]
    for name in names:
        if name not in by_name:
            backwards = any(name == str(direction.reversed) for direction in directions)
            raise UserError(
                place,
                f"the metapath's step {excerpt(name)} names no relation",
                "Set `symmetry: true` to walk it." if backwards else nearest_hint(name, by_name),
            )
    steps = tuple(by_name[name] for name in names)
    for step, following in pairwise(steps):
        if step.destination != following.source:
            raise UserError(
                place,
                f"the steps do not join: {step} ends at {step.destination}, "
                f"but {following} starts at {following.source}",
                "Each step must start at the type where the one before it ends.",
            )
    return steps
