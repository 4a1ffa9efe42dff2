"""The keys that choose a model and say how it is trained."""

from typing import Annotated, Literal

from msgspec import Meta

from shardwalk.config.graph import GraphOptions
from shardwalk.config.keys import OPERATIONAL


class TrainingOptions(GraphOptions, frozen=True, kw_only=True):
    """Which model to train, and how. Each model's spec lists the keys that it reads."""

    model: Annotated[
        str, Meta(description="The model to train. docs/models.md describes each.")
    ] = "auto"
    model_type: Annotated[
        str | None,
        Meta(
            description="Marks a config in Graph4Rec's style, and stands in for `model`.",
            extra=OPERATIONAL,
        ),
    ] = None
    target: Annotated[
        str | None,
        Meta(
            description="The relation that the vectors should rank. By default, `eval.etype`, or "
            "else the first."
        ),
    ] = None
    relation_weights: Annotated[
        dict[str, Annotated[float, Meta(ge=0, le=1e6)]],
        Meta(
            description="Ranking models: how much each relation counts. By default, chosen by "
            "validation."
        ),
    ] = {}
    regularization: Annotated[
        Annotated[float, Meta(gt=0, le=10)] | None,
        Meta(
            description="als: the ridge penalty, as a share of a node's total weight. By default, "
            "from 0.13 to 0.35, by the graph's shape."
        ),
    ] = None
    meta_path: Annotated[
        list[str],
        Meta(
            description="Relations for walks to follow, joined by `-`. By default, metapath2vec "
            "goes there and back over each relation, from both ends, and along each chain of up "
            "to four relations that joins two further types."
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
            description="The largest distance in a walk between the two nodes of a pair. By "
            "default, 5 for deepwalk and node2vec, and otherwise 3."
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
                "Exact or sampled propagation. By default, it is full for plain lightgcn, and "
                "otherwise chosen from the cluster, the memory and the likely time."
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
                "The softmax's temperature. By default, it is fitted to the validation edges, or "
                "is 0.5 for one node type with features."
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
            extra=OPERATIONAL,
        ),
    ] = None
    labels: Annotated[
        str | None,
        Meta(
            description=(
                "Decoupled models: learn from these `id<TAB>label` lines, and not from links."
            ),
            extra=OPERATIONAL,
        ),
    ] = None
    label_type: Annotated[
        str | None,
        Meta(
            description="The node type that labels are for. Needed if there are several.",
            extra=OPERATIONAL,
        ),
    ] = None
    embed_size: Annotated[int, Meta(ge=1, le=4096, description="The dimension of the vectors.")] = (
        64
    )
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
            description="Passes of training. For als, ease and lightgcn, each is one step on all "
            "edges. By default, walk models make 1, and the others find their own length."
        ),
    ] = None
    lr: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="The highest learning rate. By default, the model's own."),
    ] = None
    seed: Annotated[
        int, Meta(ge=0, le=2**63 - 1, description="The seed of every random choice.")
    ] = 0
    warm_start_from: Annotated[
        str | None,
        Meta(
            description="A checkpoint or embeddings to start from, or `latest` for the task's "
            "last finished job.",
            extra=OPERATIONAL,
        ),
    ] = None
    freeze: Annotated[
        list[str], Meta(description="Node types whose vectors stay as the warm start finds them.")
    ] = []
    max_time: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="A limit on training, in seconds.", extra=OPERATIONAL),
    ] = None
