"""Declares `auto`. The config may settle the model. Otherwise validation picks a ranking model."""

from dataclasses import replace

from shardwalk.config.schema import Schema
from shardwalk.config.settings import Config
from shardwalk.models.als.method import Als
from shardwalk.models.als.spec import ALS
from shardwalk.models.ease.method import Ease
from shardwalk.models.gnn import spec as gnn
from shardwalk.models.lightgcn.method import LightGcn
from shardwalk.models.lightgcn.spec import LIGHTGCN
from shardwalk.models.ranking.spec import ranking_spec
from shardwalk.models.skipgram import spec as skipgram
from shardwalk.models.spec import ModelSpec

_DEFAULTS = Config(model="auto", etype2files={})
_LIGHTGCN_KEYS = (
    *("loss", "positives", "propagation", "sample_num_list", "batch_size"),
    *("num_layers", "res_alpha", "temperature"),
)


def _settled(config: Config) -> ModelSpec | None:
    """Return the model that the config's keys or its node types call for, if they do."""

    def sets(*keys: str) -> bool:
        return any(getattr(config, key) != getattr(_DEFAULTS, key) for key in keys)

    is_one_type = len(Schema.of(config).types) == 1
    walk_model = skipgram.DEEPWALK if is_one_type else skipgram.METAPATH2VEC
    rules = (
        (sets("encoder"), gnn.CUSTOM),
        (sets("labels"), gnn.DECOUPLED_GCN),
        (sets("regularization"), ALS),
        (sets(*_LIGHTGCN_KEYS), LIGHTGCN),
        (sets("p", "q"), skipgram.NODE2VEC),
        (sets("meta_path"), skipgram.METAPATH2VEC),
        (is_one_type or sets("walk_len", "walk_times", "win_size", "symmetry"), walk_model),
    )
    return next((spec for applies, spec in rules if applies), None)


# The methods' rates and negatives are not alike, so `auto` reads neither key.
AUTO = replace(
    ranking_spec("auto", [LightGcn, Ease, Als], set()),
    variant=_settled,
    family="other",
    chooses_model=True,
)
