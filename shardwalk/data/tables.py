"""Reads all the parts of one input, of any format, as batches of edges."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from logging import INFO, WARNING

import numpy as np

from shardwalk._native import EdgeBatch, cells_as_vectors, parse_time
from shardwalk.config.reading import ReadOptions
from shardwalk.config.where import Condition
from shardwalk.data.archives import list_parts
from shardwalk.data.bad_rows import BadRowCounter, Parsed, Piece, SharedRowCounter, Totals
from shardwalk.data.batches import Cells, EdgeSource
from shardwalk.data.column_names import folded, stem
from shardwalk.data.columns import Columns, ColumnSpec, choose_columns
from shardwalk.data.file_formats import Table, open_table
from shardwalk.data.files import PARALLEL_REQUESTS, InputFile
from shardwalk.data.float_ids import with_integer_ids
from shardwalk.data.head import Head
from shardwalk.data.shares import ALONE, Cut, Readers, share_of
from shardwalk.data.times import day_order
from shardwalk.errors import UserError, excerpt
from shardwalk.events import log
from shardwalk.ids import Ids
from shardwalk.redaction import without_secrets
from shardwalk.units import plural


@dataclass(frozen=True)
class _Lead:
    """The part that the input's other parts must agree with."""

    file: InputFile
    head: Head
    warnings: list[str]


