"""Starting tonight from last night."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from harness import (
    CLUSTER_2_2_2,
    TOY,
    community_hit_rate,
    config_of,
    read_tsv,
    shardwalk,
    write_config,
    write_edges,
)
from jobs import run_alone

from shardwalk.command import Flags
from shardwalk.errors import UserError
from shardwalk.graph4rec import vectors as vector_text
from shardwalk.training import loop
from shardwalk.training.warm.drift import warm_report
from shardwalk.training.worker import train_alone

CLICKS = [tuple(line.split("\t")) for line in (TOY / "clicks.tsv").read_text().splitlines()]
NEW_ITEMS = sorted({item for _, item in CLICKS}, key=int)[-16:]
MODELS = ["metapath2vec", "deepwalk", "lightgcn"]
UNTRAINED = {"lr": 1e-9}


def edges_of(night):
    """Tonight brings 16 items, loses a user, and has its lines in another order."""
    if night == "yesterday":
        edges = [edge for edge in CLICKS if edge[1] not in NEW_ITEMS] + [("gone", CLICKS[0][1])]
    else:
        edges = random.Random(0).sample(CLICKS, len(CLICKS))
    return {"user2item": write_edges(f"{night}.tsv", edges)}


def run(night, **settings):
    settings = {"etype2files": edges_of(night), "threads": 1, "embed_size": 32} | settings
    result = run_alone(Flags(conf=write_config(**settings)).config())
    task = settings.get("task_name", "job")
    return result, {name: read_tsv(name, task) for name in ("user", "item")}


def cosines(ours, theirs):
    shared = sorted(ours.keys() & theirs.keys())
    a, b = (np.stack([side[name] for name in shared]) for side in (ours, theirs))
    return np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("source", ["latest", "checkpoints/job", "embeddings/job"])
def test_old_nodes_start_from_their_own_vectors_and_new_ones_from_their_neighbours(source):
    _, before = run("yesterday")
    _, after = run("tonight", warm_start_from=source, **UNTRAINED)
    assert "gone" not in after["user"]
    for node_type, vectors in before.items():
        for name in vectors.keys() - {"gone"}:
            np.testing.assert_allclose(after[node_type][name], vectors[name], atol=1e-4)
    if source != "embeddings/job":
        users = list(after["user"])
        table = np.stack(list(after["user"].values()))
        best = [users[(table @ after["item"][name]).argmax()] for name in NEW_ITEMS]
        hits = [int(u[1:]) % 8 == int(i) % 8 for u, i in zip(best, NEW_ITEMS, strict=True)]
        assert np.mean(hits) > 0.85


@pytest.mark.parametrize("source", ["latest", "embeddings/job"])
@pytest.mark.parametrize("model", MODELS)
def test_a_warm_job_is_shorter_trains_the_new_nodes_and_keeps_its_bearings(model, source):
    cold, before = run("yesterday", model=model)
    warm, after = run("tonight", model=model, warm_start_from=source, seed=1)
    assert warm.pairs < cold.pairs * (0.3 if source == "latest" else 1)
    assert community_hit_rate() > 0.9
    assert cosines(before["item"], after["item"]).mean() > 0.85


@pytest.mark.parametrize("source", ["latest", "embeddings/job"])
@pytest.mark.parametrize("model", MODELS)
def test_a_frozen_type_keeps_its_embeddings_and_its_new_nodes_learn(model, source):
    _, before = run("yesterday", model=model)
    _, after = run("tonight", model=model, warm_start_from=source, freeze=["item"], threads=2)
    for name, vector in before["item"].items():
        np.testing.assert_allclose(after["item"][name], vector, atol=1e-4)
    assert cosines(before["user"], after["user"]).min() < 0.999
    assert community_hit_rate() > 0.9


def test_the_report_counts_nodes_and_measures_drift():
    _, before = run("yesterday")
    _, after = run("tonight", warm_start_from="embeddings/job", task_name="next")
    settings = {"etype2files": edges_of("tonight"), "threads": 1, "embed_size": 32}
    types = warm_report(
        train_alone(config_of(warm_start_from="embeddings/job", **settings))[0]
    ).types
    counts = {name: (one.kept, one.new, one.dropped) for name, one in types.items()}
    assert counts == {"user": (480, 0, 1), "item": (304, 16, 0)}
    old, new = (np.stack([side["user"][n] for n in after["user"]]) for side in (before, after))
    moved = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert types["user"].drift == pytest.approx(moved, rel=0.3)


def test_latest_starts_cold_on_the_first_night_and_then_warm_on_a_cluster():
    settings = {"warm_start_from": "latest", "freeze": "user", "threads": 1}
    first = shardwalk("run", "--conf", write_config(etype2files=edges_of("yesterday"), **settings))
    assert "Starting cold, because this task has no finished job" in first.stderr
    before = read_tsv("user")
    write_config(etype2files=edges_of("tonight"), **settings)
    second = shardwalk("run", "--conf", "job.yaml", "--json", *CLUSTER_2_2_2)
    assert "item: 304 kept, 16 new, 0 dropped" in second.stderr
    assert "Drift since the warm start" in second.stderr
    assert json.loads(second.stdout)["pairs"] > 0
    assert cosines(before, read_tsv("user")).min() > 0.9999
    assert community_hit_rate() > 0.9


def test_graph4rec_s_parts_are_matched_by_id_alone():
    _, before = run("yesterday")
    vectors = before["user"] | before["item"]
    lines = [f"{name}\t{' '.join(map(str, vector))}\n" for name, vector in vectors.items()]
    Path("theirs").mkdir()
    for number in range(3):
        Path(f"theirs/part-{number:05}").write_text("".join(lines[number::3]))
    _, after = run("tonight", warm_start_from="theirs", **UNTRAINED)
    for node_type in before:
        assert cosines(before[node_type], after[node_type]).min() > 0.9999

    both = {"user2item": write_edges("both.tsv", [CLICKS[0], CLICKS[0][::-1]])}
    with pytest.raises(UserError, match=r"names no types, and .* is an id of several"):
        run("tonight", warm_start_from="theirs", etype2files=both)


@pytest.mark.parametrize(
    "saved",
    [
        b"7\t1 -2.5\n007\t3e0 4\n",
        b"\xef\xbb\xbf7\t1 -2.5\r\n007\t3e0 4\r\n",
        b"\n7\t1 -2.5 \n\n007\t3e0 4",
    ],
)
def test_vector_text_is_read_however_it_was_saved(saved):
    (path := Path("embedding.txt")).write_bytes(saved)
    ((ids, values),) = vector_text.read(path, vector_text.count_columns([path]))
    assert (list(ids), values.tolist()) == (["7", "007"], [[1, -2.5], [3, 4]])


@pytest.mark.parametrize("line", ["b\t1", "b\t1 2 3", "b 1 2", "b\t1 nan", "b\t1 x"])
def test_a_bad_vector_is_named_by_its_line(line):
    (path := Path("embedding.txt")).write_text(f"a\t1 2\n\n{line}\nc\t1 2\n")
    with pytest.raises(UserError, match=r"embedding\.txt, line 3"):
        list(vector_text.read(path, 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warm_start_from": "nowhere"}, "nowhere does not exist"),
        ({"warm_start_from": "."}, "holds no embeddings and no finished checkpoint"),
        ({"warm_start_from": "embeddings/job", "embed_size": 8}, "Set `embed_size: 32`"),
        ({"warm_start_from": "checkpoints/job", "model": "lightgcn"}, "another kind of model"),
        ({"warm_start_from": "latest", "freeze": "item", "embed_size": 8}, "embed_size is 8"),
        ({"warm_start_from": "latest", "freeze": "items"}, "no node type.*item"),
        ({"freeze": "item"}, "no earlier vectors to freeze"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_and_the_output_stays(settings, message):
    _, before = run("yesterday", walk_times=1)
    with pytest.raises(UserError, match=message):
        run("tonight", **settings)
    assert read_tsv("item").keys() == before["item"].keys()


def test_latest_starts_cold_after_a_change_of_size():
    run("yesterday", walk_times=1)
    _, after = run("tonight", warm_start_from="latest", embed_size=16)
    assert {len(vector) for vector in after["item"].values()} == {16}
    assert community_hit_rate() > 0.9


@pytest.mark.parametrize("model", ["metapath2vec", "lightgcn"])
def test_each_warm_night_draws_its_own_samples_but_the_same_night_repeats(model, monkeypatch):
    seeds, train = [], loop._work_of
    monkeypatch.setattr(loop, "_work_of", lambda *a: seeds.append(train(*a).seed) or train(*a))

    def night(**settings):
        vectors = run("tonight", model=model, seed=7, **settings)[1]
        return seeds[-1], np.stack(list(vectors["user"].values()))

    assert night(warm_start_from="latest")[0] == 7
    once, again = (night(warm_start_from="checkpoints/job", task_name=name) for name in "ab")
    assert once[0] == again[0] and np.array_equal(once[1], again[1])
    assert len({7, once[0], night(warm_start_from="checkpoints/a", task_name="c")[0]}) == 3


def test_a_walk_model_keeps_its_recall_over_many_warm_nights():
    rng = np.random.default_rng(0)
    # Users of 30 groups each take a few of their group's items, mostly the popular ones.
    users = np.arange(1500).repeat(12)
    items = (100 * rng.random(len(users)) ** 2).astype(int) * 30 + users % 30
    items = np.where(rng.random(len(users)) < 0.4, rng.integers(3000, size=len(users)), items)
    files = {"user2item": write_edges("shop.tsv", zip(users, items, strict=True))}
    settings = {"warm_start_from": "latest", "eval": {"hold_out": 0.2}, "embed_size": 64}
    recalls = [run("tonight", etype2files=files, **settings)[0].eval["recall"] for _ in range(10)]
    assert min(recalls) > 0.95 * recalls[0]


def test_lightgcn_does_not_learn_its_edges_by_heart_over_many_warm_nights():
    def fit_to_own_edges():
        """The share of each user's ten best items that they have clicked."""
        _, vectors = run("tonight", model="lightgcn", warm_start_from="latest", embed_size=64)
        users, items = (list(vectors[name]) for name in ("user", "item"))
        scores = np.stack([*vectors["user"].values()]) @ np.stack([*vectors["item"].values()]).T
        best, clicked = np.argsort(-scores)[:, :10], set(CLICKS)
        return np.mean(
            [[(u, items[i]) in clicked for i in b] for u, b in zip(users, best, strict=True)]
        )

    fits = [fit_to_own_edges() for _ in range(8)]
    assert max(fits) < fits[0] + 0.02
