"""`shardwalk eval`, against plain calculations."""

from pathlib import Path

import numpy as np
import plain_metrics as plain
import pytest
from graphs import edges_of
from harness import TOY, config_of, read_tsv, shardwalk, shardwalk_json, write_config, write_edges
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from shardwalk._native import NO_ROW
from shardwalk.config.schema import Relation
from shardwalk.evaluation.queries import load_held_out
from shardwalk.graph.connect import open_local_graph


def skewed_pairs(count, users=150, items=60, seed=0):
    random = np.random.default_rng(seed)
    drawn = zip(users * random.random(count) ** 2, items * random.random(count) ** 3, strict=True)
    return list({(int(user), int(item)) for user, item in drawn})


def test_every_figure_equals_a_plain_calculation():
    pairs = skewed_pairs(4000)
    train, test = pairs[300:], [*pairs[:303], (900, 1), (901, 2), (1, 900)]
    files = {"u2i": write_edges("train.tsv", train)}
    conf = write_config(etype2files=files, eval={"test": write_edges("test.tsv", test), "k": 5})
    done = shardwalk("run", "--conf", conf)
    assert "warning: the training edges hold 3 held-out edges" in done.stderr
    scores = shardwalk_json("eval", "--conf", conf)

    users, items = read_tsv("u"), read_tsv("i")
    seen, answers = plain.lists_of(train), plain.lists_of(test)
    ours = plain.by_vectors(users, items, seen, 5)
    expected = plain.metrics(ours, answers, 5, len(items))
    assert expected["recall"] > 0
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    # Baselines tie now and then, and a tie may fall either way.
    for name, rank in (
        ("popularity", plain.by_popularity),
        ("item_to_item", plain.by_shared_users),
    ):
        expected = plain.metrics(rank(seen, 5), answers, 5, len(items))
        found = scores["baselines"][name]
        assert (found["recall"], found["ndcg"]) == pytest.approx(
            (expected["recall"], expected["ndcg"]), abs=0.005
        )
    counts = [
        scores[name]
        for name in ("queries_without_vector", "items_without_vector", "pairs_in_training")
    ]
    assert counts == [2, 1, 3]

    assert len(scores["by_degree"]) >= 4
    assert sum(group["queries"] for group in scores["by_degree"]) == len(answers)
    for group in scores["by_degree"]:
        within = {
            u: of for u, of in answers.items() if group["least"] <= len(seen[u]) <= group["most"]
        }
        assert group["recall"] == pytest.approx(plain.metrics(ours, within, 5, 1)["recall"])

    aucs, weights = [], []
    for user in answers.keys() & users.keys():
        right, wrong = answers[user] & items.keys(), items.keys() - answers[user] - seen[user]
        if right and wrong:
            found = [users[user] @ items[item] for item in [*right, *wrong]]
            aucs.append(roc_auc_score([1] * len(right) + [0] * len(wrong), found))
            weights.append(len(right) * len(wrong))
    assert scores["link_auc"] == pytest.approx(np.average(aucs, weights=weights), abs=0.005)


def test_a_random_hold_out_divides_the_pairs_whichever_way_they_are_written():
    pairs = skewed_pairs(3000, items=150)
    files = {"n2n": write_edges("edges.tsv", pairs + [(b, a) for a, b in pairs])}
    config = config_of(model="deepwalk", etype2files=files, eval={"hold_out": 0.2})
    train, held = set(edges_of(open_local_graph(config))), set(edges_of(load_held_out(config)))
    assert not train & held
    assert train | held == {(str(a), str(b)) for pair in pairs for a, b in (pair, pair[::-1])}
    assert 0.15 < len(held) / len(train | held) < 0.25


@pytest.mark.parametrize(
    "spelt", ["{}".format, "2024-03-{:02} 10:00:00".format, "202403{:02}".format]
)
def test_a_hold_out_by_time_keeps_every_relation_s_later_events_out(spelt):
    rows = [(n % 37, n, ("buy", "view")[n % 2], spelt(1 + n // 2 % 20)) for n in range(800)]
    path = write_edges("events.tsv", [("user", "item", "event", "at"), *rows])
    config = config_of(
        etype2files={"user2buy2item": path, "user2view2item": path},
        where={"user2buy2item": "event=buy", "user2view2item": "event=view"},
        eval={"hold_out": 0.1, "time_column": "at", "etype": "user2buy2item"},
    )
    late = {
        (str(user), str(item), event)
        for user, item, event, at in rows
        if at in (spelt(19), spelt(20))
    }
    assert set(edges_of(load_held_out(config))) == {row[:2] for row in late if row[2] == "buy"}
    graph = open_local_graph(config)
    trained = {pair for name in config.etype2files for pair in edges_of(graph, name)}
    assert len(trained) == 720
    assert not trained & {row[:2] for row in late}


@pytest.mark.slow
def test_vectors_that_were_trained_on_the_held_out_edges_are_not_scored():
    conf = write_config(walk_times=1)
    shardwalk("run", "--conf", conf)
    holding = [
        "--conf",
        conf,
        "--set",
        "eval={hold_out: 0.1, etype: user2buy2item, max_queries: 50}",
    ]
    assert "may have seen the answers" in shardwalk("eval", *holding, code=2).stderr
    assert shardwalk_json("run", *holding, "--workers", 1, "--graph_servers", 2)[
        "eval"
    ] == shardwalk_json("eval", *holding)
    assert shardwalk_json("eval", *holding)["queries"] == 50


@pytest.mark.slow
def test_labels_are_scored_and_shuffled_ones_score_as_chance():
    conf = write_config(label_type="item", eval={"labels": "labels.tsv"})
    write_edges("labels.tsv", [(item, f"c{item % 8},half{item % 2}") for item in range(1000, 1330)])
    found = shardwalk_json("run", "--conf", conf)["eval"]["labels"]
    assert (found["nodes"], found["nodes_without_vector"]) == (320, 10)
    assert found["micro_f1"] > 0.9
    write_edges("labels.tsv", enumerate(np.random.default_rng(0).integers(8, size=320), 1000))
    assert shardwalk_json("eval", "--conf", conf)["labels"]["micro_f1"] < 0.25


def test_held_out_edges_that_fit_nothing_do_not_cost_the_vectors():
    test = write_edges("test.tsv", [("nobody", "nothing")])
    conf = write_config(walk_times=1, eval={"test": test, "etype": "user2buy2item"})
    assert "none of its sources has a vector" in shardwalk("run", "--conf", conf, code=2).stderr
    assert Path("embeddings/job/item.tsv").exists()


@given(st.lists(st.sampled_from([*range(480), NO_ROW])))
def test_the_lists_of_any_sources_are_their_own(sources):
    relation = Relation.parse("u2i")
    graph = open_local_graph(config_of(etype2files={"u2i": str(TOY / "buys.tsv")}))
    every, some = graph.lists(relation), graph.lists_of(relation, np.array(sources, np.uint32))
    for place, source in enumerate(sources):
        expected = [] if source == NO_ROW else every.take(np.array([source])).indices.tolist()
        assert some.take(np.array([place])).indices.tolist() == expected
