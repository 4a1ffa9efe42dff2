"""The Python API. docs/python.md describes it."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.cli.run import check_job, run_alone
from shardwalk.config.loading import make_config
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import OutputFormat
from shardwalk.data.frames import write_frame
from shardwalk.errors import ShardwalkError, UserError, excerpt, nearest_hint
from shardwalk.events import log, show_on_console
from shardwalk.formats import embeddings as stored
from shardwalk.formats.publishing import drafting, named_folder, publish
from shardwalk.ids import IdIndex, Ids
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool
from shardwalk.serving.nearest import Neighbour, nearest

Id = str | int
Location = str | os.PathLike[str]


class Embeddings:
    """A vector for each node, all in memory. It comes from `fit` or `load`."""

    def __init__(self, folder: Path) -> None:
        self._manifest = stored.read_manifest(folder)
        self._vectors = {name: stored.read_vectors(folder, name) for name in self._manifest.nodes}
        self._others = stored.side_files(folder)
        self._indexes: dict[str, IdIndex] = {}
        for vectors in self._vectors.values():
            vectors.values.flags.writeable = False

    @property
    def types(self) -> list[str]:
        return list(self._vectors)

    @property
    def scores(self) -> dict[str, float]:
        """On the held-out data of the `eval` setting, such as `recall@20`."""
        return dict(self._manifest.scores)

    def ids(self, node_type: str) -> list[str]:
        """In the order of the rows of `vectors(node_type)`."""
        return list(self._of(node_type).ids)

    def vectors(self, node_type: str, ids: Iterable[Id] | None = None) -> NDArray[np.float32]:
        """A row for each id, by default all. An id with no vector raises KeyError."""
        values = self._of(node_type).values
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
        """The nearest of its own type by cosine, or of the type `among` by dot product."""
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
        target = named_folder(os.fspath(folder))
        stored.check_replaceable(target)
        with drafting(target) as draft, Pool(allowed_cores()) as pool:
            blank = replace(self._manifest, format=format, files={})
            written = stored.write_embeddings(draft, blank, self._vectors.values(), pool)
            for name, content in self._others.items():
                (draft / name).write_bytes(content)
            stored.seal(draft, replace(written, inferred=blank.inferred, left_out=blank.left_out))
            publish(draft, target, stored.MANIFEST, keep=None)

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


def fit(
    edges: Any, model: str = "metapath2vec", *, verbose: bool = True, **settings: Any
) -> Embeddings:
    """Trains in this process. `settings` are config keys.

    `edges` is a path, a pandas or Arrow table or a scipy sparse matrix, from users to items, or a
    dict of these by relation, such as {"user2buy2item": buys}. Nothing is left on disk unless
    `save_dir` or `output_dir` is set.
    """
    # torch's idle threads would otherwise spin on the cores that the native kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if "etype2files" in settings:
        raise UserError("fit", "etype2files is set", "Pass it as the first argument.")
    with tempfile.TemporaryDirectory(prefix="shardwalk-") as scratch, _logging(verbose):
        files, spilled = _as_files(
            edges if isinstance(edges, Mapping) else {"user2item": edges}, Path(scratch)
        )
        folders = {key: os.path.join(scratch, key) for key in ("save_dir", "output_dir", "log_dir")}
        form = {} if "output_dir" in settings else {"output_format": "npy"}
        config = make_config(
            {"model": model, "etype2files": files} | folders | form | settings,
            Path(),
            lambda _: "fit",
        )
        try:
            check_job(config)
            return load(run_alone(config).embeddings)
        except ShardwalkError as error:
            place = error.place
            for path, name in spilled.items():
                place = place.replace(path, f"the table of {name}")
            raise type(error)(place, error.cause, error.remedy) from None


def _as_files(edges: Mapping[str, Any], scratch: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Each relation's path, and the relation of each file that was written for it."""
    files = {}
    written: dict[int, tuple[str, str]] = {}
    for name, source in edges.items():
        if not isinstance(source, str | os.PathLike) and id(source) not in written:
            path = scratch / f"table-{len(written)}.parquet"
            write_frame(source, name, path)
            written[id(source)] = (str(path), name)
        files[name] = written[id(source)][0] if id(source) in written else os.fspath(source)
    return files, dict(written.values())


def _texts(ids: Iterable[Id]) -> Iterator[str]:
    if isinstance(ids, str):
        raise TypeError(f"a list of ids is needed, such as [{ids!r}]")
    return map(str, ids)


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    level, propagates = log.level, log.propagate
    handler = show_on_console(supervised=False)
    handler.setLevel(logging.INFO if verbose else logging.WARNING)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
