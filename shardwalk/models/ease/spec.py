"""Declares `ease`."""

from dataclasses import replace

from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.models.ease.method import Ease
from shardwalk.models.ranking.spec import ranking_spec, validate
from shardwalk.models.ranking.trainer import target_of
from shardwalk.models.spec import PlaceOf


def _validate(config: Config, place_of: PlaceOf) -> None:
    validate(config, place_of)
    if (target := target_of(config)).source == target.destination:
        cause = f"ease ranks one node type for another, and {target} has only one"
        raise UserError(place_of("model"), cause, "Set `target`, or use `model: lightgcn`.")


EASE = replace(ranking_spec("ease", [Ease], set()), validate=_validate)
