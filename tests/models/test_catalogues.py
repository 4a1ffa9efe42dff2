"""Features from an ordinary table: its terms, the regression, and new items end to end."""

import csv
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from harness import (
    CLUSTER_2_2_2,
    ROOT,
    TOY_EDGES,
    config_of,
    read_tsv,
    shardwalk,
    write_config,
    write_edges,
)
from hypothesis import given
from hypothesis import strategies as st
from jobs import run_alone

from shardwalk.config.settings import Config
from shardwalk.csr import Csr
from shardwalk.data.catalogue import Column, FeatureSpec, read_catalogue
from shardwalk.errors import UserError
from shardwalk.estimate.calculator import estimate
from shardwalk.ids import Ids
from shardwalk.models.features.calibration import Lists
from shardwalk.models.features.regression import choose_views, fit_model
from shardwalk.models.features.ridge import Ridge
from shardwalk.serving.features import FeatureModel, Rows
from shardwalk.serving.terms import Terms, cut

OLD, NEW = range(1000, 1320), range(2000, 2048)
WORDS = ["tea", "rope", "sock", "lamp", "kite", "drum", "soap", "nail"]
# Each tells the community, which is the item's number modulo 8.
CELLS = {
    "category": lambda n, rng: WORDS[n % 8],
    "categories": lambda n, rng: f"{WORDS[n % 8]}|{rng.choice(['red', 'blue'])}",
    "number": lambda n, rng: 10 * (n % 8) + round(rng.random(), 3),
    "date": lambda n, rng: f"{2010 + n % 8}-0{rng.integers(1, 10)}-15",
    "text": lambda n, rng: f"A fine {WORDS[n % 8].upper()}, of the kind w{rng.integers(10**6)}x",
    "unspaced text": lambda n, rng: "很好的" + "茶绳袜灯筝鼓皂钉"[n % 8] + chr(0x5000 + n % 499),
    "vector": lambda n, rng: (np.eye(8)[n % 8] + rng.normal(0, 0.1, 8)).round(3).tolist(),
    "noise": lambda n, rng: f"v{rng.integers(20)}",
}


def catalogue(*kinds, items=(*OLD, *NEW), name="items.csv", missing=0.1):
    rng = np.random.default_rng(0)
    with open(name, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["item_id", *(f"about{at}" for at in range(len(kinds)))])
        for n in items:
            is_known = n in NEW or rng.random() > missing
            table.writerow([n, *(CELLS[kind](n, rng) if is_known else "" for kind in kinds)])
    return {"item": name}


def tables(task="job"):
    users, items = read_tsv("user", task), read_tsv("item", task)
    return list(users), np.stack(list(users.values())), list(items), np.stack(list(items.values()))


def hit_rate(wanted=NEW, task="job"):
    """How often the community whose users score an item highest is the item's own."""
    users, user_vectors, items, item_vectors = tables(task)
    communities = np.array([int(name[1:]) % 8 for name in users])
    means = np.stack([user_vectors[communities == one].mean(axis=0) for one in range(8)])
    return np.mean([(means @ item_vectors[items.index(str(n))]).argmax() == n % 8 for n in wanted])


def text_column(*texts):
    return Column(FeatureSpec("text", "text"), np.ones(len(texts), bool), texts=Ids.of(texts))


def by_row(terms):
    return [row.tolist() for row in np.split(terms.keys, np.cumsum(terms.counts)[:-1])]


def test_words_ignore_case_width_and_punctuation_and_a_text_has_its_last_number():
    terms, numbers = cut(
        text_column("Große 2 Tassen (1995)", "", "grosse,2\n\0\uff34ASSEN1995", "no")
    )
    words = by_row(terms["words"])
    assert words[0] == words[2]
    assert [len(set(row)) for row in words] == [4, 0, 4, 1]
    np.testing.assert_array_equal(numbers, [1995, np.nan, 1995, np.nan])


@given(st.lists(st.text(max_size=12), min_size=1, max_size=5))
def test_a_cells_terms_do_not_depend_on_the_other_cells(texts):
    together, numbers = cut(text_column(*texts))
    for at, text in enumerate(texts):
        alone, number = cut(text_column(text))
        assert all(by_row(together[name])[at] == by_row(alone[name])[0] for name in alone)
        np.testing.assert_array_equal(numbers[at], number[0])


@given(st.lists(st.tuples(st.sets(st.integers(0, 5)), st.sets(st.integers(0, 5))), min_size=1))
def test_crossed_terms_stand_for_the_pairs_of_a_rows_terms(rows):
    left, right = (
        Terms(np.array([len(r) for r in side]), np.array([k for r in side for k in r], np.uint64))
        for side in zip(*rows, strict=True)
    )
    pairs = [(a, b) for ours, theirs in rows for a in ours for b in theirs]
    keys = left.crossed(right).keys.tolist()
    assert len(set(zip(pairs, keys, strict=True))) == len(set(pairs)) == len(set(keys))


