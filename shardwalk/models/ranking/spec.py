"""Builds the `ModelSpec` of a ranking model from the methods that it may train."""

from collections.abc import Sequence
from functools import partial

from shardwalk.config.schema import Schema
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.formats.job import TableSpec
from shardwalk.models.ranking.export import export_vectors
from shardwalk.models.ranking.footprint import RankingFootprint
from shardwalk.models.ranking.method import DEGREE, Method
from shardwalk.models.ranking.state import history
from shardwalk.models.ranking.trainer import RankingTrainer, target_of
from shardwalk.models.spec import ModelSpec, PlaceOf


def ranking_spec(
    name: str, methods: Sequence[type[Method]], keys: set[str], is_quick: bool = False
) -> ModelSpec:
    """The first method's tables must include those of the others."""
    return ModelSpec(
        name=name,
        keys=frozenset({"target", "relation_weights", *keys}),
        tables=lambda config: [*methods[0].tables(config), TableSpec(DEGREE, 1)],
        trainer=partial(RankingTrainer, methods=methods, is_quick=is_quick),
        exporter=partial(export_vectors, methods=methods),
        validate=validate,
        memory=partial(RankingFootprint, methods=methods, is_quick=is_quick),
        history=history,
        family="ranking",
    )


def validate(config: Config, place_of: PlaceOf) -> None:
    if not config.symmetry:
        cause = f"{config.model} learns from both ends of each edge, so it needs symmetry"
        raise UserError(place_of("symmetry"), cause, "Leave symmetry out.")
    target_of(config, place_of("target"))
    for name in config.relation_weights:
        Schema.of(config).relation(name, place_of("relation_weights"))
