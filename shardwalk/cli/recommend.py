"""`shardwalk recommend`: each source's best items, without those that it has met."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.config.schema import Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.data.sources import Inputs, inputs_of
from shardwalk.durable import sync_file, writing_to
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.events import Progress, log
from shardwalk.formats.embeddings import Vectors, read_manifest, read_vectors, vector_pieces
from shardwalk.graph.client import GraphClient
from shardwalk.ids import IdIndex, Ids
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool, chunks
from shardwalk.serving.approximate import Index
from shardwalk.serving.ranking import top_k
from shardwalk.training.infer import output_folder
from shardwalk.units import plural

# Below either, an exact search takes a minute or so at most, or an index saves little.
_MAX_EXACT_PRODUCTS = 2 * 10**12
_MAX_EXACT_ITEMS = 100_000
_LINES_AT_ONCE = 1 << 17


class Recommended(msgspec.Struct, frozen=True):
    output: str
    sources: int
    index_recall: float | None
    """The share of the exact lists that an approximate search found, on a sample."""


class _SeenItems:
    """The items that sources have an edge to, whether or not that edge was held out."""

    def __init__(
        self, config: Config, relation: Relation, names: Sequence[str], items: Ids
    ) -> None:
        ends = (relation.source, relation.destination)
        joining = {
            str(one): one
            for one in Schema.of(config).directions
            if (one.source, one.destination) == ends
        }
        for name in set(names) - joining.keys():
            cause = f"{excerpt(name)} is no relation from {ends[0]} to {ends[1]}"
            raise UserError("--seen", cause, nearest_hint(name, joining))
        self._relations = [joining[name] for name in names or joining]
        edges = inputs_of(config, whole=True).edges
        wanted = {
            known: source
            for known, source in edges.items()
            if {known, known.reversed} & {*self._relations}
        }
        self._graph = GraphClient.load(
            msgspec.structs.replace(config, min_count=1, meta_path=[]), Inputs(wanted)
        )
        self._sources, self._items = IdIndex(self._graph.ids_of(ends[0])), IdIndex(items)
        self._places = self._items.positions_of(self._graph.ids_of(ends[1]))
        self._alike = ends[0] == ends[1]

    def by(self, sources: Ids) -> Csr:
        rows = self._sources.positions_of(sources)
        met = Csr.of_sizes(np.zeros(len(rows), np.int64), np.empty(0, np.uint32))
        for relation in self._relations:
            lists = self._graph.lists_of(relation, rows)
            met = met.with_pairs(lists.rows, self._places[lists.indices])
        return (
            met.with_pairs(np.arange(len(rows)), self._items.positions_of(sources))
            if self._alike
            else met
        )


def recommend(
    config: Config,
    etype: str | None,
    k: int,
    seen: Sequence[str],
    approximate: bool | None,
    output: Path,
) -> Recommended:
    relation, folder = _relation(config, etype), output_folder(config)
    items = read_vectors(folder, relation.destination)
    total = read_manifest(folder).nodes.get(relation.source, 0)
    if approximate is None:
        approximate = (
            len(items.ids) > _MAX_EXACT_ITEMS and total * items.values.size > _MAX_EXACT_PRODUCTS
        )
        if approximate and importlib.util.find_spec("faiss") is None:
            log.info("This exact search will be slow. `pip install faiss-cpu` would shorten it.")
            approximate = False
    met, done, recall = _SeenItems(config, relation, seen, items.ids), 0, None
    with Pool(config.threads or allowed_cores()) as pool, _replacing(output) as file:
        index = Index(items.values, k, pool) if approximate else None
        progress = Progress("Ranking")
        for sources in _in_batches(
            vector_pieces(folder, relation.source), max(1, _LINES_AT_ONCE // k)
        ):
            lists = met.by(sources.ids)
            if index and recall is None:
                recall = index.calibrate(sources.values, lists)
                log.info(
                    "The FAISS index finds %s of the exact top %d, on a sample.", f"{recall:.1%}", k
                )
            best = (
                index.top_k(sources.values, lists)
                if index
                else top_k(sources.values, items.values, lists, k, pool)
            )
            file.write(_lines(sources, items, best))
            done += len(best)
            progress.update(done / total, plural(done, "list"))
        progress.end()
    log.info(
        "Wrote the top %d %s for each of %s to %s",
        k,
        relation.destination,
        f"{done:,} {relation.source}",
        output.absolute(),
    )
    return Recommended(str(output.absolute()), done, recall)


def _relation(config: Config, etype: str | None) -> Relation:
    schema = Schema.of(config)
    name = etype or (config.eval.etype if config.eval else "")
    if not name and len({(one.source, one.destination) for one in schema.relations}) > 1:
        raise UserError(
            "--etype",
            "the relations join several pairs of types",
            nearest_hint("", map(str, schema.directions)),
        )
    return schema.relation(name or str(schema.relations[0]), "--etype")


@contextlib.contextmanager
def _replacing(output: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all."""
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        with writing_to(output, "--output"):
            output.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                yield file
            sync_file(draft)
            draft.replace(output)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _in_batches(pieces: Iterator[Vectors], size: int) -> Iterator[Vectors]:
    for piece in pieces:
        for span in chunks(0, len(piece.ids), size):
            yield Vectors(
                piece.node_type,
                piece.ids.slice(span.start, span.stop),
                piece.values[span.start : span.stop],
            )


def _lines(sources: Vectors, items: Vectors, best: RowArray) -> memoryview:
    owners, ranks = np.nonzero(best != _native.NO_ROW)
    chosen = best[owners, ranks]
    scores = np.einsum("ij,ij->i", sources.values[owners], items.values[chosen])
    numbers = Ids.of(map(str, range(1, best.shape[1] + 1)))
    columns = sources.ids.take(owners).beside(items.ids.take(chosen)).beside(numbers.take(ranks))
    return _native.format_rows(columns.text, columns.offsets, scores[:, None], "\t").data
