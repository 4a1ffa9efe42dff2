"""A table as Parquet. Only this module imports pyarrow."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from graph_server.columns import Columns, Head
from graph_server.files import InputFile
from graph_server.tally import Parsed
from shardwalk_core._native import BAD_LINE_EXAMPLES, LONGEST_ID, EdgeBatch
from shardwalk_core.errors import UserError, excerpt

BATCH_ROWS = 1 << 16
_SAMPLE_ROWS = 100
_BUFFER_BYTES = 1 << 20

Flags = NDArray[np.bool_]


class ParquetTable:
    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.doubts: list[str] = []
        self._open = contextlib.ExitStack()
        with self._reading():
            self._parquet = pq.ParquetFile(
                self._open.enter_context(file.stored()),
                # Otherwise a whole row group is read at once.
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            names = self._parquet.schema_arrow.names
            first = next(self._parquet.iter_batches(_SAMPLE_ROWS, use_threads=False), None)
            shown = [_shown(column) for column in first.columns] if first else []
        self.head = Head(names, list(zip(*shown, strict=True)), len(names))

    def __str__(self) -> str:
        return "Parquet"

    def close(self) -> None:
        self._open.close()

    def pieces(self, columns: Columns) -> Iterator[tuple[int, Callable[[], Parsed]]]:
        if max(columns.used) >= self.head.width:
            raise UserError(self.file.path, "there is no second column", "Add the ids.")
        names = sorted({self.head.names[column] for column in columns.used})
        rows, size, row = self._parquet.metadata.num_rows, self.file.size, 0
        with self._reading():
            for batch in self._parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False):
                share = size * (row + len(batch)) // rows - size * row // rows
                yield share, partial(self._parse, batch, row, columns)
                row += len(batch)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, KeyError) as error:
            cause = f"cannot be read as Parquet: {str(error).strip().rstrip('.')}"
            raise UserError(self.file.path, cause, "Check that the file is whole.") from None

    def _parse(self, batch: Any, first_row: int, columns: Columns) -> Parsed:
        with self._reading():
            return self._edges_of(batch, first_row, columns)

    def _edges_of(self, batch: Any, first_row: int, columns: Columns) -> Parsed:
        ends = [self._ids(batch, column) for column in (columns.source, columns.destination)]
        faults: dict[str, Flags] = {
            "an id is missing": _missing(ends[0]) | _missing(ends[1]),
            f"an id is longer than {LONGEST_ID:,} bytes": _long(ends[0]) | _long(ends[1]),
        }
        weights = np.empty(0, np.float32)
        if columns.weight is not None:
            weights = self._weights(batch, columns.weight)
            cause = "the weight is not a finite number of 0 or more"
            faults[cause] = ~(np.isfinite(weights) & (weights >= 0))
        bad = np.logical_or.reduce(list(faults.values()))
        wanted = np.ones(len(batch), bool)
        if columns.where:
            values = self._ids(batch, columns.where[0]).cast(pa.large_string())
            wanted = _equal(values, columns.where[1])
            faults["a value is missing"] = _missing(values)
            bad = bad & wanted | _missing(values)
        keep = wanted & ~bad
        if not keep.all():
            ends = [ids.filter(keep) for ids in ends]
            weights = weights[keep] if len(weights) else weights

        edges = EdgeBatch()
        for end, ids in enumerate(ends):
            _add_ids(edges, end, ids)
        edges.add_weights(weights)
        examples = [
            UserError(
                f"{self.file.path}, row {first_row + row + 1}",
                next(cause for cause, rows in faults.items() if rows[row]),
                "Correct or remove the row.",
            )
            for row in np.flatnonzero(bad)[:BAD_LINE_EXAMPLES].tolist()
        ]
        bad_rows = int(np.count_nonzero(bad))
        return Parsed(edges, len(batch) - len(edges) - bad_rows, bad_rows, examples)

    def _ids(self, batch: Any, column: int) -> Any:
        """As integers, or else as text."""
        ids = _plain(batch.column(self.head.names[column]))
        if pa.types.is_integer(ids.type):
            return ids
        if pa.types.is_floating(ids.type):
            # As pandas would write them. Arrow would drop the `.0`.
            numbers = ids.to_numpy(zero_copy_only=False)
            return pa.array(numbers.astype(str), pa.large_string(), mask=np.isnan(numbers))
        return self._cast(ids, column, pa.large_string(), "ids")

    def _weights(self, batch: Any, column: int) -> NDArray[np.float32]:
        values = self._cast(batch.column(self.head.names[column]), column, pa.float64(), "weights")
        with np.errstate(over="ignore"):
            return values.to_numpy(zero_copy_only=False).astype(np.float32)

    def _cast(self, values: Any, column: int, kind: Any, role: str) -> Any:
        try:
            return values if values.type == kind else values.cast(kind, safe=role == "ids")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            cause = f"{self.head.label(column)} holds {excerpt(str(values.type))}, not {role}"
            raise UserError(self.file.path, cause, "Choose others with `columns`.") from None


def _plain(values: Any) -> Any:
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _shown(values: Any) -> list[str]:
    """A column's first values, roughly as a text file would have them."""
    if pa.types.is_temporal(values.type):
        return ["1970-01-01"] * len(values)
    return ["" if value is None else str(value) for value in values.to_pylist()]


def _flags(values: Any) -> Flags:
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def _equal(texts: Any, text: str) -> Flags:
    import pyarrow.compute as pc  # Slow to import, and not needed for whole integer columns.

    return _flags(pc.equal(texts, text))


def _offsets(texts: Any) -> NDArray[np.uint64]:
    return np.frombuffer(texts.buffers()[1], np.uint64, len(texts) + 1, 8 * texts.offset)


def _missing(ids: Any) -> Flags:
    missing = _flags(ids.is_null()) if ids.null_count else np.zeros(len(ids), bool)
    if pa.types.is_integer(ids.type):
        return missing
    return missing | (np.diff(_offsets(ids)) == 0) | _equal(ids, "\\N")


def _long(ids: Any) -> Flags:
    if pa.types.is_integer(ids.type):
        return np.zeros(len(ids), bool)
    return np.diff(_offsets(ids)) > LONGEST_ID


def _add_ids(edges: EdgeBatch, end: int, ids: Any) -> None:
    if not len(ids):
        return
    if pa.types.is_signed_integer(ids.type):
        edges.add_signed(end, ids.to_numpy().astype(np.int64, copy=False))
    elif pa.types.is_integer(ids.type):
        edges.add_unsigned(end, ids.to_numpy().astype(np.uint64, copy=False))
    else:
        edges.add_texts(end, np.frombuffer(ids.buffers()[2], np.uint8), _offsets(ids))