class TableEdges:
    """The EdgeSource of a file, a folder, a glob or an archive."""

    def __init__(
        self, path: str, spec: ColumnSpec, options: ReadOptions, said: set[str] | None = None
    ) -> None:
        """Relations that read one table share `said`, the lines that have been logged about it."""
        self._spec, self._options, self._name = spec, options, without_secrets(path)
        if spec.where:
            self._name += f" where {excerpt(' and '.join(map(str, spec.where)))}"
        self._files = [
            file
            for file in list_parts(path, spec.format)
            if all(_may_hold(condition, file) for condition in spec.where)
        ]
        self._said = set[str]() if said is None else said
        self.size = sum(file.size for file in self._files)
        self.left_out = 0

    def __str__(self) -> str:
        return self._name

    @property
    def weighted(self) -> bool:
        return self._lead is not None and self.columns.weight is not None

    @property
    def timed(self) -> bool:
        return self._spec.time.is_used and self._lead is not None and self.columns.time is not None

    @property
    def head(self) -> Head | None:
        """None for an input with no rows."""
        return self._lead.head if self._lead else None

    @cached_property
    def columns(self) -> Columns:
        """The columns that are read from `head`, which must not be None."""
        assert self._lead is not None
        head = self._lead.head
        columns = choose_columns(head, self._spec, self._lead.file.path)
        if (time := columns.time) is None:
            return columns
        if time >= head.width and not self._spec.time.column:
            # One day's folder says nothing about the order of its rows.
            days = {file.partitions.get(head.all_names[time]) for file in self._files}
            if len(days) < 2:
                return replace(columns, time=None)
        order = day_order(head.values(time), self._column_as_lines(head, time))
        return replace(columns, day_order=order)

    def batches(self, readers: Readers = ALONE) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
        """With other readers, it yields this one's share. Counts and errors are those of all."""
        if (lead := self._lead) is None:
            return
        counter = BadRowCounter(self._options.max_bad_lines, self._report)
        if readers.size > 1:
            counter = SharedRowCounter(self._options.max_bad_lines, self._report, readers)
        for warning in lead.warnings:
            self._say(WARNING, lead.file.path, f"{warning}.")
        with counter:
            for table, cut in self._share(lead.head, readers):
                counter.cuts += [cut] if cut else []
                for size, parse in self._read(lead, table, cut) if table.head.rows else ():
                    yield size, counter.counted(parse)

    def _read(self, lead: _Lead, table: Table, cut: Cut | None) -> Iterator[Piece]:
        place, columns = table.file.path, self._columns_like(lead, table)
        chosen = f"; {columns.describe(table.head)}" * (self._spec.kind == "edges")
        self._say(INFO, place, f"{table}{chosen}.")
        for warning in columns.warnings:
            self._say(WARNING, place, f"{warning}.")
        first = None
        if cut:
            _, first = next(self._pieces(table, columns))
            table.narrow(cut)
        id_ends = (0, 1) if self._spec.kind == "edges" else (0,)
        yield from with_integer_ids(self._pieces(table, columns), id_ends, place, first)
        for warning in table.warnings:
            self._say(WARNING, place, f"{warning}.")

    def cells(self, columns: Sequence[int]) -> list[Cells]:
        """Reads whole columns of `head` into memory. A part may lack any but the first, the ids."""
        assert self._lead is not None
        lead = self._lead.head
        pieces: list[list[Cells]] = [[] for _ in columns]
        with BadRowCounter(self._options.max_bad_lines, self._report) as counter:
            for table in self._tables(lead, self._files):
                head = table.head
                if not head.rows:
                    continue
                places = [_same_column(head, lead, at) for at in columns]
                if places[0] is None or places[0] >= head.width:
                    cause = f"it does not hold the ids in {lead.label(columns[0])}"
                    raise UserError(table.file.path, cause, "Give all the parts the same columns.")
                own = [at for at in places if at is not None and at < head.width]
                for block, bad in table.cells(own):
                    if bad:
                        counter.counted(partial(lambda parsed: parsed, bad))()
                    read = dict(zip(own, block, strict=True))
                    for found, at in zip(pieces, places, strict=True):
                        shared = "" if at is None or at in read else "".join(head.values(at))
                        found.append(read[at] if at in read else Ids.of([shared] * len(block[0])))
        return [
            _joined(found, f"{self}, {lead.label(at)}")
            for found, at in zip(pieces, columns, strict=True)
        ]

    @cached_property
    def _lead(self) -> _Lead | None:
        """The first part with several rows. One row alone says too little, and may be a header."""
        found: Table | None = None
        names: Head | None = None
        for file in self._files:
            with open_table(file.skimmed, self._spec, self._options, names) as table:
                if table.head.names and not table.head.rows:
                    names = table.head
                if table.head.rows and (not found or len(table.head.rows) > 1):
                    found = table
                if len(table.head.rows) > 1 or (table.head.rows and table.head.names):
                    break
        return _Lead(found.file, found.head, found.warnings) if found else None

    def _pieces(self, table: Table, columns: Columns) -> Iterator[Piece]:
        """Reads a part. What its folders say holds for all its rows, so no row is asked for it."""
        head, time = table.head, columns.time
        where = tuple(
            (at, condition)
            for at, condition in columns.where
            if at < head.width or not any(map(condition.comparison.holds, head.values(at)))
        )
        shared: float | None = None
        if time is None and self.columns.time is not None:
            shared = np.nan
        elif time is not None and time >= head.width:
            shared = parse_time("".join(head.values(time)), columns.day_order)
        if shared is None:
            return table.pieces(replace(columns, where=where))

        def at_one_time(parse: Callable[[], Parsed]) -> Parsed:
            parsed = parse()
            parsed.edges.add_times(np.full(len(parsed.edges), shared))
            return parsed

        pieces = table.pieces(replace(columns, where=where, time=None))
        return ((size, partial(at_one_time, parse)) for size, parse in pieces)

    def _column_as_lines(self, lead: Head, column: int) -> Iterator[bytes]:
        """One column's values from all the parts that have it, in blocks of lines."""
        for table in self._tables(lead, self._files):
            if table.head.rows and (at := _same_column(table.head, lead, column)) is not None:
                for _, parse in table.pieces(Columns(at, at)):
                    yield Ids(*parse().edges.ids(0)).lines()

    def _share(self, lead: Head, readers: Readers) -> Iterator[tuple[Table, Cut | None]]:
        """Opens this reader's parts in turn. Only the first and the last may be cut."""
        whole: list[InputFile] = []
        for part in share_of(self._files, readers):
            if isinstance(part, InputFile):
                whole.append(part)
                continue
            yield from zip(self._tables(lead, whole), repeat(None))
            with open_table(part.file.skimmed, self._spec, self._options, lead) as table:
                whole = [part.file] if part.has_middle and not table.can_cut else []
                if table.can_cut:
                    yield table, part
        yield from zip(self._tables(lead, whole), repeat(None))

    def _tables(self, lead: Head, files: list[InputFile]) -> Iterator[Table]:
        """Opens each part in turn. In an object store, the next few are fetched meanwhile."""

        def opened(file: InputFile) -> tuple[Table, contextlib.ExitStack]:
            stack = contextlib.ExitStack()
            return stack.enter_context(open_table(file, self._spec, self._options, lead)), stack

        ahead: deque[Future[tuple[Table, contextlib.ExitStack]]] = deque()
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            for number, file in enumerate(files):
                # The window grows from nothing, because some callers want only the first rows.
                end = number + min(2 * number, PARALLEL_REQUESTS) if file.fetch else 0
                ahead.extend(pool.submit(opened, one) for one in files[number + len(ahead) : end])
                table, stack = ahead.popleft().result() if ahead else opened(file)
                with stack:
                    yield table

    def _columns_like(self, lead: _Lead, table: Table) -> Columns:
        """Finds the lead's columns in a part by that part's own header."""
        head, first, place = table.head, self.columns, table.file.path
        names, lead_names = head.all_names, lead.head.all_names
        if (names, head.width) == (lead_names, lead.head.width):
            return first
        if head.has_names and sorted(names) == sorted(lead_names) == sorted(set(names)):
            return first.moved(lambda at: names.index(lead_names[at]))
        columns = replace(choose_columns(head, self._spec, place), day_order=first.day_order)
        if first.time is None:
            columns = replace(columns, time=None)
        remedy = (
            "Give all the parts the same columns, or name the right ones in the path, as in "
            f"{os.path.dirname(place)}/{os.path.basename(lead.file.path)}."
        )
        if (columns.weight is None) != (first.weight is None):
            has = "no weights" if columns.weight is None else "weights"
            raise UserError(place, f"it has {has}, unlike {lead.file.path}", remedy)
        ends = [(columns.source, first.source), (columns.destination, first.destination)]
        is_by_position = self._spec.columns and not self._spec.names
        is_unnamed = columns.by_elimination or first.by_elimination or is_by_position
        for at, lead_at in ends if head.has_names and lead.head.has_names and is_unnamed else []:
            if stem(names[at]) != stem(lead_names[lead_at]):
                cause = f"it has {head.label(at)} where {lead.file.path} has "
                raise UserError(place, cause + lead.head.label(lead_at), remedy)
        return columns

    def _report(self, totals: Totals) -> None:
        self.left_out = totals.empty_id + totals.negative_weight
        rows = plural(totals.taken + totals.filtered + self.left_out + totals.bad, "row")
        # Relations that take other rows of one file may have the same counts by chance.
        say = partial(self._say, place=self._name, is_own=bool(self._spec.where))
        if totals.filtered:
            kind = f", for the type {self._spec.types[0]}" * self._spec.is_nodes
            say(INFO, text=f"took {totals.taken:,} of {rows}{kind}.")
        if self.left_out:
            empty = "id" if self._spec.kind != "values" else f"id or {self._spec.types[1]}"
            counts = {
                f"an empty {empty}": totals.empty_id,
                "a negative weight": totals.negative_weight,
            }
            causes = " and ".join(f"{n:,} with {cause}" for cause, n in counts.items() if n)
            say(INFO, text=f"left out {self.left_out:,} of {rows}: {causes}.")
        if totals.bad:
            shown = "".join(f"\n  {bad.place}: {bad.cause}" for _, bad in totals.examples)
            say(WARNING, text=f"skipped {plural(totals.bad, 'bad line')}:{shown}")

    def _say(self, level: int, place: str, text: str, is_own: bool = False) -> None:
        """Logs a text once, however many parts it holds for and however often they are read."""
        if (key := f"{place}: {text}" if is_own else text) not in self._said:
            self._said.add(key)
            log.log(level, "%s: %s", place, text)


