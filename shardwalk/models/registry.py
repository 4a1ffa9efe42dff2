"""The list of models, and the only place where a model is looked up by its name.

To add a model, write a folder with a `ModelSpec`, and add that spec to `MODELS`.
"""

from collections.abc import Callable, Collection

from shardwalk.config.settings import Config
from shardwalk.errors import UserError, excerpt, nearest_hint
from shardwalk.formats.checkpoint import Manifest
from shardwalk.models.als.spec import ALS
from shardwalk.models.auto.spec import AUTO
from shardwalk.models.ease.spec import EASE
from shardwalk.models.gnn import spec as gnn
from shardwalk.models.lightgcn.spec import LIGHTGCN
from shardwalk.models.skipgram import spec as skipgram
from shardwalk.models.spec import History, ModelSpec, PlaceOf
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.job_footprint import Deployment, JobFootprint

MODELS: dict[str, ModelSpec] = {
    spec.name: spec
    for spec in (
        AUTO,
        ALS,
        EASE,
        LIGHTGCN,
        skipgram.DEEPWALK,
        skipgram.NODE2VEC,
        skipgram.METAPATH2VEC,
        gnn.GRAPHSAGE,
        gnn.GAT,
        gnn.GIN,
        gnn.GATNE,
        gnn.DECOUPLED_GCN,
        gnn.DECOUPLED_GAT,
        gnn.CUSTOM,
    )
}
# A model that ignored one of these keys would learn something other than what was asked for. So
# it refuses the key, with this further advice.
_ESSENTIAL_KEYS = {"encoder": "", "labels": " To score on labels, set eval.labels."}


def model_named(name: str, place: str = "model") -> ModelSpec:
    """Look a model up. `place` says where the user wrote its name."""
    if name not in MODELS:
        raise UserError(place, f"{excerpt(name)} is not a model", nearest_hint(name, MODELS))
    return MODELS[name]


def model_of(config: Config, place_of: PlaceOf = str) -> ModelSpec:
    """Return the spec that serves a config: the model that it names, or a variant of that."""
    spec = model_named(config.model, place_of("model"))
    while variant := spec.variant(config):
        spec = variant
    return spec


def validate(config: Config, place_of: PlaceOf = str, given: Collection[str] = ()) -> list[str]:
    """Refuse model settings that cannot work, and return warnings about `given` keys it ignores."""
    spec = model_of(config, place_of)
    for key, advice in _ESSENTIAL_KEYS.items():
        if getattr(config, key) and key not in spec.keys:
            remedy = f"Use `model: {'` or `'.join(_models_with(key))}`, or leave {key} out.{advice}"
            raise UserError(place_of(key), f"{config.model} takes no {key}", remedy)
    spec.validate(config, place_of)
    ignored = [key for key in given if key not in spec.keys and _models_with(key)]
    if not ignored:
        return []
    return [f"{config.model} ignores these keys with this config: {', '.join(sorted(ignored))}."]


def require_trainable(config: Config) -> None:
    """Check that this installation can train the config's model, before any edge is read."""
    validate(config)
    model_of(config).require_installed(config)


def footprint_of(config: Config) -> Callable[[GraphSize, Deployment, bool], JobFootprint]:
    """Return the estimate that the memory guard uses: what a job cannot do without."""
    spec = model_of(config)
    return lambda graph, on, mapped: spec.footprint(config, graph, on, mapped).unavoidable


def history_of(config: Config, manifest: Manifest) -> History:
    """Return a job's validation curve and notes. `config` has the settings that trained it."""
    return model_of(config).history(manifest.position)


def _models_with(key: str) -> list[str]:
    return [name for name, spec in MODELS.items() if key in spec.keys]
