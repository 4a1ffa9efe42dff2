"""`shardwalk.load`, and the Embeddings that it returns."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import OutputFormat
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.formats import embeddings as stored
from shardwalk.formats.folders import named_folder
from shardwalk.formats.publishing import Output
from shardwalk.ids import IdIndex, Ids
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool
from shardwalk.serving.nearest import Neighbour, nearest

Id = str | int
Location = str | os.PathLike[str]


class Embeddings:
    """Holds a vector for each node in memory. `fit` and `load` return one."""

    def __init__(self, folder: Path) -> None:
        with stored.EmbeddingsReader(folder) as reader:
            self._manifest, self._others = reader.manifest, reader.side_files()
            self._vectors = {name: reader.read(name) for name in self._manifest.nodes}
            self._by_relation = {
                (str(name), relation): reader.read(name, relation)
                for name in self._manifest.nodes
                for relation in reader.relations(name)
            }
        self._indexes: dict[str, IdIndex] = {}
        for vectors in (*self._vectors.values(), *self._by_relation.values()):
            vectors.values.flags.writeable = False

    @property
    def types(self) -> list[str]:
        return list(self._vectors)

    @property
    def scores(self) -> dict[str, float]:
        """The scores on the held-out data of the `eval` setting, such as `recall@20`."""
        return dict(self._manifest.scores)

    def ids(self, node_type: str) -> list[str]:
        """Lists a type's ids, in the order of the rows of `vectors(node_type)`."""
        return list(self._of(node_type).ids)

    def relations(self, node_type: str) -> list[str]:
        """The relations for which the model, such as GATNE, gave this type further vectors."""
        return [relation for name, relation in self._by_relation if name == node_type]

    def vectors(
        self, node_type: str, ids: Iterable[Id] | None = None, *, relation: str | None = None
    ) -> NDArray[np.float32]:
        """Returns a row for each id, by default all. An id with no vector raises KeyError."""
        values = self._of(node_type).values
        if relation is not None:
            if (node_type, relation) not in self._by_relation:
                known = ", ".join(self.relations(node_type)) or "none"
                raise KeyError(
                    f"{node_type} has no vectors for {relation!r}. It has them for: {known}"
                )
            values = self._by_relation[node_type, relation].values
        return values if ids is None else values[self._rows(node_type, ids)]

    def __getitem__(self, node: tuple[str, Id]) -> NDArray[np.float32]:
        return self.vectors(node[0], [node[1]])[0]

    def __contains__(self, node: tuple[str, Id]) -> bool:
        return node[0] in self._vectors and bool(
            self._index(node[0]).positions_of(Ids.of([str(node[1])]))[0] != NO_ROW
        )

    def similar(
        self,
        node_type: str,
        id: Id,
        k: int = 10,
        *,
        among: str | None = None,
        without: Iterable[Id] = (),
    ) -> list[Neighbour]:
        """Finds the nearest of its own type by cosine, or of the type `among` by dot product."""
        if k < 1:
            raise ValueError(f"k is {k}, and must be 1 or more")
        query, left_out = (
            stored.Vectors(NodeType(node_type), Ids.of([str(id)]), self.vectors(node_type, [id])),
            set(_texts(without)),
        )
        found = nearest(query, [self._of(among or node_type)], k + len(left_out))
        return [one for one in found if one.id not in left_out][:k]

    def save(self, folder: Location, format: OutputFormat = "npy") -> None:
        """Writes an embeddings folder, whole or not at all. It may be a URL."""
        if format not in get_args(OutputFormat):
            raise UserError(
                "format",
                f"{excerpt(format)} is no format",
                nearest_hint(format, get_args(OutputFormat)),
            )
        output = Output(named_folder(os.fspath(folder)))
        output.check_writable()
        with output.drafting() as draft, Pool(allowed_cores()) as pool:
            blank = replace(self._manifest, format=format, files={})
            pieces = [*self._vectors.values(), *self._by_relation.values()]
            written = stored.write_embeddings(draft, blank, pieces, pool)
            for name, content in self._others.items():
                (draft / name).write_bytes(content)
            stored.seal(draft, replace(written, inferred=blank.inferred, left_out=blank.left_out))
            output.save(draft)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self._manifest.nodes.items())
        return f"<Embeddings of {counts}: {self._manifest.model}, {self._manifest.dim} values each>"

    def _of(self, node_type: str) -> stored.Vectors:
        if node_type not in self._vectors:
            raise KeyError(
                f"there is no node type {node_type!r}. "
                f"{nearest_hint(str(node_type), self._vectors)}"
            )
        return self._vectors[NodeType(node_type)]

    def _index(self, node_type: str) -> IdIndex:
        if node_type not in self._indexes:
            self._indexes[node_type] = IdIndex(self._of(node_type).ids)
        return self._indexes[node_type]

    def _rows(self, node_type: str, ids: Iterable[Id]) -> NDArray[np.uint32]:
        wanted = Ids.of(_texts(ids))
        rows = self._index(node_type).positions_of(wanted)
        for missing in np.flatnonzero(rows == NO_ROW)[:1]:
            raise KeyError(f"there is no vector for the {node_type} {wanted.at(missing)!r}")
        return rows


def load(folder: Location) -> Embeddings:
    """Opens an embeddings folder of any format. It may be a URL."""
    return Embeddings(named_folder(os.fspath(folder)))


def _texts(ids: Iterable[Id]) -> Iterator[str]:
    if isinstance(ids, str):
        raise TypeError(f"a list of ids is needed, such as [{ids!r}]")
    return map(str, ids)
