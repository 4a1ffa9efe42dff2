"""The keys that say how the edges are stored as a graph."""

from typing import Annotated, Literal

from msgspec import Meta

from shardwalk.config.keys import FOLDER_NAME, Operational
from shardwalk.config.reading import ReadOptions
from shardwalk.machine import allowed_cores


class GraphOptions(ReadOptions, frozen=True, kw_only=True):
    """Everything that loading a graph needs. It says nothing of a model."""

    task_name: Operational[Annotated[str, Meta(pattern=FOLDER_NAME)]] = "job"
    """Names the job's folders. By default, the config file's stem."""
    shard_num: Annotated[int, Meta(ge=1, le=1_000_000)] = 1000
    """Virtual shards, which graph servers divide up."""
    min_count: Annotated[int, Meta(ge=1, le=10**12)] = 1
    """Leave out nodes that are in fewer input edges."""
    weighting: Literal["auto", "raw", "log", "none"] | None = None
    """How the total weight w of a pair and its repeats counts: as w (`raw`), as log(1 + w), or as 1
    (`none`). By default, the ranking models choose by validation, and the others take it raw."""
    cache_dir: Operational[str | None] = None
    """Keep the packed graph here, and run from it."""
    slots: list[str] = []
    """The slots in the node files to use as features."""
    dense_features: bool = False
    """Use the numbers in the node files as features."""

    @property
    def thread_count(self) -> int:
        return self.threads or allowed_cores()

    @property
    def stored_weighting(self) -> str:
        """The weighting that the loader applies. A model that chooses its own needs raw weights."""
        return self.weighting if self.weighting in ("log", "none") else "raw"

    @property
    def has_features(self) -> bool:
        return bool(self.slots or self.dense_features)
