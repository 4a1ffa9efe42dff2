"""The model registry: what it refuses and reports, and that a new model needs only a spec."""

import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, TOY, config_of, manifests, network, shardwalk, wait_until, write_config
from jobs import run_alone

import shardwalk as library
from shardwalk.config.loading import load_config
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.estimate.calculator import estimate
from shardwalk.formats.embeddings import Vectors
from shardwalk.formats.job import Plan, TableSpec
from shardwalk.models import registry
from shardwalk.models.base import Trainer
from shardwalk.models.spec import ModelSpec
from shardwalk.models.work import PhaseResult
from shardwalk.training.session import WorkerOptions
from shardwalk.training.worker import train_alone, train_on_cluster

NO_FILE = {"user2item": "no such file.tsv"}


def checked(text):
    Path("job.yaml").write_text(f"etype2files: {{user2item: edges.tsv}}\n{text}\n")
    return load_config(Path("job.yaml"), check=registry.validate)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: litegcn", r"job.yaml, line 2: .*litegcn.* is not a model. Did you mean lightgcn"),
        ("model: graphsage\npropagation: full", "line 3: graphsage has no full propagation"),
        ("model: gat\nnum_layers: 3\nsample_num_list: [5]", "line 4: .* num_layers is 3"),
        ("model: custom", "line 2: `model: custom` needs an encoder"),
        ("model: gin\nencoder: own.py:Own", "line 3: gin takes no encoder. Use `model: custom`"),
        (
            "model: deepwalk\nlabels: a.tsv\nlabel_type: user",
            "line 3: .*decoupled_gcn.*eval.labels",
        ),
    ],
)
def test_an_impossible_setting_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=message):
        checked(text)


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("model: deepwalk\nloss: softmax\nnum_layers: 2\nwalk_len: 9\nseed: 1", "loss, num_layers"),
        ("model: metapath2vec\nq: 2", "q"),
        ("model: node2vec\nq: 2\nepochs: 2", None),
        ("model: gin\nwalk_len: 9", "walk_len"),
        ("model: gin\nwalk_len: 9\npositives: walks", None),
        ("model: gin\nloss: bpr\ntemperature: 1", "temperature"),
        ("model: deepwalk\nloss: bpr\nslots: [tag]\nntype2files: {item: items.tsv}", None),
    ],
)
def test_keys_that_the_model_ignores_are_named(text, ignored, caplog):
    checked(text)
    assert re.findall(r"ignores these keys with this config: (.*)\.", caplog.text) == (
        [ignored] if ignored else []
    )


@pytest.mark.parametrize("command", ["check", "run"])
def test_commands_check_the_model_before_they_read_a_file(command):
    conf = write_config(model="graphsage", propagation="full", etype2files=NO_FILE)
    said = shardwalk(command, "--conf", conf, code=2).stderr
    assert re.search(r"job.yaml, line \d+: graphsage has no full propagation", said)
    conf = write_config(model="deepwalk", loss="bpr", etype2files=NO_FILE)
    said = shardwalk(command, "--conf", conf, code=2).stderr
    assert said.count("ignores these keys with this config: loss") == 1


@pytest.mark.parametrize("name", registry.MODELS)
def test_each_model_declares_real_keys_and_has_a_config_that_it_reads_whole(name, caplog):
    assert registry.MODELS[name].keys <= set(Config.__struct_fields__)
    config = load_config(ROOT / "user_configs" / f"{name}.yaml", check=registry.validate)
    assert config.model == name
    assert "ignores" not in caplog.text


def test_the_registry_loads_neither_torch_nor_the_training_loop():
    code = "import sys, shardwalk.models.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "grpc", "shardwalk.training"} & set(loaded)


def test_fit_leaves_torchs_random_state_and_threads_as_they_were():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        state = torch.manual_seed(77).get_state()
        library.fit({"user2item": TOY / "buys.tsv"}, model="graphsage", epochs=1, threads=1)
        assert torch.get_num_threads() == 3
        assert torch.equal(torch.get_rng_state(), state)
    finally:
        torch.set_num_threads(threads)


