"""Writes data that is in memory to Parquet files, so that it is read like any other input.

Types are recognised by their methods, so that no library is imported that the caller has not used.
"""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from shardwalk.config.schema import Relation
from shardwalk.paths import missing_extra

# An array of edges has a source, a destination, and perhaps a weight and a time.
_MAX_EDGE_COLUMNS = 4
# In this order, these turn Spark, polars and Dask frames and Arrow datasets into tables or streams.
_EVALUATORS = ("toArrow", "collect", "compute", "to_arrow", "scanner", "to_reader")


class Matrix:
    """The entries of a sparse or dense matrix. Its ids are its row and column numbers."""

    def __init__(self, matrix: Any) -> None:
        self.shape: tuple[int, int] = matrix.shape
        if _has(matrix, "tocoo"):
            entries = matrix.tocoo()
            self._rows, self._columns, values = entries.row, entries.col, entries.data
        else:
            self._rows, self._columns = np.nonzero(np.nan_to_num(matrix))
            values = matrix[self._rows, self._columns]
        self._values = values.astype(np.float32)

    @property
    def is_square(self) -> bool:
        return self.shape[0] == self.shape[1]

    @property
    def has_diagonal(self) -> bool:
        return bool(self._values[self._rows == self._columns].any())

    @property
    def is_symmetric(self) -> bool:
        if not self.is_square:
            return False
        rows, columns, values = self._rows, self._columns, self._values
        by_row, by_column = np.lexsort((values, columns, rows)), np.lexsort((values, rows, columns))
        mirrored = ((rows, columns), (columns, rows), (values, values))
        return all(np.array_equal(one[by_row], other[by_column]) for one, other in mirrored)

    def ids(self, relation: Relation) -> dict[str, Sequence[Any]]:
        """Returns the ids of each of the relation's types, in order."""
        if relation.source == relation.destination:
            return {relation.source: range(max(self.shape))}
        return {relation.source: range(self.shape[0]), relation.destination: range(self.shape[1])}

    def columns(self, one_type: bool | None, symmetry: bool) -> dict[str, Any]:
        """Returns the edges. `one_type` says whether both ends have one type, if known."""
        # With symmetry the loader adds each edge's mirror image, so it must not be there already.
        is_halved = one_type and symmetry and self.is_symmetric
        kept = self._rows <= self._columns if is_halved else slice(None)
        ends = {"source": self._rows[kept], "target": self._columns[kept]}
        return ends | {"weight": self._values[kept]}


class Network:
    """A networkx graph. It has two sides if its nodes carry networkx's `bipartite` attribute."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        # The readers take 7.0 as the id 7.
        self._ids = {
            node: str(int(node) if isinstance(node, float) and node.is_integer() else node)
            for node in graph
        }
        if len(set(self._ids.values())) < len(graph):
            raise ValueError("two of its nodes are the same as text, as 1 and '1' are")
        sides = dict(graph.nodes(data="bipartite"))
        self._sides = sides if set(sides.values()) == {0, 1} else {}

    @property
    def is_bipartite(self) -> bool:
        return bool(self._sides)

    def ids(self, relation: Relation) -> dict[str, Sequence[Any]]:
        """Returns the ids of each of the relation's types, in order, where the graph tells them."""
        if relation.source == relation.destination:
            return {relation.source: list(self._ids.values())}
        types = enumerate((relation.source, relation.destination) if self._sides else ())
        return {
            name: [text for node, text in self._ids.items() if self._sides[node] == side]
            for side, name in types
        }

    def columns(self, one_type: bool | None, symmetry: bool) -> dict[str, Any]:
        """Returns the edges. `one_type` says whether both ends have one type, if known."""
        edges = list(self._graph.edges(data="weight", default=1))
        if one_type and not symmetry and not self._graph.is_directed():
            edges += [(b, a, weight) for a, b, weight in edges if a != b]
        elif not one_type and self._sides:
            edges = [(b, a, w) if self._sides[a] else (a, b, w) for a, b, w in edges]
        elif one_type is False and not self._graph.is_directed():
            raise ValueError(
                "its nodes have no `bipartite` attribute of 0 or 1 to give their types"
            )
        return {
            "source": [self._ids[edge[0]] for edge in edges],
            "target": [self._ids[edge[1]] for edge in edges],
            "weight": [float(edge[2]) for edge in edges],
        }


def as_edges(source: Any, has_columns: bool) -> Any:
    """Returns a Matrix or a Network if the source is one, and otherwise a path or a table."""
    if _has(source, "tocoo"):
        return Matrix(source)
    if _has(source, "is_multigraph"):
        return Network(source)
    if not _is_array(source) or (array := np.asarray(source)).ndim != 2 or has_columns:
        return source
    height, width = array.shape
    is_numeric = array.dtype.kind in "biuf"
    if width <= _MAX_EDGE_COLUMNS:
        is_binary = is_numeric and width > 2 and np.isin(array, (0, 1)).all()
        return Matrix(array) if is_binary else array
    if height == 2:
        # This is the layout of PyG's edge_index.
        return array.T
    if is_numeric and (height == width or 2 * np.count_nonzero(np.nan_to_num(array)) <= array.size):
        return Matrix(array)
    raise ValueError(
        f"an array of {height:,} by {width:,} may be a list of edges or a matrix. For the first, "
        "set `columns`, and for the second, pass scipy.sparse.csr_array(array)"
    )


