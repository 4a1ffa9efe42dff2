"""The models. A module here is imported only when it is used, for torch takes seconds to load."""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardwalk_core.embeddings import Vectors
from shardwalk_core.errors import UserError
from shardwalk_core.settings import Config
from shardwalk_core.sizing import is_skip_gram
from trainer.export import Export
from trainer.models import skip_gram
from trainer.models.plain_lightgcn import export_plain_lightgcn
from trainer.step import Bench, Model, Step

if TYPE_CHECKING:
    from trainer.gradient.network import MakeEncoder

# Each gradient model's module, and the encoder in it.
_ENCODERS = {
    **dict.fromkeys(("deepwalk", "node2vec", "metapath2vec", "lightgcn"), "smoothers:LightGcn"),
    "decoupled_gcn": "smoothers:DecoupledGcn",
    "decoupled_gat": "smoothers:DecoupledGat",
    "graphsage": "layered:GraphSage",
    "gat": "layered:Gat",
    "gin": "layered:Gin",
    "gatne": "layered:Gatne",
    "custom": "custom:Custom",
}


def model_of(config: Config) -> Model:
    if is_skip_gram(config):
        return skip_gram.MODEL
    is_plain = config.model == "lightgcn" and not config.has_features
    return Model(_gradient_step, export_plain_lightgcn if is_plain else _gradient_export)


def encoder_of(config: Config) -> "MakeEncoder":
    module, _, name = _ENCODERS[config.model].partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def require_trainable(config: Config) -> None:
    if not is_skip_gram(config) and importlib.util.find_spec("torch") is None:
        what = f"{config.model}{' with features' * config.has_features}"
        raise UserError(
            "model",
            f"{what} needs torch, which is not installed",
            "Install it with: pip install torch==2.13.0",
        )
    if config.encoder:
        from trainer.models.custom import users_class

        users_class(config)


def _gradient_step(bench: Bench) -> Step:
    from trainer.gradient.step import GradientStep

    return GradientStep(bench, encoder_of(bench.config))


def _gradient_export(export: Export) -> Iterator[Vectors]:
    require_trainable(export.config)
    from trainer.gradient.inference import infer_with

    return infer_with(encoder_of(export.config), export)
