"""The torch LightGCN against dense references in double precision, and as a user runs it."""

import contextlib
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import names_of
from harness import (
    TOY,
    community_hit_rate,
    config_of,
    read_tsv,
    shardwalk,
    write_config,
    write_edges,
)
from hypothesis import given
from hypothesis import strategies as st
from jobs import run_alone

from shardwalk import _native
from shardwalk.errors import UserError
from shardwalk.formats.checkpoint import list_checkpoints
from shardwalk.formats.job import TableLayout, TableSpec
from shardwalk.formats.summary import EdgeCount, GraphSummary, TypeRows
from shardwalk.graph import spmm_buffers
from shardwalk.graph.connect import open_local_graph
from shardwalk.models.export import Export
from shardwalk.models.gnn import operations, schedule
from shardwalk.models.gnn.architecture import Architecture
from shardwalk.models.gnn.encoders.base import EncoderSpec
from shardwalk.models.gnn.encoders.decoupled import LightGcn
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.positives import PairBatch, Positives
from shardwalk.models.gnn.propagation import choose_propagation
from shardwalk.models.gnn.propagators import FullPropagator, SampledPropagator
from shardwalk.models.gnn.validation_split import ValidationSplit
from shardwalk.models.registry import model_of
from shardwalk.models.walks import WalkStyle
from shardwalk.parallel import Pool
from shardwalk.params.tables import Tables
from shardwalk.rpc import params_pb2 as pb
from shardwalk.training.worker import train_alone

POOL = Pool(2)
every_set = pytest.mark.parametrize("kernels", _native.instruction_sets())
weighted_edges = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 8), st.sampled_from([1, 1, 2, 0.5])),
    min_size=1,
    max_size=30,
)


def graph_and_matrix(relations, **settings):
    """The graph, and its normalised adjacency worked out from the edges alone."""
    files = {name: write_edges(f"{name}.tsv", edges) for name, edges in relations.items()}
    config = config_of(model="lightgcn", etype2files=files, **settings)
    graph = open_local_graph(config)
    row = {name: number for number, name in enumerate(names_of(graph))}
    matrix = np.zeros((len(row), len(row)))
    for name, edges in relations.items():
        scale = len(edges) ** 0.5 / sum(weight for _, _, weight in edges)
        for source, target, weight in edges:
            matrix[row[f"{name[0]}:{source}"], row[f"{name[-1]}:{target}"]] += scale * weight
    degrees = matrix.sum(axis=0) + matrix.sum(axis=1)
    matrix = matrix + matrix.T if config.symmetry else matrix
    return config, graph, torch.from_numpy(matrix / np.sqrt(np.outer(degrees, degrees)))


def layer_mean(matrix, rows, layers, first=0):
    powers = range(first, layers + 1)
    return sum(torch.matrix_power(matrix, layer) @ rows for layer in powers) / len(powers)


def encode(rows, blocks, pool, keeps_own=True):
    plain = LightGcn(EncoderSpec(config_of(model="lightgcn"), None, len(blocks), pool, keeps_own))
    return plain.propagate(rows, None, blocks)