def as_catalogue(source: Any) -> Any:
    """Gives a matrix of features its row numbers as ids. Any other source is returned as it is."""
    if _is_array(source) and (array := np.asarray(source)).ndim == 2 and array.dtype.kind == "f":
        return {"id": np.arange(len(array)), "vector": list(array.astype(np.float32))}
    return source


def write_table(source: Any, path: Path, node_type: str | None = None) -> None:
    """Writes any table. With `node_type` it is a node file, and gains a type column if needed."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise missing_extra(path, "parquet", "pyarrow") from None
    try:
        table = _to_arrow(source)
        if node_type:
            table = _with_type(pa.table(table), node_type)
        batches = pa.RecordBatchReader.from_stream(table)
        # The file is read back at once, and making it smaller would take longer than that.
        coded = [field.name for field in batches.schema if pa.types.is_dictionary(field.type)]
        with pq.ParquetWriter(
            path, batches.schema, compression="none", use_dictionary=coded, write_statistics=False
        ) as writer:
            for batch in batches:
                writer.write_batch(batch)
    except pa.ArrowException as error:
        raise ValueError(str(error)) from None


def _has(source: Any, method: str) -> bool:
    # A frame's columns are attributes too, so only its class can be trusted.
    return hasattr(type(source), method)


def _is_array(source: Any) -> bool:
    """Whether it is a numpy array or a torch tensor."""
    return isinstance(source, np.ndarray) or _has(source, "requires_grad")


def _to_arrow(source: Any) -> Any:
    """Returns an Arrow table or stream. Columns that have no names are called 0, 1 and so on."""
    import pyarrow as pa

    for method in _EVALUATORS:
        if _has(source, method):
            source = getattr(source, method)()
    if _has(source, "iloc"):
        columns = _pandas_columns(source)
    elif _has(source, "__arrow_c_stream__"):
        return source
    elif _is_array(source) and (array := np.asarray(source)).ndim:
        named: list[tuple[Any, Any]] = [(name, array[name]) for name in array.dtype.names or ()]
        columns = named or list(enumerate(np.atleast_2d(array.T)))
    elif isinstance(source, Mapping):
        columns = _mapping_columns(source)
    elif isinstance(source, Iterable):
        columns = _row_columns(list(source))
    else:
        raise TypeError("it has no rows")
    return pa.table([_column(values) for _, values in columns], [str(name) for name, _ in columns])


def _pandas_columns(frame: Any) -> list[tuple[Any, Any]]:
    index = frame.index
    levels = [(name, index.get_level_values(at)) for at, name in enumerate(index.names)]
    if frame.ndim == 1:
        # A series gives each id a value, or, after a groupby, each pair a weight.
        if len(levels) > 1 and all(index.names):
            return [*levels, (frame.name or "weight", frame)]
        return list(enumerate([*(values for _, values in levels), frame]))
    columns = list(frame.items())
    if all(isinstance(name, Number) for name, _ in columns):
        return list(enumerate(values for _, values in columns))
    # An index without a name only numbers the rows.
    levels = [level for level in levels if level[0] and level[0] not in frame.columns]
    return levels + columns if len(columns) < 2 else columns + levels


def _mapping_columns(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    if all(isinstance(key, tuple) for key in mapping):
        # The keys are edges, as in a Counter of pairs or networkx's G.edges.
        weights = (v.get("weight", 1) if isinstance(v, Mapping) else v for v in mapping.values())
        rows = [(*key[:2], weight) for key, weight in zip(mapping, weights, strict=True)]
        return _row_columns(rows)
    if all(map(np.isscalar, mapping.values())):
        return _row_columns(list(mapping.items()))
    return list(mapping.items())


def _row_columns(rows: list[Any]) -> list[tuple[Any, Any]]:
    if not rows:
        raise ValueError("it is empty")
    if all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        return [(name, [row.get(name) for row in rows]) for name in names]
    rows = [(row,) if np.isscalar(row) else row for row in rows]
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {number:,} has {len(row)} values, and the first {len(rows[0])}")
    fields = getattr(rows[0], "_fields", range(len(rows[0])))
    return [(name, [row[at] for row in rows]) for at, name in enumerate(fields)]


def _column(values: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        # A column of mixed types, such as 7 and "7b", is read as text, as it is in a file.
        missing = ("None", "nan", "<NA>", "NaT")
        return pa.array(
            [v if isinstance(v, str) else None if str(v) in missing else str(v) for v in values]
        )


def _with_type(table: Any, node_type: str) -> Any:
    import pyarrow as pa

    if any(node_type in column.unique().to_pylist() for column in table.columns[:2]):
        return table
    typed = table.add_column(0, "ntype", pa.repeat(node_type, len(table)))
    is_unnamed = table.column_names[0] == "0"
    return typed.rename_columns(list(map(str, range(typed.num_columns)))) if is_unnamed else typed
