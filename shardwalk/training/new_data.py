"""Edge and node files that came after training, which infer reads beside the config's own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from shardwalk.config.loading import locate_input
from shardwalk.config.schema import NodeType, Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.data.sources import (
    Chained,
    EdgeSource,
    Inputs,
    edge_source,
    feature_source,
    inputs_of,
)
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.graph.client import GraphClient
from shardwalk.sizing.limits import is_skip_gram


@dataclass(frozen=True)
class NewData:
    """Each is NAME=PATH, or just a path if there is only one name that it could have."""

    edges: Sequence[str] = ()
    nodes: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.edges or self.nodes)

    def graph(self, config: Config) -> GraphClient:
        if self.nodes and not config.has_features:
            raise UserError(
                "--new_nodes", "the model was trained with no features", "Pass only --new_edges."
            )
        # A walk model's old vectors depend on no edge, so its old files are not even read.
        old = Inputs({}) if is_skip_gram(config) else inputs_of(config)
        # New files have no column of times to hold edges out by.
        plain = replace(config, eval=None, min_count=1, meta_path=[])
        edges: dict[Relation, list[EdgeSource]] = {
            relation: [source] for relation, source in old.edges.items()
        }
        for name, path in (_named(one, config.etype2files, "--new_edges") for one in self.edges):
            edges.setdefault(Relation.parse(name), []).append(edge_source(path, plain, name))
        features: dict[NodeType, list[EdgeSource]] = {
            name: [source] for name, source in old.features.items()
        }
        for name, path in (
            _named(one, Schema.of(config).types, "--new_nodes") for one in self.nodes
        ):
            features.setdefault(NodeType(name), []).append(feature_source(path, name, plain))
        inputs = Inputs(
            {relation: Chained(parts) for relation, parts in edges.items()},
            features={name: Chained(parts) for name, parts in features.items()},
        )
        return GraphClient.load(
            replace(plain, symmetry=config.symmetry or is_skip_gram(config)), inputs
        )


def _named(text: str, names: Collection[str], flag: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (path and name in names):
        if len(names) > 1:
            raise UserError(
                flag, f"{excerpt(text)} does not start with NAME=", nearest_hint(name, names)
            )
        name, path = next(iter(names)), text
    return name, locate_input(path, [Path()])
