"""Reads files in which each line is a record of named values: JSON Lines, and networkx's lists."""

import abc
import ast
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from shardwalk._native import EdgeBatch, TextFormat
from shardwalk.data.bad_rows import CellBlock, Parsed, Piece
from shardwalk.data.batches import LIST_MARK
from shardwalk.data.blocks import Block, Blocks, BlockTable
from shardwalk.data.columns import Columns
from shardwalk.data.files import InputFile
from shardwalk.data.head import SAMPLE_ROWS, Head
from shardwalk.data.text import explained, text_format
from shardwalk.errors import UserError, excerpt
from shardwalk.ids import Ids

_MAX_COLUMNS = 1000
_DAMAGE = (ValueError, SyntaxError, TypeError, RecursionError)


class _RecordTable(BlockTable, abc.ABC):
    """The columns are the keys in the file's first block. An absent key is an empty value."""

    expected: str

    def __init__(self, file: InputFile, blocks: Blocks) -> None:
        super().__init__(file, blocks)
        blocks.put_back(first := next(blocks))
        records = []
        for line in first.text.split("\n"):
            try:
                records.append(self.decode(line))
            except _DAMAGE:
                continue
        if not any(records) and first.text.strip():
            cause = f"expected {self.expected}, but found {excerpt(first.text.strip())}"
            raise UserError(file.path, cause, "Check the file, and the `format` key.")
        names = list(dict.fromkeys(chain.from_iterable(records)))[:_MAX_COLUMNS]
        rows = [
            ["" if (value := record.get(name)) is None else str(value) for name in names]
            for record in [record for record in records if record][:SAMPLE_ROWS]
        ]
        self.head = Head(names, rows, len(names), partition=file.partitions)

    @abc.abstractmethod
    def decode(self, line: str) -> Mapping[str, Any]:
        """Returns no values for an empty line or a comment, and raises for a damaged line."""

    def pieces(self, columns: Columns) -> Iterator[Piece]:
        own = range(self.head.width)
        fields = [at for at in own if columns.takes_rest or at in columns.used]
        form = text_format(self.head, columns, fields)
        names = [self.head.names[at] for at in fields]
        for block in self._blocks:
            yield block.stored_bytes, functools.partial(self._parse, block, names, form)

    def cells(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        names = [self.head.names[at] for at in columns]
        for block in self._blocks:
            rows, bad = [], []
            for number, line in enumerate(block.text.split("\n"), block.first_line + 1):
                try:
                    if record := self.decode(line):
                        rows.append([_cell(record.get(name)) for name in names])
                except _DAMAGE:
                    cause = f"expected {self.expected}, but found {excerpt(line)}"
                    bad.append(UserError(f"{self.file.path}, line {number}", cause, "Correct it."))
            cells = [Ids.of(row[at] for row in rows) for at in range(len(names))]
            yield [*cells], Parsed(EdgeBatch(), 0, 0, 0, len(bad), bad)

    def _parse(self, block: Block, names: list[str], form: TextFormat) -> Parsed:
        rows = []
        for line in block.text.split("\n"):
            try:
                record = self.decode(line)
                rows.append([_text(record.get(name)) for name in names] if record else [])
            except _DAMAGE:
                rows.append([""] * (len(names) + 1))  # The parser reports a field too many.
        edges = EdgeBatch()
        expected = (f"{self.expected}, with one value in each column", "Correct the line.")
        return explained(self.file, block, edges, edges.parse_rows(rows, form), expected)


def _text(value: Any) -> str:
    if type(value) is str:
        # An escape can spell half a character, which has no UTF-8 form.
        return value if value.isascii() else value.encode().decode()
    if isinstance(value, list | dict):
        raise TypeError("not a single value")
    return "" if value is None else str(value).lower()


def _cell(value: Any) -> str:
    """Flattens nested values into one list."""
    if not isinstance(value, list | dict):
        return _text(value)
    items = value.values() if isinstance(value, dict) else value
    return "".join(text.rstrip(LIST_MARK) + LIST_MARK for text in map(_cell, items) if text)


class JsonLinesTable(_RecordTable):
    """Each line is a JSON object."""

    expected = "a JSON object"
    # Numbers stay as they are written, so that a long id keeps its digits. NaN is pandas' null.
    _decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
    )

    def __str__(self) -> str:
        return "JSON Lines"

    def decode(self, line: str) -> Mapping[str, Any]:
        if not (line := line.strip("\ufeff \t")):
            return {}
        if not isinstance(record := self._decoder.decode(line), dict):
            raise TypeError("not an object")
        return record


class NetworkxTable(_RecordTable):
    """Each line is two ids and a Python dict of the edge's attributes."""

    expected = "two ids and a dict, as networkx.write_edgelist writes them"
    _line = re.compile(r"([^\s,]+)[ ,\t]([^\s,]+)(?:[ ,\t](\{.*\}))?\s*")

    def __str__(self) -> str:
        return "a networkx edge list"

    def decode(self, line: str) -> Mapping[str, Any]:
        if not (match := self._line.fullmatch(line)) or (line[0] == "#" and not match[3]):
            if line.startswith("#") or not line.strip():
                return {}
            raise ValueError("not an edge")
        ends = {"source": match[1], "target": match[2]}
        # As in networkx, an edge with no weight has weight 1.
        return ends | {"weight": 1} | _attributes(match[3] or "{}") | ends


@functools.lru_cache(1024)
def _attributes(text: str) -> dict[str, Any]:
    # NumPy 2 spells its numbers as calls, such as np.float64(0.5).
    values = ast.literal_eval(re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text))
    return {str(key): value for key, value in dict(values).items()}
