"""Node features, labels, and vectors for nodes that training never saw."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from harness import (
    CLUSTER_2_2_2,
    TOY,
    TOY_EDGES,
    config_of,
    network,
    read_tsv,
    shardwalk,
    write_config,
    write_edges,
)
from hypothesis import given
from hypothesis import strategies as st
from jobs import infer_here, run_alone
from node_files import featured, node_lines

from shardwalk.command import Flags
from shardwalk.errors import UserError
from shardwalk.graph.connect import connect_graph, open_local_graph

NEW = range(2000, 2080)


def features_in(graph, node_type="i"):
    """Each node's slot values, and its dense features as they were written."""
    ids = [*graph.ids_of(node_type), *graph.isolated_ids(node_type)]
    order = np.random.default_rng(0).permutation(len(ids)).astype(np.uint32)
    slots, dense = graph.features(node_type, order)
    names, summary = graph.slot_values(), graph.summary.features.types[node_type]
    dense = dense * summary.spreads + summary.means
    return {
        ids[node]: (
            set(names.take(slots.take(np.array([at])).indices)),
            None if np.isnan(dense[at]).any() else dense[at].round(1).tolist(),
        )
        for at, node in enumerate(order)
    }


def with_nodes(path, **settings):
    files = {"u2i": write_edges("edges.tsv", [(0, item) for item in range(4)])}
    return config_of(
        **{
            "etype2files": files,
            "ntype2files": {"i": str(path)},
            "slots": ["tag", "b"],
            "dense_features": True,
        }
        | settings
    )


LINES = [
    "i\t0\ts tag:x,tag:é z,other:1\tf 1 -2",
    "u\t0\ts tag:u",
    "i\t1",
    "i\t2\tf 3 0.5\ts b:x",
    "i\t9\ts tag:x",
]
READ = {
    "0": ({"tag:x", "tag:é z"}, [1, -2]),
    "1": (set(), None),
    "2": ({"b:x"}, [3, 0.5]),
    "3": (set(), None),
    "9": ({"tag:x"}, None),
}


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(["type\tid\tfeatures", *LINES, "", ""]),
        "\n".join(line + "\t" * (3 - line.count("\t")) for line in LINES),
        'type,id,slots,numbers\ni,0,"tag:x, tag:é z",1 -2\ni,1,,\ni,2,b:x,"[3, 0.5]"\ni,9,tag:x,\n',
        "i\t0\ttag:x\ni\t0\ttag:é z,tag:x\t1 -2\ni\t2\tb:x\t3\t.5\ni\t9\ttag:x\ni\t9\ttag:x\n",
    ],
)
def test_features_as_people_save_them(text):
    Path("nodes.txt").write_bytes(text.encode())
    assert features_in(open_local_graph(with_nodes("nodes.txt"))) == READ


def test_features_in_parquet():
    columns = {
        "type": ["i"] * 3,
        "id": [0, 2, 9],
        "slots": [["tag:x", "tag:é z"], ["b:x"], ["tag:x"]],
        "f": [[1, -2], [3, 0.5], None],
    }
    pyarrow.parquet.write_table(pa.table(columns), "nodes.parquet")
    assert features_in(open_local_graph(with_nodes("nodes.parquet"))) == READ


@given(
    st.dictionaries(
        st.integers(0, 9), st.sets(st.text("ab7-", min_size=1, max_size=3), min_size=1), min_size=1
    )
)
def test_any_slot_values_come_back(values):
    path = write_edges(
        "nodes.tsv",
        [("i", node, "s " + ",".join(f"tag:{one}" for one in of)) for node, of in values.items()],
    )
    found = features_in(open_local_graph(with_nodes(path, slots=["tag"], dense_features=False)))
    assert {int(node): {one[4:] for one in of} for node, (of, _) in found.items() if of} == values


def test_three_servers_hold_the_same_features_as_one_process(processes):
    lines = [("i", n, f"s tag:{n % 7},b:{n}", f"f {n} {n % 3}") for n in range(300)]
    edges = {"u2i": write_edges("many.tsv", [(n % 5, n) for n in range(10, 300)])}
    config = with_nodes(write_edges("nodes.tsv", lines), etype2files=edges)
    processes.cluster(graph_servers=3)
    with connect_graph(config, network(), refresh=False) as served:
        alone = open_local_graph(config)
        assert (served.fingerprint, features_in(served)) == (alone.fingerprint, features_in(alone))
    assert len(features_in(alone)) == 300


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("i\t3\tf 1 nan", r"nodes.tsv.*id '3': 'f 1 nan' is no slot:value"),
        ("i\t3\tdrama", "'drama' is no slot:value"),
        ("i\t3\tf 1 2 3", "it has 3 dense features, and the first i has 2"),
    ],
)
def test_a_bad_feature_is_named(line, message):
    Path("nodes.tsv").write_text("\n".join([*LINES, line]))
    with pytest.raises(UserError, match=message):
        open_local_graph(with_nodes("nodes.tsv"))
    Path("nodes.tsv").write_text("\n".join(LINES))
    with pytest.raises(UserError, match=r"no node .* has the slot 'tga'"):
        open_local_graph(with_nodes("nodes.tsv", slots=["tga"]))


def new_edges():
    return write_edges(
        "new.tsv", [(f"u{(item + 8 * step) % 480}", item) for item in NEW for step in (1, 7, 20)]
    )


def new_items_hit_rate():
    """How often the user who ranks a new item highest is of its community."""
    items, users = read_tsv("item"), read_tsv("user")
    assert set(Path("embeddings/job/item.inferred").read_text().split()) == set(map(str, NEW))
    assert json.loads(Path("embeddings/job/manifest.json").read_text())["inferred"] == {
        "item": len(NEW)
    }
    assert (len(items), len(users)) == (320 + len(NEW), 480)
    table, communities = (
        np.stack(list(users.values())),
        np.array([int(name[1:]) % 8 for name in users]),
    )
    means = np.stack([table[communities == community].mean(axis=0) for community in range(8)])
    return np.mean([(means @ items[str(item)]).argmax() == item % 8 for item in NEW])