class CountingTrainer(Trainer):
    """Starts each row at its number, and adds 1 and then 10 for each of its items."""

    def plan(self):
        return Plan(total=4, episode_size=2, reviewed=True)

    def initialise(self, work, tables):
        rows = range(self.numbering.count)
        tables.write("counts", rows, np.tile(np.float32(rows)[:, None], 3))
        return PhaseResult("0")

    def train(self, work, tables, meter):
        rows = np.arange(work.part, self.numbering.count, work.parts, dtype=np.uint32)
        tables.write("counts", rows, tables.read("counts", rows) + work.count)
        with tables.edit("counts") as whole:
            assert whole.shape[1] > 3
            whole[:, :3] += 10 * work.count
        meter.count(work.count, 0.0, 1)

    def validate(self, work, tables, meter):
        return PhaseResult(str(int(work.state) + 1))


@pytest.fixture
def counting_model(monkeypatch):
    spec = ModelSpec(
        name="counting",
        keys=frozenset(),
        tables=lambda config: [TableSpec("counts", config.embed_size, padded=True)],
        trainer=CountingTrainer,
        exporter=lambda export: (
            Vectors(rows.part.node_type, rows.ids, rows.tables["counts"])
            for rows in export.checkpoint
        ),
    )
    monkeypatch.setitem(registry.MODELS, spec.name, spec)
    return {"model": spec.name, "embed_size": 3}


@pytest.mark.parametrize("param_servers", [0, 2])
def test_a_new_model_gets_the_same_tables_in_one_process_and_on_servers(
    counting_model, param_servers, processes
):
    config = config_of(**counting_model, compression="int8")
    if param_servers:
        write_config()
        processes.cluster(param_servers=param_servers)
        checkpoint = train_on_cluster(config, network(), WorkerOptions())
    else:
        checkpoint, _ = train_alone(config)
    counts = np.concatenate([rows.tables["counts"] for rows in checkpoint])
    np.testing.assert_array_equal(counts, np.tile(np.arange(800)[:, None] + 44, 3))
    assert checkpoint.manifest.position.notes == "2"


def test_a_new_model_is_published_warm_started_and_estimated(counting_model):
    edges = {"user2item": TOY / "buys.tsv"}
    library.fit(edges, **counting_model).save("cold")
    cold = np.load("cold/user.npy")
    library.fit(edges, **counting_model, warm_start_from="cold").save("warm")
    # A warm start from embeddings of an unchanged graph trains 2 of the 4 items.
    np.testing.assert_array_equal(np.load("warm/user.npy"), cold + 22)
    small, large = (
        estimate(edges=10**8, nodes=10**7, model="counting", dim=dim).param_server.peak_bytes
        for dim in (64, 128)
    )
    assert large - small == pytest.approx(10**7 * 64 * 4, rel=0.01)


@pytest.mark.parametrize("source", ["latest", "embeddings/job"])
def test_a_model_that_chooses_keeps_the_model_of_its_warm_start(
    source, counting_model, monkeypatch
):
    chooser = dataclasses.replace(registry.MODELS["counting"], name="chooser", chooses_model=True)
    monkeypatch.setitem(registry.MODELS, "chooser", chooser)
    run_alone(config_of(model="metapath2vec", walk_times=1))
    checkpoint, _ = train_alone(config_of(model="chooser", walk_times=1, warm_start_from=source))
    assert checkpoint.manifest.job.settings["model"] == '"metapath2vec"'
    assert checkpoint.manifest.position.warm_start


def test_a_warm_run_does_not_show_the_cold_runs_validation_curve():
    config = config_of(model="graphsage", epochs=3, warm_start_from="latest", threads=1)
    cold, warm = (registry.history_of(config, train_alone(config)[0].manifest) for _ in range(2))
    assert len(cold.validation) == 2
    assert not cold.notes
    assert not warm.validation
    assert "no validation curve" in warm.notes[0]


def test_an_unfinished_job_resumes_only_if_its_encoders_file_is_unchanged(processes, caplog):
    source = (ROOT / "user_configs/gated.py").read_text()
    Path("own.py").write_text(source)
    settings = {"model": "custom", "encoder": "own.py:Gated", "epochs": 999, "save_seconds": 0.05}
    first = processes.start("shardwalk", "run", "--conf", write_config(**settings))
    job_id = wait_until(manifests, "a checkpoint")[0].job_id
    first.kill()
    first.wait()
    shutil.copytree("checkpoints", "copy")
    assert train_alone(config_of(**settings, max_time=0.1))[0].manifest.job_id == job_id
    Path("own.py").write_text(source.replace("sigmoid", "tanh"))
    with caplog.at_level("INFO", "shardwalk"):
        anew, _ = train_alone(config_of(**settings, max_time=0.1, save_dir="copy"))
    assert anew.manifest.job_id != job_id
    assert re.search("Training anew.* the encoder's file is", caplog.text)
