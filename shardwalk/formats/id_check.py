"""Refuses ids that an output format cannot hold."""

from itertools import combinations

import numpy as np

from shardwalk import _native
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import OutputFormat
from shardwalk.errors import UserError, excerpt
from shardwalk.formats.vector_files import pyarrow_parquet
from shardwalk.ids import Ids
from shardwalk.units import plural

# Each mark's name, and a format that can hold it.
_MARKS = {
    "\n": ("a line end", "parquet"),
    "\r": ("a line end", "parquet"),
    "\t": ("a tab", "npy"),
    " ": ("a space", "tsv"),
}
_BARRED = {"parquet": "", "npy": "\n\r", "word2vec": "\n\r\t "}


class IdCheck:
    """Checks ids against an output format. Pass every id to `add`, then call `finish`."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._pieces: dict[NodeType, list[Ids]] = {}
        if output_format == "parquet":
            pyarrow_parquet()

    def add(self, node_type: NodeType, ids: Ids) -> None:
        for mark in _BARRED.get(self._format, "\n\r\t"):
            if (found := np.flatnonzero(ids.text == ord(mark))).size:
                shown = excerpt(
                    ids.at(int(np.searchsorted(ids.offsets, np.uint64(found[0]), "right")) - 1)
                )
                name, other = _MARKS[mark]
                cause = f"{self._format} cannot hold the {node_type} id {shown}, which has {name}"
                raise UserError("output_format", cause, f"Set `output_format: {other}`.")
        if self._format == "graph4rec":
            self._pieces.setdefault(node_type, []).append(ids)

    def finish(self) -> None:
        by_type = {name: Ids.join(pieces) for name, pieces in self._pieces.items()}
        for (first, ours), (second, theirs) in combinations(by_type.items(), 2):
            if (shared := np.flatnonzero(ours.positions_of(theirs) != _native.NO_ROW)).size:
                shown = excerpt(theirs.at(shared[0]))
                raise UserError(
                    "output_format",
                    f"graph4rec's one file cannot tell types apart, and {first} and {second} "
                    f"share {plural(len(shared), 'id')}, such as {shown}",
                    "Set `output_format: tsv`, which writes a file for each type.",
                )
