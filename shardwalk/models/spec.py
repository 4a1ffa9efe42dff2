"""`ModelSpec`, in which a model declares everything that the rest of the project asks of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from shardwalk.config.settings import Config
from shardwalk.formats.embeddings import Vectors
from shardwalk.formats.job import Position, TableSpec
from shardwalk.models.base import Trainer, WorkerContext
from shardwalk.models.export import Export
from shardwalk.models.walks import WalkStyle
from shardwalk.models.warm_start import warm_tables
from shardwalk.serving.fold_in import FoldIn
from shardwalk.sizing.graph_size import GraphSize
from shardwalk.sizing.job_footprint import Deployment, JobFootprint

PlaceOf = Callable[[str], str]
"""Says where a config key was set, such as "job.yaml, line 7"."""
MakeFootprint = Callable[[Config, GraphSize, Deployment, bool, list[TableSpec]], JobFootprint]


@dataclass(frozen=True)
class History:
    """What a model has to tell about one job, for the report."""

    validation: list[float] = field(default_factory=list)
    """This job's own validation recall, each time that it was measured."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the reader."""
    choices: dict[str, str | float] = field(default_factory=dict)
    """The settings that the model chose by itself."""
    fold_ins: dict[str, FoldIn] = field(default_factory=dict)
    """How serving turns a history into a vector, for each type of source."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """One model. The module that defines it must import torch only inside functions."""

    name: str
    keys: frozenset[str]
    """The config keys that it reads, beside those that all models read."""
    tables: Callable[[Config], list[TableSpec]]
    """What it learns. Each table has one row for each node, and is saved in checkpoints."""
    trainer: Callable[[WorkerContext], Trainer]
    exporter: Callable[[Export], Iterator[Vectors]]
    """Turns a checkpoint into vectors whose dot products rank."""
    validate: Callable[[Config, PlaceOf], None] = lambda config, place_of: None
    """Raises `UserError` for settings that cannot work. It reads no file."""
    variant: Callable[[Config], "ModelSpec | None"] = lambda config: None
    """Returns another spec, if that one serves this config."""
    memory: MakeFootprint = JobFootprint
    """A subclass adds the trainer's working memory to the graph and the tables."""
    history: Callable[[Position], History] = lambda position: History()
    """Reads the state that the trainer left in `position.notes`."""
    family: Literal["walk", "ranking", "other"] = "other"
    """It tells `fit` whether edges with no named types join one node type, or users and items."""
    walks: WalkStyle = field(default_factory=WalkStyle)
    require_installed: Callable[[Config], None] = lambda config: None
    """Raises `UserError` if something that training needs, such as torch, is missing."""
    learns_features: Callable[[Config], bool] = lambda config: False
    """Whether it trains on the nodes' features. Otherwise they are blended in at export."""
    pushes_gradients: bool = False
    """Whether it trains through `Tables.pull` and `push`, which an aggregator can serve."""
    export_needs_graph: bool = True
    """Whether the trained nodes' vectors depend on the edges as well as on the tables."""
    chooses_model: bool = False
    """Whether it picks one of the other models. A warm start then keeps its source's model."""

    def footprint(
        self, config: Config, graph: GraphSize, on: Deployment, mapped: bool = False
    ) -> JobFootprint:
        """Estimate what a job on a graph of this size costs each process."""
        return self.memory(config, graph, on, mapped, self.tables(config) + warm_tables(config))
