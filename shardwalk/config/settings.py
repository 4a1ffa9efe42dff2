"""The whole config: the keys of every group, and those that say where results go."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from shardwalk.config.keys import OPERATIONAL, Operational, Settings
from shardwalk.config.reading import Evaluation
from shardwalk.config.training import TrainingOptions

OutputFormat = Literal["tsv", "npy", "parquet", "word2vec", "graph4rec"]
LATEST = "latest"
INPUT_KEYS = ("etype2files", "ntype2files", "features", "names", "labels", "eval")
FOLDER_KEYS = ("cache_dir", "save_dir", "output_dir", "log_dir")
PATH_KEYS = (*INPUT_KEYS, "encoder", "warm_start_from", *FOLDER_KEYS)
Ratio = Annotated[float, Meta(ge=0, le=1)]


class Gate(Settings, frozen=True):
    """The floors that a result must reach. A floor of 0 is off."""

    min_recall: Ratio = 0.0
    """A floor on `eval`'s recall."""
    min_recall_ratio: Ratio | None = None
    """A floor on `eval`'s recall, as a share of the published run's. By default 0.7, and a fall
    that chance can explain passes."""
    min_node_ratio: Ratio | None = None
    """Likewise for each type's nodes."""
    min_edge_ratio: Ratio | None = None
    """Likewise for each relation's edges."""
    max_left_out_rise: Ratio = 0.1
    """How far the share of a relation's rows that are not edges may rise above the published
    run's."""

    @property
    def needs_score(self) -> bool:
        """Whether the user has set a floor on the score, so that a result without one fails."""
        return bool(self.min_recall or self.min_recall_ratio)


class Config(TrainingOptions, frozen=True, kw_only=True):
    """Every key of a config file."""

    compression: Operational[Literal["auto", "none", "bf16", "int8", "powersgd"]] = "auto"
    """Of what travels between processes."""
    save_seconds: Operational[Annotated[float, Meta(gt=0, le=1e9)]] = 600.0
    """Time between checkpoints."""
    wait_seconds: Operational[Annotated[float, Meta(gt=0, le=1e9)]] = 600.0
    """How long to wait for a server that does not answer."""
    save_dir: Operational[str] = "checkpoints"
    """Checkpoints go to `<save_dir>/<task_name>/`."""
    output_dir: Operational[str] = "embeddings"
    """Embeddings go to `<output_dir>/<task_name>/`. It may be a URL."""
    log_dir: Operational[str] = "logs"
    """Log files go to `<log_dir>/<task_name>/`."""
    output_format: Operational[OutputFormat] = "tsv"
    """The form of the embeddings."""
    names: Operational[dict[str, str]] = {}
    """For each node type, a file of `id<TAB>name` lines, for the report."""
    publish_histories: Operational[bool] = False
    """Put each source's edges in the output, for `recommend` and `explain`."""
    gate: Operational[Gate | None] = Gate()
    """Floors that a result must reach to be published. `null` turns them off."""
    keep_outputs: Operational[Annotated[int, Meta(ge=0, le=1000)]] = 2
    """Earlier outputs to keep, for `shardwalk rollback`."""
    tensorboard: Operational[bool] = False
    """Write event files to `<log_dir>/<task_name>/tensorboard/`."""
    metrics: Operational[str | None] = None
    """`PORT` on loopback, or `HOST:PORT`. Each process serves Prometheus metrics on the first free
    port from there."""

    @property
    def holds_out(self) -> bool:
        return bool(self.eval and self.eval.hold_out)


_DEFAULTS = Config(model="deepwalk", etype2files={})
_TRAINING_KEYS = [
    field for field in msgspec.structs.fields(Config) if OPERATIONAL not in get_args(field.type)
]


def trained_with(config: Config, settings: dict[str, str]) -> Config:
    """Returns the config with every training key set as it was for a stored job."""
    stored = {
        field.name: msgspec.json.decode(settings[field.name], type=field.type)
        if field.name in settings
        else getattr(_DEFAULTS, field.name)
        for field in _TRAINING_KEYS
    }
    return replace(config, **stored)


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


def with_paths(config: Config, keys: Iterable[str], change: Callable[[str], str]) -> Config:
    """Returns the config with `change` applied to each path under those keys."""

    def changed(value: object) -> object:
        if isinstance(value, dict):
            return {name: change(path) for name, path in value.items()}
        if isinstance(value, Evaluation):
            return replace(value, test=changed(value.test), labels=changed(value.labels))
        return change(value) if isinstance(value, str) else value

    return replace(config, **{key: changed(getattr(config, key)) for key in keys})


def differences(ours: dict[str, str], theirs: dict[str, str], where: str) -> str:
    """Names each key that differs, or gives "" if none does."""
    return "; ".join(
        f"{key} is {ours.get(key, 'absent')} here but {theirs.get(key, 'absent')} {where}"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    )
