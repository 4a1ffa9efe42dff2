"""Presents the features of Graph4Rec's node files, which a graph holds, as a catalogue."""

import numpy as np

from shardwalk.config.schema import NodeType
from shardwalk.data.catalogue import Catalogue, Column, FeatureSpec
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids


def catalogue_of(graph: GraphClient, node_type: NodeType, slots: list[str]) -> Catalogue:
    """Return a column for each slot, and one for the dense features."""
    ids = Ids.join([graph.ids_of(node_type), graph.isolated_ids(node_type)])
    values, dense = graph.features(node_type, np.arange(len(ids), dtype=np.uint32))
    names, columns = graph.slot_values(), []
    for slot in slots:
        is_its = np.array([name.startswith(f"{slot}:") for name in names], bool)[values.indices]
        counts = np.bincount(values.rows[is_its], minlength=len(ids)).astype(np.uint32)
        texts = names.take(values.indices[is_its])
        columns.append(
            Column(FeatureSpec(slot, "categories"), counts > 0, texts=texts, counts=counts)
        )
    if dense.shape[1]:
        spec = FeatureSpec("dense features", "vector", width=dense.shape[1])
        columns.append(Column(spec, ~np.isnan(dense[:, 0]), dense))
    return Catalogue(ids, "id", [column for column in columns if column.present.any()], {})
