"""A table as text."""

import codecs
import io
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from shardwalk._native import LONGEST_ID, BadLine, EdgeBatch, TextFormat, count_lines
from shardwalk.config.reading import SEPARATORS
from shardwalk.config.settings import Config
from shardwalk.data.bad_rows import Parsed
from shardwalk.data.columns import TIME_REMEDY, Columns, ColumnSpec, Head
from shardwalk.data.dialect import TextDialect, find_layout
from shardwalk.data.files import InputFile
from shardwalk.errors import UserError, excerpt

BLOCK_CHARACTERS = 1 << 19
MAX_LINE_CHARACTERS = 1 << 20
_ANY_WIDTH = 1 << 32
_MAX_QUOTED_LINES = 1000


@dataclass(frozen=True)
class _Block:
    """Whole rows of one file."""

    text: str
    first_line: int
    stored_bytes: int


class TextTable:
    """One reading of a file, which starts by finding its layout."""

    def __init__(
        self, file: InputFile, wanted: ColumnSpec, config: Config, lead: Head | None
    ) -> None:
        self.file, self._wanted, self._config = file, wanted, config
        self._blocks = self._read()
        self._first: list[_Block] = []
        self.layout = TextDialect("tab", Head((), [], 2), 0)
        self.head = self.layout.head
        self.doubts: list[str] = []
        self._find_layout(lead)

    def __str__(self) -> str:
        return str(self.layout)

    def close(self) -> None:
        self._blocks.close()

    def pieces(self, columns: Columns) -> Iterator[tuple[int, Callable[[], Parsed]]]:
        least = max(self.head.width, max(columns.used) + 1)
        most = self.head.width
        if self._wanted.is_nodes:
            least, most = max(columns.used) + 1, _ANY_WIDTH
        form = TextFormat(
            SEPARATORS[self.layout.separator],
            least,
            most,
            columns.source,
            columns.destination,
            columns.weight,
            columns.where,
            list(self.head.names),
            columns.time,
            columns.takes_rest,
        )
        for block in chain(self._first, self._blocks):
            yield block.stored_bytes, partial(self._parse, block, form, columns)
        self._look_for_total(block)

    def _find_layout(self, lead: Head | None) -> None:
        """Reads up to the first block that has rows of data."""
        for block in self._blocks:
            if "\0" in block.text:
                raise self._not_text()
            header = self._config.header
            if self._wanted.is_nodes or (header and lead):
                header = None  # Only the first part of an edge file is sure to have it.
            self._first = [block]
            self.layout = find_layout(
                block.text, self.file.path, self._wanted, self._config.separator, header, lead
            )
            self.head = self.layout.head
            if self.layout.is_guess and not self._wanted.is_nodes:
                self.doubts.append(
                    f"line {self.layout.header_line}, {excerpt(', '.join(self.head.names))}, is "
                    "taken as a header. Set `header: true` to agree, or false if it is data"
                )
            if lead and lead.names and not self.head.names and self.head.width <= lead.width:
                # A file that was cut into parts has its header in the first alone.
                self.head = replace(self.head, names=lead.names, width=lead.width)
            if self.head.rows:
                return
            if self.head.names:
                lead = self.head

    def _read(self) -> Generator[_Block, None, None]:
        encoding = self._config.encoding
        with self.file.open() as (stream, stored):
            is_utf8 = codecs.lookup(encoding).name == "utf-8"
            reader = io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding)
            line = position = 0
            try:
                while text := reader.read(BLOCK_CHARACTERS):
                    text = self._to_end_of_row(reader, text, line)
                    yield _Block(text, line, stored.tell() - position)
                    line, position = line + count_lines(text), stored.tell()
            except UnicodeError:
                raise self._not_text() from None

    def _to_end_of_row(self, reader: io.TextIOWrapper, text: str, line: int) -> str:
        pieces, quotes, added = [text], text.count('"') if '"' in text else 0, 0
        while rest := reader.readline(MAX_LINE_CHARACTERS):
            if len(rest) == MAX_LINE_CHARACTERS:
                cause = f"the line is longer than {MAX_LINE_CHARACTERS:,} characters"
                place = f"{self.file.path}, line {line + sum(map(count_lines, pieces)) + 1}"
                raise UserError(place, cause, "Check that this is the right file.")
            pieces.append(rest)
            quotes, added = quotes + rest.count('"'), added + len(rest)
            # After an odd number of quotes, the line end may lie inside a field.
            if quotes % 2 == 0 or len(pieces) > _MAX_QUOTED_LINES or added > MAX_LINE_CHARACTERS:
                break
        return "".join(pieces)

    def _not_text(self) -> UserError:
        remedy = (
            "Set the `encoding` key to the file's own, such as utf-16 or cp1252. A compressed "
            "file needs its suffix: .gz, .zst, .lz4, .bz2 or .xz. Save any other format as CSV "
            "or Parquet."
        )
        return UserError(self.file.path, f"this is not {self._config.encoding} text", remedy)

    def _look_for_total(self, block: _Block) -> None:
        last = block.text[-1000:].rstrip().rpartition("\n")[2]
        if re.match(r'"?(grand )?(totals?|sum)"?[\t,; ]|\(\d+ rows\)', last, re.IGNORECASE):
            remedy = "It is read as data, so remove it if it is one"
            self.doubts.append(f"{excerpt(last)} looks like a total. {remedy}")

    def _parse(self, block: _Block, form: TextFormat, columns: Columns) -> Parsed:
        edges = EdgeBatch()
        left_out = edges.parse(block.text, self.layout.skip * (block is self._first[0]), form)
        examples = [self._explain(block, bad, columns) for bad in left_out.examples]
        return Parsed(edges, left_out.unwanted, left_out.bad, examples)

    def _explain(self, block: _Block, bad: BadLine, columns: Columns) -> UserError:
        line = excerpt(block.text.split("\n", bad.line + 1)[bad.line])
        cause, remedy = {
            BadLine.Cause.FIELD_COUNT: (
                f"expected {self._expected(columns)}, but found {line}",
                "Correct the line, or start it with `# ` if it is a title or a remark.",
            ),
            BadLine.Cause.BAD_QUOTE: (
                f"a quote does not close its field in {line}",
                "Put the whole field in quotes, and double each quote inside it.",
            ),
            BadLine.Cause.MISSING_VALUE: (
                f"an id is missing in {line}",
                "Remove the line, or start it with `# ` if it is a title or a remark.",
            ),
            BadLine.Cause.LONG_ID: (
                f"an id is longer than {LONGEST_ID:,} bytes in {line}",
                "Check that these are the right columns.",
            ),
            BadLine.Cause.BAD_WEIGHT: (
                f"the weight in {line} is not a finite number of 0 or more",
                "Write it like 1234.5, with no thousands mark, or leave the weights out with "
                f"`{self._wanted.key}: [{columns.source + 1}, {columns.destination + 1}]`.",
            ),
            BadLine.Cause.BAD_TIME: (f"the time in {line} cannot be read", TIME_REMEDY),
        }[bad.cause]
        return UserError(f"{self.file.path}, line {block.first_line + bad.line + 1}", cause, remedy)

    def _expected(self, columns: Columns) -> str:
        fields = f"{self.head.width} fields"
        if self._wanted.is_nodes:
            fields = "a type and an id"
        elif self.head.width == len(columns.used) and not columns.where:
            fields = "two ids" if columns.weight is None else "two ids and a weight"
        separator = self.layout.separator
        return f"{fields} separated by " + (
            "Hive's \\x01" if separator == "hive" else f"{separator}s"
        )
