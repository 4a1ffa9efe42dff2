"""How the members of a group divide a ranking model's tables, and move between the two ways.

Products with the graph treat each column alone, so there a member has a slice of the columns of
all the nodes. All else treats each row alone, so there it has a range of each type's rows, end to
end. A lone member has the whole table either way, and nothing is copied.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardwalk import _native
from shardwalk.arrays import Floats, RowArray, aligned_zeros
from shardwalk.config.schema import NodeType
from shardwalk.machine import allowed_memory, instruction_set
from shardwalk.models.dense import by_rows, normalise
from shardwalk.parallel import Pool, as_slice, even_split
from shardwalk.params.group import Array, Group, cut
from shardwalk.rpc.params_pb2 import BFLOAT16

# Each slice repeats the pass over the edges, and one below a cache line is hardly quicker. So the
# narrowest is for tables that call for it by their size.
_LINE_COLUMNS, NARROWEST = 16, 8
# The most arrays that a step holds at once: of a member's columns, and of its rows.
_SLICE_ARRAYS, _ROW_ARRAYS = 3.5, 3
# The rest is for the graph, the messages and the interpreter.
TABLE_SHARE = 0.5


def columns_that_fit(nodes: int, width: int, memory: int = 0) -> int:
    """Return how many columns one process can propagate at a time, in three arrays."""
    fitting = int(TABLE_SHARE * (memory or allowed_memory()) / (3 * 4 * nodes))
    return min(width, max(NARROWEST, fitting - fitting % NARROWEST))


def column_slices(nodes: int, width: int, members: int, room: float) -> list[range]:
    """Cut the columns for as many of the members as gain by it."""

    def in_units_of(unit: int) -> list[range]:
        count = min(members, width // unit)
        runs = (even_split(width // unit, number, count) for number in range(count))
        return [range(unit * run.start, unit * run.stop) for run in runs]

    wide = in_units_of(_LINE_COLUMNS)
    return wide if step_bytes(nodes, wide, members) <= room else in_units_of(NARROWEST)


def step_bytes(nodes: int, slices: Sequence[range], members: int) -> float:
    """Size the arrays that a member holds in a step of Adam."""
    widest, width = max(map(len, slices)), slices[-1].stop
    return 4 * nodes * (_SLICE_ARRAYS * widest + _ROW_ARRAYS * width / members)


class Split:
    """One member's share of tables that have `width` columns. All members make it together."""

    def __init__(self, types: Mapping[NodeType, range], width: int, group: Group) -> None:
        self.group, self.is_whole = group, group.size == 1
        self.types, self._width, self._nodes = types, width, sum(map(len, types.values()))
        self.room = TABLE_SHARE * int(group.concatenate(np.array([allowed_memory()])).min())
        """The bytes that any member has for tables."""
        self._shares = [
            {name: even_split(len(rows), rank, group.size) for name, rows in types.items()}
            for rank in range(group.size)
        ]
        self.share = self._shares[group.rank]
        """This member's rows, numbered within their types."""
        self._rows = [
            [types[name][as_slice(run)] for name, run in share.items()] for share in self._shares
        ]
        self.rows = self._rows[group.rank]
        """The same, as rows of the table."""
        slices = column_slices(self._nodes, width, group.size, self.room)
        self._columns = [*map(as_slice, slices), *[slice(0, 0)] * (group.size - len(slices))]
        self._spares: dict[int, Floats] = {}

    def own(self, values: Array) -> Array:
        """Take this member's rows of an array that has one for each node."""
        if self.is_whole:
            return values
        return np.concatenate([values[as_slice(run)] for run in self.rows])  # type: ignore[return-value]

    def of_type(self, own: Array, node_type: NodeType) -> Array:
        """Return a view of one type among this member's rows."""
        return cut(own, self.rows)[list(self.share).index(node_type)]

    def new_rows(self) -> Floats:
        return aligned_zeros(sum(map(len, self.rows)), self._width, np.empty)

    def new_slice(self) -> Floats:
        own = self._columns[self.group.rank]
        return aligned_zeros(self._nodes, own.stop - own.start, np.empty)

    def spare(self, number: int, rows: int, columns: int) -> Floats:
        """Lend an array whose memory is kept, because new pages are slow. `gather` takes 0."""
        size = rows * columns
        if number not in self._spares or len(self._spares[number]) < size:
            self._spares.pop(number, None)
            self._spares[number] = aligned_zeros(1, size + size // 32, np.empty)[0]
        return self._spares[number][:size].reshape(rows, columns)

    def to_columns(self, own: Floats, out: Floats) -> Floats:
        """Trade this member's rows for its columns, which are in `out` unless it is alone."""
        if self.is_whole:
            return own
        self.scatter(own, self._rows, out)
        return out

    def to_rows(self, columns: Floats) -> Floats:
        """Trade this member's columns for its rows."""
        return columns if self.is_whole else self.gather(columns, self._rows)

    def gather(self, columns: Floats, wanted: Sequence[Sequence[range]]) -> Floats:
        """Give each member the whole rows that it wants, end to end."""
        own = wanted[self.group.rank]
        rows = self.spare(0, sum(map(len, own)), self._width)
        going = [[columns[as_slice(run)] for run in runs] for runs in wanted]
        coming = [cut(rows[:, theirs], own) for theirs in self._columns]
        self.group.exchange(going, coming, self._bytes_of(wanted), self.group.encoding)
        return rows

    def scatter(
        self, rows: Floats, held: Sequence[Sequence[range]], columns: Floats, adds: bool = False
    ) -> None:
        """Undo `gather`. With `adds`, members may hold the same rows."""
        going = [cut(rows[:, theirs], held[self.group.rank]) for theirs in self._columns]
        coming = [[columns[as_slice(run)] for run in runs] for runs in held]
        self.group.exchange(going, coming, self._bytes_of(held), self.group.encoding, adds)

    def whole(self, own: Floats) -> Floats:
        """Return all the rows."""
        if self.is_whole:
            return own
        whole = aligned_zeros(self._nodes, self._width, np.empty)
        for name in self.types:
            self.whole_type(own, name, whole)
        return whole

    def whole_type(self, own: Floats, node_type: NodeType, table: Floats) -> Floats:
        """Return all the rows of one type, which are in their place in `table` unless alone."""
        if self.is_whole:
            return self.of_type(own, node_type)
        whole = table[as_slice(self.types[node_type])]
        parts = [[whole[as_slice(share[node_type])]] for share in self._shares]
        parts[self.group.rank][0][:] = self.of_type(own, node_type)
        # ALS's columns differ too much in size to share one scale in 8 bits.
        self.group.share(parts, min(self.group.encoding, BFLOAT16))
        return whole

    def some_of_type(self, own: Floats, node_type: NodeType, wanted: RowArray) -> Floats:
        """Return some of a type's rows, which must be sorted. Each member asks for its own."""
        group, starts = self.group, [share[node_type].start for share in self._shares]
        ends = np.searchsorted(wanted, starts[1:])
        asking = np.split(wanted, ends)
        counts = group.concatenate(np.array([[len(one) for one in asking]]))
        asked = [np.empty(count, np.uint32) for count in counts[:, group.rank]]
        most = int(counts.sum(axis=1).max())
        group.exchange([[one] for one in asking], [[one] for one in asked], 4 * most)
        ours, first = self.of_type(own, node_type), np.uint32(starts[group.rank])
        rows = aligned_zeros(len(wanted), self._width, np.empty)
        going, coming = [[ours[one - first]] for one in asked], [[r] for r in np.split(rows, ends)]
        group.exchange(going, coming, 4 * self._width * most, min(group.encoding, BFLOAT16))
        return rows

    def normalise(self, pool: Pool, columns: Floats) -> Floats:
        """Scale each row to length 1 in place, and return the factors. A row of zeros gets 0."""
        if self.is_whole:
            return normalise(pool, columns)
        squares = self._dots(pool, columns, columns)
        scales: Floats = (squares > 1e-30) / np.sqrt(squares.clip(min=1e-30))
        if columns.size:
            by_rows(
                pool,
                columns,
                lambda at: np.multiply(columns[at], scales[at, None], columns[at]).size,
            )
        return scales

    def normalise_backward(self, pool: Pool, units: Floats, scales: Floats, out: Floats) -> None:
        """Turn the gradient of the unit vectors into that of the vectors before `normalise`."""
        kernels, dots = instruction_set(), None if self.is_whole else self._dots(pool, units, out)

        def project(at: slice) -> None:
            if dots is None:
                _native.normalise_backward(units[at], scales[at], out[at], kernels)
            else:
                out[at] -= units[at] * dots[at, None]
                out[at] *= scales[at, None]

        if units.size:
            by_rows(pool, units, project)

    def _dots(self, pool: Pool, left: Floats, right: Floats) -> NDArray[np.float32]:
        dots = np.zeros(self._nodes, np.float32)
        if left.size:
            by_rows(pool, left, lambda at: np.einsum("ij,ij->i", left[at], right[at], out=dots[at]))
        return self.group.sum(dots)

    def _bytes_of(self, rows: Sequence[Sequence[range]]) -> int:
        """Size the most that a member gets or gives, in an exchange of these rows."""
        counts = [sum(map(len, runs)) for runs in rows]
        widest = max(one.stop - one.start for one in self._columns)
        return 4 * max(max(counts) * self._width, sum(counts) * widest)
