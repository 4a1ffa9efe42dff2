"""Reads what the feature model needs to know about one node type's edges, in one pass.

A node's partners are the nodes at the other end of its main relation: for an item, the users.
Any other relation between the same two types counts as that one does.
Rows are in hash order, so the first nodes of a type are a random sample of it.
"""

from dataclasses import dataclass

import numpy as np

from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType, Relation
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids

SAMPLED_NODES, QUERIES = 10_000, 1000
HELD_EVERY = 7
"""Every so many of the sampled nodes, one is held out of a fit, to calibrate its predictions."""
_PARTNERS_EACH = 32


@dataclass(frozen=True)
class EdgeSample:
    """One type's degrees, and a few of its edges. Nodes are numbered as in `ids`."""

    ids: Ids
    degrees: Floats
    """Each node's distinct neighbours, over all relations."""
    is_ranked: bool
    """Whether the nodes are the destinations of their main relation."""
    partner_type: NodeType
    partner_ids: Ids
    """The partners that the two matrices name. The first are those that `seen` has rows for."""
    seen: Csr
    """The sampled nodes that each of the first `QUERIES` partners has an edge to."""
    held_edges: Csr
    """Some partners of each sampled node that is held out. Other rows are empty."""

    @staticmethod
    def of(graph: GraphClient, config: Config, node_type: NodeType) -> "EdgeSample":
        summary, main = graph.summary, _main_relation(graph, config, node_type)
        degrees, pairs = np.zeros(summary.type(node_type).count, np.float32), []
        for relation in (counted.relation for counted in summary.relations):
            if node_type not in (relation.source, relation.destination):
                continue
            for first, lists in graph.list_pieces(relation):
                ends = np.stack([lists.rows + np.uint32(first), lists.indices])
                ends = ends[:, np.diff(ends, prepend=~ends[:, :1]).any(axis=0)]
                # Where both ends are of this type, symmetry has listed each edge both ways.
                nodes, partners = ends[::-1] if relation.destination == node_type else ends
                np.add.at(degrees, nodes, np.float32(1))
                if (relation.source, relation.destination) == (main.source, main.destination):
                    is_wanted = (partners < QUERIES) | (nodes % HELD_EVERY == 0)
                    pairs.append(
                        np.stack([nodes, partners])[:, is_wanted & (nodes < SAMPLED_NODES)]
                    )
        nodes, partners = np.hstack([np.empty((2, 0), np.uint32), *pairs])
        is_ranked = main.destination == node_type
        partner_type = main.source if is_ranked else main.destination
        queries = min(QUERIES, summary.type(partner_type).count)
        is_query, is_held = partners < queries, nodes % HELD_EVERY == 0
        held = Csr.of_pairs(nodes[is_held], partners[is_held], min(SAMPLED_NODES, len(degrees)))
        is_kept = np.arange(len(held.indices)) - held.offsets[held.rows] < _PARTNERS_EACH
        named = np.union1d(np.arange(queries), held.indices[is_kept])
        places = np.searchsorted(named, held.indices[is_kept]).astype(np.uint32)
        return EdgeSample(
            graph.ids_of(node_type),
            degrees,
            is_ranked,
            partner_type,
            graph.ids_of(partner_type).take(named),
            Csr.of_pairs(partners[is_query], nodes[is_query], queries),
            Csr.of_sizes(held.sizes.clip(max=_PARTNERS_EACH), places),
        )


def _main_relation(graph: GraphClient, config: Config, node_type: NodeType) -> Relation:
    """Prefer the relation that is to be ranked, and otherwise the type's largest."""
    ranked = config.target or (config.eval and config.eval.etype)
    return max(
        (one.name == ranked, one.edges, one.relation)
        for one in graph.summary.relations
        if node_type in (one.relation.source, one.relation.destination)
    )[2]
