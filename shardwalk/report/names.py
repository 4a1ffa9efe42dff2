"""Names to show beside ids."""

from collections.abc import Iterable

from shardwalk._native import NO_ROW
from shardwalk.data.sources import two_columns
from shardwalk.ids import Ids


def read_names(path: str, encoding: str, wanted: Iterable[str] = ()) -> dict[str, str]:
    """Of the wanted ids that the file has. If it has one twice, the first counts."""
    ids, names = two_columns(path, encoding, "names", "name")
    distinct, places = ids.distinct()
    asked = Ids.of(wanted)
    found = zip(asked, distinct.positions_of(asked), strict=True)
    return {
        one: names.at(int((places == place).argmax())) for one, place in found if place != NO_ROW
    }
