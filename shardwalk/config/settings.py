"""Every config key, with its type, limits, default and meaning."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Model = Literal[
    "deepwalk",
    "node2vec",
    "metapath2vec",
    "lightgcn",
    "graphsage",
    "gat",
    "gin",
    "gatne",
    "decoupled_gcn",
    "decoupled_gat",
    "custom",
]
OutputFormat = Literal["tsv", "npy", "parquet", "word2vec", "graph4rec"]
Separator = Literal["tab", "comma", "semicolon", "pipe", "space", "hive"]
# In the order of trial. The later ones are more likely to stand inside an id or a number.
SEPARATORS: dict[Separator, str] = {
    "hive": "\x01",
    "tab": "\t",
    "semicolon": ";",
    "comma": ",",
    "pipe": "|",
    "space": " ",
}

# Marks a key that changes how a job runs, but not what it computes. A job resumes across these.
_OPERATIONAL = {"operational": True}
# A folder name that cannot leave its parent or hide in it.
FOLDER_NAME = r"^[^./\x00-\x1f][^/\x00-\x1f]{0,199}\Z"
LATEST = "latest"
PATH_KEYS = (
    *("etype2files", "ntype2files", "names", "labels", "encoder", "eval", "warm_start_from"),
    *("cache_dir", "save_dir", "output_dir", "log_dir"),
)


class Settings(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    pass


class Evaluation(Settings, frozen=True):
    test: Annotated[
        str | None, Meta(description="Held-out edges, in the form of an edge file.")
    ] = None
    hold_out: Annotated[
        Annotated[float, Meta(gt=0, le=0.9)] | None,
        Meta(
            description=(
                "Or the share of the relation's edges to keep out of training, and score on."
            )
        ),
    ] = None
    time_column: Annotated[
        str | None,
        Meta(description="With this column, hold_out takes the latest edges, and not random ones."),
    ] = None
    etype: Annotated[
        str, Meta(description="The relation that they belong to. Needed if there are several.")
    ] = ""
    k: Annotated[int, Meta(ge=1, le=10_000, description="Length of each ranked list.")] = 20
    columns: Annotated[
        list[str],
        Meta(description="By default, the file is read with its relation's `columns` and `where`."),
    ] = []
    max_queries: Annotated[
        int, Meta(ge=1, le=10**10, description="With more held-out sources, a sample is scored.")
    ] = 100_000
    labels: Annotated[
        str | None, Meta(description="A file of `id<TAB>label` lines, to score a classifier on.")
    ] = None

    @property
    def has_edges(self) -> bool:
        return bool(self.test or self.hold_out)


Ratio = Annotated[float, Meta(ge=0, le=1)]


class Gate(Settings, frozen=True):
    min_recall: Annotated[Ratio, Meta(description="A floor on `eval`'s recall.")] = 0.0
    min_recall_ratio: Annotated[
        Ratio, Meta(description="A floor on the recall, as a share of the last published run's.")
    ] = 0.0
    min_node_ratio: Annotated[Ratio, Meta(description="Likewise for each type's nodes.")] = 0.0
    min_edge_ratio: Annotated[Ratio, Meta(description="Likewise for each relation's edges.")] = 0.0

    @property
    def needs_score(self) -> bool:
        return bool(self.min_recall or self.min_recall_ratio)


class Config(Settings, frozen=True):
    model: Annotated[Model, Meta(description="What to train.")]
    etype2files: Annotated[
        dict[str, str],
        Meta(
            min_length=1,
            max_length=1000,
            description="Each relation's edges: a file, a folder of parts, a glob or a URL.",
            extra=_OPERATIONAL,
        ),
    ]
    ntype2files: Annotated[
        dict[str, str], Meta(description="Each node type's node file.", extra=_OPERATIONAL)
    ] = {}
    task_name: Annotated[
        str,
        Meta(
            pattern=FOLDER_NAME,
            description="Names the job's folders. By default, the config file's stem.",
            extra=_OPERATIONAL,
        ),
    ] = "job"
    model_type: Annotated[
        str | None,
        Meta(
            description="Marks a config in Graph4Rec's style, and stands in for `model`.",
            extra=_OPERATIONAL,
        ),
    ] = None
    symmetry: Annotated[bool, Meta(description="Also store every edge backwards.")] = True
    shard_num: Annotated[
        int,
        Meta(ge=1, le=1_000_000, description="Virtual shards, which graph servers divide up."),
    ] = 1000
    min_count: Annotated[
        int, Meta(ge=1, le=10**12, description="Leave out nodes that are in fewer input edges.")
    ] = 1
    cache_dir: Annotated[
        str | None,
        Meta(description="Keep the packed graph here, and run from it.", extra=_OPERATIONAL),
    ] = None
    encoding: Annotated[
        str, Meta(description="The text encoding of data files.", extra=_OPERATIONAL)
    ] = "utf-8"
    separator: Annotated[
        Separator | None,
        Meta(description="Of text files. By default, found in each file.", extra=_OPERATIONAL),
    ] = None
    header: Annotated[
        bool | None,
        Meta(
            description="Whether edge files start with column names. By default, found in each.",
            extra=_OPERATIONAL,
        ),
    ] = None
    columns: Annotated[
        dict[str, list[str]],
        Meta(
            description="Each relation's source, destination and perhaps weight, by name or by "
            "position from 1. A single list serves every relation.",
            extra=_OPERATIONAL,
        ),
    ] = {}
    where: Annotated[
        dict[str, str],
        Meta(
            description="Each relation's rows of a shared table, as `column=value`.",
            extra=_OPERATIONAL,
        ),
    ] = {}
    max_bad_lines: Annotated[
        int,
        Meta(
            ge=0,
            le=10**15,
            description="Lines that may be skipped in each input, if they cannot be read.",
            extra=_OPERATIONAL,
        ),
    ] = 0

    meta_path: Annotated[
        list[str],
        Meta(
            description="Relations for walks to follow, joined by `-`. By default, metapath2vec "
            "goes there and back over each relation, from both ends."
        ),
    ] = []
    walk_len: Annotated[int, Meta(ge=2, le=10_000, description="Nodes in a walk.")] = 24
    walk_times: Annotated[
        Annotated[int, Meta(ge=1, le=1_000_000)] | None,
        Meta(
            description="Walks from each start node, for each metapath and epoch. By default, "
            "more for a denser graph."
        ),
    ] = None
    win_size: Annotated[
        Annotated[int, Meta(ge=1, le=255)] | None,
        Meta(
            description="Largest distance of a pair. It shrinks at random. By default, 5 for "
            "deepwalk and node2vec, and otherwise 3."
        ),
    ] = None
    p: Annotated[
        float, Meta(ge=0.01, le=100, description="node2vec: a lower value returns more often.")
    ] = 1.0
    q: Annotated[
        float, Meta(ge=0.01, le=100, description="node2vec: a lower value roams further.")
    ] = 1.0

    num_layers: Annotated[
        Annotated[int, Meta(ge=0, le=16)] | None,
        Meta(
            description="Rounds of propagation. By default, the length of "
            "sample_num_list, or else the model's own."
        ),
    ] = None
    propagation: Annotated[
        Literal["full", "sampled"] | None,
        Meta(
            description=(
                "lightgcn and the decoupled models: by default, chosen from the cluster, memory "
                "and likely time."
            )
        ),
    ] = None
    sample_num_list: Annotated[
        list[Annotated[int, Meta(ge=1, le=10_000)]],
        Meta(
            description="Sampled propagation: neighbours for each relation, layer by layer. "
            "By default, 10 and then 5."
        ),
    ] = []
    loss: Annotated[
        Literal["softmax", "bpr"],
        Meta(description="Gradient models: a softmax over cosines, or the paper's BPR."),
    ] = "softmax"
    temperature: Annotated[
        Annotated[float, Meta(ge=0.02, le=10)] | None,
        Meta(
            description=(
                "Of the softmax. By default, it is fitted to the validation edges, or is 0.5 "
                "for one node type with features."
            )
        ),
    ] = None
    positives: Annotated[
        Literal["edges", "walks"],
        Meta(description="Gradient models: train on edges, or on the pairs of metapath walks."),
    ] = "edges"
    batch_size: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 22)] | None,
        Meta(
            description="Gradient models: positives in a step. By default, chosen from the graph."
        ),
    ] = None

    res_alpha: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(
            description=(
                "The share of a node's input that is kept after each layer. By default, the "
                "model's own."
            )
        ),
    ] = None
    encoder: Annotated[
        str | None,
        Meta(
            description="For `model: custom`, your torch module, as `file.py:Class`.",
            extra=_OPERATIONAL,
        ),
    ] = None
    slots: Annotated[
        list[str], Meta(description="The slots in the node files to use as features.")
    ] = []
    dense_features: Annotated[
        bool, Meta(description="Use the numbers in the node files as features.")
    ] = False
    labels: Annotated[
        str | None,
        Meta(
            description=(
                "Decoupled models: learn from these `id<TAB>label` lines, and not from links."
            ),
            extra=_OPERATIONAL,
        ),
    ] = None

    embed_size: Annotated[int, Meta(ge=1, le=4096, description="Values in a vector.")] = 64
    neg_num: Annotated[
        Annotated[int, Meta(ge=1, le=10_000)] | None,
        Meta(
            description="Negatives for each pair. By default, 5 for walk models, 512 for a "
            "softmax and 1 for BPR."
        ),
    ] = None
    epochs: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        Meta(
            description="Passes of training. By default, walk models make 1, and the others find "
            "their own length."
        ),
    ] = None
    lr: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="The highest learning rate. By default, the model's own."),
    ] = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1, description="Seeds all that is random.")] = 0

    warm_start_from: Annotated[
        str | None,
        Meta(
            description="A checkpoint or embeddings to start from, or `latest` for the task's "
            "last finished job.",
            extra=_OPERATIONAL,
        ),
    ] = None
    freeze: Annotated[
        list[str], Meta(description="Node types whose vectors stay as the warm start finds them.")
    ] = []

    max_time: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="Seconds of training, within which the job ends.", extra=_OPERATIONAL),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(
            description="For each process. By default, its share of the cores it may use.",
            extra=_OPERATIONAL,
        ),
    ] = None
    compression: Annotated[
        Literal["auto", "none", "bf16", "int8", "powersgd"],
        Meta(description="Of what travels between processes.", extra=_OPERATIONAL),
    ] = "auto"
    save_seconds: Annotated[
        float, Meta(gt=0, le=1e9, description="Time between checkpoints.", extra=_OPERATIONAL)
    ] = 600.0
    wait_seconds: Annotated[
        float,
        Meta(
            gt=0,
            le=1e9,
            description="How long to wait for a server that does not answer.",
            extra=_OPERATIONAL,
        ),
    ] = 600.0
    save_dir: Annotated[
        str, Meta(description="Checkpoints go to `<save_dir>/<task_name>/`.", extra=_OPERATIONAL)
    ] = "checkpoints"
    output_dir: Annotated[
        str,
        Meta(
            description="Embeddings go to `<output_dir>/<task_name>/`. It may be a URL.",
            extra=_OPERATIONAL,
        ),
    ] = "embeddings"
    log_dir: Annotated[
        str, Meta(description="Log files go to `<log_dir>/<task_name>/`.", extra=_OPERATIONAL)
    ] = "logs"
    output_format: Annotated[
        OutputFormat, Meta(description="The form of the embeddings.", extra=_OPERATIONAL)
    ] = "tsv"
    eval: Annotated[
        Evaluation | None,
        Meta(description="Held-out data to score the result on.", extra=_OPERATIONAL),
    ] = None
    label_type: Annotated[
        str | None,
        Meta(
            description="The node type that labels are for. Needed if there are several.",
            extra=_OPERATIONAL,
        ),
    ] = None
    names: Annotated[
        dict[str, str],
        Meta(
            description="For each node type, a file of `id<TAB>name` lines, for the report.",
            extra=_OPERATIONAL,
        ),
    ] = {}
    gate: Annotated[
        Gate | None,
        Meta(description="Floors that a result must reach to be published.", extra=_OPERATIONAL),
    ] = None
    keep_outputs: Annotated[
        int,
        Meta(
            ge=0,
            le=1000,
            description="Earlier outputs to keep, for `shardwalk rollback`.",
            extra=_OPERATIONAL,
        ),
    ] = 2
    tensorboard: Annotated[
        bool,
        Meta(
            description="Write event files to `<log_dir>/<task_name>/tensorboard/`.",
            extra=_OPERATIONAL,
        ),
    ] = False
    metrics: Annotated[
        str | None,
        Meta(
            description="`PORT` on loopback, or `HOST:PORT`. Each process serves Prometheus "
            "metrics on the first free port from there.",
            extra=_OPERATIONAL,
        ),
    ] = None

    @property
    def has_features(self) -> bool:
        return bool(self.slots or self.dense_features)


def trained_with(config: Config, settings: dict[str, str]) -> Config:
    """The config, with every training key as a job's settings have it."""
    stored = {
        field.name: msgspec.json.decode(settings[field.name], type=field.type)
        if field.name in settings
        else getattr(_DEFAULTS, field.name)
        for field in msgspec.structs.fields(Config)
        if field.type.__metadata__[0].extra != _OPERATIONAL
    }
    return msgspec.structs.replace(config, **stored)


_DEFAULTS = Config(model="deepwalk", etype2files={})


def training_settings(config: Config) -> dict[str, str]:
    """The keys that decide a job's result, beside the graph, as text that can be compared."""
    # The rest of the path may differ between machines.
    source = config.warm_start_from and config.warm_start_from.rstrip("/").rpartition("/")[2]
    return {"warm_start_from": msgspec.json.encode(source).decode()} | {
        field.name: msgspec.json.encode(getattr(config, field.name)).decode()
        for field in msgspec.structs.fields(Config)
        if field.type.__metadata__[0].extra != _OPERATIONAL
    }


def differences(ours: dict[str, str], theirs: dict[str, str], where: str) -> str:
    """Names each key that differs, or gives "" if none does."""
    return "; ".join(
        f"{key} is {ours.get(key, 'absent')} here but {theirs.get(key, 'absent')} {where}"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    )
