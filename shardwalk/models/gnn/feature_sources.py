"""The two places where a neural model's features come from: node files, or catalogues."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats, RowArray
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.data.catalogue import Catalogue, read_catalogue
from shardwalk.formats.summary import FeatureSummary, TypeFeatureSummary, digest
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids
from shardwalk.models.features.views import fit_view, parts_of
from shardwalk.serving.features import BINS, VECTOR, Rows, View, in_pieces

CATALOGUES_FACT = "the digest of the features"
"""The name under which a job records the catalogues that it was trained with."""
_PARTS = ("categories", "words", BINS, VECTOR)
_VOCABULARY_ROWS = 50_000


class FeatureSource(Protocol):
    """Nodes' features. A type's nodes with no edge are numbered after those of the graph."""

    def slot_values(self) -> Ids: ...

    def isolated_ids(self, node_type: str) -> Ids: ...

    def features(self, node_type: NodeType, nodes: RowArray) -> tuple[Csr, Floats]: ...


def feature_source(
    config: Config, graph: GraphClient, from_catalogues: bool
) -> tuple[FeatureSource, FeatureSummary | None]:
    """Return the source, and what it holds. The graph holds the features of node files."""
    if not from_catalogues:
        return graph, graph.summary.features
    source = _CatalogueFeatures(config, graph)
    return source, source.summary


@dataclass(frozen=True)
class _TypeFeatures:
    """One type's features, with a row for each row of its catalogue and then an empty one."""

    rows: RowArray
    """Each node's row."""
    slots: Csr
    dense: Floats
    isolated_ids: Ids


class _CatalogueFeatures:
    """Takes categories, words and numbers' bins as slot values, and vectors as dense features."""

    def __init__(self, config: Config, graph: GraphClient) -> None:
        self._names: list[str] = []
        tables = {
            name: read_catalogue(path, name, config) for name, path in config.features.items()
        }
        self._types = {
            name: self._convert(name, tables[name], graph.ids_of(NodeType(name)))
            for name in sorted(tables)
        }
        summaries = {
            name: TypeFeatureSummary(
                len(one.isolated_ids),
                len(one.slots.indices),
                [0.0] * one.dense.shape[1],
                [1.0] * one.dense.shape[1],
            )
            for name, one in self._types.items()
        }
        whole = digest([tables[name].digest for name in sorted(tables)])
        self.summary = FeatureSummary(len(self._names), summaries, whole)

    def slot_values(self) -> Ids:
        return Ids.of(self._names)

    def isolated_ids(self, node_type: str) -> Ids:
        return self._types[node_type].isolated_ids

    def features(self, node_type: NodeType, nodes: RowArray) -> tuple[Csr, Floats]:
        of_type = self._types[node_type]
        return of_type.slots.take(of_type.rows[nodes]), of_type.dense[of_type.rows[nodes]]

    def _convert(self, node_type: str, table: Catalogue, nodes: Ids) -> _TypeFeatures:
        count = len(table.ids)
        sample = Rows(table.columns, np.arange(0, count, 1 + count // _VOCABULARY_ROWS))
        views = [fit_view(sample, (part,), 2) for part in parts_of(sample) if part[1] in _PARTS]
        sparse = [view for view in views if not view.is_dense and view.width]
        firsts = [self._add_names(node_type, table, view) for view in sparse]
        slots, dense = [], []
        for piece in in_pieces(table.columns, np.arange(count)):
            rows = Rows(table.columns, piece)
            owners, values = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)]
            for view, first in zip(sparse, firsts, strict=True):
                found = view.features(rows)
                assert isinstance(found, Csr)
                owners.append(found.rows)
                values.append(found.indices + np.uint32(first))
            slots.append(Csr.of_pairs(np.concatenate(owners), np.concatenate(values), len(piece)))
            numbers = [view.standardised(rows) for view in views if view.is_dense]
            dense.append(np.hstack([np.empty((len(piece), 0), np.float32), *numbers]))
        slots.append(Csr.of_sizes(np.zeros(1, int), np.empty(0, np.uint32)))
        dense.append(np.full_like(dense[0][:1], np.nan))
        isolated = np.flatnonzero(nodes.positions_of(table.ids) == NO_ROW)
        node_rows = np.append(table.ids.positions_of(nodes).clip(max=count), isolated)
        return _TypeFeatures(
            node_rows.astype(np.uint32), Csr.join(slots), np.vstack(dense), table.ids.take(isolated)
        )

    def _add_names(self, node_type: str, table: Catalogue, view: View) -> int:
        """Give each of a view's terms a slot value, and return the number of the first."""
        (column, part), first = view.parts[0], len(self._names)
        prefix = f"{node_type}/{table.columns[column].spec.name}/{part}"
        self._names += [f"{prefix}:{key:x}" for key in view.arrays["keys"].tolist()]
        return first
