"""Declares the gradient models. torch takes seconds to load, so only functions import it."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import Vectors
from shardwalk.formats.job import Position
from shardwalk.models.base import Trainer, WorkerContext
from shardwalk.models.export import Export
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.models.gnn.footprint import GradientFootprint
from shardwalk.models.gnn.plain_lightgcn import export_plain_lightgcn
from shardwalk.models.gnn.schedule import TrainState
from shardwalk.models.gnn.tables import table_specs
from shardwalk.models.spec import History, ModelSpec, PlaceOf
from shardwalk.models.walks import WalkStyle

_STEP_KEYS = frozenset({"loss", "temperature", "batch_size", "neg_num", "lr", "weighting"})
_LAYER_KEYS = _STEP_KEYS | {"positives", "num_layers", "sample_num_list", "propagation"}


def _spec(name: str, architecture: Architecture, keys: frozenset[str]) -> ModelSpec:
    spec = ModelSpec(
        name=name,
        keys=keys | architecture.walks.keys,
        tables=table_specs,
        trainer=partial(_trainer, architecture),
        exporter=partial(_export, architecture),
        validate=partial(_validate, architecture),
        require_installed=_require_torch,
        memory=partial(GradientFootprint, architecture=architecture),
        history=_history,
        walks=architecture.walks,
        learns_features=architecture.takes_features,
        pushes_gradients=True,
    )

    def without_idle_keys(config: Config) -> ModelSpec:
        idle = set() if architecture.training_walks(config) else set(architecture.walks.keys)
        if config.loss == "bpr":
            idle.add("temperature")
        if config.labels:
            idle |= {"loss", "temperature", "neg_num", "positives", *architecture.walks.keys}
        return replace(spec, keys=spec.keys - idle)

    return replace(spec, variant=without_idle_keys)


def with_features(name: str, walks: WalkStyle) -> ModelSpec:
    """Declare a walk model that has features: a gradient model with no layers."""
    architecture = Architecture("decoupled:LightGcn", is_walk_model=True, walks=walks)
    return _spec(name, architecture, _STEP_KEYS)


def _validate(architecture: Architecture, config: Config, place_of: PlaceOf) -> None:
    if config.propagation == "full" and not architecture.is_decoupled:
        cause = f"{config.model} has no full propagation"
        remedy = "Leave propagation out, or use lightgcn, decoupled_gcn or decoupled_gat."
        raise UserError(place_of("propagation"), cause, remedy)
    entries = len(config.sample_num_list)
    if entries and config.num_layers not in (None, entries):
        cause = f"sample_num_list has {entries} entries, but num_layers is {config.num_layers}"
        remedy = "Give one for each layer, or leave num_layers out."
        raise UserError(place_of("sample_num_list"), cause, remedy)
    if architecture is _CUSTOM and not config.encoder:
        remedy = "Name your torch module, as in `encoder: file.py:Class`."
        raise UserError(place_of("model"), "`model: custom` needs an encoder", remedy)


def _require_torch(config: Config) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UserError(
            "model",
            f"{config.model}{' with features' * config.has_features} needs torch, which is not "
            "installed",
            "Install its CPU build, as https://pytorch.org/get-started/locally/ describes.",
        )
    if config.encoder:
        from shardwalk.models.gnn.encoders.custom import users_class

        users_class(config)


def _trainer(architecture: Architecture, context: WorkerContext) -> Trainer:
    from shardwalk.models.gnn.trainer import GradientTrainer

    return GradientTrainer(context, architecture)


def _export(architecture: Architecture, export: Export) -> Iterator[Vectors]:
    if architecture.exports_without_torch(export.config):
        return export_plain_lightgcn(export)
    _require_torch(export.config)
    from shardwalk.models.gnn.inference import export_with_torch

    return export_with_torch(export, architecture)


def _history(position: Position) -> History:
    state = TrainState.decode(position.notes)
    if position.warm_start and not state.has_validated:
        note = (
            "This run has no validation curve. It started from vectors that had seen the "
            "validation edges, so it trained on all edges from the start."
        )
        return History(notes=[note])
    return History(state.scores)


_KEYS = _LAYER_KEYS | {"res_alpha"}
# A user's own encoder is taken to need as much memory as GIN.
_CUSTOM = Architecture("custom:Custom", activations=10)

LIGHTGCN = _spec("lightgcn", Architecture("decoupled:LightGcn", is_decoupled=True), _KEYS)
GRAPHSAGE = _spec("graphsage", Architecture("layered:GraphSage", activations=4), _KEYS)
GAT = _spec("gat", Architecture("layered:Gat", activations=4, has_edge_attention=True), _KEYS)
GIN = _spec("gin", Architecture("layered:Gin", activations=10), _KEYS)
GATNE = _spec("gatne", Architecture("layered:Gatne", activations=12), _KEYS)
DECOUPLED_GCN = _spec(
    "decoupled_gcn",
    Architecture("decoupled:DecoupledGcn", activations=4, is_decoupled=True),
    _KEYS | {"labels"},
)
DECOUPLED_GAT = _spec(
    "decoupled_gat",
    Architecture("decoupled:DecoupledGat", activations=6, is_decoupled=True),
    _KEYS | {"labels"},
)
CUSTOM = _spec("custom", _CUSTOM, _LAYER_KEYS | {"encoder"})
