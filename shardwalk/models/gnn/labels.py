"""Reads labelled nodes and makes batches of them, for a model that learns to classify."""

from dataclasses import dataclass

import numpy as np
import xxhash

from shardwalk._native import NO_ROW
from shardwalk.arrays import RowArray
from shardwalk.config.schema import Schema
from shardwalk.config.settings import Config
from shardwalk.data.sources import two_columns
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.parallel import even_split
from shardwalk.units import plural

MAX_CLASSES = 1000
_MAX_FULL_NODES, _MAX_SAMPLED_NODES = 1 << 20, 1 << 12


@dataclass(frozen=True)
class LabelBatch:
    """Some nodes, and the number of each one's class."""

    nodes: RowArray
    classes: RowArray

    @property
    def pairs(self) -> int:
        return len(self.nodes)

    def part(self, number: int, parts: int) -> "LabelBatch":
        own = even_split(len(self.nodes), number, parts)
        return LabelBatch(self.nodes[own.start : own.stop], self.classes[own.start : own.stop])


class LabelledNodes:
    """The nodes of the `labels` file that are in the graph."""

    def __init__(self, config: Config, graph: GraphClient, is_full: bool) -> None:
        assert config.labels is not None
        node_type = Schema.of(config).node_type(config.label_type, "label_type")
        ids, labels = two_columns(config.labels, config.encoding, "labels", "label", node_type)
        rows = graph.ids_of(node_type).positions_of(ids)
        found = np.flatnonzero(rows != NO_ROW)
        if len(found) < len(rows):
            log.warning(
                "%s: no edge has %s of these, so they are not learnt from.",
                config.labels,
                plural(len(rows) - len(found), f"{node_type} node"),
            )
        names, classes = labels.take(found).distinct()
        if not 2 <= len(names) <= MAX_CLASSES:
            cause = (
                f"the graph's {node_type} nodes have {len(names):,} different labels here, and "
                f"there must be from 2 to {MAX_CLASSES:,}"
            )
            raise UserError(
                config.labels, cause, "A line is an id, a tab and its label. Check label_type too."
            )
        self.node_type, self.classes = node_type, list(names)
        self._all = LabelBatch(
            rows[found] + np.uint32(graph.summary.type(node_type).first), classes
        )
        self._size = config.batch_size or (_MAX_FULL_NODES if is_full else _MAX_SAMPLED_NODES)
        self.digest = xxhash.xxh3_64_hexdigest(
            self._all.nodes.tobytes() + classes.tobytes() + names.lines()
        )

    def batch(
        self, numbers: range, split: ValidationSplit | None, rng: np.random.Generator
    ) -> LabelBatch:
        """Return all the nodes, or a random batch of them. It stands in for `Positives.batch`."""
        if self._all.pairs <= self._size:
            return self._all
        chosen = rng.choice(self._all.pairs, self._size, replace=False)
        return LabelBatch(self._all.nodes[chosen], self._all.classes[chosen])
