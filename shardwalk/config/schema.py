"""Parses and checks the node types, relations and metapaths that a config declares."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NewType

from shardwalk.config.settings import Config
from shardwalk.errors import UserError, excerpt, nearest_hint

NodeType = NewType("NodeType", str)

# A type's name must be safe as a file's name, and must not contain the separators `2` and `-`.
_NAME_PART = r"[^\W2]{1,64}"
# The default window never pairs nodes that are much further apart than this.
_MAX_CHAIN_STEPS = 4
# This keeps the default walks in proportion to the number of types.
_MAX_CHAINS_PER_TYPE = 4


@dataclass(frozen=True, order=True)
class Relation:
    """A kind of edge, such as user2click2item. The verb may be empty."""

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
    """The relations of a graph, and the ways to walk them."""

    relations: tuple[Relation, ...]
    """The relations that have files. They are sorted, so the config's order changes nothing."""
    directions: tuple[Relation, ...]
    """What a walk can follow: the relations, and with symmetry their reverses."""
    metapaths: tuple[Metapath, ...]
    """The metapaths that `meta_path` names."""

    @staticmethod
    def of(config: Config, place_of: Callable[[str], str] = str) -> "Schema":
        relations = sorted(
            Relation.parse(name, place_of(f"etype2files.{name}")) for name in config.etype2files
        )
        directions = directions_of(relations, config.symmetry)
        metapaths = [
            _parse_metapath(text, directions, place_of("meta_path")) for text in config.meta_path
        ]
        schema = Schema(tuple(relations), directions, tuple(metapaths))
        for name in config.ntype2files.keys() - set(schema.types):
            cause = f"no relation has the node type {excerpt(name)}"
            raise UserError(place_of("ntype2files"), cause, nearest_hint(name, schema.types))
        for key in ("names", "features"):
            for name in getattr(config, key):
                schema.node_type(name, place_of(f"{key}.{name}"))
        if config.eval and config.eval.has_edges:
            schema.relation(config.eval.etype, place_of("eval.etype"))
        if config.labels or (config.eval and config.eval.labels):
            schema.node_type(config.label_type, place_of("label_type"))
        return schema

    @property
    def types(self) -> list[NodeType]:
        return sorted({end for r in self.relations for end in (r.source, r.destination)})

    @property
    def default_metapaths(self) -> tuple[Metapath, ...]:
        """Walks that go there and back over each relation, and along each chain of relations.

        Without the chains, item2brand and brand2sector would give no walk from an item to a sector.
        """
        known = set(self.directions)
        leaving: dict[NodeType, list[Relation]] = {name: [] for name in self.types}
        for direction in self.directions:
            leaving[direction.source].append(direction)
        chains = [chain for start in leaving for chain in _chains_from(start, leaving)]
        paths = [*((direction,) for direction in self.directions), *chains]
        return tuple(_there_and_back(path, known) for path in paths)

    def node_type(self, name: str | None, place: str) -> NodeType:
        """Returns the type of that name. With no name, it returns the only type."""
        if not name and len(self.types) == 1:
            return self.types[0]
        if name not in self.types:
            cause = f"there is no node type {excerpt(name)}" if name else "label_type is not set"
            raise UserError(place, cause, nearest_hint(name or "", self.types))
        return NodeType(name)

    def relation(self, name: str, place: str) -> Relation:
        """Returns the direction of that name. With no name, it returns the only relation."""
        if not name and len(self.relations) == 1:
            return self.relations[0]
        by_name = {str(direction): direction for direction in self.directions}
        if name not in by_name:
            cause = f"there is no relation {excerpt(name)}" if name else "eval.etype is not set"
            raise UserError(place, cause, nearest_hint(name, by_name))
        return by_name[name]


def directions_of(relations: list[Relation], symmetry: bool) -> tuple[Relation, ...]:
    return tuple(sorted({*relations, *(r.reversed for r in relations if symmetry)}))


def _chains_from(start: NodeType, leaving: dict[NodeType, list[Relation]]) -> list[Metapath]:
    """Returns shortest paths that pass through the types that are not next to `start`."""
    paths: dict[NodeType, Metapath] = {start: ()}
    # This is a breadth-first search, and the list grows while it is read.
    for end in (queue := [start]):
        for step in leaving[end] if len(paths[end]) < _MAX_CHAIN_STEPS else ():
            if step.destination not in paths:
                paths[step.destination] = (*paths[end], step)
                queue.append(step.destination)
    passed = {path[-1].source for path in paths.values() if path}
    chains = [path for end, path in paths.items() if len(path) > 1 and end not in passed]
    return chains[-_MAX_CHAINS_PER_TYPE:]


def _there_and_back(path: Metapath, directions: set[Relation]) -> Metapath:
    """Adds the way back, if the path ends at another type and every step can be reversed."""
    back = tuple(step.reversed for step in reversed(path))
    returns = path[0].source != path[-1].destination and directions.issuperset(back)
    return path + back if returns else path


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
