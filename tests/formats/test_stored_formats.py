"""What earlier releases stored must still open. Never regenerate these fixtures: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import read_tsv, shardwalk, write_config
from jobs import infer_here

from shardwalk import load
from shardwalk.command import Flags
from shardwalk.formats.checkpoint import open_checkpoint
from shardwalk.formats.embeddings import EmbeddingsReader, read_vectors

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def side_files(folder):
    with EmbeddingsReader(folder) as stored:
        return stored.side_files()


def test_a_graph_keeps_the_fingerprint_that_was_stored_with_it():
    manifest = open_checkpoint(FIXTURES / "gatne-checkpoint").manifest
    assert manifest.job.fingerprint == manifest.fingerprint


@pytest.mark.parametrize("form", ["tsv", "npy", "parquet", "word2vec", "graph4rec"])
def test_gatnes_vectors_for_each_relation_are_loaded_and_saved(form):
    load(FIXTURES / "gatne-tsv").save("saved", form)
    saved, stored = load("saved"), read_tsv("user.user2item", "gatne-tsv", FIXTURES)
    assert saved.relations("user") == saved.relations("item") == ["user2item"]
    found = saved.vectors("user", stored, relation="user2item")
    np.testing.assert_array_equal(found, list(stored.values()))


@pytest.mark.parametrize(("model", "form"), [("metapath2vec", "tsv"), ("lightgcn", "npy")])
def test_a_checkpoint_still_gives_the_embeddings_stored_beside_it(model, form):
    conf = write_config(model=model, etype2files={"user2item": str(FIXTURES / "edges.tsv")})
    shardwalk("infer", "--conf", conf, "--infer_from", FIXTURES / f"{model}-checkpoint")
    for node_type, ids in (("user", {"7", "007", "ü"}), ("item", {"-1", "18446744073709551615"})):
        stored, fresh = read_vectors(FIXTURES / f"{model}-{form}", node_type), read_tsv(node_type)
        assert set(stored.ids) == set(fresh) == ids
        np.testing.assert_allclose(stored.values, [fresh[name] for name in stored.ids], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("deepwalk", "tsv"),
        ("graphsage", "parquet"),
        ("gat", "word2vec"),
        ("gin", "graph4rec"),
        ("gatne", "tsv"),
        ("decoupled_gcn", "npy"),
        ("decoupled_gat", "tsv"),
    ],
)
def test_a_checkpoint_with_features_still_gives_its_stored_embeddings(model, form):
    """decoupled_gat learnt from labels, which infer does not need."""
    conf = write_config(
        model=model,
        etype2files={"user2item": str(FIXTURES / "edges.tsv")},
        ntype2files={"item": str(FIXTURES / "nodes.tsv")},
        slots=["tag"],
        dense_features=True,
        label_type="user",
    )
    flags, folder = Flags(conf), FIXTURES / f"{model}-{form}"
    infer_here(flags.config(), source=FIXTURES / f"{model}-checkpoint")
    for node_type in ("user", "item"):
        stored, fresh = read_vectors(folder, node_type), read_tsv(node_type)
        assert len(stored.ids) == len(fresh) == 3
        np.testing.assert_allclose(stored.values, [fresh[name] for name in stored.ids], atol=1e-4)
    beside = side_files(folder)
    assert set(beside) == {"item.inferred", *["user.labels"] * (model == "decoupled_gat")}
    assert beside.items() <= side_files(Path("embeddings/job")).items()


def test_a_later_format_is_refused_by_name():
    shutil.copytree(FIXTURES / "metapath2vec-checkpoint", "later")
    Path("later/manifest.json").write_text(json.dumps({"format_version": 2}))
    said = shardwalk("infer", "--conf", write_config(), "--infer_from", "later", code=2).stderr
    assert "it has format 2" in said


def test_a_part_with_one_changed_bit_is_refused():
    shutil.copytree(FIXTURES / "metapath2vec-checkpoint", "damaged")
    part = Path("damaged/part-00000-00000.safetensors")
    data = bytearray(part.read_bytes())
    data[len(data) - 40] ^= 1
    part.write_bytes(data)
    conf = write_config(etype2files={"user2item": str(FIXTURES / "edges.tsv")})
    said = shardwalk("infer", "--conf", conf, "--infer_from", "damaged", code=1).stderr
    assert f"{part.name}: this part is damaged" in said
    assert not Path("embeddings/job").exists()
