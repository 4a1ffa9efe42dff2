"""The GNN layers against dense references, and users' own encoders."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import names_of
from harness import ROOT, config_of, read_tsv, shardwalk, write_config, write_edges
from jobs import run_alone
from torch.nn import functional

from shardwalk.errors import UserError
from shardwalk.formats.checkpoint import open_checkpoint
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.gnn.encoders import decoupled, layered
from shardwalk.models.gnn.encoders.base import EncoderSpec
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.propagators import FullPropagator, SampledPropagator
from shardwalk.parallel import Pool

POOL = Pool(1)
LAYERED = {
    "graphsage": layered.GraphSage,
    "gat": layered.Gat,
    "gin": layered.Gin,
    "gatne": layered.Gatne,
}
DECOUPLED = {"decoupled_gcn": decoupled.DecoupledGcn, "decoupled_gat": decoupled.DecoupledGat}
# Every degree divides the fan-out, so a sample takes each neighbour equally often.
EDGES = {"u2click2i": [(0, 0), (0, 1), (1, 1), (2, 1), (2, 2), (2, 3)], "u2buy2i": [(0, 3), (3, 3)]}
FAN_OUT, ALPHA, DIM = 6, 0.25, 8


def built(model):
    files = {name: write_edges(f"{name}.tsv", edges) for name, edges in EDGES.items()}
    config = config_of(model=model, etype2files=files, embed_size=DIM, res_alpha=ALPHA)
    graph = open_local_graph(config)
    encoder = (LAYERED | DECOUPLED)[model](EncoderSpec(config, graph.summary, 2, POOL))
    torch.manual_seed(0)
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    row = {name: number for number, name in enumerate(names_of(graph))}
    matrices = []
    for direction in (one.relation for one in graph.summary.directions):
        matrices.append(matrix := torch.zeros(len(row), len(row)))
        for user, item in EDGES[f"u2{direction.verb}2i"]:
            matrix[row[f"u:{user}"], row[f"i:{item}"]] = 1
        matrices[-1] = matrix if direction.source == "u" else matrix.T
    return graph, encoder, matrices, torch.randn(len(row), DIM, requires_grad=True)


def sample(graph, nodes, fan_out):
    sampler = SampledPropagator(graph, Normalisation.of(graph), [fan_out] * 2, POOL, True)
    return sampler.sample(nodes, None, np.random.default_rng(0))


def dense_conv(model, conv, h, matrix):
    degrees = matrix.sum(1, keepdim=True)
    if model == "gin":
        return conv.mlp((1 + conv.epsilon) * h + matrix @ h) * (degrees > 0)
    if model != "gat":
        return conv.linear(matrix @ h / degrees.clamp_min(1))
    heads = []
    for head, columns in enumerate(h.chunk(4, dim=1)):
        scores = functional.leaky_relu(
            conv.own(h)[:, head, None] + conv.other(h)[None, :, head], 0.2
        )
        weights = scores.exp() * matrix
        heads.append(weights / weights.sum(1, keepdim=True).clamp_min(1e-30) @ columns)
    return conv.linear(torch.cat(heads, dim=1))


def assert_alike(ours, exact, leaves):
    torch.testing.assert_close(ours, exact, atol=1e-4, rtol=1e-4)
    probe = torch.randn_like(ours)
    gradients = [torch.autograd.grad((one * probe).sum(), leaves) for one in (ours, exact)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model", LAYERED)
def test_each_layer_matches_a_dense_reference(model):
    graph, encoder, matrices, x = built(model)
    h = x
    for depth in range(2):
        outputs = torch.stack(
            [
                dense_conv(model, conv, h, matrix)
                for conv, matrix in zip(encoder.convs[depth], matrices, strict=True)
            ],
            1,
        )
        out, own = outputs.sum(1) + (encoder.own[depth](h) if model == "graphsage" else 0), x
        if model == "gatne" and depth:
            weights = (
                encoder.queries(encoder.keys(outputs).tanh()).exp()
                * torch.stack([m.any(1) for m in matrices], 1)[..., None]
            )
            weights = weights / weights.sum(1, keepdim=True)
            out = torch.stack(
                [
                    (weights[..., view, None] * outputs).sum(1) @ mix
                    for view, mix in enumerate(encoder.mixes)
                ],
                1,
            )
            own = x[:, None]
        h = ALPHA * own + (1 - ALPHA) * (out if depth else functional.leaky_relu(out, 0.5))

    nodes = np.array([5, 0, 5, 2], np.uint32)
    around = sample(graph, nodes, FAN_OUT)
    ours = encoder(x[around.rows.astype(int)], around.layers[::-1])[around.places.astype(int)]
    assert_alike(ours, h[nodes.astype(int)], [x, *encoder.parameters()])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("model", DECOUPLED)
def test_each_decoupled_model_matches_a_dense_reference(model, streams):
    graph, encoder, matrices, x = built(model)
    matrix = sum(one / one.sum().sqrt() for one in matrices)
    matrix = matrix / (matrix.sum(1)[:, None] * matrix.sum(1)).sqrt()
    z = h = x + encoder.linear(x.relu())
    if model == "decoupled_gat":
        matrix = (matrix.log() + 2 * (h @ encoder.score).tanh().T).softmax(dim=1)
    for _ in range(2):
        z = ALPHA * h + (1 - ALPHA) * matrix @ z
    blocks = FullPropagator(graph, Normalisation.of(graph), 2, streams).blocks()
    assert_alike(
        encoder.propagate(*encoder.transform(x, None), blocks), z, [x, *encoder.parameters()]
    )


@pytest.mark.parametrize("model", LAYERED)
def test_a_batch_in_which_no_node_has_a_neighbour_stays_finite(model):
    graph, encoder, _, x = built(model)
    past_the_graph = np.arange(100, 100 + len(x), dtype=np.uint32)
    around = sample(graph, past_the_graph, 3)
    vectors = encoder(x, around.layers[::-1])
    gradients = torch.autograd.grad(
        vectors.square().sum(), [x, *encoder.parameters()], materialize_grads=True
    )
    assert vectors.abs().sum() > 0
    assert all(one.isfinite().all() for one in (vectors, *gradients))


@pytest.mark.slow
def test_five_relations_on_two_graph_servers_each_get_vectors():
    files = {
        f"u2{verb}2i": write_edges(f"{verb}.tsv", [(n, n * n % 9 + at) for n in range(1 + 10 * at)])
        for at, verb in enumerate("abcde")
    }
    conf = write_config(model="gatne", etype2files=files, sample_num_list=[3], epochs=1)
    shardwalk("run", "--conf", conf, "--graph_servers", 2)
    main, views = read_tsv("u"), [read_tsv(f"u.{relation}") for relation in files]
    assert all(view.keys() == main.keys() for view in views)
    assert len({view["0"].tobytes() for view in views}) == 5


def test_the_manual_shows_the_encoder_that_the_tests_run():
    (shown,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)
    assert shown == (ROOT / "user_configs/gated.py").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Gated", "class Gate", "no torch.nn.Module named Gated. Did you mean Gate?"),
        ("around.mean(x)", "around.maen(x)", r"own.py, line 15: AttributeError"),
        ("import torch", "import torch torch", "SyntaxError"),
        ("return x", "return x[:, :3]", r"it gave torch.float32 of shape \(\d+, 3\)"),
        ("Linear(dim, dim)", "BatchNorm1d(dim)", "running statistics"),
    ],
)
def test_a_fault_in_an_encoder_is_named(old, new, message):
    Path("own.py").write_text((ROOT / "user_configs/gated.py").read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        run_alone(config_of(model="custom", encoder="own.py:Gated", epochs=1))


def test_dense_weights_are_trained_saved_and_taken_over_by_a_warm_start():
    def weights(result):
        return np.concatenate(
            [
                rows.tables["embedding"]
                for rows in open_checkpoint(Path(result.checkpoint))
                if rows.part.node_type == "@weights"
            ]
        )

    untrained = weights(
        run_alone(config_of(model="graphsage", epochs=1, lr=1e-9, task_name="still"))
    )
    trained = weights(run_alone(config_of(model="graphsage", epochs=3)))
    warm = run_alone(config_of(model="graphsage", epochs=1, lr=1e-9, warm_start_from="latest"))
    assert np.abs(trained - untrained).mean() > 0.01
    np.testing.assert_allclose(weights(warm), trained, atol=1e-5)
    assert set(warm.warm_start.types) == set(
        json.loads(Path("embeddings/job/manifest.json").read_text())["nodes"]
    )
