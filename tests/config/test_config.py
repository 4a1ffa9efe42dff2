import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, config_of, shardwalk, write_config, write_edges

from shardwalk.config.loading import config_text, find_config, load_config
from shardwalk.config.schema import Schema
from shardwalk.config.settings import Gate
from shardwalk.errors import UserError
from shardwalk.models.registry import validate

HEAD = "model: deepwalk\netype2files: {u2i: edges.tsv}\n"


def load(text, *overrides):
    Path("job.yaml").write_text(text)
    return load_config(Path("job.yaml").absolute(), overrides, validate)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("lr: 1e-3", "lr", 0.001),
        ("walk_len: 010", "walk_len", 10),
        ("walk_times: 1.0e3", "walk_times", 1000),
        ("task_name: no", "task_name", "no"),
        ("task_name: 0712.10", "task_name", "0712.10"),
        ("symmetry: Off", "symmetry", False),
        ('separator: "\\t"', "separator", "tab"),
        ("separator: Comma", "separator", "comma"),
        ("columns: [2, user]", "columns", {"u2i": ["2", "user"]}),
        ("columns: a, b", "columns", {"u2i": ["a", "b"]}),
        ("output_dir: s3://shop/out", "output_dir", "s3://shop/out"),
        ("output_dir: file:///srv/out", "output_dir", "/srv/out"),
        ("lr: null", "lr", None),
        ("seed: 9223372036854775807", "seed", 2**63 - 1),
        ("meta_path: u2i-i2u; i2u-u2i", "meta_path", ["u2i-i2u", "i2u-u2i"]),
    ],
)
def test_a_value_is_read_by_its_keys_type(line, key, value):
    assert getattr(load(HEAD + line), key) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "walk_length: 3", "line 3: 'walk_length' is not a key. Did you mean walk_len?"),
        (HEAD + "eval: {test: a, kk: 3}", "line 3: 'eval.kk' is not a key. Did you mean k?"),
        (HEAD + "features: {item: a.csv}", "line 3: there is no node type 'item'"),
        (HEAD + "factors: 32", "Did you mean embed_size?"),
        (HEAD + "random_state: 1", "Did you mean seed?"),
        (HEAD + "workers: 4", "Did you mean threads?"),
        (HEAD + "verbosity: 4", "'verbosity' is not a key. Use one of: "),
        (HEAD + "eval: {hold_out: 0.95}", "Use a number above 0 up to 0.9."),
        (HEAD + "seed: 1\nseed: 2", "line 4: seed is set twice, here and on line 3"),
        (HEAD + "walk_len: 1", "line 3: walk_len is '1'. Use a whole number from 2"),
        (HEAD + "walk_len: 2.5", "Use a whole number"),
        (HEAD + "lr: nan", "Use a number above 0"),
        (HEAD + "lr: [1]", "Use a number above 0"),
        (HEAD + "task_name: ../up", "plain folder name"),
        (HEAD + "encoding: klingon", "line 3: 'klingon' is not a text encoding"),
        (HEAD + "meta_path: u2i-i2v", "step 'i2v' names no relation. Did you mean i2u?"),
        (HEAD + "symmetry: no\nmeta_path: u2i-i2u", "Set `symmetry: true`"),
        (HEAD + "ntype2files: {user: n.tsv}", "no relation has the node type 'user'"),
        (HEAD + "eval: {test: a, etype: u2x}", "there is no relation 'u2x'"),
        (HEAD + "columns: [1]", "line 3: columns.u2i lists 1. Write [source, destination]"),
        (HEAD + "columns: {u2j: [1, 2]}", "not in etype2files. Did you mean u2i?"),
        (HEAD + "where: {u2i: kind}", "line 3: 'kind' is not a condition"),
        (HEAD + "save_dir: s3://shop/a", "line 3: save_dir is a URL"),
        (HEAD + "seed:\xa01\nlr: 1", "Line 3 has a no-break space"),
        (HEAD + "\tseed: 1", "line 3: this is not YAML"),
        ("model: deepwork\netype2files: {u2i: a}", "Did you mean deepwalk?"),
        ("model: deepwalk\netype2files: {clicks: a}", "'clicks' is not a relation's name"),
        (HEAD + "labels: a.tsv\nlabel_type: i", "line 3: deepwalk takes no labels"),
        ("model: deepwalk", "etype2files is not set"),
        ("", "holds no settings"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("a: &a [*a]", "expands to over"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_remedy(text, message):
    with pytest.raises(UserError) as refused:
        load(text)
    assert message in str(refused.value)
    assert "job.yaml" in str(refused.value)


def test_set_overrides_any_key_and_is_blamed_for_its_own_mistakes():
    config = load(HEAD, "seed=5", "eval.test=a #1.tsv", "eval.k=7", "etype2files.u2i=b.tsv")
    assert (config.seed, config.eval.k, Path(config.eval.test).name) == (5, 7, "a #1.tsv")
    assert config.etype2files == {"u2i": str(Path("b.tsv").absolute())}
    with pytest.raises(UserError, match=r"--set sed=1: 'sed' is not a key. Did you mean seed"):
        load(HEAD, "sed=1")


@pytest.mark.parametrize(
    ("line", "overrides", "gate"),
    [
        ("", [], Gate()),
        ("gate:\n  # min_recall: 0.1", [], Gate()),
        ("gate:\n  min_node_ratio: 0.5", [], Gate(min_node_ratio=0.5)),
        ("gate: {min_node_ratio: null}", [], Gate()),
        ("gate: null", [], None),
        ("gate: null\nmodel_type: WalkBasedModel", [], None),
        ("gate: {min_node_ratio: 0.5}", ["gate=null"], None),
    ],
)
def test_only_a_null_turns_the_gate_off_and_child_processes_agree(line, overrides, gate):
    config = load(HEAD + line, *overrides)
    assert config.gate == load(config_text(config)).gate == gate


def default_walks(relations, **settings):
    config = config_of(etype2files=dict.fromkeys(relations, "absent.tsv"), **settings)
    return {"-".join(map(str, path)) for path in Schema.of(config).default_metapaths}


def test_default_metapaths_follow_chains_of_relations_and_nothing_more():
    assert default_walks(["u2buy2i", "u2u"]) == {"u2buy2i-i2buy2u", "i2buy2u-u2buy2i", "u2u"}
    assert default_walks(["i2b", "b2s"], symmetry=False) == {"i2b", "b2s", "i2b-b2s"}
    chains = default_walks(["i2b", "b2s"]) - {"i2b-b2i", "b2i-i2b", "b2s-s2b", "s2b-b2s"}
    assert chains == {"i2b-b2s-s2b-b2i", "s2b-b2i-i2b-b2s"}
    assert len(default_walks([f"hub2{'x' * n}" for n in range(1, 61)])) < 7 * 60


def test_set_for_one_relation_keeps_what_the_others_share():
    text = "model: deepwalk\netype2files: {a2b: e, a2c: e}\ncolumns: [1, 2]"
    assert load(text, "columns.a2c=[1, 3]").columns == {"a2b": ["1", "2"], "a2c": ["1", "3"]}


def test_files_may_be_given_on_one_line():
    config = config_of(etype2files="u2buy2i:./a,b.txt, u2click2i:/data/c.txt")
    assert config.etype2files == {
        "u2buy2i": str(Path("a,b.txt").absolute()),
        "u2click2i": "/data/c.txt",
    }


def test_an_input_is_looked_for_beside_the_config_and_then_here():
    for path in ("confs/both.tsv", "both.tsv", "here.tsv"):
        write_edges(path, [(1, 2)])
    config = config_of(name="confs/job.yaml", etype2files={"a2b": "both.tsv", "a2c": "here.tsv"})
    here = Path.cwd()
    assert config.etype2files == {"a2b": f"{here}/confs/both.tsv", "a2c": f"{here}/here.tsv"}
    assert config.save_dir == f"{here}/checkpoints"
    inside = config_of(name="confs/job.yaml", etype2files={"a2b": write_edges("x.zip", []) + "/a"})
    assert inside.etype2files == {"a2b": f"{here}/x.zip/a"}


def test_a_bare_name_is_looked_for_here_then_in_user_configs_then_in_the_bundle():
    assert find_config("deepwalk.yaml") == ROOT / "user_configs/deepwalk.yaml"
    for path in (Path("user_configs/deepwalk.yaml"), Path("deepwalk.yaml")):
        write_edges(path, [])
        assert find_config("deepwalk.yaml") == path.absolute()
    with pytest.raises(UserError, match=r"no such config file.*Did you mean node2vec.yaml"):
        find_config("node2vek.yaml")


def test_steps_that_do_not_join_are_refused_before_loading():
    files = {"user2buy2item": "absent.tsv", "shop2sell2item": "absent.tsv"}
    conf = write_config(etype2files=files, meta_path="user2buy2item-shop2sell2item")
    said = shardwalk("run", "--conf", conf, code=2).stderr
    assert "user2buy2item ends at item, but shop2sell2item starts at shop" in said


def test_folders_that_are_no_inputs_are_relative_to_the_working_folder():
    Path("confs").mkdir()
    config = config_of(name="confs/job.yaml", cache_dir="cache")
    assert config.cache_dir == f"{Path.cwd()}/cache"


def test_the_page_of_keys_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/config-docs"], text=True)
    remedy = "Run: .venv/bin/python scripts/config-docs >docs/config.md"
    assert written == (ROOT / "docs/config.md").read_text(), remedy
