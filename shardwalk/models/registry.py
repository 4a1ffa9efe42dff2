"""The models. A module here is imported only when it is used, for torch takes seconds to load."""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import Vectors
from shardwalk.models.base import Model, Trainer, WorkerContext
from shardwalk.models.export import Export
from shardwalk.models.gnn.plain_lightgcn import export_plain_lightgcn
from shardwalk.models.skipgram.export import MODEL
from shardwalk.sizing.limits import is_skip_gram

if TYPE_CHECKING:
    from shardwalk.models.gnn.model import MakeEncoder

# Each gradient model's module, and the encoder in it.
_ENCODERS = {
    **dict.fromkeys(("deepwalk", "node2vec", "metapath2vec", "lightgcn"), "decoupled:LightGcn"),
    "decoupled_gcn": "decoupled:DecoupledGcn",
    "decoupled_gat": "decoupled:DecoupledGat",
    "graphsage": "layered:GraphSage",
    "gat": "layered:Gat",
    "gin": "layered:Gin",
    "gatne": "layered:Gatne",
    "custom": "custom:Custom",
}


def model_of(config: Config) -> Model:
    if is_skip_gram(config):
        return MODEL
    is_plain = config.model == "lightgcn" and not config.has_features
    return Model(_gradient_step, export_plain_lightgcn if is_plain else _gradient_export)


def encoder_of(config: Config) -> "MakeEncoder":
    module, _, name = _ENCODERS[config.model].partition(":")
    return getattr(importlib.import_module(f"shardwalk.models.gnn.encoders.{module}"), name)


def require_trainable(config: Config) -> None:
    if not is_skip_gram(config) and importlib.util.find_spec("torch") is None:
        what = f"{config.model}{' with features' * config.has_features}"
        raise UserError(
            "model",
            f"{what} needs torch, which is not installed",
            "Install it with: pip install torch==2.13.0",
        )
    if config.encoder:
        from shardwalk.models.gnn.encoders.custom import users_class

        users_class(config)


def _gradient_step(bench: WorkerContext) -> Trainer:
    from shardwalk.models.gnn.trainer import GradientTrainer

    return GradientTrainer(bench, encoder_of(bench.config))


def _gradient_export(export: Export) -> Iterator[Vectors]:
    require_trainable(export.config)
    from shardwalk.models.gnn.inference import infer_with

    return infer_with(encoder_of(export.config), export)
