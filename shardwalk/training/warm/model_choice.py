"""Keeps a model that chooses for itself from changing between one warm night and the next."""

from msgspec.structs import replace

from shardwalk.config.settings import Config, trained_with
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.formats.embeddings import read_manifest
from shardwalk.models.registry import MODELS, history_of, model_of, require_trainable
from shardwalk.params.checkpoint_client import CheckpointClient
from shardwalk.training.warm.source import WarmStartSource, find_earlier


def with_model_of_source(config: Config, checkpoints: CheckpointClient) -> Config:
    """Name the model that made the warm start's source, if the config leaves the choice open."""
    if not (config.warm_start_from and model_of(config).chooses_model):
        return config
    earlier = find_earlier(config, checkpoints)
    if earlier is None or (name := _model_of(earlier, config)) not in MODELS:
        return config
    log.debug("The model is %s, as in %s.", name, earlier.place)
    config = replace(config, model=name)
    require_trainable(config)
    return config


def _model_of(earlier: WarmStartSource, config: Config) -> str:
    if earlier.manifest:
        trained = trained_with(config, earlier.manifest.job.settings)
        chosen = history_of(trained, earlier.manifest).choices.get("model")
        return str(chosen or model_of(trained).name)
    try:
        manifest = read_manifest(earlier.place)
    except UserError:
        # Graph4Rec's embeddings have no manifest.
        return ""
    return str(manifest.chosen.get("model") or manifest.model)
