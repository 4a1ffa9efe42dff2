"""The embeddings folder: its formats, its gate, and what is asked of it afterwards."""

import json
import threading
from pathlib import Path

import numpy as np
import plain_metrics as plain
import pytest
from harness import TOY, read_tsv, shardwalk, shardwalk_json, write_config, write_edges
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jobs import store

from shardwalk import load
from shardwalk.csr import Csr
from shardwalk.errors import GateFailed
from shardwalk.formats.embeddings import (
    Vectors,
    read_manifest,
    read_vectors,
)
from shardwalk.ids import Ids
from shardwalk.parallel import Pool
from shardwalk.serving.approximate import Index
from shardwalk.serving.ranking import top_k

HELD_OUT = {"test": str(TOY / "held_out.tsv"), "etype": "user2buy2item"}


def toy_pairs(*names):
    return [
        line.split("\t")[:2] for name in names for line in (TOY / name).read_text().splitlines()
    ]


@pytest.mark.parametrize("form", ["tsv", "npy", "parquet", "word2vec", "graph4rec"])
@given(st.lists(st.text("07-aü#\"'\\", min_size=1), min_size=2, unique=True), st.data())
def test_any_vectors_come_back_from_any_format(form, ids, data):
    values = data.draw(arrays(np.float32, (len(ids), 3), elements=st.floats(-64, 64, width=32)))
    store(
        "out",
        [Vectors("a", Ids.of(ids[:1]), values[:1]), Vectors("a", Ids.of(ids[1:]), values[1:])],
        form,
    )
    found = read_vectors(Path("out"), "a")
    assert list(found.ids) == ids
    np.testing.assert_allclose(found.values, values, rtol=1e-5, atol=1e-6)


def test_each_relation_keeps_its_own_vectors_through_save():
    relations = ["", "a2buy2a", "a2see2a"]
    pieces = [
        Vectors("a", Ids.of("xy"), np.full((2, 1), at, "f4"), relation=name)
        for at, name in enumerate(relations)
    ]
    store("out", pieces)
    load("out").save("saved")
    found = [load("saved").vectors("a", ["y"], relation=name or None).item() for name in relations]
    assert found == [0, 1, 2]


@pytest.mark.slow
def test_other_programs_open_the_exports():
    import faiss
    import pyarrow.parquet
    from gensim.models import KeyedVectors

    conf = write_config(walk_times=2)
    shardwalk("run", "--conf", conf)
    expected = read_tsv("item")
    for form in ("parquet", "word2vec", "npy"):
        shardwalk("infer", "--conf", conf, "--format", form, "--output_dir", form)
    table = pyarrow.parquet.read_table("parquet/job/item.parquet").to_pydict()
    words = KeyedVectors.load_word2vec_format("word2vec/job/item.txt")
    index = faiss.IndexFlatL2(64)
    index.add(np.load("npy/job/item.npy"))
    names = Path("npy/job/item.ids.txt").read_text().splitlines()
    assert table["id"] == words.index_to_key == list(expected)
    np.testing.assert_allclose(table["vector"], list(expected.values()), atol=1e-5)
    np.testing.assert_allclose(words.vectors, list(expected.values()), atol=1e-5)
    assert names[index.search(expected["1017"][None], 1)[1][0, 0]] == "1017"


def test_a_format_that_cannot_hold_an_id_is_refused_before_training():
    conf = write_config(
        etype2files={"a2b": write_edges("e.tsv", [("x y", 1), (2, 3)])}, output_format="word2vec"
    )
    assert "'x y'" in shardwalk("run", "--conf", conf, code=2).stderr
    assert not list(Path().glob("checkpoints/*/*/manifest.json"))


def test_a_vector_that_is_not_finite_is_never_published():
    store("out", [Vectors("a", Ids.of("x"), np.ones((1, 2), np.float32))])
    with pytest.raises(GateFailed, match="not finite"):
        store("out", [Vectors("a", Ids.of("y"), np.float32([[1, np.inf]]))])
    assert list(read_vectors(Path("out"), "a").ids) == ["x"]
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_a_reader_never_finds_the_output_missing():
    pieces, missing, ended = (
        [Vectors("a", Ids.of("x"), np.ones((1, 2), np.float32))],
        [],
        threading.Event(),
    )
    store("out", pieces)

    def look():
        while not ended.is_set():
            missing.append(not Path("out").exists())

    (reader := threading.Thread(target=look)).start()
    for _ in range(30):
        store("out", pieces)
    ended.set()
    reader.join()
    assert missing
    assert not any(missing)


