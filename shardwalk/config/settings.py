"""The whole config: the keys of every group, and those that say where results go."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from shardwalk.config.keys import OPERATIONAL, Settings
from shardwalk.config.training import TrainingOptions

OutputFormat = Literal["tsv", "npy", "parquet", "word2vec", "graph4rec"]
LATEST = "latest"
PATH_KEYS = (
    *(
        "etype2files",
        "ntype2files",
        "features",
        "names",
        "labels",
        "encoder",
        "eval",
        "warm_start_from",
    ),
    *("cache_dir", "save_dir", "output_dir", "log_dir"),
)
Ratio = Annotated[float, Meta(ge=0, le=1)]


class Gate(Settings, frozen=True):
    """The floors that a result must reach. A floor of 0 is off."""

    min_recall: Annotated[Ratio, Meta(description="A floor on `eval`'s recall.")] = 0.0
    min_recall_ratio: Annotated[
        Ratio | None,
        Meta(
            description="A floor on `eval`'s recall, as a share of the published run's. By default "
            "0.7, and a fall that chance can explain passes."
        ),
    ] = None
    min_node_ratio: Annotated[Ratio | None, Meta(description="Likewise for each type's nodes.")] = (
        None
    )
    min_edge_ratio: Annotated[
        Ratio | None, Meta(description="Likewise for each relation's edges.")
    ] = None
    max_left_out_rise: Annotated[
        Ratio,
        Meta(
            description="How far the share of a relation's rows that are not edges may rise above "
            "the published run's."
        ),
    ] = 0.1

    @property
    def needs_score(self) -> bool:
        """Whether the user has set a floor on the score, so that a result without one fails."""
        return bool(self.min_recall or self.min_recall_ratio)


class Config(TrainingOptions, frozen=True, kw_only=True):
    """Every key of a config file."""

    compression: Annotated[
        Literal["auto", "none", "bf16", "int8", "powersgd"],
        Meta(description="Of what travels between processes.", extra=OPERATIONAL),
    ] = "auto"
    save_seconds: Annotated[
        float, Meta(gt=0, le=1e9, description="Time between checkpoints.", extra=OPERATIONAL)
    ] = 600.0
    wait_seconds: Annotated[
        float,
        Meta(
            gt=0,
            le=1e9,
            description="How long to wait for a server that does not answer.",
            extra=OPERATIONAL,
        ),
    ] = 600.0
    save_dir: Annotated[
        str, Meta(description="Checkpoints go to `<save_dir>/<task_name>/`.", extra=OPERATIONAL)
    ] = "checkpoints"
    output_dir: Annotated[
        str,
        Meta(
            description="Embeddings go to `<output_dir>/<task_name>/`. It may be a URL.",
            extra=OPERATIONAL,
        ),
    ] = "embeddings"
    log_dir: Annotated[
        str, Meta(description="Log files go to `<log_dir>/<task_name>/`.", extra=OPERATIONAL)
    ] = "logs"
    output_format: Annotated[
        OutputFormat, Meta(description="The form of the embeddings.", extra=OPERATIONAL)
    ] = "tsv"
    names: Annotated[
        dict[str, str],
        Meta(
            description="For each node type, a file of `id<TAB>name` lines, for the report.",
            extra=OPERATIONAL,
        ),
    ] = {}
    publish_histories: Annotated[
        bool,
        Meta(
            description="Put each source's edges in the output, for `recommend` and `explain`.",
            extra=OPERATIONAL,
        ),
    ] = False
    gate: Annotated[
        Gate | None,
        Meta(
            description="Floors that a result must reach to be published. `null` turns them off.",
            extra=OPERATIONAL,
        ),
    ] = Gate()
    keep_outputs: Annotated[
        int,
        Meta(
            ge=0,
            le=1000,
            description="Earlier outputs to keep, for `shardwalk rollback`.",
            extra=OPERATIONAL,
        ),
    ] = 2
    tensorboard: Annotated[
        bool,
        Meta(
            description="Write event files to `<log_dir>/<task_name>/tensorboard/`.",
            extra=OPERATIONAL,
        ),
    ] = False
    metrics: Annotated[
        str | None,
        Meta(
            description="`PORT` on loopback, or `HOST:PORT`. Each process serves Prometheus "
            "metrics on the first free port from there.",
            extra=OPERATIONAL,
        ),
    ] = None

    @property
    def holds_out(self) -> bool:
        return bool(self.eval and self.eval.hold_out)


_DEFAULTS = Config(model="deepwalk", etype2files={})
_TRAINING_KEYS = [
    field
    for field in msgspec.structs.fields(Config)
    if field.type.__metadata__[0].extra != OPERATIONAL
]


def trained_with(config: Config, settings: dict[str, str]) -> Config:
    """Returns the config with every training key set as it was for a stored job."""
    stored = {
        field.name: msgspec.json.decode(settings[field.name], type=field.type)
        if field.name in settings
        else getattr(_DEFAULTS, field.name)
        for field in _TRAINING_KEYS
    }
    return msgspec.structs.replace(config, **stored)


def training_settings(config: Config) -> dict[str, str]:
    """Returns the keys that, with the graph, decide a job's result, each as JSON."""
    # The rest of the path may differ between machines.
    source = config.warm_start_from and config.warm_start_from.rstrip("/").rpartition("/")[2]
    values = {"warm_start_from": source and source.partition("?")[0]}
    values |= {field.name: getattr(config, field.name) for field in _TRAINING_KEYS}
    return {key: msgspec.json.encode(value).decode() for key, value in values.items()}


def with_absent_keys(stored: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Fills in what an older release did not store: a key's default, or else today's value."""
    return current | training_settings(_DEFAULTS) | stored


def differences(ours: dict[str, str], theirs: dict[str, str], where: str) -> str:
    """Names each key that differs, or gives "" if none does."""
    return "; ".join(
        f"{key} is {ours.get(key, 'absent')} here but {theirs.get(key, 'absent')} {where}"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    )