@every_set
@given(
    weighted_edges,
    weighted_edges,
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from([1, 7, 64, 100]),
    st.booleans(),
)
def test_full_propagation_and_its_gradient(
    kernels, monkeypatch, clicks, buys, symmetry, layers, dim, keeps_own
):
    monkeypatch.setenv("SHARDWALK_KERNELS", kernels)
    _, graph, matrix = graph_and_matrix({"u2click2i": clicks, "u2buy2i": buys}, symmetry=symmetry)
    nodes = np.arange(len(matrix), dtype=np.uint32)
    around = FullPropagator(graph, Normalisation.of(graph), layers).sample(nodes, None, None)
    values, probe = torch.randn(2, len(matrix), dim, generator=torch.Generator().manual_seed(0))
    rows, exact_rows = values.clone().requires_grad_(), values.double().requires_grad_()
    keeps_own = keeps_own or not layers
    ours = encode(rows, around.blocks, POOL, keeps_own)
    exact = layer_mean(matrix, exact_rows, layers, first=0 if keeps_own else 1)
    (ours * probe).sum().backward()
    (exact * probe).sum().backward()
    torch.testing.assert_close(ours.double(), exact, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(rows.grad.double(), exact_rows.grad, atol=1e-5, rtol=1e-5)


def test_sampled_propagation_and_its_gradient_have_no_bias():
    rng = np.random.default_rng(0)
    edges = [(int(u), int(i), int(w)) for u, i, w in rng.integers([0, 0, 1], [6, 8, 5], (30, 3))]
    _, graph, matrix = graph_and_matrix({"u2click2i": edges[:22], "u2buy2i": edges[22:]})
    sampler = SampledPropagator(graph, Normalisation.of(graph), [3, 2], POOL)
    nodes, identity = np.array([9, 0, 9, 4], np.uint32), torch.eye(len(matrix))
    forwards, backwards = [], []
    for _ in range(600):
        around = sampler.sample(nodes, None, rng)
        assert len(set(around.rows.tolist())) == len(around.rows)
        table = identity.clone().requires_grad_()
        vectors = encode(table[around.rows.astype(int)], around.blocks, POOL)[
            around.places.astype(int)
        ]
        vectors[:, : len(nodes)].trace().backward()
        forwards.append(vectors.detach())
        backwards.append(table.grad[:, : len(nodes)].T)
    samples = torch.stack(forwards)
    torch.testing.assert_close(torch.stack(backwards), samples)
    error = samples.mean(dim=0) - layer_mean(matrix, identity.double(), 2)[nodes.astype(int)]
    assert (error.abs() <= 4.5 * samples.std(dim=0) / len(samples) ** 0.5 + 1e-6).all()
    assert samples.std(dim=0).max() > 0.01


@every_set
@given(
    st.integers(0, 99),
    st.lists(st.integers(1, 120), min_size=1, max_size=3),
    st.integers(1, 40),
    st.sampled_from([3, 16, 50]),
)
def test_the_softmax_loss_and_its_gradient(kernels, monkeypatch, seed, sizes, negatives, dim):
    monkeypatch.setenv("SHARDWALK_KERNELS", kernels)
    rng = np.random.default_rng(seed)
    places = rng.integers(25, size=sum(2 * size + negatives for size in sizes), dtype=np.uint32)
    batch, values = (
        PairBatch(places, sizes, negatives),
        torch.from_numpy(rng.normal(size=(25, dim))),
    )
    ours, exact = values.float().requires_grad_(), values.clone().requires_grad_()
    loss = operations.cosine_softmax(ours, places, batch, 0.1, POOL)
    units, losses = torch.nn.functional.normalize(exact)[places.astype(int)], []
    for sources, targets, others in batch.groups():
        hits = (units[sources] * units[targets]).sum(dim=1) / 0.1
        losses.append((units[sources] @ units[others].T / 0.1).logsumexp(dim=1) - hits)
    expected = torch.cat(losses).mean()
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    torch.testing.assert_close(ours.grad.double(), exact.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("triples", [[(0, 3, 4)], [(0, 3, 4), (1, 3, 5), (0, 5, 4)]])
def test_bpr_matches_a_hand_calculation(triples):
    # Rows 0 to 2 are users and 3 to 6 are items. Rows 2 and 6 are in no batch.
    values = np.array([[1, 0], [0, 2], [9, 9], [1, 1], [-1, 0.5], [0.5, -1], [9, 9]])
    loss, gradient, penalty = 0.0, np.zeros_like(values), 0.1
    for user, liked, other in triples:
        margin = values[user] @ (values[liked] - values[other])
        loss += np.log1p(np.exp(-margin)) + penalty / 2 * (values[[user, liked, other]] ** 2).sum()
        slope = -1 / (1 + np.exp(margin))
        gradient[user] += slope * (values[liked] - values[other]) + penalty * values[user]
        gradient[liked] += slope * values[user] + penalty * values[liked]
        gradient[other] += -slope * values[user] + penalty * values[other]
    places = np.array(triples, np.uint32).T.ravel()
    rows = torch.from_numpy(values).requires_grad_()
    ours = operations.bpr(
        rows, rows, places, PairBatch(places, [len(triples)], len(triples)), penalty
    )
    ours.backward()
    assert ours.item() == pytest.approx(loss / len(triples))
    np.testing.assert_allclose(rows.grad, gradient / len(triples))


def test_pushes_follow_adam_and_apply_once():
    specs = [TableSpec("t", 3, init_scale=1), TableSpec("t.mean", 3), TableSpec("t.square", 3)]
    tables = Tables(TableLayout([TypeRows("n", 0, 4)], specs, 0), 0, 1, POOL)
    before, rows = tables.values["t"].copy(), np.array([3, 1], np.uint32)
    expected = torch.tensor(before[rows], requires_grad=True)
    adam = torch.optim.Adam([expected], lr=0.1, betas=(0.9, 0.99))
    for step in (1, 2, 3):
        expected.grad = torch.randn(2, 3, generator=torch.Generator().manual_seed(step))
        adam.step()
        request = pb.PushRequest(
            rows=pb.GatherRequest(table="t", rows=rows.tobytes()),
            gradients=expected.grad.numpy().tobytes(),
            stream=1,
            sequence=step,
            rate=0.1,
            momentum=0.9,
            step=step,
        )
        tables.push(request, POOL)
        tables.push(request, POOL)
    np.testing.assert_allclose(tables.values["t"][rows], expected.detach(), atol=1e-5)
    np.testing.assert_array_equal(tables.values["t"][[0, 2]], before[[0, 2]])


@pytest.mark.parametrize("positives", ["edges", "walks"])
def test_validation_edges_are_in_no_batch_and_no_sum(positives):
    edges = [(user, item, 1) for user in range(150) for item in range(user % 3, 60, 3)]
    config, graph, _ = graph_and_matrix({"u2i": edges}, positives=positives)
    split, normalisation = ValidationSplit(graph.summary, seed=0), Normalisation.of(graph)
    relation, names = graph.summary.relations[0].relation, names_of(graph)
    users, items = np.array(
        [(names.index(f"u:{u}"), names.index(f"i:{i}")) for u, i, _ in edges], np.uint32
    ).T
    is_held = split.is_held(relation, users, items)
    held = set(zip(users[is_held].tolist(), items[is_held].tolist(), strict=True))
    held |= {(item, user) for user, item in held}
    assert 0.05 < is_held.mean() < 0.15

    def pairs_in(batch):
        ends = ((batch.nodes[s].tolist(), batch.nodes[t].tolist()) for s, t, _ in batch.groups())
        return {pair for both in ends for pair in zip(*both, strict=True)}

    def summed(propagator, split):
        around = propagator.sample(np.arange(len(names), dtype=np.uint32), split, rng)
        sums = encode(torch.eye(len(names))[around.rows.astype(int)], around.blocks, POOL)
        return set(map(tuple, (sums.abs() > 1e-6).nonzero().tolist()))

    walks = WalkStyle() if positives == "walks" else None
    rng, draw = np.random.default_rng(0), Positives(config, graph, normalisation, 1, walks)
    assert not held & pairs_in(draw.batch(range(20_000), split, rng))
    assert held & pairs_in(draw.batch(range(20_000), None, rng))
    for propagator in (
        FullPropagator(graph, normalisation, 1),
        FullPropagator(graph, normalisation, 1, streams=True),
        SampledPropagator(graph, normalisation, [20], POOL),
    ):
        assert not held & summed(propagator, split)
        assert held & summed(propagator, None)


@pytest.mark.slow
@given(weighted_edges, st.integers(0, 3))
def test_a_pass_takes_each_edge_as_often_as_its_weight_asks(edges, turn):
    def counts(edges, numbers):
        config, graph, _ = graph_and_matrix({"u2i": edges})
        draw, names = (
            Positives(config, graph, Normalisation.of(graph), 1),
            np.array(names_of(graph)),
        )
        batch = draw.batch(numbers, None, np.random.default_rng(0))
        ends = ((names[batch.nodes[s]], names[batch.nodes[t]]) for s, t, _ in batch.groups())
        return Counter(f"{a} {b}" for both in ends for a, b in zip(*both, strict=True))

    one_pass = range(turn * len(edges), (turn + 1) * len(edges))
    plain = counts([(u, i, 1) for u, i, _ in edges], one_pass)
    assert plain == Counter(f"u:{u} i:{i}" for u, i, _ in edges)
    weighted, total = counts(edges, range(20_000)), sum(weight for _, _, weight in edges)
    for pair in plain:
        weight = sum(w for u, i, w in edges if f"u:{u} i:{i}" == pair)
        assert weighted[pair] == pytest.approx(20_000 * weight / total, rel=0.2)


@pytest.mark.parametrize(("loss", "first_layer"), [("softmax", 1), ("bpr", 0)])
def test_infer_is_exact_a_slice_of_columns_at_a_time(monkeypatch, loss, first_layer):
    monkeypatch.setattr(spmm_buffers, "UPLOAD_BYTES", 1)
    relations = {
        "u2click2i": [(n % 7, n % 11, 1 + n % 3) for n in range(40)],
        "u2buy2i": [(1, 2, 1)],
    }
    config, _, matrix = graph_and_matrix(
        relations, epochs=1, embed_size=20, loss=loss, batch_size=512
    )
    checkpoint, graph = train_alone(config)
    pieces = model_of(config).exporter(
        Export(config, checkpoint, lambda: contextlib.nullcontext(graph), POOL)
    )
    trained = torch.from_numpy(np.concatenate([part.tables["embedding"] for part in checkpoint]))
    power = schedule.TrainState.decode(checkpoint.manifest.position.notes).length_power
    exact = layer_mean(matrix, trained.double(), 3, first_layer)
    exact *= exact.norm(dim=1, keepdim=True) ** (power - 1)
    np.testing.assert_allclose(np.concatenate([piece.values for piece in pieces]), exact, atol=1e-6)


def test_infer_gives_the_same_through_servers_and_refuses_other_edges(processes):
    clicks = [(n % 70, n % 110, 1 + n % 3) for n in range(900)]
    conf = write_config(
        model="lightgcn", etype2files={"u2i": write_edges("c.tsv", clicks)}, epochs=1
    )
    train_alone(config_of(model="lightgcn", etype2files={"u2i": "c.tsv"}, epochs=1))
    processes.cluster(graph_servers=3)
    shardwalk("infer", "--conf", conf)
    Path("c.tsv").rename("elsewhere.tsv")
    shardwalk("infer", "--conf", conf, "--ip_config", "cluster.txt", "--output_dir", "served")
    assert Path("served/job/i.tsv").read_text() == Path("embeddings/job/i.tsv").read_text()
    assert json.loads(Path("served/job/manifest.json").read_text())["similarity"] == "dot"
    write_edges("c.tsv", clicks[450:])
    assert "not the one that was trained" in shardwalk("infer", "--conf", conf, code=2).stderr


@pytest.mark.parametrize(
    "settings",
    [{"loss": "bpr"}, {"positives": "walks"}, {"sample_num_list": [4, 3]}, {"symmetry": False}],
    ids=str,
)
def test_each_variant_finds_the_planted_communities(settings):
    train_alone(config_of(model="lightgcn", epochs=6, threads=1, **settings))
    shardwalk("infer", "--conf", "job.yaml")
    assert community_hit_rate() > 0.9


@pytest.mark.parametrize("model", ["graphsage", "decoupled_gcn"])
def test_a_few_wild_weights_do_not_spoil_a_neural_model(model):
    clicks = [(*line.split("\t"), 1) for line in (TOY / "clicks.tsv").read_text().splitlines()]
    clicks[7], clicks[4000] = (*clicks[7][:2], 1e9), (*clicks[4000][:2], 1e30)
    files = {
        "user2click2item": write_edges("clicks.tsv", clicks),
        "user2buy2item": TOY / "buys.tsv",
    }
    run_alone(config_of(model=model, etype2files={k: str(v) for k, v in files.items()}, epochs=4))
    assert community_hit_rate() > 0.9


def test_gaps_a_user_with_no_item_and_one_with_every_item():
    edges = [(1000, item) for item in (3, 50, 700)] + [(7, 50)]
    nodes = {"u": write_edges("nodes.tsv", [("u", 1000), ("u", 7), ("u", 55)])}
    files = {"u2i": write_edges("edges.tsv", edges)}
    for settings in ({"loss": "bpr"}, {"propagation": "sampled"}):
        train_alone(
            config_of(model="lightgcn", etype2files=files, ntype2files=nodes, epochs=2, **settings)
        )
        shardwalk("infer", "--conf", "job.yaml")
        assert (set(read_tsv("u")), set(read_tsv("i"))) == ({"1000", "7"}, {"3", "50", "700"})


def test_test_data_never_steers_training():
    def trained(**settings):
        checkpoint, _ = train_alone(
            config_of(model="lightgcn", threads=1, epochs=3, batch_size=512, **settings)
        )
        return np.concatenate([part.tables["embedding"] for part in checkpoint])

    absent = {"test": "no such file.tsv", "etype": "user2buy2item"}
    np.testing.assert_array_equal(trained(), trained(eval=absent))


def test_a_run_stops_once_validation_levels_off():
    rising = [0.1 * 1.02**epoch for epoch in range(10)]
    assert schedule.next_total(rising, done=100, total=120, epoch_size=10) > 150
    total = schedule.next_total([*rising, 0.1, 0.11, 0.1], done=130, total=240, epoch_size=10)
    assert total == 195
    assert schedule.has_levelled_off([*rising, *(rising[-1] * 1.001**n for n in (1, 2, 3))])
    assert schedule.decays_at(130, total)
    assert [schedule.rate_share(item, total) for item in (0, 195)] == [1, 0]


def test_propagation_is_chosen_from_the_cluster_the_memory_and_the_time():
    def chosen(edges, nodes, shared=False, memory=2**40, **settings):
        directions = [EdgeCount("u2i", edges, False), EdgeCount("i2u", edges, False)]
        summary = GraphSummary([TypeRows("u", 0, nodes)], directions[:1], directions, 1)
        config, decoupled = (
            config_of(model="lightgcn", **settings),
            Architecture("", is_decoupled=True),
        )
        choice = choose_propagation(config, decoupled, summary, shared, memory)
        return "full" if choice.is_full else choice.reason

    assert chosen(10**6, 10**5) == chosen(10**6, 10**5, shared=True, propagation="full") == "full"
    assert "parameter servers" in chosen(10**6, 10**5, shared=True)
    assert "needs about" in chosen(10**6, 10**5, memory=2**28)
    assert "times as long" in chosen(10**9, 10**6)
    with pytest.raises(UserError, match="Set `propagation: sampled`"):
        chosen(10**6, 10**5, memory=2**28, propagation="full")


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing_bad(monkeypatch):
    calls, real = Counter(), operations.cosine_softmax

    def spoiled(*arguments):
        calls["steps"] += 1
        return real(*arguments) * (float("nan") if list_checkpoints(Path("checkpoints/job")) else 1)

    monkeypatch.setattr(operations, "cosine_softmax", spoiled)
    with pytest.raises(Exception, match="loss is no longer finite"):
        train_alone(config_of(model="lightgcn", epochs=500, batch_size=512, save_seconds=0.01))
    kept = list_checkpoints(Path("checkpoints/job"))[0]
    assert calls["steps"] > 1
    assert not kept.manifest.finished
    assert all(np.isfinite(part.tables["embedding"]).all() for part in kept)


def test_without_torch_the_message_points_to_its_own_instructions():
    hidden = "import sys; sys.modules['torch'] = None; from shardwalk.cli.main import main; main()"
    argv = [sys.executable, "-c", hidden, "run", "--conf", "graphsage.yaml"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 2
    assert "CPU build, as https://pytorch.org/get-started/locally/" in done.stderr
    assert not re.search(r"torch\s*[=<>]=", done.stderr)
