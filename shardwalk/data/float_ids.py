"""Reads ids such as `1304.0` as integers. pandas writes them when a column has a null."""

import functools
from collections.abc import Callable, Iterator, Sequence

from shardwalk._native import EdgeBatch
from shardwalk.data.bad_rows import Parsed, Piece
from shardwalk.errors import UserError, excerpt
from shardwalk.ids import Ids


def canonical_ids(ids: Ids) -> Ids:
    """The same ids in the same order, with each exact whole float spelt as an integer."""
    batch = EdgeBatch()
    batch.add_texts(0, ids.text, ids.offsets)
    batch.floats_to_integers(0)
    return Ids(*batch.ids(0))


def integer_ids(ids: Ids, place: str) -> Ids:
    """Converts the floats of a whole column of ids, if all that are not empty are whole numbers."""
    batch = EdgeBatch()
    batch.add_texts(0, ids.text, ids.offsets)
    if not (batch.has_float_ids(0) and batch.has_only_whole_numbers(0)):
        return ids
    if inexact := batch.floats_to_integers(0):
        raise inexact_id(place, inexact)
    return Ids(*batch.ids(0))


def inexact_id(place: str, shown: str) -> UserError:
    return UserError(
        place,
        f"the id {excerpt(shown)} is a float that has lost digits, or may have",
        "Export the ids again as integers or as text. In pandas, give the column the Int64 type, "
        "and in a spreadsheet, format it as text.",
    )


def with_integer_ids(
    pieces: Iterator[Piece], ends: Sequence[int], place: str, first: Callable[[], Parsed] | None
) -> Iterator[Piece]:
    """Converts the floats at those ends of a file's edges where all ids are whole numbers.

    The file's first piece decides for a column, so that all its pieces are read alike. `first`
    parses that piece, if it is not among `pieces`.
    """
    starts_whole: dict[int, bool | None] = {}

    def decide(edges: EdgeBatch) -> None:
        is_empty = not len(edges)
        starts_whole.update(
            {end: None if is_empty else edges.has_only_whole_numbers(end) for end in ends}
        )

    def convert(parse: Callable[[], Parsed]) -> Parsed:
        parsed = parse()
        edges = parsed.edges
        if parse is first:
            decide(edges)
        for end in ends:
            if starts_whole.get(end) is False or not edges.has_float_ids(end):
                continue
            if end not in starts_whole:  # Another thread or process has the first piece.
                assert first is not None
                decide(first().edges)
            is_whole = starts_whole[end]
            if is_whole is None:
                is_whole = edges.has_only_whole_numbers(end)
            if is_whole and (inexact := edges.floats_to_integers(end)):
                raise inexact_id(place, inexact)
        return parsed

    for size, parse in pieces:
        first = first or parse
        yield size, functools.partial(convert, parse)
