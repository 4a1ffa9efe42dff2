"""Configs, data and outputs in Graph4Rec's style."""

import re
from pathlib import Path

import pytest
import yaml
from harness import TOY, shardwalk, shardwalk_json, write_edges
from jobs import run_alone

from shardwalk.config.loading import load_config
from shardwalk.diagnostics.profile import profile_data
from shardwalk.errors import UserError
from shardwalk.formats.embeddings import read_vectors
from shardwalk.graph.connect import open_local_graph
from shardwalk.training.export import check_output

WALKS = {
    "task_name": "walks.0712",
    "etype2files": "u2buy2t:./data/buy.txt,u2click2i:./data/click.txt",
    "ntype2files": "u:./data/nodes.txt,i:./data/nodes.txt",
    "symmetry": True,
    "shard_num": 1000,
    "meta_path": "u2buy2i-i2buy2u;i2buy2u-u2buy2i;u2click2i-i2click2u;i2click2u-u2click2i",
    "walk_len": 24,
    "win_size": 3,
    "walk_times": 10,
    "neg_num": 10,
    "embed_size": 16,
    "epochs": 1,
    "model_type": "WalkBasedModel",
    "lr": 0.001,
    "slots": [],
    "nfeat_info": None,
    "warm_start_from": None,
    "num_workers": 4,
    "files2saved": ["*.py", "models"],
    "save_dir": "./ckpt",
    "output_dir": "./outputs",
}
LIGHTGCN = WALKS | {
    "model_type": "SageModel",
    "sage_layer_type": "LightGCNConv",
    "sage_act": None,
    "res_alpha": 0.9,
    "sample_num_list": [10],
    "infer_sample_num_list": [100],
}


@pytest.fixture(autouse=True)
def shop():
    """The toy shop, with ids that are integers and unique across types."""
    for ours, theirs in {"buys": "buy", "clicks": "click", "held_out": "test"}.items():
        rows = [line.split("\t") for line in (TOY / f"{ours}.tsv").read_text().splitlines()]
        write_edges(f"app/data/{theirs}.txt", [(2**63 + int(row[0][1:]), row[1]) for row in rows])
    write_edges("app/data/nodes.txt", [("u", 2**63, "s 1:583,2:697"), ("i", 1), ("i", 99999)])
    Path("app/user_configs").mkdir()


def write(settings):
    path = Path("app/user_configs/job.yaml").absolute()
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    return path


@pytest.mark.parametrize(
    ("settings", "flags"), [(WALKS, ["--graph_servers", 2]), (LIGHTGCN, [])], ids=["walks", "gcn"]
)
def test_a_config_runs_and_writes_one_embedding_file(settings, flags):
    held_out = {"eval": {"test": "data/test.txt", "etype": "u2buy2i"}}
    done = shardwalk("run", "--config", write(settings | held_out), *flags)
    for notice in ("u2buy2t is read as u2buy2i", "have no effect: files2saved", "lr is ignored"):
        assert done.stderr.count(notice) == 1
    assert float(re.search(r"Recall@20 ([\d.]+)", done.stderr)[1]) > 0.2  # Chance is 0.06.
    folder = Path("outputs/walks.0712")
    lines = (folder / "embedding.txt").read_text().splitlines()
    assert all(re.fullmatch(r"\d+\t\S+( \S+){15}", line) for line in lines)
    assert len({line.split("\t")[0] for line in lines}) == len(lines) == 800
    assert set(read_vectors(folder, "u").ids) == {str(2**63 + user) for user in range(480)}


FEATURES = {"slots": ["1", "2"], "nfeat_info": [["u", "s", "string", 1]]}
SAGE = {key: value for key, value in LIGHTGCN.items() if key != "sage_layer_type"} | {"epochs": 6}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "model"),
    [
        (WALKS | FEATURES | {"epochs": 6}, "metapath2vec"),
        (SAGE, "graphsage"),
        (SAGE | FEATURES | {"sage_layer_type": "GraphSageMeanConv"}, "graphsage"),
        (SAGE | {"sage_layer_type": "GATConv"}, "gat"),
        (SAGE | {"sage_layer_type": "GINConv"}, "gin"),
        (SAGE | {"sage_layer_type": "LightGCNConv", "interact_mode": "gatne"}, "gatne"),
    ],
)
def test_its_other_models_run(settings, model):
    config = load_config(write(settings | {"eval": {"test": "data/test.txt", "etype": "u2buy2i"}}))
    assert (config.model, config.slots) == (model, settings["slots"])
    assert run_alone(config).eval["recall"] > 0.2
    assert len(Path("outputs/walks.0712/embedding.txt").read_text().splitlines()) == 800


def test_the_translation_is_a_config_of_our_own_that_means_the_same():
    config = load_config(write(LIGHTGCN))
    translated = profile_data(config).translated_config
    Path("ours.yaml").write_text(translated)
    ours = load_config(Path("ours.yaml").absolute())
    assert (ours.model, ours.positives, ours.lr, ours.model_type) == (
        "lightgcn",
        "walks",
        None,
        None,
    )
    differing = [
        key for key in ours.__struct_fields__ if getattr(ours, key) != getattr(config, key)
    ]
    assert differing == ["model_type"]


def test_its_defaults_hold_unless_set_says_otherwise(caplog):
    bare = {"model_type": "WalkBasedModel", "etype2files": "u2i:a", "lr": 0.001, "walk_lem": 3}
    config = load_config(write(bare))
    assert (config.model, config.symmetry, config.output_format) == ("deepwalk", False, "graph4rec")
    assert "ignored: 'walk_lem'. Did you mean walk_len?" in caplog.text
    config = load_config(write(bare), ["lr=0.1", "model=node2vec", "output_format=tsv"])
    assert (config.lr, config.model, config.output_format) == (0.1, "node2vec", "tsv")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"etype2files": "u2buy2t:a,u2buy2s:b,u2click2i:c"}, "'u2buy2i' names no relation"),
        ({"etype2files": "u2like2i:a,u2click2i:c"}, "'u2buy2i' names no relation"),
        ({"model_type": "SageModel", "sage_layer_type": "GTAConv"}, "Did you mean GATConv"),
        ({"model_type": "WalkModel"}, "Did you mean WalkBasedModel"),
    ],
)
def test_what_has_no_single_reading_is_refused(changes, message):
    with pytest.raises(UserError, match=rf"job\.yaml, line \d+: .*{message}"):
        load_config(write(WALKS | changes))


def test_our_own_configs_are_never_repaired():
    ours = {"model": "metapath2vec", "etype2files": "u2buy2t:a", "meta_path": "u2buy2i-i2buy2u"}
    with pytest.raises(UserError, match="names no relation"):
        load_config(write(ours))


def test_ids_that_collide_across_types_cannot_go_in_one_file():
    write_edges("app/data/buy.txt", [(5, 5), (6, 5)])
    config = load_config(write(WALKS))
    with pytest.raises(UserError, match=r"i and u share 1 id, such as '5'.*`output_format: tsv`"):
        check_output(config, open_local_graph(config))
    result = shardwalk_json("run", "--conf", write(WALKS), "--set", "output_format=tsv")
    said = shardwalk("infer", "--conf", write(WALKS), code=2).stderr
    assert "cannot tell types apart" in said
    assert Path(result["embeddings"], "u.tsv").exists()
