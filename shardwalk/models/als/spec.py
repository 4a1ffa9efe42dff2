"""Declares `als`. It is the quick model, so it takes its settings from the graph with no trials."""

from shardwalk.models.als.method import Als
from shardwalk.models.ranking.spec import ranking_spec

ALS = ranking_spec("als", [Als], {"regularization"}, validates=False)
