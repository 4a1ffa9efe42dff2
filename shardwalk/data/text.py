"""Reads a table of delimited text, such as CSV or TSV, with the native parser."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from shardwalk._native import BadLine, EdgeBatch, RowCounts, TextFormat, parse_cells
from shardwalk.config.reading import SEPARATORS, ReadOptions
from shardwalk.data.bad_rows import BAD_VALUES, CellBlock, Parsed, Piece
from shardwalk.data.blocks import Block, Blocks, BlockTable
from shardwalk.data.columns import Columns, ColumnSpec
from shardwalk.data.dialect import TextDialect, find_dialect
from shardwalk.data.files import InputFile
from shardwalk.data.head import Head
from shardwalk.errors import UserError, excerpt
from shardwalk.ids import Ids

_ANY_WIDTH = 1 << 32
_TOTAL = re.compile(r'"?(grand )?(totals?|sum):?"?([\t,;|]| +[-\d])|\(\d+ rows?\)$', re.IGNORECASE)
_BAD_QUOTE = (
    "a quote does not close its field",
    "Put the whole field in quotes, and double each quote inside it.",
)


def text_format(head: Head, columns: Columns, fields: Sequence[int]) -> TextFormat:
    """Tells the native parser which columns to take from rows that hold the columns `fields`."""
    columns = columns.moved(
        lambda at: fields.index(at) if at < head.width else len(fields) + at - head.width
    )
    form = TextFormat()
    form.separator = SEPARATORS[head.separator or "tab"][0]
    form.min_fields = form.max_fields = len(fields)
    form.partition = list(head.partition.values())
    form.source, form.destination = columns.source, columns.destination
    form.weight, form.time, form.takes_rest = columns.weight, columns.time, columns.takes_rest
    form.day_order = columns.day_order
    form.allows_no_time = not columns.time_spec.is_required
    form.allows_bad_time = not columns.time_spec.column
    form.where = [(at, condition.comparison) for at, condition in columns.where]
    return form


def parse_block(
    file: InputFile, block: Block, form: TextFormat, expected: tuple[str, str]
) -> Parsed:
    edges = EdgeBatch()
    return explained(file, block, edges, edges.parse(block.text, 0, form), expected)


def explained(
    file: InputFile, block: Block, edges: EdgeBatch, counts: RowCounts, expected: tuple[str, str]
) -> Parsed:
    """Words the parser's complaints. `expected` is a good line's form, and a remedy for others."""
    examples = []
    for bad in counts.examples:
        line = excerpt(block.line(bad.line))
        cause, remedy = BAD_VALUES.get(bad.cause, _BAD_QUOTE)
        cause = f"{cause} in {line}"
        if bad.cause == BadLine.Cause.FIELD_COUNT:
            cause, remedy = f"expected {expected[0]}, but found {line}", expected[1]
        place = f"{file.path}, line {block.first_line + bad.line + 1}"
        examples.append(UserError(place, cause, remedy))
    return Parsed(
        edges, counts.filtered, counts.empty_id, counts.negative_weight, counts.bad, examples
    )


class TextTable(BlockTable):
    """One reading of a text file, which starts by finding its separator and its header."""

    def __init__(
        self,
        file: InputFile,
        blocks: Blocks,
        spec: ColumnSpec,
        options: ReadOptions,
        lead: Head | None,
    ) -> None:
        super().__init__(file, blocks)
        self._spec = spec
        self._dialect = TextDialect(Head((), [], 2), 0)
        self.head = self._dialect.head
        separator = "comma" if file.is_sheet else options.separator
        for block in blocks.with_even_quotes():
            header = options.header
            if spec.kind not in ("edges", "values") or (header and lead):
                header = None  # Only the first part of an edge file is sure to have it.
            self._dialect = dialect = find_dialect(block.text, file, spec, separator, header, lead)
            self.head = dialect.head
            if dialect.is_guess and spec.kind == "edges":
                self.warnings.append(
                    f"line {dialect.header_line}, {excerpt(', '.join(self.head.names))}, is "
                    "taken as a header. Set `header: true` to agree, or false if it is data"
                )
            if lead and lead.names and not self.head.names and self.head.width <= lead.width:
                # A file that was cut into parts has its header in the first alone.
                self.head = replace(self.head, names=lead.names, width=lead.width)
            if self.head.rows:
                blocks.put_back(block.without_lines(dialect.skip), self.head.separator)
                return
            if self.head.names:
                lead = self.head

    def __str__(self) -> str:
        return "a workbook's sheet" if self.file.is_sheet else str(self._dialect)

    def pieces(self, columns: Columns) -> Iterator[Piece]:
        width = self.head.width
        if self._spec.is_nodes:  # A node's line may have any number of further fields.
            width = 1 + max((at for at in columns.used if at < width), default=0)
        form = text_format(self.head, columns, range(width))
        form.header = list(self.head.names)
        if self._spec.is_nodes:
            form.max_fields = _ANY_WIDTH
        expected = self._expected(columns)
        for block in self._blocks:
            rows = self._without_total(block) if block.is_last else block
            yield block.stored_bytes, partial(parse_block, self.file, rows, form, expected)

    def cells(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        form = text_format(self.head, Columns(0, 0), range(self.head.width))
        form.header = list(self.head.names)
        expected = self._expected(Columns(0, 0))
        for block in self._blocks:
            cells, counts = parse_cells(block.text, form)
            bad = explained(self.file, block, EdgeBatch(), counts, expected)
            yield [Ids(*cells[at]) for at in columns], bad

    def _without_total(self, block: Block) -> Block:
        """Takes off the total, or the count of rows, that an export may end with."""
        above, _, last = block.text.rstrip().rpartition("\n")
        if not _TOTAL.match(last):
            return block
        # Among ids that are words, `total` may be one.
        if last[0] != "(" and any(value.isalpha() for value in self.head.values(0)[:-1]):
            self.warnings.append(f"{excerpt(last)} is read as data. If it is a total, remove it")
            return block
        self.warnings.append(f"the last line, {excerpt(last)}, is a total and is passed over")
        return replace(block, text=above)

    def _expected(self, columns: Columns) -> tuple[str, str]:
        head, spec = self.head, self._spec
        fields = f"{head.width} fields"
        if spec.is_nodes:
            fields = "a type and an id"
        elif spec.kind == "edges" and head.width == len(columns.used) and not columns.where:
            fields = "two ids" if columns.weight is None else "two ids and a weight"
        marks = {"hive": "Hive's \\x01", "double_colon": "`::`"}
        remedy = "Correct the line, or start it with `# ` if it is a title or a remark."
        if spec.kind == "edges" and not head.names:
            remedy += f" For lists of neighbours, set `{spec.line('format', 'adjacency')}`."
        separator = marks.get(str(head.separator), f"{head.separator}s")
        return f"{fields} separated by {separator}", remedy
