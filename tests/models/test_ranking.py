"""als, ease, lightgcn and auto, as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    CLUSTER_2_2_2,
    ROOT,
    TOY,
    community_hit_rate,
    config_of,
    manifests,
    read_tsv,
    shardwalk,
    write_edges,
)
from jobs import run_alone

from shardwalk.errors import UserError
from shardwalk.graph.connect import open_local_graph
from shardwalk.models import registry
from shardwalk.models.ranking import matrix, validation
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.ranking.trainer import RankingTrainer, target_of
from shardwalk.parallel import Pool
from shardwalk.signals import Terminated

MODELS = ["als", "ease", "lightgcn"]
every_model = pytest.mark.parametrize("model", MODELS)
CLICKS = [tuple(line.split("\t")) for line in (TOY / "clicks.tsv").read_text().splitlines()]
FIXTURES = ROOT / "tests/fixtures/format-1"


def train(edges=CLICKS, others=None, **settings):
    """Returns the vectors of the users and the items."""
    files = {"user2item": write_edges("edges.tsv", edges)} | (others or {})
    run_alone(config_of(**{"model": "auto", "etype2files": files, "gate": None} | settings))
    task = settings.get("task_name", "job")
    return read_tsv("user", task), read_tsv("item", task)


def chosen():
    return json.loads(Path("embeddings/job/manifest.json").read_text())["chosen"]


def table_of(vectors):
    return np.stack([side[name] for side in vectors for name in sorted(side)])


def recall(vectors, seen, held, k=20):
    users, items = vectors
    names, table = np.array(list(items)), np.stack(list(items.values()))
    had, wanted = {}, {}
    for lists, edges in ((had, seen), (wanted, held)):
        for user, item, *_ in edges:
            lists.setdefault(str(user), set()).add(str(item))
    shares = []
    for user in wanted.keys() & users.keys():
        best = [name for name in names[np.argsort(-table @ users[user])] if name not in had[user]]
        if new := wanted[user] - had[user]:
            shares.append(len(new.intersection(best[:k])) / len(new))
    return np.mean(shares)


def shop(seed=0):
    """Users of 20 groups, with 14 items each to train on and 4 to find."""
    rng = np.random.default_rng(seed)
    picks = [
        [(user, item * 20 + user % 20) for item in rng.permutation(50)[:18]] for user in range(600)
    ]
    return [edge for some in picks for edge in some[:14]], [
        edge for some in picks for edge in some[14:]
    ]


@every_model
def test_threads_and_blocks_change_nothing(model, monkeypatch):
    monkeypatch.setattr(matrix, "sampled_entries", lambda nodes: 8 * nodes)
    first = table_of(train(model=model, threads=1, embed_size=20))
    monkeypatch.setattr(matrix, "_MIN_BLOCK_ENTRIES", 500)
    np.testing.assert_array_equal(table_of(train(model=model, threads=3, embed_size=20)), first)
    assert community_hit_rate() > 0.9
    assert not np.array_equal(table_of(train(model=model, embed_size=20, seed=1)), first)


@pytest.mark.slow
def test_a_cluster_trains_the_same_model_with_no_torch_and_says_what_it_chose(
    tmp_path, monkeypatch
):
    edges = [(*edge, when) for when, edge in enumerate(CLICKS)]
    keys = {"columns": [1, 2], "time_column": 3, "compression": "none"}
    alone, expected = table_of(train(edges, **keys)), chosen()
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/torch.py").write_text("raise SystemExit('torch was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hidden"))
    said = shardwalk("run", "--conf", "job.yaml", *CLUSTER_2_2_2).stderr
    shared = table_of([read_tsv("user"), read_tsv("item")])
    assert np.linalg.norm(shared - alone) < 0.01 * np.linalg.norm(alone)
    assert chosen() == expected
    assert f"Chose {expected['model']}, with" in said
    assert all(name in said for name in MODELS)
    assert f"Chose {expected['model']}" in Path("embeddings/job/report.html").read_text()


@every_model
def test_a_job_that_was_stopped_resumes_to_the_same_vectors(model, monkeypatch):
    whole, real = table_of(train(model=model, task_name="whole")), RankingTrainer.train

    def stopping(trainer, work, *rest):
        if work.first == 2:
            raise Terminated()
        real(trainer, work, *rest)

    monkeypatch.setattr(RankingTrainer, "train", stopping)
    with pytest.raises(Terminated):
        train(model=model)
    assert [(one.finished, one.position.first) for one in manifests()] == [(False, 2)]
    monkeypatch.setattr(RankingTrainer, "train", real)
    monkeypatch.setattr(RankingTrainer, "start", None)
    np.testing.assert_array_equal(table_of(train(model=model)), whole)


@every_model
def test_max_time_cuts_a_long_job_short(model):
    train(model=model, epochs=100_000, max_time=0.7)
    assert 0 < manifests()[0].position.first < 100_000
    assert community_hit_rate() > 0.9


@pytest.mark.parametrize("freeze", [[], ["item"]])
@every_model
def test_a_warm_night_keeps_the_model_and_its_coordinates(model, freeze):
    _, before = train([edge for edge in CLICKS if int(edge[1]) % 40], model=model)
    cold = manifests()[0].position.total
    _, after = train(warm_start_from="latest", freeze=freeze, seed=1)
    assert chosen()["model"] == model
    assert manifests()[0].position.total < cold or freeze
    assert community_hit_rate() > 0.9
    old, new = (np.stack([side[name] for name in before]) for side in (before, after))
    moved = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert moved == 0 if freeze else 0 < moved < 0.5


def test_a_released_checkpoint_is_a_warm_start():
    source = FIXTURES / "lightgcn-checkpoint"
    earlier = json.loads((source / "manifest.json").read_text())
    size, notes = int(earlier["job"]["settings"]["embed_size"]), earlier["position"]["notes"]
    edges = [line.split("\t") for line in (FIXTURES / "edges.tsv").read_text().splitlines()]
    train(edges, warm_start_from=str(source), embed_size=size)
    assert chosen()["model"] == "lightgcn"
    assert chosen()["temperature"] == pytest.approx(json.loads(notes)["temperature"], abs=1e-3)
    assert manifests()[0].position.warm_start.types["user"].kept


@every_model
def test_infer_places_new_users_and_items_and_freshens_known_users(model):
    users, items = train(model=model)
    of_group = [name for name in items if int(name) % 8 == 3]
    known = next(name for name in users if int(name[1:]) % 8 == 0)
    new = [(user, item) for user in ("newcomer", known) for item in of_group[:12]]
    new += [(name, "novelty") for name in [one for one in users if int(one[1:]) % 8 == 5][:8]]
    shardwalk(
        "infer", "--conf", "job.yaml", "--new_edges", write_edges("new.tsv", [*new, ("x", "y")])
    )
    fresh, now = read_tsv("user"), read_tsv("item")
    assert (fresh.keys() - users.keys(), now.keys() - items.keys()) == ({"newcomer"}, {"novelty"})

    def best(vector, among, count):
        return sorted(among, key=lambda name: -among[name] @ vector)[:count]

    assert np.mean([int(name) % 8 == 3 for name in best(fresh["newcomer"], items, 25)]) > 0.8
    assert np.mean([int(name[1:]) % 8 == 5 for name in best(now["novelty"], users, 25)]) > 0.8
    assert set(best(fresh[known], items, 60)) & set(of_group[12:])
    if model != "lightgcn":
        np.testing.assert_array_equal([now[name] for name in items], list(items.values()))


@pytest.mark.parametrize(
    "edges", [[(1, 2)], [(u, i) for u in range(3) for i in range(4)]], ids=["one", "all"]
)
@every_model
def test_a_tiny_or_complete_graph_trains(model, edges):
    users, items = train(edges, model=model, embed_size=1)
    assert (len(users), len(items)) == tuple(len(set(side)) for side in zip(*edges, strict=True))
    assert all(users[str(user)] @ items[str(item)] > 0 for user, item in edges)


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({}, "auto"),
        ({"etype2files": {"user2user": "friends.tsv"}}, "deepwalk"),
        ({"walk_len": 10}, "metapath2vec"),
        ({"meta_path": "user2buy2item-item2buy2user"}, "metapath2vec"),
        ({"q": 2}, "node2vec"),
        ({"num_layers": 2}, "lightgcn"),
        ({"regularization": 0.2}, "als"),
    ],
)
def test_a_key_of_one_model_settles_auto(settings, model):
    assert registry.model_of(config_of(model="auto", **settings)).name == model


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "als", "symmetry": False}, "als .* needs symmetry"),
        ({"model": "auto", "target": "user2bye2item"}, "no relation .* user2buy2item"),
        ({"model": "auto", "relation_weights": {"user2clik2item": 1}}, "user2click2item"),
        ({"model": "ease", "etype2files": {"user2user": "a.tsv"}}, "user2user has only one"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        registry.validate(config_of(**settings))


def test_a_loss_that_is_not_finite_stops_the_job(monkeypatch):
    monkeypatch.setattr("shardwalk.models.als.method.Als.step", lambda *_: float("nan"))
    with pytest.raises(Exception, match="no longer finite"):
        train(model="als")


def test_importing_the_models_loads_no_torch():
    code = "import sys, shardwalk.models.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("whole_edges", [10**6, 2000])
def test_trials_never_see_the_edges_that_score_them(is_timed, whole_edges, monkeypatch):
    monkeypatch.setattr(validation, "_WHOLE_EDGES", whole_edges)
    rng, (seen, _) = np.random.default_rng(0), shop()
    edges = [(*edge, rng.integers(10**6)) for edge in seen + seen[::3]]
    files = {"user2item": write_edges("edges.tsv", edges)}
    config = config_of(
        model="auto", etype2files=files, columns=[1, 2], time_column=3 if is_timed else "none"
    )
    target = target_of(config)
    split = validation.Validation.of(Edges.of(open_local_graph(config)), target, config, Pool(1))
    users, items = split.queries[split.held.rows], split.held.indices
    for direction, ends in ((target, (users, items)), (target.reversed, (items, users))):
        lists = split.edges.read(direction, range(split.edges.counts[direction.source]))
        assert not lists.holds(*ends).any()
    assert (split.seen.times is not None) == is_timed
    assert (split.edges.counts["user"] == 600) == (whole_edges > len(edges))
    assert len(users) > 0.05 * split.edges.sizes[target]


@every_model
def test_wild_weights_and_a_relation_of_noise_cost_nothing(model):
    rng, (seen, held) = np.random.default_rng(0), shop()
    clean = recall(train(seen, model=model), seen, held)
    wild = [(*edge, 10.0 ** rng.integers(12) if rng.random() < 0.03 else 1) for edge in seen]
    noise = write_edges("noise.tsv", rng.integers([600, 1000], size=(30_000, 2)).tolist())
    assert recall(train(wild, {"user2noise2item": noise}, model=model), seen, held) > 0.95 * clean
    assert chosen()["relation_weights.user2noise2item"] < 0.1
    assert clean > 0.4


@every_model
def test_telling_weights_are_used_unless_the_config_says_otherwise(model):
    rng, (seen, held) = np.random.default_rng(0), shop()
    seen = [edge for edge in seen if rng.random() < 0.5]
    strays = [(*edge, 1) for edge in rng.integers([600, 1000], size=(12_000, 2)).tolist()]
    edges = [(*edge, 30) for edge in seen] + strays
    plain = recall(train(edges, model=model, weighting="none"), edges, held)
    assert chosen()["weighting"] == "none"
    assert recall(train(edges, model=model), edges, held) > 1.15 * plain


def test_a_telling_relation_is_used_unless_the_config_says_otherwise():
    seen, held = shop()
    # With so few edges, and some of them strays, the edges alone say little about the groups.
    seen = seen[::3] + np.random.default_rng(0).integers([600, 1000], size=(1200, 2)).tolist()
    tags = {"item2tag": write_edges("tags.tsv", [(item, item % 20) for item in range(1000)])}
    without = recall(train(seen, tags, relation_weights={"item2tag": 0}), seen, held)
    assert len(read_tsv("tag")) == 20
    assert recall(train(seen, tags), seen, held) > 1.15 * without


def test_lightgcn_raises_a_relation_beyond_what_als_chose():
    rng = np.random.default_rng(0)
    viewed = [rng.permutation(1500)[:24] for _ in range(1500)]
    views, seen, held = (
        [(user, item) for user, items in enumerate(viewed) for item in items[part]]
        for part in (slice(24), slice(4), slice(4, 6))
    )
    others = {"user2view2item": write_edges("views.tsv", views)}
    train(seen, others, model="als")
    key = "relation_weights.user2view2item"
    of_als = chosen()[key]
    found = recall(train(seen, others, model="lightgcn"), seen, held)
    assert chosen()[key] > of_als
    fixed = train(seen, others, model="lightgcn", relation_weights={"user2view2item": of_als})
    assert found > 1.05 * recall(fixed, seen, held)


def drifting_log():
    """Each user moves to another group of items halfway, and some items come into fashion late."""
    rng, edges = np.random.default_rng(0), []
    for user in range(700):
        groups, start = rng.integers(10, size=2), rng.uniform(0, 0.5)
        for number, when in enumerate(np.sort(rng.uniform(start, 1.1, 26))):
            is_fashion = when > 0.8 and rng.random() < 0.5
            item = rng.integers(12) if is_fashion else rng.integers(70)
            edges.append((user, item * 10 + groups[int(number > 12)], 1.6e9 + 1e7 * when))
    return [e for e in edges if e[2] < 1.61e9], [e for e in edges if e[2] >= 1.61e9]


@every_model
def test_time_raises_the_recall_of_plain_dot_products(model):
    seen, held = drifting_log()
    keys = {"model": model, "columns": [1, 2], "embed_size": 32}
    plain = recall(train(seen, time_column="none", **keys), seen, held)
    vectors = train(seen, time_column=3, **keys)
    assert recall(vectors, seen, held) > 1.3 * plain
    assert {"lean", "trend"} <= chosen().keys()
    assert table_of(vectors).shape[1] == 32
    warm = train(seen, time_column=3, warm_start_from="latest", **keys)
    assert recall(warm, seen, held) > 1.3 * plain


def test_a_warm_job_takes_up_times_that_the_last_one_lacked():
    seen, held = drifting_log()
    keys = {"columns": [1, 2], "warm_start_from": "latest"}
    plain = recall(train(seen, model="als", time_column="none", **keys), seen, held)
    assert recall(train(seen, time_column=3, **keys), seen, held) > 1.3 * plain
    assert chosen()["model"] == "als"
    assert manifests()[0].position.warm_start


@every_model
def test_the_published_vectors_have_learnt_the_held_out_edges(model):
    seen, held = shop()
    whole = recall(train(seen[::2], model=model), seen[::2], held)
    vectors = train(seen[::2], model=model, eval={"hold_out": 0.4})
    assert recall(vectors, seen[::2], held) > 0.93 * whole
    assert len(vectors[1]) == len({item for _, item in seen[::2]})
    assert not list(Path("embeddings/job").glob("*.inferred"))


def test_time_that_says_nothing_is_turned_off():
    rng, (seen, held) = np.random.default_rng(0), shop()
    plain = recall(train(seen, model="als"), seen, held)
    timed = [(*edge, rng.integers(10**9)) for edge in seen]
    assert (
        recall(train(timed, model="als", columns=[1, 2], time_column=3), seen, held) > 0.97 * plain
    )
    assert not RankingState.decode(manifests()[0].position.notes).trend