def infer(**news):
    flags = Flags("job.yaml")
    infer_here(flags.config(), **{f"new_{kind}": files for kind, files in news.items()})


@pytest.mark.slow
@pytest.mark.parametrize("model", ["metapath2vec", "deepwalk", "lightgcn", "graphsage", "gatne"])
def test_a_new_item_is_folded_in_from_its_neighbours(model):
    run_alone(config_of(model=model, **({} if "2" in model or "walk" in model else {"epochs": 6})))
    assert not Path("embeddings/job/item.inferred").exists()
    before = read_tsv("item")
    infer(edges=[f"user2buy2item={new_edges()}"])
    assert new_items_hit_rate() > 0.9
    after = read_tsv("item")
    assert (
        min(
            before[n] @ after[n] / np.linalg.norm(before[n]) / np.linalg.norm(after[n])
            for n in before
        )
        > 0.9
    )


def test_a_new_node_with_one_neighbour_is_folded_in_on_top_of_it():
    run_alone(config_of(model="deepwalk", etype2files={"user2user": str(TOY / "clicks.tsv")}))
    infer(edges=[f"user2user={write_edges('new.tsv', [('new', 'u3')])}"])
    users = read_tsv("user")
    np.testing.assert_allclose(users["new"], users["u3"], atol=1e-4)


@pytest.mark.parametrize("model", ["metapath2vec", "lightgcn"])
def test_edge_files_that_have_grown_need_no_flag(model):
    files = TOY_EDGES | {"user2buy2item": "buys.tsv"}
    Path("buys.tsv").write_text((TOY / "buys.tsv").read_text())
    run_alone(config_of(model=model, etype2files=files))
    Path("buys.tsv").write_text((TOY / "buys.tsv").read_text() + Path(new_edges()).read_text())
    infer()
    assert new_items_hit_rate() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("als", "slots"),
        ("metapath2vec", "slots"),
        ("lightgcn", "slots"),
        ("lightgcn", "dense"),
        ("gat", "slots"),
        ("graphsage", "dense"),
        ("decoupled_gat", "slots"),
    ],
)
def test_a_new_item_gets_a_vector_from_its_features_and_from_its_edges(model, kind):
    run_alone(
        config_of(
            model=model,
            epochs=6,
            sample_num_list=[5] * (model not in ("als", "lightgcn")),
            **featured(kind),
        )
    )
    nodes = ["item=" + write_edges("fresh.tsv", node_lines(NEW, kind))]
    infer(nodes=nodes)
    assert new_items_hit_rate() > 0.9
    infer(edges=[f"user2click2item={new_edges()}"])
    assert new_items_hit_rate() > 0.9
    misleading = write_edges("stray.tsv", [(f"u{(item + 1) % 480}", item) for item in NEW])
    infer(nodes=nodes, edges=[f"user2click2item={misleading}"])
    assert new_items_hit_rate() > 0.9


@pytest.mark.parametrize("model", ["metapath2vec", "lightgcn"])
def test_one_edge_outweighs_features_that_never_meant_anything(model):
    colours = np.random.default_rng(0).integers(8, size=3000)
    lines = [("item", n, f"s colour:{colours[n]}") for n in (*range(1000, 1320), *NEW)]
    nodes = {"item": write_edges("nodes.tsv", lines)}
    run_alone(config_of(model=model, epochs=6, ntype2files=nodes, slots=["colour"]))
    one = write_edges("one.tsv", [(f"u{item % 480}", item) for item in NEW])
    infer(edges=[f"user2click2item={one}"])
    assert new_items_hit_rate() > 0.9


@pytest.mark.nightly
def test_features_work_on_a_cluster_and_from_the_command_line():
    conf = write_config(model="graphsage", epochs=6, sample_num_list=[5], **featured())
    shardwalk("run", "--conf", conf, *CLUSTER_2_2_2)
    lines = [*node_lines(NEW[1:], "slots"), ("item", NEW[0], "s shelf:never_seen")]
    shardwalk("infer", "--conf", conf, "--new_nodes", "item=" + write_edges("fresh.tsv", lines))
    assert new_items_hit_rate() > 0.9
    assert (
        "does not start with NAME="
        in shardwalk("infer", "--conf", conf, "--new_edges", "x", code=2).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "propagation"), [("decoupled_gcn", "full"), ("decoupled_gat", "sampled")]
)
def test_a_few_labels_and_noisy_features_give_every_node_its_class(model, propagation):
    random = np.random.default_rng(0)
    lines = [
        ("item", n, f"s word:{n % 8 if random.random() < 0.6 else random.integers(8)}")
        for n in range(1000, 1320)
    ]
    labels = write_edges("labels.tsv", [(n, f"class {n % 8}") for n in range(1000, 1080)])
    nodes = {"item": write_edges("nodes.tsv", lines)}
    run_alone(
        config_of(
            model=model,
            propagation=propagation,
            labels=labels,
            label_type="item",
            ntype2files=nodes,
            slots=["word"],
        )
    )
    guesses = dict(
        line.split("\t") for line in Path("embeddings/job/item.labels").read_text().splitlines()
    )
    # The word alone is right for 65%.
    assert np.mean([guesses[str(n)] == f"class {n % 8}" for n in range(1080, 1320)]) > 0.8

    write_config(model=model, ntype2files=nodes, slots=["word"])
    infer()
    assert [path.name for path in Path("embeddings/job").glob("*.labels")] == ["item.labels"]
