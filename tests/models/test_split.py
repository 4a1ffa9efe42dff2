"""The ranking models on a group of workers, against one process."""

import contextlib

import numpy as np
import pytest
from groups import in_group, open_servers
from harness import config_of, write_edges
from hypothesis import given
from hypothesis import strategies as st

from shardwalk.graph.connect import open_local_graph
from shardwalk.models.als.method import Als
from shardwalk.models.ease.method import Ease
from shardwalk.models.lightgcn.method import LightGcn
from shardwalk.models.ranking import split as splitting
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.split_loss import merged_runs
from shardwalk.models.ranking.state import RankingState
from shardwalk.parallel import Pool
from shardwalk.params.group import Group, cut

STEPS = 2


@pytest.fixture
def shop():
    """Types that are larger and smaller than a member's negatives, and a relation within one."""
    rng, counts = np.random.default_rng(0), {"u": 2500, "i": 1800, "t": 3}
    files = {
        name: write_edges(name, rng.integers([counts[name[0]], counts[name[2]]], size=(size, 2)))
        for name, size in {"u2i": 20_000, "i2t": 900, "u2u": 2000}.items()
    }
    config = config_of(model="lightgcn", etype2files=files, embed_size=27, neg_num=40)
    return config, Edges.of(open_local_graph(config))


def trained(kind, config, edges, group):
    """Returns the member's ranges of rows, their values and the losses."""
    state = RankingState(kind.name, "u2i", whitens=True)
    graph = GraphMatrix(edges, state, config, Pool(1))
    split, frozen = splitting.Split(graph.types, 32, group), np.arange(graph.nodes) % 50 == 0
    method = kind(graph, config, kind.defaults(graph, config, state), frozen, split)
    tables = method.new_tables()
    method.start(tables[0])
    return split.rows, tables[0], [method.step(tables, n, STEPS) for n in range(STEPS)]


@pytest.mark.parametrize(
    ("kind", "size", "memory"),
    [(Als, 2, None), (LightGcn, 3, None), (LightGcn, 5, 1 << 20), (Ease, 5, None)],
)
def test_a_group_trains_what_one_process_does(kind, size, memory, shop, monkeypatch):
    _, alone, losses = trained(kind, *shop, Group())
    # Before Python 3.12, one thread's cached_property shuts out all other objects'.
    monkeypatch.setattr(Ease._teaching, "lock", contextlib.nullcontext(), raising=False)
    if memory:
        monkeypatch.setattr(splitting, "allowed_memory", lambda: memory)
    whole = np.full_like(alone, np.nan)
    for rows, own, theirs in in_group(lambda g: trained(kind, *shop, g), size, open_servers(2)):
        np.testing.assert_allclose(theirs, losses, rtol=1e-3)
        for run, values in zip(rows, cut(own, rows), strict=True):
            whole[run] = values
    assert np.linalg.norm(whole - alone) < 0.01 * np.linalg.norm(alone)
    assert not whole[:, 27:].any()


def test_a_table_that_is_too_large_is_exported_in_slices(shop, monkeypatch):
    (config, edges), state = shop, RankingState("lightgcn", "u2i")
    graph = GraphMatrix(edges, state, config, Pool(1))
    method, is_new = LightGcn(graph, config, state), np.zeros(graph.nodes, bool)
    whole = method.vectors(method.new_tables()[0], is_new).copy()
    monkeypatch.setattr(splitting, "allowed_memory", lambda: 1)
    table = method.new_tables()[0]
    assert method.vectors(table, is_new) is table
    np.testing.assert_array_equal(table, whole)


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(1, 12)), max_size=5))
def test_merged_runs_hold_each_row_once_and_each_run_in_one_piece(runs):
    def rows(run):
        return [(run[0] + n) % 12 for n in range(run[1])]

    merged = [rows(run) for run in merged_runs(runs, 12)]
    held = [row for some in merged for row in some]
    assert sorted(held) == sorted({row for run in runs for row in rows(run)})
    assert all(any(set(rows(run)) <= set(some) for some in merged) for run in runs)
