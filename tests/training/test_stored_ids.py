"""Ids that an earlier job stored as `1304.0`, and that are now read as `1304`."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import config_of, read_tsv, shardwalk, write_edges
from hypothesis import given
from hypothesis import strategies as st
from jobs import run_alone

from shardwalk._native import NO_ROW
from shardwalk.ids import Ids
from shardwalk.models.stored_ids import StoredIdMatcher

EDGES = [(f"u{n % 41}", 1300 + n % 23) for n in range(400)]
SPELLINGS = st.sampled_from([f"{n}{end}" for n in range(4) for end in ("", ".0", ".5")])


def trained_on_floats(**settings):
    """One id that is no number keeps the whole column as text, as it was once always read."""
    edges = [("u0", "text"), *((user, f"{item}.0") for user, item in EDGES)]
    settings |= {"etype2files": {"user2item": write_edges("edges.tsv", edges)}, "epochs": 1}
    run_alone(config_of(**settings))
    before = read_tsv("item")
    assert "1304.0" in before
    write_edges("edges.tsv", edges[1:])
    return settings, before


@given(st.lists(SPELLINGS, unique=True), st.lists(SPELLINGS, unique=True), st.integers(0, 12))
def test_an_exact_match_wins_however_the_stored_ids_are_cut(today, stored, cut):
    matcher, sources = StoredIdMatcher(Ids.of(today)), {}
    for part in (stored[:cut], stored[cut:]):
        positions = matcher.positions_of(Ids.of(part))
        sources |= {today[at]: one for one, at in zip(part, positions, strict=True) if at != NO_ROW}
    respelt = {one: f"{one}.0" for one in today if f"{one}.0" in set(stored) - set(today)}
    assert sources == respelt | {one: one for one in today if one in stored}


@pytest.mark.parametrize("source", ["checkpoints/job", "embeddings/job"])
def test_a_warm_start_keeps_them(source):
    settings, before = trained_on_floats(model="metapath2vec")
    result = run_alone(config_of(**settings, warm_start_from=source, lr=1e-9, task_name="warm"))
    items = result.warm_start.types["item"]
    assert (items.kept, items.new, items.dropped) == (23, 0, 1)
    np.testing.assert_allclose(read_tsv("item", "warm")["1304"], before["1304.0"], atol=1e-4)


def test_infer_gives_them_their_trained_rows():
    _, before = trained_on_floats(model="lightgcn")
    shardwalk("infer", "--conf", "job.yaml")
    assert not json.loads(Path("embeddings/job/manifest.json").read_text()).get("inferred")
    np.testing.assert_allclose(read_tsv("item")["1304"], before["1304.0"], atol=0.05)
