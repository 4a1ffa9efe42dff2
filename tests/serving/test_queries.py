"""recommend, similar, fold_in and explain, against plain arithmetic."""

import json
import pickle
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import TOY, write_config, write_edges
from harness import shardwalk as command
from hypothesis import given
from hypothesis import strategies as st
from jobs import store

import shardwalk
from shardwalk import _native
from shardwalk.csr import Csr
from shardwalk.formats import embeddings
from shardwalk.formats.embeddings import Vectors
from shardwalk.ids import Ids
from shardwalk.serving.ranking import search

CLICKS = pd.read_csv(
    TOY / "clicks.tsv", sep="\t", names=["user", "item"], usecols=[0, 1], dtype=str
)
SEEN = CLICKS.groupby("user")["item"].agg(set)
# The toy shop's item i and user u are of the communities i % 8 and u % 8.
SESSION = [1003, 1011, 1019, 1027]


@pytest.fixture(scope="module", params=["als", "metapath2vec"])
def trained(request, tmp_path_factory):
    output = tmp_path_factory.mktemp("serving")
    fitted = shardwalk.fit(CLICKS, request.param, output_dir=output, verbose=False)
    return fitted, output / "job"


def ids(ranked):
    return [one.id for one in ranked]


def plainly(vectors, query, k, allowed=None, without=()):
    scores = zip(vectors.vectors("item") @ query, vectors.ids("item"), strict=True)
    ranked = [name for _, name in sorted(scores, reverse=True)]
    return [n for n in ranked if n not in without and (allowed is None or n in allowed)][:k]


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@given(st.integers(1, 130), st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**32))
def test_a_search_within_candidates_and_with_scales_is_exact(kernels, queries, items, width, seed):
    rng = np.random.default_rng(seed)
    # Small whole numbers make every score exact, and ties common.
    left, right = (rng.integers(-3, 4, (n, width)).astype("f4") for n in (queries, items))
    scales, is_seen = rng.integers(1, 4, items).astype("f4"), rng.random((queries, items)) < 0.2
    candidates = np.flatnonzero(rng.random(items) < 0.7).astype(np.uint32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWALK_KERNELS", kernels)
        seen = Csr.of_pairs(*np.nonzero(is_seen), queries)
        best, scores = search(left, right, 5, seen, candidates=candidates, scales=scales)
    for row, all_scores in enumerate(left @ right.T * scales):
        allowed = candidates[~is_seen[row, candidates]]
        right_ones = allowed[np.argsort(-all_scores[allowed], kind="stable")][:5].tolist()
        assert best[row].tolist() == right_ones + [_native.NO_ROW] * (5 - len(right_ones))
        assert scores[row, : len(right_ones)].tolist() == all_scores[right_ones].tolist()


def test_lists_leave_out_what_was_seen_and_follow_the_filters(trained):
    vectors, users = trained[0], ["u3", "u7", "u3"]
    only, without = range(1000, 1200), ["1003", 1011.0, "never heard of"]
    lists = vectors.recommend("user", users, k=7, only=only, without=without)
    for user, ranked in zip(users, lists, strict=True):
        query, allowed = vectors["user", user], set(map(str, only))
        assert ids(ranked) == plainly(vectors, query, 7, allowed, SEEN[user] | {"1003", "1011"})
        assert ranked[0].score == pytest.approx(query @ vectors["item", ranked[0].id], abs=1e-5)
        assert not ranked.is_popular
    assert ids(vectors.recommend("user", "u3", keep_seen=True)) == plainly(
        vectors, vectors["user", "u3"], 10
    )
    assert vectors.recommend("user", ["u3"], only=[]) == [[]]
    assert vectors.recommend("user", []) == []
    assert len(vectors.recommend("user", "u3", k=10**9)) == 320 - len(SEEN["u3"])
    buyers = set(CLICKS.user[CLICKS.item == "1003"])
    assert not buyers & set(ids(vectors.recommend("item", 1003, k=50)))

    frame = lists.to_frame()
    assert frame["id"].tolist() == [one.id for ranked in lists for one in ranked]
    assert frame.loc[7, ["query", "rank", "type"]].tolist() == ["u7", 1, "item"]


def test_a_stranger_and_an_empty_history_get_the_popular_items(trained):
    vectors, counts = shardwalk.load(trained[1]), Counter(CLICKS.item)
    lists = [vectors.recommend("user", "nobody"), vectors.recommend("user", history=["unknown"])]
    for ranked in [*lists, vectors.recommend("user", history=[])]:
        assert ranked.is_popular
        assert [one.score for one in ranked] == sorted(counts.values(), reverse=True)[:10]
        assert all(counts[one.id] == one.score for one in ranked)
    assert ids(vectors.recommend("user", "nobody", only=[1001])) == ["1001"]


def test_a_session_gets_its_communitys_items_and_is_explained_exactly(trained):
    vectors = shardwalk.load(trained[1])
    ranked = vectors.recommend("user", history=SESSION)
    assert np.mean([int(one.id) % 8 == 3 for one in ranked]) >= 0.9
    assert not set(ids(ranked)) & set(map(str, SESSION))

    history = [1000, *SESSION, 1003]
    best = vectors.recommend("user", history=history)[0]
    reasons = vectors.explain("user", item=best.id, history=history, k=10)
    assert sum(one.score for one in reasons) == pytest.approx(best.score, rel=1e-2)
    assert (len(reasons), reasons[-1].id) == (5, "1000")


def test_histories_stay_private_unless_the_config_asks(trained):
    fitted, folder = trained
    fitted.save("saved")
    for place in (folder, "saved"):
        vectors = shardwalk.load(place)
        with pytest.raises(shardwalk.ShardwalkError, match=r"edges=.*keep_seen=True"):
            vectors.recommend("user", ["u3"])
        with pytest.raises(shardwalk.ShardwalkError, match="do not know"):
            vectors.explain("user", "u3", 1003)
    expected = ids(fitted.recommend("user", "u3"))
    for edges in (CLICKS, TOY / "clicks.tsv"):
        assert ids(shardwalk.load(folder, edges=edges).recommend("user", "u3")) == expected
    assert set(ids(fitted.explain("user", "u3", expected[0], k=99))) == SEEN["u3"]


def test_published_histories_survive_fold_in_and_save():
    shardwalk.fit(CLICKS, "als", output_dir="out", publish_histories=True, verbose=False)
    shardwalk.load("out/job").fold_in([("new", 1003), ("u3", 1000)]).save("saved", "tsv")
    vectors = shardwalk.load("saved")
    for user, seen in {"u3": SEEN["u3"] | {"1000"}, "u4": SEEN["u4"], "new": {"1003"}}.items():
        assert set(vectors.ids("item")) - set(ids(vectors.recommend("user", user, k=320))) == seen
    assert Path("saved/user.inferred").read_text() == "new\n"


def test_fold_in_adds_users_refreshes_known_ones_and_changes_nothing_else(trained):
    vectors = shardwalk.load(trained[1])
    moved = [("u0", item) for item in range(1003, 1320, 8)]
    today = vectors.fold_in([*(("new", item) for item in SESSION), *moved, ("lost", "unknown")])
    assert ("user", "new") not in vectors
    assert ("user", "lost") not in today
    assert ids(today.recommend("user", "new")) == ids(vectors.recommend("user", history=SESSION))
    assert {one.id for one in today.explain("user", "new", 1035)} == set(map(str, SESSION))
    assert today["user", "u0"] @ today["item", 1003] > vectors["user", "u0"] @ today["item", 1003]
    assert today.ids("user") == [*vectors.ids("user"), "new"]
    assert (today.vectors("user")[:-1] != vectors.vectors("user")).any(axis=1).sum() == 1
    assert np.shares_memory(today.vectors("item"), vectors.vectors("item"))

    in_two = vectors.fold_in([("new", 1003), ("new", 1011)]).fold_in([("new", 1019), ("new", 1027)])
    np.testing.assert_allclose(in_two["user", "new"], today["user", "new"], atol=1e-6)


def test_fold_in_reads_a_table_as_training_did_and_orders_it_by_time():
    events = CLICKS.set_axis(["who", "what"], axis=1).assign(how="buy", time=range(len(CLICKS)))
    reading = {"columns": ["who", "what"], "where": "how=buy", "time_column": "time"}
    shardwalk.fit(events, "als", output_dir="out", verbose=False, **reading)
    manifest = json.loads((path := Path("out/job/manifest.json")).read_text())
    # The toy shop's times say nothing, so this makes the order count.
    manifest["fold_ins"]["user2item"] = {"lean": 2.0, "half_life": 1.0}
    path.write_text(json.dumps(manifest))
    vectors = shardwalk.load("out/job")
    today = {"time": [9, 7, 8], "how": ["buy", "buy", "view"], "what": [1000, 1003, 1005]}
    found = ids(vectors.fold_in(pd.DataFrame(today).assign(who="new")).recommend("user", "new"))
    assert found == ids(vectors.recommend("user", history=[1003, 1000]))
    assert found != ids(vectors.recommend("user", history=[1000, 1003]))


def test_similar_takes_a_vector_and_a_batch(trained):
    vectors = trained[0]
    one, other = vectors.similar("item", 1003, k=4), vectors.similar("item", "1004", k=4)
    assert vectors.similar("item", [1003, 1004], k=4) == [one, other]
    assert vectors.similar("item", np.array([1003.0, 1004.0]), k=4) == [one, other]
    by_vector = vectors.similar("item", 3 * vectors["item", 1003], k=5)
    assert (ids(by_vector), by_vector[0].score) == (["1003", *ids(one)], pytest.approx(1))
    batch = vectors.similar("user", vectors.vectors("user", ["u1", "u2"]), among="item")
    assert ids(batch[1]) == plainly(vectors, vectors["user", "u2"], 10)
    with pytest.raises(ValueError, match="has 64 finite values"):
        vectors.similar("item", [0.5, 0.25])
    with pytest.raises(KeyError, match="no vector for the item '7'"):
        vectors.similar("item", [1003, 7])
    assert pickle.loads(pickle.dumps(vectors)).similar("item", 1003, k=4) == one


def test_a_type_that_ranks_several_needs_among_and_a_node_is_not_its_own_friend():
    friends = [(f"u{n}", f"u{n + 8}") for n in range(400)]
    vectors = shardwalk.fit(
        {"user2item": CLICKS, "user2user": friends}, "metapath2vec", verbose=False
    )
    with pytest.raises(shardwalk.ShardwalkError, match="among= one of: item, user"):
        vectors.recommend("user", "u8")
    everyone = set(ids(vectors.recommend("user", "u8", k=480, among="user")))
    assert set(vectors.ids("user")) - everyone == {"u0", "u8", "u16"}
    with pytest.raises(shardwalk.ShardwalkError, match="Name the edges' relation"):
        vectors.fold_in([("new", 1003)])
    assert ("user", "new") in vectors.fold_in({"user2user": [("u8", "new")]})


def test_a_large_npy_is_mapped_and_reload_leaves_no_gap(monkeypatch):
    def publish(value):
        values = np.full((3, 2), value, np.float32)
        pieces = [Vectors(name, Ids.of("abc"), values) for name in ("user", "item")]
        store("out", pieces, "npy", job_id=f"job-{value}")

    monkeypatch.setattr(embeddings, "MIN_MAPPED_BYTES", 1)
    publish(1)
    vectors, scores, stop = shardwalk.load("out"), [], threading.Event()
    assert "/out/item.npy" in Path("/proc/self/maps").read_text()
    assert not vectors.reload()

    def query():
        while not stop.wait(0.001):
            scores.append(vectors.recommend("user", "a", among="item", keep_seen=True)[0].score)

    threads = [threading.Thread(target=query) for _ in range(4)]
    for thread in threads:
        thread.start()
    for value in range(2, 12):
        publish(value)
        assert vectors.reload()
    assert all(thread.is_alive() for thread in threads)
    stop.set()
    for thread in threads:
        thread.join()
    # One run's user with another's item would score a product of two different values.
    assert len(set(scores)) > 1
    assert set(scores) <= {2 * value**2 for value in range(1, 12)}


def test_serving_imports_neither_grpc_nor_torch_nor_the_graph(trained):
    script = (
        f"import json, sys, shardwalk; vectors = shardwalk.load({str(trained[1])!r})\n"
        "vectors.fold_in([('new', 1003)]).recommend('user', ['new'])\n"
        "print(json.dumps(list(sys.modules)))"
    )
    modules = set(json.loads(subprocess.check_output([sys.executable, "-c", script])))
    assert "shardwalk.serving.fold_in" in modules
    assert not modules & {"grpc", "torch", "shardwalk.graph", "shardwalk.models"}


def test_the_command_takes_the_same_filters(trained):
    fitted, folder = trained
    edges = {"user2item": str(TOY / "clicks.tsv")}
    conf = write_config(etype2files=edges, output_dir=str(folder.parent))
    Path("stock.csv").write_text("item_id,units\n" + "".join(f"{n},2\n" for n in range(1000, 1099)))
    write_edges("banned.txt", [[1003], [1011]])
    filters = ["--only", "stock.csv", "--without", "banned.txt", "--keep_seen"]
    command("recommend", "--conf", conf, "--output", "top.tsv", "-k", 3, *filters)
    found = pd.read_csv("top.tsv", sep="\t", names=["user", "item", "rank", "score"], dtype=str)
    users = found.user.unique()
    lists = fitted.recommend(
        "user", users, 3, only=range(1000, 1099), without=[1003, 1011], keep_seen=True
    )
    assert (len(users), found.item.tolist()) == (480, lists.to_frame().id.tolist())


def test_new_rows_of_a_feature_table_get_vectors_in_python_and_from_infer():
    def shelves(items):
        return pd.DataFrame({"item_id": items, "shelf": [f"shelf {n % 8}" for n in items]})

    shelves(range(1000, 1320)).to_csv("items.csv", index=False)
    edges = {"user2item": str(TOY / "clicks.tsv")}
    conf = write_config(model="als", etype2files=edges, features={"item": "items.csv"})
    command("run", "--conf", conf)
    vectors = shardwalk.load("embeddings/job")
    today = vectors.fold_in([("new", 2003)], features={"item": shelves([1000, 2003, 2004])})
    assert (today["item", 1000] == vectors["item", 1000]).all()
    assert {int(one.id) % 8 for one in today.recommend("user", "new", k=5)} == {3}

    for item in (2003, 2004):
        shelves([item]).to_csv("today.csv", index=False)
        command("infer", "--conf", conf, "--new_nodes", "today.csv")
    inferred = shardwalk.load("embeddings/job").vectors("item", [2003, 2004])
    np.testing.assert_allclose(inferred, today.vectors("item", [2003, 2004]), atol=1e-4)
