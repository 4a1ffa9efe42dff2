"""`shardwalk recommend`: each source's best items, without those that it has an edge to."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from shardwalk import _native
from shardwalk.arrays import RowArray
from shardwalk.config.loading import locate_input
from shardwalk.config.schema import Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.csr import Csr, empty_lists
from shardwalk.data.sources import Inputs, id_list, inputs_of
from shardwalk.durable import sync_file, writing_to
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.events import Progress, log
from shardwalk.formats.embeddings import EmbeddingsReader, Vectors
from shardwalk.graph.connect import open_local_graph
from shardwalk.ids import IdIndex, Ids
from shardwalk.parallel import Pool, chunks
from shardwalk.serving.approximate import Index
from shardwalk.serving.nodes import IdList, Nodes
from shardwalk.serving.queries import candidates_of
from shardwalk.serving.ranking import top_k
from shardwalk.training.locate import output_folder
from shardwalk.training.new_data import NewData
from shardwalk.units import plural

# Below either, an exact search takes a minute or so at most, or an index saves little.
_MAX_EXACT_PRODUCTS = 2 * 10**12
_MAX_EXACT_ITEMS = 100_000
_LINES_AT_ONCE = 1 << 17
# The byte order mark tells a spreadsheet that the text is UTF-8.
_CSV_HEADER = "\ufeffsource,item,rank,score\n".encode()
# A spreadsheet takes these for the start of a formula. A negative number is safe.
_FORMULA = re.compile(r"(?!-\d+\Z)[=+@\t\r-]")


class Recommended(msgspec.Struct, frozen=True):
    """What `--json` prints."""

    output: str
    sources: int
    index_recall: float | None
    """The share of the exact lists that an approximate search found, on a sample."""


class _SeenItems:
    """The items that sources have an edge to, whether or not that edge was held out."""

    def __init__(
        self, config: Config, relation: Relation, names: Sequence[str], items: Ids, new: NewData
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
        edges = new.added_to(inputs_of(config, whole=True)).edges
        wanted = {
            known: source
            for known, source in edges.items()
            if {known, known.reversed} & {*self._relations}
        }
        self._graph = open_local_graph(msgspec.structs.replace(config, min_count=1), Inputs(wanted))
        self._sources, self._items = IdIndex(self._graph.ids_of(ends[0])), IdIndex(items)
        self._places = self._items.positions_of(self._graph.ids_of(ends[1]))

    def by(self, sources: Ids) -> Csr:
        rows = self._sources.positions_of(sources)
        seen = empty_lists(len(rows))
        for relation in self._relations:
            lists = self._graph.lists_of(relation, rows)
            seen = seen.with_pairs(lists.rows, self._places[lists.indices])
        return seen


def recommend(
    config: Config,
    output: Path,
    k: int,
    etype: str | None = None,
    seen: Sequence[str] = (),
    keep_seen: bool = False,
    only: str | None = None,
    without: str | None = None,
    approximate: bool | None = None,
) -> Recommended:
    """Takes the command's flags. `only` and `without` are files of ids."""
    relation, is_csv = _relation(config, etype), output.suffix.lower() == ".csv"
    with EmbeddingsReader(output_folder(config)) as stored:
        items = _allowed(stored.read(relation.destination), only, without, config.encoding)
        total = stored.manifest.nodes.get(relation.source, 0)
        if approximate is None:
            approximate = _needs_index(total, items)
        seen_items, done, recall = None, 0, None
        if not keep_seen:
            new = NewData.open(config, stored.manifest.new_data)
            seen_items = _SeenItems(config, relation, seen, items.ids, new)
        own_places = IdIndex(items.ids) if relation.source == relation.destination else None
        item_cells = _cells(items.ids, is_csv)
        with Pool(config.thread_count) as pool, _replacing(output) as file:
            index = Index(items.values, k, pool) if approximate else None
            progress = Progress("Ranking")
            file.write(_CSV_HEADER * is_csv)
            for sources in _in_batches(stored.pieces(relation.source), max(1, _LINES_AT_ONCE // k)):
                lists = seen_items.by(sources.ids) if seen_items else empty_lists(len(sources.ids))
                if own_places:
                    themselves = own_places.positions_of(sources.ids)
                    lists = lists.with_pairs(np.arange(len(lists)), themselves)
                if index and recall is None:
                    recall = index.calibrate(sources.values, lists)
                    found = f"{recall:.1%} of the exact top {k}"
                    log.info("The FAISS index finds %s, on a sample.", found)
                if index:
                    best = index.top_k(sources.values, lists)
                else:
                    best = top_k(sources.values, items.values, lists, k, pool)
                file.write(_lines(sources, items, item_cells, best, is_csv))
                done += len(best)
                progress.update(done / total, plural(done, "list"))
            progress.end()
    written = f"the top {k} {relation.destination} for each of {done:,} {relation.source}"
    log.info("Wrote %s to %s", written, output.absolute())
    return Recommended(str(output.absolute()), done, recall)


def _needs_index(sources: int, items: Vectors) -> bool:
    if len(items.ids) <= _MAX_EXACT_ITEMS or sources * items.values.size <= _MAX_EXACT_PRODUCTS:
        return False
    if not (has_faiss := importlib.util.find_spec("faiss") is not None):
        log.info("This exact search will be slow. `pip install faiss-cpu` would shorten it.")
    return has_faiss


def _allowed(items: Vectors, only: str | None, without: str | None, encoding: str) -> Vectors:
    nodes = Nodes(items.node_type, IdList(items.ids), items.values)
    allowed, denied = (
        id_list(locate_input(path), encoding, flag, items.node_type) if path else None
        for flag, path in (("--only", only), ("--without", without))
    )
    rows = candidates_of(nodes, allowed, denied or ())
    if rows is None:
        return items
    if not len(rows):
        remedy = f"Check that the file holds {items.node_type} ids, as the edge files spell them."
        raise UserError(only or without, "no item with a vector is left", remedy)
    log.info("Ranking %s of the %s", f"{len(rows):,}", plural(len(nodes), items.node_type))
    return Vectors(items.node_type, items.ids.take(rows), items.values[rows])


def _relation(config: Config, etype: str | None) -> Relation:
    schema = Schema.of(config)
    name = etype or config.target or (config.eval.etype if config.eval else "")
    if not name and len({(one.source, one.destination) for one in schema.relations}) > 1:
        hint = nearest_hint("", map(str, schema.directions))
        raise UserError("--etype", "the relations join several pairs of types", hint)
    return schema.relation(name or str(schema.relations[0]), "--etype")


@contextlib.contextmanager
def _replacing(output: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the output's place only once it is whole."""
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
            ids = piece.ids.slice(span.start, span.stop)
            yield Vectors(piece.node_type, ids, piece.values[span.start : span.stop])


def _lines(
    sources: Vectors, items: Vectors, item_cells: Ids, best: RowArray, is_csv: bool
) -> memoryview:
    rows, ranks = np.nonzero(best != _native.NO_ROW)
    chosen, mark = best[rows, ranks], "," if is_csv else "\t"
    scores = np.einsum("ij,ij->i", sources.values[rows], items.values[chosen])
    numbers = Ids.of(map(str, range(1, best.shape[1] + 1)))
    columns = _cells(sources.ids, is_csv).take(rows).beside(item_cells.take(chosen), mark)
    columns = columns.beside(numbers.take(ranks), mark)
    return _native.format_rows(columns.text, columns.offsets, scores[:, None], mark).data


def _cells(ids: Ids, is_csv: bool) -> Ids:
    """Quotes the ids that a CSV reader would misread, and in a .csv file keeps formulas as text."""
    if not np.isin(ids.text, list(b'"\t\r\n' + b",=+@-" * is_csv)).any():
        return ids
    needs_quotes = re.compile(r'[",\r\n]' if is_csv else r'^"|[\t\r\n]')
    texts = (f"'{one}" if is_csv and _FORMULA.match(one) else one for one in ids)
    return Ids.of(
        '"' + one.replace('"', '""') + '"' if needs_quotes.search(one) else one for one in texts
    )
