"""Reads the names that are shown beside ids."""

from collections.abc import Iterable

from shardwalk._native import NO_ROW
from shardwalk.data.sources import two_columns
from shardwalk.ids import Ids


def read_names(
    path: str, encoding: str, node_type: str, wanted: Iterable[str] = ()
) -> dict[str, str]:
    """Returns the names of the wanted ids that the file has. An id's first line counts."""
    ids, names = two_columns(path, encoding, "names", "name", node_type)
    distinct, places = ids.distinct()
    asked = Ids.of(wanted)
    found = zip(asked, distinct.positions_of(asked), strict=True)
    return {
        one: names.at(int((places == place).argmax())) for one, place in found if place != NO_ROW
    }
