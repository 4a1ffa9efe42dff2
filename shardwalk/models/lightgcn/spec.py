"""Declares `lightgcn`. It is native, unless the config asks for something that takes autograd."""

from collections.abc import Iterator
from dataclasses import replace

from shardwalk.config.settings import Config
from shardwalk.formats.embeddings import Vectors
from shardwalk.formats.job import Position
from shardwalk.models.export import Export
from shardwalk.models.gnn import spec as gnn
from shardwalk.models.lightgcn.method import LightGcn
from shardwalk.models.ranking.spec import ranking_spec
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.spec import History, ModelSpec

_NATIVE = ranking_spec(
    "lightgcn",
    [LightGcn],
    {"loss", "positives", "propagation", "num_layers", "res_alpha", "temperature", "neg_num", "lr"},
)


def needs_autograd(config: Config) -> bool:
    return bool(
        config.has_features
        or config.loss != "softmax"
        or config.positives != "edges"
        or config.propagation == "sampled"
        or config.sample_num_list
        or config.batch_size
        or not config.symmetry
    )


def _trained_by(position: Position) -> ModelSpec:
    """Every job of version 0.1 trained with torch, whatever its config."""
    return _NATIVE if RankingState.decode(position.notes).model else gnn.LIGHTGCN


def _export(export: Export) -> Iterator[Vectors]:
    return _trained_by(export.checkpoint.manifest.position).exporter(export)


def _history(position: Position) -> History:
    return _trained_by(position).history(position)


LIGHTGCN = replace(
    _NATIVE,
    variant=lambda config: gnn.LIGHTGCN if needs_autograd(config) else None,
    exporter=_export,
    history=_history,
)
