"""Turns Arrow's record batches, from Parquet or from a data frame, into edges."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwalk._native import BAD_LINE_EXAMPLES, LONGEST_ID, EdgeBatch, parse_time
from shardwalk.data.bad_rows import Parsed
from shardwalk.data.columns import TIME_REMEDY, Columns, Head
from shardwalk.errors import UserError, excerpt

BATCH_ROWS = 1 << 16
SAMPLE_ROWS = 100
_BAD_TIME = "the time cannot be read"

Flags = NDArray[np.bool_]


def head_of(names: list[str], first_rows: Any) -> Head:
    shown = [_shown(column) for column in first_rows.columns] if first_rows else []
    return Head(names, list(zip(*shown, strict=True)), len(names))


@dataclass(frozen=True)
class ArrowRows:
    place: str
    head: Head

    def names(self, columns: Columns) -> list[str]:
        """Of the columns that parse() needs."""
        if max(columns.used) >= self.head.width:
            raise UserError(self.place, "there is no second column", "Add the ids.")
        used = range(self.head.width) if columns.takes_rest else columns.used
        return sorted({self.head.names[column] for column in used})

    def parse(self, batch: Any, first_row: int, columns: Columns) -> Parsed:
        ends = [self._ids(batch, column) for column in (columns.source, columns.destination)]
        faults: dict[str, Flags] = {
            "an id is missing": _missing(ends[0]) | _missing(ends[1]),
            f"an id is longer than {LONGEST_ID:,} bytes": _long(ends[0]) | _long(ends[1]),
        }
        weights: NDArray[Any] = np.empty(0, np.float32)
        if columns.weight is not None:
            weights = self._weights(batch, columns.weight)
            cause = "the weight is not a finite number of 0 or more"
            faults[cause] = ~(np.isfinite(weights) & (weights >= 0))
        times: NDArray[np.float64] = np.empty(0)
        if columns.time is not None:
            times = self._times(batch, columns.time)
            faults[_BAD_TIME] = ~np.isfinite(times)
        if columns.takes_rest:
            ends[1] = self._rest(batch, columns)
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
            weights, times = (one[keep] if len(one) else one for one in (weights, times))

        edges = EdgeBatch()
        for end, ids in enumerate(ends):
            _add_ids(edges, end, ids)
        edges.add_weights(weights)
        edges.add_times(times)
        examples = [
            UserError(
                f"{self.place}, row {first_row + row + 1}",
                cause,
                TIME_REMEDY if cause == _BAD_TIME else "Correct or remove the row.",
            )
            for row in np.flatnonzero(bad)[:BAD_LINE_EXAMPLES].tolist()
            for cause in [next(cause for cause, rows in faults.items() if rows[row])]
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
            raise UserError(self.place, cause, "Choose others with `columns`.") from None

    def _times(self, batch: Any, column: int) -> NDArray[np.float64]:
        """NaN for one that cannot be read."""
        values = _plain(batch.column(self.head.names[column]))
        if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
            since = values.to_numpy(zero_copy_only=False) - np.datetime64(0, "s")
            return since / np.timedelta64(1, "s")
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            coded = values.fill_null("").dictionary_encode()
            distinct = np.array(list(map(parse_time, coded.dictionary.to_pylist())), np.float64)
            return distinct[coded.indices.to_numpy()]
        return self._cast(values, column, pa.float64(), "times").to_numpy(zero_copy_only=False)

    def _rest(self, batch: Any, columns: Columns) -> Any:
        import pyarrow.compute as pc

        def text(column: int) -> Any:
            values = _plain(batch.column(self.head.names[column]))
            if pa.types.is_nested(values.type):
                values = pc.binary_join(
                    self._cast(values, column, pa.list_(pa.string()), "features"), ","
                )
            return self._cast(values, column, pa.string(), "features").fill_null("")

        others = [text(column) for column in range(self.head.width) if column not in columns.used]
        return pc.binary_join_element_wise(pa.repeat("", len(batch)), *others, "\t").cast(
            pa.large_string()
        )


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