def test_the_solver_matches_dense_arithmetic():
    rng = np.random.default_rng(0)
    sparse = (rng.random((60, 20)) < 0.2) * rng.random((60, 20), np.float32)
    dense, targets = rng.standard_normal((2, 60, 5), np.float32)
    weights = rng.random(60, np.float32) + 0.1
    rows, columns = np.nonzero(sparse)
    csr = Csr.of_sizes(
        np.bincount(rows, minlength=60), columns.astype(np.uint32), sparse[sparse > 0]
    )
    ours = np.vstack(Ridge([csr, dense], [20, 5], weights).fit(targets, np.array([2.0, 7.0])))
    x = np.hstack([sparse, dense]).astype(np.float64)
    weighted = x.T * weights / weights.mean()
    exact = np.linalg.solve(weighted @ x + np.diag([2.0] * 20 + [7.0] * 5), weighted @ targets)
    assert np.linalg.norm(ours - exact) < 0.03 * np.linalg.norm(exact)


def test_noise_is_dropped_and_two_columns_that_only_tell_together_are_paired():
    rng = np.random.default_rng(0)
    a, b, noise = rng.integers(3, size=(3, 2000))
    columns = [
        Column(FeatureSpec(name, "category"), np.ones(2000, bool), texts=Ids.of(map(str, values)))
        for name, values in (("a", a), ("b", b), ("noise", noise))
    ]
    truth = rng.standard_normal((3, 3, 8), np.float32)[a, b]
    targets, rows = (
        truth + rng.standard_normal(truth.shape, np.float32),
        Rows(columns, np.arange(2000)),
    )
    choices = choose_views(rows, targets)
    assert {column for choice in choices for column, _ in choice.parts} == {0, 1}
    model = fit_model(
        rows, targets, np.ones(2000, np.float32), choices, np.eye(8, dtype=np.float32)
    )
    predicted = model.predict(rows)
    lengths = np.linalg.norm(predicted, axis=1) * np.linalg.norm(truth, axis=1)
    assert (np.vecdot(predicted, truth) / lengths).min() > 0.95


@pytest.mark.parametrize("kind", sorted(CELLS.keys() - {"noise"}))
def test_each_kind_of_column_places_new_items(kind):
    run_alone(config_of(model="als", features=catalogue("noise", kind)))
    assert hit_rate() > 0.9
    assert set(Path("embeddings/job/item.inferred").read_text().split()) == set(map(str, NEW))


@pytest.mark.parametrize(
    ("model", "seed"),
    [("auto", 0), ("lightgcn", 0), ("graphsage", 0), *(("metapath2vec", n) for n in range(4))],
)
def test_new_items_are_neither_buried_nor_on_top(model, seed):
    short = {"epochs": 4, "sample_num_list": [4]} if model == "graphsage" else {}
    run_alone(config_of(model=model, features=catalogue("text"), seed=seed, **short))
    assert hit_rate() > 0.9
    stored = FeatureModel.decode(Path("embeddings/job/item.features.safetensors").read_bytes())
    assert stored.is_centred == (model == "metapath2vec")
    users, user_vectors, items, item_vectors = tables()
    scores = user_vectors @ item_vectors.T
    for line in (
        line for path in TOY_EDGES.values() for line in Path(path).read_text().splitlines()
    ):
        user, item = line.split("\t")
        scores[users.index(user), items.index(item)] = -np.inf
    is_new = np.array([int(item) in NEW for item in items])
    assert 0.3 < is_new[np.argsort(-scores)[:, :20]].mean() / is_new.mean() < 2


def test_a_user_who_has_seen_every_good_item_does_not_set_the_scale():
    rng = np.random.default_rng(0)
    users, old, new = (np.abs(rng.standard_normal((n, 4), np.float32)) for n in (50, 400, 100))
    best = np.argsort(-old @ users[0])[:380]
    seen = Csr.of_pairs(np.zeros(380, int), best, len(users))
    scale = Lists(users, old, seen, len(old)).max_scale(new)
    scores = users @ np.vstack([old, scale * new]).T
    scores[0, best] = -np.inf
    assert np.mean(np.argsort(-scores)[:, :20] >= len(old)) == pytest.approx(0.15, abs=0.002)


def test_features_improve_items_with_one_edge_unless_they_never_meant_anything():
    """Half of all edges are random, so one edge says less than a category that is always right."""
    rng = np.random.default_rng(0)
    items = np.array([*OLD] * 40 + [*NEW])
    users = 8 * rng.integers(200, size=len(items)) + items % 8
    users = np.where(rng.random(len(items)) < 0.5, users, rng.integers(1600, size=len(items)))
    edges = write_edges("edges.tsv", [(f"u{u}", i) for u, i in zip(users, items, strict=True)])
    settings = {"model": "als", "embed_size": 8, "etype2files": {"user2item": edges}}
    run_alone(config_of(**settings, task_name="plain"))
    run_alone(config_of(**settings, task_name="noise", features=catalogue("noise")))
    run_alone(config_of(**settings, features=catalogue("category")))
    assert hit_rate(task="plain") < 0.7 < 0.8 < hit_rate()
    np.testing.assert_array_equal(tables("noise")[3], tables("plain")[3])
    np.testing.assert_array_equal(tables()[1], tables("plain")[1])


