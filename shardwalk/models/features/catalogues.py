"""A job's catalogues, and the step that adds what they say to an exporter's vectors."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from shardwalk._native import NO_ROW
from shardwalk.arrays import Floats
from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.data.catalogue import Catalogue, Column, read_catalogue
from shardwalk.durable import writing_to
from shardwalk.errors import UserError, excerpt
from shardwalk.events import log
from shardwalk.formats.embeddings import Vectors
from shardwalk.graph.client import GraphClient
from shardwalk.ids import IdIndex, Ids
from shardwalk.models.export import GraphOpener
from shardwalk.models.features.calibration import blended, content_share
from shardwalk.models.features.edge_sample import EdgeSample
from shardwalk.models.features.node_files import catalogue_of
from shardwalk.models.features.predictor import Predictor, fit_predictor
from shardwalk.models.features.regression import Choice
from shardwalk.models.registry import model_of
from shardwalk.parallel import Pool
from shardwalk.serving.features import FeatureModel, Rows, in_pieces, take_rows

# A table is refused if it has under this share of its type's nodes, unless it has this many.
_MIN_MATCHED_SHARE, _ENOUGH_MATCHED = 0.02, 1000
# A node that was folded in from edges that the graph does not show is taken to have this many.
_UNKNOWN_DEGREE = 2


@dataclass
class Catalogues:
    """The tables that `features` names, for each node type."""

    config: Config
    tables: dict[NodeType, Catalogue]
    notes: list[str] = field(default_factory=list)
    """What the last `apply` did, for the report."""
    _choices: dict[NodeType, list[Choice]] = field(default_factory=dict)
    _is_checked: bool = False

    @staticmethod
    def read(config: Config) -> "Catalogues":
        paths = config.features.items()
        return Catalogues(config, {NodeType(n): read_catalogue(p, n, config) for n, p in paths})

    def check(self, graph: GraphClient) -> None:
        """Log how each column was taken, and refuse a table that matches almost no node."""
        for name, table in self.tables.items():
            path, nodes = self.config.features[name], graph.ids_of(name)
            matched = np.count_nonzero(table.ids.positions_of(nodes) != NO_ROW)
            found = f"it has {matched:,} of the graph's {len(nodes):,} {name} nodes"
            if matched < min(_MIN_MATCHED_SHARE * len(nodes), _ENOUGH_MATCHED):
                cause = (
                    f"{found}. Its column {excerpt(table.id_column)} has ids such as "
                    f"{excerpt(table.ids.at(0))}, and the edges such as {excerpt(nodes.at(0))}"
                )
                remedy = f"Name its id column, as in `feature_columns: {{{name}: {{sku: id}}}}`."
                raise UserError(path, cause, remedy)
            log.info("%s: %s.\n  %s", path, found, "\n  ".join(table.describe(nodes)))
            if 2 * matched < len(nodes):
                log.warning("%s: %s. Check that its ids are spelt as in the edges.", path, found)
        self._is_checked = True

    def with_rows(self, node_type: str, path: str) -> "Catalogues":
        """Add a table of further rows for one type. They replace any rows with the same ids."""
        old = self.tables[NodeType(node_type)]
        new = read_catalogue(path, node_type, self.config, [one.spec for one in old.columns])
        kept = np.flatnonzero(new.ids.positions_of(old.ids) == NO_ROW)
        columns = [
            _joined(take_rows(a, kept), b) for a, b in zip(old.columns, new.columns, strict=True)
        ]
        table = replace(old, ids=Ids.join([old.ids.take(kept), new.ids]), columns=columns)
        return replace(self, tables=self.tables | {NodeType(node_type): table})

    def apply(
        self,
        pieces: Iterable[Vectors],
        config: Config,
        open_graph: GraphOpener,
        draft: Path,
        pool: Pool,
    ) -> Iterator[Vectors]:
        """Pass an exporter's vectors on, improved and completed by the features.

        `config` has the settings that they were trained with. Each table's model is written into
        `draft`. The types that have features come last, because their vectors are needed first.
        """
        if not (self.tables or config.has_features):
            yield from pieces
            return
        with contextlib.ExitStack() as stack:
            spools: dict[NodeType, _Spool] = {}
            for piece in pieces:
                if piece.relation or not len(piece.ids):
                    yield piece
                    continue
                if piece.node_type not in spools:
                    with writing_to(tempfile.gettempdir(), "TMPDIR"):
                        spools[piece.node_type] = _Spool(
                            stack.enter_context(tempfile.TemporaryFile())
                        )
                spools[piece.node_type].add(piece)
            with open_graph() as graph:
                tables = self._with_node_files(graph, config)
                samples = {name: EdgeSample.of(graph, config, name) for name in tables}
            self.notes = []
            for name, spool in spools.items():
                if name not in tables or samples[name].partner_type not in spools:
                    yield from spool.pieces()
                    continue
                partners = spools[samples[name].partner_type].vectors_of(samples[name].partner_ids)
                step = _Completion(
                    tables[name], samples[name], spool, partners, self._choices.get(name)
                )
                self._choices[name] = step.predictor.choices
                if name in self.tables:
                    (draft / FeatureModel.file_name(name)).write_bytes(
                        step.predictor.model.encode()
                    )
                # A model that has learnt from the features has blended them in by itself.
                is_final = name in config.freeze or model_of(config).learns_features(config)
                yield from spool.pieces() if is_final else step.blended(pool)
                yield from step.predicted(name, pool)
                self.notes.append(step.note(name))
                log.info("%s", self.notes[-1])

    def _with_node_files(self, graph: GraphClient, config: Config) -> dict[NodeType, Catalogue]:
        """Return the tables, and for a type that has none, its features from the node files."""
        if not self._is_checked:
            self.check(graph)
        held = graph.summary.features.types if graph.summary.features else {}
        others = (NodeType(name) for name in held if name not in self.tables)
        return self.tables | {name: catalogue_of(graph, name, config.slots) for name in others}


class _Spool:
    """Keeps one type's exported vectors in a temporary file, until all types have come."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pieces: list[Vectors] = []

    def add(self, piece: Vectors) -> None:
        with writing_to(tempfile.gettempdir(), "TMPDIR"):
            self._file.write(np.ascontiguousarray(piece.values, np.float32).data)
            self._file.flush()
        self._pieces.append(replace(piece, values=piece.values[:0].copy()))

    @property
    def ids(self) -> Ids:
        return Ids.join([piece.ids for piece in self._pieces])

    @property
    def values(self) -> Floats:
        width = self._pieces[0].values.shape[1]
        return np.memmap(self._file, np.float32, "r").view(np.ndarray).reshape(-1, width)

    def vectors_of(self, ids: Ids) -> Floats:
        """Return the vector of each id, or zeros."""
        places, values = ids.positions_of(self.ids), self.values
        found = np.zeros((len(ids), values.shape[1]), np.float32)
        found[places[places != NO_ROW]] = values[np.flatnonzero(places != NO_ROW)]
        return found

    def pieces(self) -> Iterator[Vectors]:
        self._file.seek(0)
        for piece in self._pieces:
            values = np.empty((len(piece.ids), piece.values.shape[1]), np.float32)
            values.ravel()[:] = np.frombuffer(self._file.read(values.nbytes), np.float32)
            yield replace(piece, values=values)


