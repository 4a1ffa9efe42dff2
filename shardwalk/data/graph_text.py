"""Reads adjacency lists and Matrix Market files, whose rows the native parser can stream."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from shardwalk._native import count_lines, first_rows
from shardwalk.config.reading import SEPARATORS, ReadOptions
from shardwalk.data.bad_rows import CellBlock, Parsed, Piece
from shardwalk.data.blocks import Block, Blocks, BlockTable
from shardwalk.data.column_names import KNOWN_NAMES, is_id_name, stem
from shardwalk.data.columns import Columns, ColumnSpec
from shardwalk.data.files import InputFile
from shardwalk.data.head import SAMPLE_ROWS, Head, is_number
from shardwalk.data.text import parse_block, text_format
from shardwalk.errors import UserError, excerpt

_LIST_MARKS = str.maketrans(dict.fromkeys(",;|[]\"'", " "))
_BANNER = re.compile(
    r"%%?MatrixMarket\s+matrix\s+coordinate\s+(pattern|real|double|integer)\s+(general|symmetric)",
    re.IGNORECASE,
)


def _after_comments(blocks: Iterator[Block], comment: str) -> Block:
    """Takes blocks up to the first line that is neither empty nor such a comment."""
    for block in blocks:
        match = re.match(rf"(?:(?:{comment}.*|[ \t]*)\n)*+", block.text)
        assert match is not None
        if match.end() < len(block.text):
            return block.without_lines(count_lines(match[0]))
    return Block("", 0, 0)


class _GraphTable(BlockTable):
    """A file that can only hold edges."""

    def cells(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        raise UserError(self.file.path, f"this is {self}", "Give a table with a row for each node.")


class AdjacencyTable(_GraphTable):
    """Each line is a source and then its destinations."""

    def __init__(
        self, file: InputFile, blocks: Blocks, spec: ColumnSpec, options: ReadOptions
    ) -> None:
        if (
            spec.kind != "edges"
            or spec.where
            or spec.time.is_required
            or spec.columns not in ((), ["1", "2"])
        ):
            remedy = "Leave out `columns`, `where` and the time column for it."
            raise UserError(file.path, "an adjacency list has no columns to choose", remedy)
        super().__init__(file, blocks)
        self._separator = options.separator
        # networkx starts with `#` and the command line, above a line that holds the time.
        first = _after_comments(blocks, r"(?:#.*\n# GMT |[#%](?![^\W_]))")
        mark = SEPARATORS[options.separator or "space"][0]
        rows = [row for _, row in first_rows(self._plain(first).text, mark, SAMPLE_ROWS)]
        names = rows[0] if rows and not any(map(is_number, rows[0])) else []
        known = [stem(name) in KNOWN_NAMES or is_id_name(name) for name in names]
        if len(names) > 2 and all(known[:2]) and options.header is None:
            cause = f"its header, {excerpt(' '.join(names))}, is a table's and not a list's"
            raise UserError(file.path, cause, "Leave out `format: adjacency`, or set `header`.")
        has_header = len(names) == 2 and known[0] if options.header is None else options.header
        blocks.put_back(first.without_lines(has_header), options.separator)
        pairs = [[*row, ""][:2] for row in rows[has_header:]]
        self.head = Head(("source", "destination"), pairs, 2, options.separator or "space")

    def __str__(self) -> str:
        return "an adjacency list"

    def pieces(self, columns: Columns) -> Iterator[Piece]:
        form = text_format(self.head, Columns(0, 1), range(2))
        form.is_adjacency = True

        def parse(block: Block) -> Parsed:
            return parse_block(self.file, self._plain(block), form, ("ids", "Correct the line."))

        return ((block.stored_bytes, partial(parse, block)) for block in self._blocks)

    def _plain(self, block: Block) -> Block:
        """Turns the marks of a list into spaces, unless the config names the separator."""
        if self._separator:
            return block
        text = block.text.translate(_LIST_MARKS).replace(": ", " ").replace(":\n", "\n")
        return Block(text.replace(":\t", " "), block.first_line, block.stored_bytes)


class MatrixMarketTable(_GraphTable):
    """A sparse matrix in coordinate form. The ids are its row and column numbers, from 1."""

    def __init__(
        self, file: InputFile, blocks: Blocks, spec: ColumnSpec, options: ReadOptions
    ) -> None:
        super().__init__(file, blocks)
        # Only a reader of all the lines can tell that the file is whole.
        self.can_cut = False
        first = next(blocks)
        if not (banner := _BANNER.match(first.text)):
            cause = f"this kind of Matrix Market file is not read: {excerpt(first.line(0))}"
            remedy = "Write a `coordinate` matrix of real numbers that is general or symmetric."
            raise UserError(file.path, cause, remedy)
        first = _after_comments(chain([first], blocks), "%")
        if not (sizes := re.fullmatch(r"\s*(\d+)\s+(\d+)\s+(\d{1,18})\s*", first.line(0))):
            cause = f"expected the counts of rows, columns and entries: {excerpt(first.line(0))}"
            raise UserError(f"{file.path}, line {first.first_line + 1}", cause, "Correct the line.")
        self._entries, first = int(sizes[3]), first.without_lines(1)
        blocks.put_back(first)
        # A symmetric file holds one triangle. With `symmetry`, the graph itself adds the other.
        is_mirrored = options.symmetry and spec.types[0] == spec.types[1]
        self._adds_reverses = banner[2].lower() == "symmetric" and not is_mirrored
        # Only in a square matrix can the rows and the columns be nodes of one type.
        names = ["source", "destination"] if sizes[1] == sizes[2] else ["from_row", "to_column"]
        names += ["weight"] * (banner[1].lower() != "pattern")
        rows = [row for _, row in first_rows(first.text, " ", SAMPLE_ROWS)]
        self.head = Head(names, rows, len(names), "space", file.partitions)
        if self._entries and not rows:
            raise self._cut_short(0)

    def __str__(self) -> str:
        return "Matrix Market"

    def pieces(self, columns: Columns) -> Iterator[Piece]:
        form = text_format(self.head, columns, range(self.head.width))

        def parse(block: Block) -> Parsed:
            expected = (f"{self.head.width} numbers", "Correct the line.")
            parsed = parse_block(self.file, block, form, expected)
            if self._adds_reverses:
                parsed.edges.add_reverses()
            return parsed

        lines = 0
        for block in self._blocks:
            lines += count_lines(block.text) + (not block.text.endswith("\n"))
            yield block.stored_bytes, partial(parse, block)
        if lines < self._entries:
            raise self._cut_short(lines)

    def _cut_short(self, lines: int) -> UserError:
        cause = f"it declares {self._entries:,} entries, but holds {lines:,}"
        return UserError(self.file.path, cause, "Check that the file is whole.")
