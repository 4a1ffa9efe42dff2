"""Reads the edges and feature tables that callers pass to `load` and `fold_in`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from shardwalk._native import NO_ROW
from shardwalk.config.loading import locate_input
from shardwalk.config.reading import ReadOptions
from shardwalk.config.schema import Relation
from shardwalk.csr import Csr
from shardwalk.data.batches import EdgeSource
from shardwalk.data.catalogue import read_catalogue
from shardwalk.data.frames import as_edges
from shardwalk.data.sources import later_source
from shardwalk.data.staging import explained, staged
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.formats.histories import EdgeLists
from shardwalk.formats.manifest import EmbeddingsManifest
from shardwalk.ids import Ids
from shardwalk.serving.features import FeatureModel
from shardwalk.serving.run import LoadedRun


def read_edges(
    edges: Any, manifest: EmbeddingsManifest, overrides: Mapping[str, Any]
) -> dict[str, EdgeLists]:
    """Reads anything that `fit` takes, with the columns and conditions that training used."""
    found = {}
    with staged() as staging:
        for name, given in _by_relation(edges, manifest).items():
            with explained(given, name):
                table = as_edges(given, has_columns="columns" in overrides)
            path = locate_input(
                staging.edges_path(table, name, Relation.parse(name), False), [Path()]
            )
            options = _options(manifest, name, path, overrides)
            found[name] = edge_lists(later_source(path, options, name))
    return found


def with_features(run: LoadedRun, node_type: str, table: Any) -> LoadedRun:
    """Gives a vector to each row of a feature table whose node has none yet."""
    nodes, stored = run.of(node_type), run.side_files.get(FeatureModel.file_name(node_type))
    if stored is None:
        cause = f"{node_type} was trained with no features"
        raise UserError("features", cause, f"Train with `features: {{{node_type}: TABLE}}`.")
    model = FeatureModel.decode(stored)
    with staged() as staging:
        path = locate_input(staging.path_of(table, f"features.{node_type}"))
        options = ReadOptions(
            etype2files={}, encoding=run.manifest.reading.get("encoding", "utf-8")
        )
        catalogue = read_catalogue(path, node_type, options, like=model.specs)
    new = np.flatnonzero(nodes.rows_of(catalogue.ids) == NO_ROW)
    return run.with_vectors(node_type, catalogue.ids.take(new), model.vectors(catalogue)[new])


def _by_relation(edges: Any, manifest: EmbeddingsManifest) -> dict[str, Any]:
    names = list(manifest.edges)
    if isinstance(edges, Mapping) and any(_is_relation(key) for key in edges):
        for name in edges.keys() - names:
            cause = f"training had no relation {excerpt(str(name))}"
            raise UserError("edges", cause, nearest_hint(str(name), names))
        return dict(edges)
    # Relations that took their rows from one table of events do so again.
    chosen = names if len(names) == 1 else list(manifest.reading.get("where", ()))
    if not chosen:
        remedy = f"Name the edges' relation, as in {{{names[0]!r}: edges}}."
        raise UserError("edges", f"training had the relations {', '.join(names)}", remedy)
    return dict.fromkeys(chosen, edges)


def _is_relation(key: object) -> bool:
    return isinstance(key, str) and "2" in key[1:-1]


def _options(
    manifest: EmbeddingsManifest, name: str, path: str, overrides: Mapping[str, Any]
) -> ReadOptions:
    keys = dict(manifest.reading) | {"etype2files": {name: path}}
    for key, value in overrides.items():
        if key == "columns":
            value = list(map(str, value))
        keys[key] = {name: value} if key in ("columns", "where", "format") else value
    try:
        return msgspec.convert(keys, ReadOptions)
    except msgspec.ValidationError as error:
        remedy = "Pass only keys that say how to read edges, such as columns and where."
        raise UserError("edges", str(error), remedy) from None


def edge_lists(source: EdgeSource) -> EdgeLists:
    batches = [parse() for _, parse in source.batches()]
    (sources, rows), (destinations, indices) = (
        Ids.join([Ids(*batch.ids(end)) for batch in batches]).distinct() for end in (0, 1)
    )
    # Without times, the rows are taken to be in the order in which they happened.
    times = np.zeros(len(rows))
    if source.timed and batches:
        times = np.nan_to_num(np.concatenate([batch.times() for batch in batches]), nan=-np.inf)
    order = np.lexsort((times, rows))
    weights = None
    if source.weighted and batches:
        weights = np.concatenate([batch.weights() for batch in batches])[order]
    sizes = np.bincount(rows, minlength=len(sources))
    return EdgeLists(sources, destinations, Csr.of_sizes(sizes, indices[order], weights))