def test_new_users_get_vectors_from_their_own_table():
    rows = [("user_id", "club"), *((f"u{n}", WORDS[n % 8]) for n in range(520))]
    run_alone(config_of(model="als", features={"user": write_edges("users.tsv", rows)}))
    users, user_vectors, items, item_vectors = tables()
    best = [(item_vectors @ user_vectors[users.index(f"u{n}")]).argmax() for n in range(480, 520)]
    assert [int(items[at]) % 8 for at in best] == [n % 8 for n in range(480, 520)]


def test_the_published_model_gives_the_published_vectors_and_needs_no_torch():
    conf = write_config(model="auto", features=catalogue("text", "number", "vector"))
    hidden = "import sys; sys.modules['torch'] = None; from shardwalk.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", hidden, "run", "--conf", conf], check=True)
    name = FeatureModel.file_name("item")
    assert name in json.loads(Path("embeddings/job/manifest.json").read_text())["files"]
    model = FeatureModel.decode(Path("embeddings/job", name).read_bytes())
    table = read_catalogue("items.csv", "item", Config(etype2files={}), model.specs)
    published = read_tsv("item")
    expected = [published[str(n)] for n in NEW]
    np.testing.assert_allclose(model.vectors(table)[-len(NEW) :], expected, atol=1e-4)


@pytest.mark.nightly
def test_a_neural_model_takes_a_table_on_a_cluster_and_new_rows_afterwards():
    features = catalogue("text", items=OLD)
    conf = write_config(model="graphsage", epochs=4, sample_num_list=[4], features=features)
    shardwalk("run", "--conf", conf, *CLUSTER_2_2_2)
    catalogue("text", items=NEW, name="today.csv")
    shardwalk("infer", "--conf", conf, "--new_nodes", "item=today.csv")
    assert hit_rate() > 0.9


def test_a_stored_model_of_format_1_gives_the_same_vectors():
    folder = ROOT / "tests/fixtures/features-1"
    model = FeatureModel.decode((folder / "item.features.safetensors").read_bytes())
    table = read_catalogue(str(folder / "new.csv"), "item", Config(etype2files={}), model.specs)
    np.testing.assert_allclose(model.vectors(table), np.loadtxt(folder / "vectors.txt"), atol=1e-4)


def test_a_table_that_matches_almost_no_id_is_refused_before_training():
    features = catalogue("category", items=[1000, *range(5000, 5100)])
    with pytest.raises(UserError, match=r"1 of the graph's 320 item nodes.*'item_id'"):
        run_alone(config_of(model="als", features=features))
    assert not list(Path().glob("checkpoints/job/*/manifest.json"))


@pytest.mark.parametrize("items", [1, 3, 25])
def test_a_tiny_graph_still_gives_every_row_a_vector(items):
    edges = write_edges("edges.tsv", [(f"u{n % 5}", 1000 + n % items) for n in range(40)])
    features = catalogue("text", "number", "vector", items=range(1000, 1030), missing=0)
    run_alone(config_of(model="als", etype2files={"user2item": edges}, features=features))
    assert len(tables()[2]) == 30
    assert np.linalg.norm(tables()[3], axis=1).min() > 0


def test_a_table_feeds_a_neural_model_that_learns_from_labels():
    rng = np.random.default_rng(0)
    edges = write_edges("edges.tsv", [(f"u{rng.integers(100)}", n) for n in OLD])
    labels = write_edges("labels.tsv", [(n, n % 8) for n in OLD[:160]])
    settings = {"etype2files": {"user2item": edges}, "labels": labels, "label_type": "item"}
    features = catalogue("text", "vector", missing=0)
    run_alone(
        config_of(model="decoupled_gcn", num_layers=1, res_alpha=0.8, features=features, **settings)
    )
    lines = Path("embeddings/job/item.labels").read_text().splitlines()
    is_right = Counter(int(n) % 8 == int(label) for n, label in map(str.split, lines))
    assert is_right.total() == len(OLD) + len(NEW)
    assert is_right[True] > 0.9 * is_right.total()


def test_the_estimate_counts_the_table():
    plain = estimate(conf=write_config(model="als"))
    many = catalogue("text", items=range(1000, 41_000))
    featured = estimate(conf=write_config(model="als", features=many))
    assert featured.infer.peak_bytes > plain.infer.peak_bytes + Path("items.csv").stat().st_size
    assert featured.disk.output_bytes > 10 * plain.disk.output_bytes