class _Completion:
    """Completes one type's vectors from its catalogue."""

    def __init__(
        self,
        table: Catalogue,
        edges: EdgeSample,
        spool: _Spool,
        partners: Floats,
        choices: list[Choice] | None,
    ) -> None:
        self._table, self._edges, self._spool = table, edges, spool
        ids, self._blends = spool.ids, 0
        self._has_features = np.any([column.present for column in table.columns], axis=0)
        self._cold_rows = np.flatnonzero(
            self._has_features & (ids.positions_of(table.ids) == NO_ROW)
        )
        self.predictor: Predictor = fit_predictor(
            table, edges, ids, spool.values, partners, self._cold_rows, choices
        )

    def blended(self, pool: Pool) -> Iterator[Vectors]:
        """Yield the exported vectors, with those of nodes that have few edges turned a little."""
        rows_of, nodes_of = IdIndex(self._table.ids), IdIndex(self._edges.ids)
        degrees = np.append(self._edges.degrees, np.float32(_UNKNOWN_DEGREE))
        for piece in self._spool.pieces():
            rows, nodes = rows_of.positions_of(piece.ids), nodes_of.positions_of(piece.ids)
            shares = content_share(
                degrees[nodes.clip(max=len(degrees) - 1)], self.predictor.even_degree
            )
            is_blended = (shares > 0) & (rows != NO_ROW)
            is_blended[is_blended] = self._has_features[rows[is_blended]]
            if len(at := np.flatnonzero(is_blended)):
                predicted = np.concatenate(list(self._predict(rows[at].astype(np.intp), pool)))
                metric = self.predictor.model.metric
                piece.values[at] = blended(piece.values[at], predicted, shares[at], metric)
                self._blends += len(at)
            yield piece

    def predicted(self, node_type: NodeType, pool: Pool) -> Iterator[Vectors]:
        """Yield vectors for the rows that have none."""
        rows = in_pieces(self._table.columns, self._cold_rows)
        for some, values in zip(rows, self._predict(self._cold_rows, pool), strict=True):
            yield Vectors(node_type, self._table.ids.take(some), values, np.ones(len(some), bool))

    def note(self, node_type: NodeType) -> str:
        explained = dict.fromkeys((column.spec.name for column in self._table.columns), 0.0)
        for choice in self.predictor.choices:
            for column, _ in choice.parts:
                explained[self._table.columns[column].spec.name] += choice.explained / len(
                    choice.parts
                )
        ranked = sorted(explained.items(), key=lambda entry: -entry[1])
        shares = ", ".join(f"{excerpt(name)} {share:.0%}" for name, share in ranked[:10])
        return (
            f"Features gave vectors to {len(self._cold_rows):,} {node_type} nodes with no edge, "
            f"and were blended into {self._blends:,} with few. The share of the trained vectors' "
            f"variance that each column explains: {shares}."
        )

    def _predict(self, rows: NDArray[np.intp], pool: Pool) -> Iterator[Floats]:
        columns, model = self._table.columns, self.predictor.model
        return pool.stream(
            lambda some: model.predict(Rows(columns, some)), in_pieces(columns, rows)
        )


def _joined(first: Column, second: Column) -> Column:
    return Column(
        first.spec,
        np.concatenate([first.present, second.present]),
        np.concatenate([first.numbers, second.numbers]),
        Ids.join([first.texts, second.texts]),
        np.concatenate([first.counts, second.counts]),
    )
