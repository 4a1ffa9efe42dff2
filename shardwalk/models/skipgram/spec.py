"""Declares the three walk models, which differ only in how they walk."""

from functools import partial

from shardwalk.models.gnn.spec import with_features
from shardwalk.models.skipgram.export import export_vectors
from shardwalk.models.skipgram.footprint import WalkFootprint
from shardwalk.models.skipgram.tables import table_specs
from shardwalk.models.skipgram.trainer import SkipGramTrainer
from shardwalk.models.spec import ModelSpec
from shardwalk.models.walks import WalkStyle


def _walk_model(name: str, walks: WalkStyle) -> ModelSpec:
    return ModelSpec(
        name=name,
        keys=walks.keys | {"walk_times", "neg_num", "lr", "weighting", "spectral_start"},
        tables=table_specs,
        trainer=partial(SkipGramTrainer, name=name, style=walks),
        exporter=export_vectors,
        # The native kernel cannot learn from features, so torch trains on the same walks.
        variant=lambda config: with_features(name, walks) if config.has_features else None,
        memory=partial(WalkFootprint, style=walks),
        family="walk",
        walks=walks,
        export_needs_graph=False,
    )


DEEPWALK = _walk_model("deepwalk", WalkStyle(5, follows_metapaths=False))
NODE2VEC = _walk_model("node2vec", WalkStyle(5, follows_metapaths=False, is_biased=True))
METAPATH2VEC = _walk_model("metapath2vec", WalkStyle(3))
