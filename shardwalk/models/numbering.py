"""Numbers the rows of a job's tables: first the graph's nodes, then whatever else is learnt."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from shardwalk.config.schema import NodeType
from shardwalk.formats.summary import TypeRows
from shardwalk.graph.client import GraphClient
from shardwalk.ids import Ids
from shardwalk.parallel import chunks

# Feature values and dense weights are rows with ids too, so they are saved, resumed and warm
# started as nodes are. No node type can have these names.
SLOTS, WEIGHTS = NodeType("@slots"), NodeType("@weights")
_IDS_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Numbering:
    """The rows of every type. `others` gives the ids of the rows that are not nodes."""

    graph: GraphClient
    others: dict[NodeType, Ids] = field(default_factory=dict)

    @cached_property
    def types(self) -> list[TypeRows]:
        types = list(self.graph.summary.types)
        for name, ids in self.others.items():
            if len(ids):
                types.append(TypeRows(name, types[-1].rows.stop, len(ids)))
        return types

    @property
    def count(self) -> int:
        return self.types[-1].rows.stop

    def rows_of(self, name: NodeType) -> range:
        return next((one.rows for one in self.types if one.name == name), range(0))

    def ids(self, rows: range) -> Iterator[Ids]:
        yield from self.graph.ids(range(rows.start, min(rows.stop, self.graph.summary.nodes)))
        for name, ids in self.others.items():
            own = self.rows_of(name)
            for span in chunks(max(rows.start, own.start), min(rows.stop, own.stop), _IDS_AT_ONCE):
                yield ids.slice(span.start - own.start, span.stop - own.start)
