"""Declares `als`. It is the quick model, so on plain pairs it makes no trials."""

from shardwalk.models.als.method import Als
from shardwalk.models.ranking.spec import ranking_spec

ALS = ranking_spec("als", [Als], {"regularization"}, is_quick=True)
