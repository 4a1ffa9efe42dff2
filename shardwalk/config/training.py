"""The keys that choose a model and say how it is trained."""

from typing import Annotated, Literal

from msgspec import Meta

from shardwalk.config.graph import GraphOptions
from shardwalk.config.keys import Operational


class TrainingOptions(GraphOptions, frozen=True, kw_only=True):
    """Which model to train, and how. Each model's spec lists the keys that it reads."""

    model: str = "auto"
    """The model to train. docs/models.md describes each."""
    model_type: Operational[str | None] = None
    """Marks a config in Graph4Rec's style, and stands in for `model`."""
    target: str | None = None
    """The relation that the vectors should rank. By default, `eval.etype`, or else the first."""
    relation_weights: dict[str, Annotated[float, Meta(ge=0, le=1e6)]] = {}
    """Ranking models: how much each relation counts. By default, chosen by validation."""
    regularization: Annotated[float, Meta(gt=0, le=10)] | None = None
    """als: the ridge penalty, as a share of a node's total weight. By default, from 0.13 to 0.35,
    by the graph's shape."""
    meta_path: list[str] = []
    """Relations for walks to follow, joined by `-`. By default, metapath2vec goes there and back
    over each relation, from both ends, and along each chain of up to four relations that joins two
    further types."""
    walk_len: Annotated[int, Meta(ge=2, le=10_000)] = 24
    """Nodes in a walk."""
    walk_times: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    """Walks from each start node, for each metapath and epoch. By default, more for a denser
    graph."""
    win_size: Annotated[int, Meta(ge=1, le=255)] | None = None
    """The largest distance in a walk between the two nodes of a pair. By default, 5 for deepwalk
    and node2vec, and otherwise 3."""
    p: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    """node2vec: a lower value returns more often."""
    q: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    """node2vec: a lower value roams further."""
    spectral_start: bool = True
    """Walk models: start a small graph's vectors from its eigenvectors, and then subsample busy
    nodes. With false, the start is random and every pair is trained."""
    num_layers: Annotated[int, Meta(ge=0, le=16)] | None = None
    """Rounds of propagation. By default, the length of sample_num_list, or else the model's own."""
    propagation: Literal["full", "sampled"] | None = None
    """Exact or sampled propagation. By default, it is full for plain lightgcn, and otherwise chosen
    from the cluster, the memory and the likely time."""
    sample_num_list: list[Annotated[int, Meta(ge=1, le=10_000)]] = []
    """Sampled propagation: neighbours for each relation, layer by layer. By default, 10 and then
    5."""
    loss: Literal["softmax", "bpr"] = "softmax"
    """Gradient models: a softmax over cosines, or the paper's BPR."""
    temperature: Annotated[float, Meta(ge=0.02, le=10)] | None = None
    """The softmax's temperature. By default, it is fitted to the validation edges, or is 0.5 for
    one node type with features."""
    positives: Literal["edges", "walks"] = "edges"
    """Gradient models: train on edges, or on the pairs of metapath walks."""
    batch_size: Annotated[int, Meta(ge=1, le=1 << 22)] | None = None
    """Gradient models: positives in a step. By default, chosen from the graph."""
    res_alpha: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The share of a node's input that is kept after each layer. By default, the model's own."""
    encoder: Operational[str | None] = None
    """For `model: custom`, your torch module, as `file.py:Class`."""
    labels: Operational[str | None] = None
    """Decoupled models: learn from these `id<TAB>label` lines, and not from links."""
    label_type: Operational[str | None] = None
    """The node type that labels are for. Needed if there are several."""
    embed_size: Annotated[int, Meta(ge=1, le=4096)] = 64
    """The dimension of the vectors."""
    neg_num: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """Negatives for each pair. By default, 5 for walk models, 512 for a softmax and 1 for BPR."""
    epochs: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    """Passes of training. For als, ease and lightgcn, each is one step on all edges. By default,
    walk models make 1, and the others find their own length."""
    lr: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """The highest learning rate. By default, the model's own."""
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    """The seed of every random choice."""
    warm_start_from: Operational[str | None] = None
    """A checkpoint or embeddings to start from, or `latest` for the task's last finished job."""
    freeze: list[str] = []
    """Node types whose vectors stay as the warm start finds them."""
    max_time: Operational[Annotated[float, Meta(gt=0, le=1e9)] | None] = None
    """A limit on training, in seconds."""