@pytest.mark.slow
def test_the_gate_keeps_the_old_output_and_rollback_brings_back_older_ones():
    buys = write_edges("buys.tsv", toy_pairs("buys.tsv"))
    gate = {"min_recall_ratio": 0.7, "min_node_ratio": 0.9, "min_edge_ratio": 0.9}
    files = {"user2buy2item": buys, "user2click2item": str(TOY / "clicks.tsv")}
    run = [
        "run",
        "--conf",
        write_config(etype2files=files, eval=HELD_OUT, gate=gate, keep_outputs=1),
    ]
    folder = Path("embeddings/job")
    _, second, third = (shardwalk_json(*run)["job_id"] for _ in range(3))

    assert (
        "gate.min_recall is 0.99" in shardwalk(*run, "--set", "gate.min_recall=0.99", code=3).stderr
    )
    assert "gate.min_recall_ratio" in shardwalk(*run, "--set", "lr=1e-7", code=3).stderr
    few = write_edges("few.tsv", toy_pairs("buys.tsv")[:400])
    shrunk = [word for name in files for word in ("--set", f"etype2files.{name}={few}")]
    said = shardwalk(*run, *shrunk, code=3).stderr
    assert "the count of user2buy2item edges is 400 against 1,920" in said
    assert "the count of user nodes is" in said
    assert "was held back" in shardwalk("infer", *run[1:], *shrunk).stderr
    assert read_manifest(folder).job_id == third
    assert Path("embeddings/.job.held-back/report.html").exists()

    shardwalk("rollback", *run[1:])
    assert read_manifest(folder).job_id == second
    assert "no earlier output" in shardwalk("rollback", *run[1:], code=2).stderr
    shardwalk("infer", *run[1:], *shrunk, "--set", "gate=null")
    assert read_manifest(folder).edges["user2buy2item"] == 400


def test_similar_ranks_by_cosine_within_a_type_and_by_dot_product_across():
    items = Vectors(
        "item",
        Ids.of(["a:1", "long", "near", "far"]),
        np.float32([[1, 0], [9, 9], [1, 0.1], [-1, 0]]),
    )
    store("out", [items, Vectors("user", Ids.of("u"), np.float32([[1, 0]]))])
    names = write_edges("names.tsv", [("near", 'Near, "dear"'), ("far", "Far")])
    lines = shardwalk("similar", "out", "item:a:1", "-k", 2, "--names", names).stdout
    assert lines == 'item:near\t0.9950\tNear, "dear"\nitem:long\t0.7071\n'
    found = shardwalk_json("similar", "out", "user:u", "--type", "item")["neighbours"]
    assert [(one["id"], one["score"]) for one in found] == [
        ("long", 9),
        ("a:1", 1),
        ("near", 1),
        ("far", -1),
    ]
    assert "no vector for the item 'b'" in shardwalk("similar", "out", "item:b", code=2).stderr
    assert "Did you mean item?" in shardwalk("similar", "out", "itme:b", code=2).stderr


@pytest.mark.slow
def test_recommend_lists_the_best_unseen_items():
    conf = write_config(walk_times=4)
    shardwalk("run", "--conf", conf)
    users, items = read_tsv("user"), read_tsv("item")

    def recommended(*flags):
        result = shardwalk_json(
            "recommend", "--conf", conf, "-k", 5, "--output", "top/5.tsv", *flags
        )
        lists = {user: [] for user in users}
        for user, item, rank, score in (
            line.split("\t") for line in Path("top/5.tsv").read_text().splitlines()
        ):
            lists[user].append(item)
            assert int(rank) == len(lists[user])
            assert float(score) == pytest.approx(users[user] @ items[item], abs=1e-4)
        return result, lists

    for flags, files in (
        (["--seen", "user2buy2item"], ["buys.tsv"]),
        ([], ["buys.tsv", "clicks.tsv"]),
    ):
        seen = plain.lists_of(toy_pairs(*files))
        rank = plain.by_vectors(users, items, seen, 5)
        assert recommended(*flags)[1] == {user: rank(user) for user in users}
    result, lists = recommended("--approximate")
    assert all(len(set(best) - seen[user]) == 5 for user, best in lists.items())
    found = np.mean([len(set(best) & set(rank(user))) / 5 for user, best in lists.items()])
    assert found > 0.9
    assert result["index_recall"] == pytest.approx(found, abs=0.03)


def test_an_index_is_probed_until_it_finds_the_exact_lists():
    random = np.random.default_rng(0)
    items, queries = (random.normal(size=(count, 8)).astype(np.float32) for count in (20_000, 1500))
    with Pool(1) as pool:
        nothing = Csr.of_pairs(np.empty(0, int), np.empty(0, int), len(queries))
        seen = Csr.of_pairs(
            np.arange(len(queries)).repeat(3),
            top_k(queries, items, nothing, 3, pool).ravel(),
            len(queries),
        )
        exact, index = top_k(queries, items, seen, 10, pool), Index(items, 10, pool)

        def recall():
            return np.mean(
                [np.isin(*pair) for pair in zip(exact, index.top_k(queries, seen), strict=True)]
            )

        assert recall() < 0.8
        assert index.calibrate(queries, seen) == pytest.approx(recall(), abs=0.02)
        assert recall() > 0.93


def test_the_manifest_has_a_checksum_for_every_file():
    shardwalk("run", "--conf", write_config(walk_times=1))
    listed = json.loads(Path("embeddings/job/manifest.json").read_text())["files"]
    assert sorted(listed) == ["item.tsv", "popular.json", "report.html", "user.tsv"]
    with Path("embeddings/job/item.tsv").open("a") as file:
        file.write("\n")
    assert "has changed" in shardwalk("similar", "embeddings/job", "item:1", code=2).stderr
