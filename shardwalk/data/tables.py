"""Reads one input's files, of any format, as batches of edges."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from logging import INFO, WARNING
from typing import Protocol

from shardwalk._native import EdgeBatch, NodeBatch
from shardwalk.config.settings import Config
from shardwalk.data.bad_rows import BadRowCounter, Parsed, Totals
from shardwalk.data.columns import Columns, ColumnSpec, Head, choose_columns, folded
from shardwalk.data.files import InputFile, list_files
from shardwalk.data.text import TextTable
from shardwalk.errors import UserError, excerpt
from shardwalk.events import log
from shardwalk.paths import missing_extra
from shardwalk.units import plural


class Table(Protocol):
    """One reading of one file. Its str() says how the file is spelt."""

    file: InputFile
    head: Head
    doubts: list[str]
    """What may have been misread. Reading the pieces can add to it."""

    def pieces(self, columns: Columns) -> Iterator[tuple[int, Callable[[], Parsed]]]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Lead:
    """The part that decides what the others are taken to hold."""

    file: InputFile
    head: Head
    columns: Columns
    doubts: Sequence[str]


class TableEdges:
    def __init__(self, path: str, wanted: ColumnSpec, config: Config) -> None:
        self._config, self._name = config, path
        self._files = [file for file in list_files(path) if file.size]
        if wanted.where:
            column, value = wanted.where
            self._name = f"{path} where {column} is {excerpt(value)}"
            if self._files and all(folded(column) in file.partitions for file in self._files):
                self._files = [f for f in self._files if f.partitions[folded(column)] == value]
                wanted = replace(wanted, where=None)
        self._wanted = wanted
        self._said: set[str] = set()
        self.size = sum(file.size for file in self._files)

    def __str__(self) -> str:
        return self._name

    @property
    def weighted(self) -> bool:
        return self._lead is not None and self._lead.columns.weight is not None

    @property
    def head(self) -> Head | None:
        """None for an input with no rows."""
        return self._lead.head if self._lead else None

    def batches(self) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        if (lead := self._lead) is None:
            return
        tally = BadRowCounter(self._config.max_bad_lines, self._report)
        for doubt in lead.doubts:
            self._say(WARNING, lead.file.path, f"{doubt}.")
        for file in self._files:
            with self._open(file, lead.head) as table:
                if table.head.rows:
                    columns = self._columns_like(lead, table)
                    self._announce(table, columns)
                    for size, parse in table.pieces(columns):
                        yield size, tally.counted(parse)
                    for doubt in table.doubts:
                        self._say(WARNING, file.path, f"{doubt}.")
        tally.close()

    @cached_property
    def _lead(self) -> _Lead | None:
        """The first part with several rows. One row alone says too little, and may be a header."""
        found: Table | None = None
        names: Head | None = None
        for file in self._files:
            with self._open(file, names) as table:
                if table.head.names and not table.head.rows:
                    names = table.head
                if table.head.rows and (not found or len(table.head.rows) > 1):
                    found = table
                if len(table.head.rows) > 1 or (table.head.rows and table.head.names):
                    break
        if found is None:
            return None
        columns = choose_columns(found.head, self._wanted, found.file.path)
        return _Lead(found.file, found.head, columns, found.doubts)

    def _open(self, file: InputFile, lead: Head | None) -> contextlib.closing[Table]:
        # Hive's parts have no suffix.
        if file.suffix != ".parquet" and file.read(0, 5) != b"PAR1\x15":
            return contextlib.closing(TextTable(file, self._wanted, self._config, lead))
        try:
            from shardwalk.data.parquet import ParquetTable
        except ImportError:
            raise missing_extra(file.path, "parquet", "pyarrow") from None
        return contextlib.closing(ParquetTable(file))

    def _columns_like(self, lead: _Lead, table: Table) -> Columns:
        head = table.head
        if (list(head.names), head.width) == (list(lead.head.names), lead.head.width):
            return lead.columns
        columns = choose_columns(head, self._wanted, table.file.path)
        if (columns.weight is None) != (lead.columns.weight is None):
            has = "no weights" if columns.weight is None else "weights"
            remedy = f"Give all parts the same columns, or choose two with `{self._wanted.key}`."
            raise UserError(table.file.path, f"it has {has}, unlike {lead.file.path}", remedy)
        return columns

    def _announce(self, table: Table, columns: Columns) -> None:
        chosen = "" if self._wanted.is_nodes else f"; {columns.describe(table.head)}"
        self._say(INFO, table.file.path, f"{table}{chosen}.")
        for doubt in columns.doubts:
            self._say(WARNING, table.file.path, f"{doubt}.")

    def _report(self, totals: Totals) -> None:
        if totals.unwanted:
            rows = plural(totals.taken + totals.unwanted, "row")
            kind = f", for the type {self._wanted.types[0]}" * self._wanted.is_nodes
            self._say(INFO, self._name, f"took {totals.taken:,} of {rows}{kind}.")
        if totals.bad:
            shown = "".join(f"\n  {bad.place}: {bad.cause}" for _, bad in totals.examples)
            self._say(WARNING, self._name, f"skipped {plural(totals.bad, 'bad line')}:{shown}")

    def _say(self, level: int, place: str, text: str) -> None:
        """Once, however many parts it holds for and however often they are read."""
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s: %s", place, text)


class TableNodes:
    """The nodes of one type in a file that may hold several."""

    def __init__(self, path: str, node_type: str, config: Config) -> None:
        self._type = node_type
        wanted = ColumnSpec("ntype2files", (node_type, node_type), is_nodes=True)
        self._rows = TableEdges(path, wanted, config)
        self.size = self._rows.size

    def __str__(self) -> str:
        return str(self._rows)

    def batches(self) -> Iterator[tuple[int, Callable[[], NodeBatch]]]:
        for size, make in self._rows.batches():
            yield size, partial(self._nodes, make)

    def _nodes(self, make: Callable[[], EdgeBatch]) -> NodeBatch:
        return NodeBatch(self._type, make())
