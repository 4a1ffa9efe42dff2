"""`shardwalk similar`: one node's nearest neighbours in an embeddings folder."""

from pathlib import Path

import msgspec

from shardwalk.config.schema import NodeType
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.formats.embeddings import EmbeddingsReader, Vectors
from shardwalk.ids import Ids
from shardwalk.report.names import read_names
from shardwalk.serving.nearest import Nearest
from shardwalk.serving.results import Neighbour


class Similar(msgspec.Struct, frozen=True):
    """What the command prints."""

    neighbours: list[Neighbour]

    def __str__(self) -> str:
        return "\n".join(
            "\t".join(filter(None, [f"{one.type}:{one.id}", f"{one.score:.4f}", one.name]))
            for one in self.neighbours
        )


def similar(folder: Path, node: str, among: str | None, k: int, names: str | None) -> Similar:
    """Searches the vectors a piece at a time, so the result is exact at any size."""
    with EmbeddingsReader(folder) as stored:
        best = _nearest(stored, node, among, k)
    shown = (
        read_names(names, "utf-8", best[0].type, (one.id for one in best)) if names and best else {}
    )
    return Similar([msgspec.structs.replace(one, name=shown.get(one.id)) for one in best])


def _nearest(stored: EmbeddingsReader, node: str, among: str | None, k: int) -> list[Neighbour]:
    folder, types = stored.folder, stored.manifest.nodes
    named, colon, node_id = node.partition(":")
    if not (colon and named in types):
        if len(types) > 1:
            remedy = f"Write TYPE:ID. {nearest_hint(named, types)}"
            raise UserError(folder, f"{excerpt(node)} does not start with a node type", remedy)
        named, node_id = next(iter(types)), node
    # Bytes that are not UTF-8 can be no id.
    ids = Ids.of([node_id.encode(errors="replace").decode()])
    values, found = stored.look_up(NodeType(named), ids)
    if not found[0]:
        remedy = (
            "Ids are matched exactly as they were written, and a node with no edge has no vector."
        )
        raise UserError(folder, f"there is no vector for the {named} {excerpt(node_id)}", remedy)
    search = Nearest(Vectors(NodeType(named), ids, values), k)
    for piece in stored.pieces(NodeType(among or named)):
        search.look_at(piece)
    return search.lists[0]