def _may_hold(condition: Condition, file: InputFile) -> bool:
    """False if a `key=value` folder rules out all the file's rows, so that it is never opened."""
    values = [v for name, v in file.partitions.items() if folded(name) == folded(condition.column)]
    return not values or condition.comparison.holds(values[-1]) is not False


def _same_column(head: Head, lead: Head, column: int) -> int | None:
    """Finds one of the lead's columns in a part, by its name or else by its position."""
    name, names = lead.all_names[column], head.all_names
    if names != lead.all_names and name and head.has_names:
        return names.index(name) if name in names else None
    return column if column < len(names) else None


def _joined(pieces: list[Cells], place: str) -> Cells:
    widths = {piece.shape[1] for piece in pieces if not isinstance(piece, Ids)}
    if not widths:
        return Ids.join([piece for piece in pieces if isinstance(piece, Ids)])
    if len(widths) > 1:
        cause = (
            f"its vectors have {min(widths):,} numbers in some rows and {max(widths):,} in others"
        )
        raise UserError(place, cause, "Make them all with the same model.")
    (width,) = widths
    return np.concatenate(
        [
            cells_as_vectors(one.text, one.offsets, width).reshape(-1, width)
            if isinstance(one, Ids)
            else one
            for one in pieces
        ]
    )


def shared_batches(
    source: EdgeSource, readers: Readers
) -> Iterator[tuple[int, Callable[[], EdgeBatch]]]:
    """This reader's share of a source. Only files are ever shared."""
    if readers.size == 1:
        return source.batches()
    assert isinstance(source, TableEdges)
    return source.batches(readers)
