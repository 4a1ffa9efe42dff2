"""How a load grows with the relations, and how a loaded shard follows its files."""

import cProfile
import pstats
import threading
from pathlib import Path

import pytest
from harness import config_of, network, wait_until, write_edges

from shardwalk.graph import loader
from shardwalk.graph.connect import connect_graph
from shardwalk.graph.loader import ShardLoader


def calls_to_load(relations):
    """Counts Python calls, which unlike time do not depend on the machine's load."""
    path = write_edges("edges.tsv", [(1, 2), (3, 4)])
    names = [f"a2r{'x' * (n % 15)}{'y' * (n // 15)}2b" for n in range(relations)]
    config = config_of(etype2files=dict.fromkeys(names, path), threads=1)
    with cProfile.Profile() as profile:
        assert len(ShardLoader(config).load().summary.relations) == relations
    return pstats.Stats(profile).total_calls


def test_a_load_s_work_is_in_proportion_to_the_relations():
    calls_to_load(1)  # The first load also imports.
    assert calls_to_load(200) < 11 * calls_to_load(20)


def test_rows_left_out_are_counted_through_the_cache_and_on_a_cluster(processes):
    edges = [(n % 7, n % 11, 2) for n in range(40)]
    files = {"a2b": write_edges("edges.tsv", edges), "a2c": write_edges("clean.tsv", edges)}
    clean = ShardLoader(config_of(etype2files=files)).load().summary
    write_edges("edges.tsv", [*edges, ("", 1, 2), (1, "\\N", 2), (1, 2, -3)])
    config = config_of(etype2files=files, cache_dir="cache")
    summaries = [ShardLoader(config).load().summary for _ in ("written", "mapped")]
    processes.cluster(graph_servers=2)
    with connect_graph(config, network(), refresh=True) as graph:
        summaries.append(graph.summary)
    for summary in summaries:
        assert [(one.edges, one.left_out) for one in summary.relations] == [(40, 3), (40, 0)]
        assert summary.fingerprint == clean.fingerprint


def loaded():
    shard = ShardLoader(config_of(etype2files={"a2b": write_edges("edges.tsv", [(1, 2)])}), 0, 1)
    return shard, shard.load()


def refreshed(shard, whole=False):
    shard.refresh(lambda: None, whole)
    wait_until(lambda: any(shard.state()), "the refresh")
    return shard.state()


def test_a_refresh_does_not_wait_for_slow_files_and_hides_the_shard_until_it_knows(monkeypatch):
    shard, store = loaded()
    answered, list_files = threading.Event(), loader.list_files
    monkeypatch.setattr(loader, "list_files", lambda path: answered.wait(20) and list_files(path))
    shard.refresh(lambda: None)
    assert shard.state() == (None, None)
    assert shard.store is store, "a running job must keep its graph"
    answered.set()
    assert refreshed(shard)[0] is store


@pytest.mark.parametrize("cache_dir", [None, "cache"])
def test_a_refresh_takes_the_held_out_edges_in_and_the_next_leaves_them_out(cache_dir):
    files = {"a2b": write_edges("edges.tsv", [(n % 17, n) for n in range(200)])}
    shard = ShardLoader(config_of(etype2files=files, eval={"hold_out": 0.3}, cache_dir=cache_dir))
    training = shard.load().summary
    assert training.edges < 170
    for _ in range(2):
        shard.refresh(lambda: None)  # One that is under way must not swallow the next.
        assert refreshed(shard, whole=True)[0].summary.edges == 200
        assert refreshed(shard)[0].summary == training


def test_without_a_hold_out_the_whole_graph_is_not_loaded_again():
    shard, store = loaded()
    assert refreshed(shard, whole=True)[0] is store


def test_a_refresh_reports_a_missing_file_and_then_loads_its_replacement():
    shard, _ = loaded()
    Path("edges.tsv").unlink()
    store, failure = refreshed(shard)
    assert store is None
    assert "no such file" in str(failure)
    write_edges("edges.tsv", [(1, 2), (3, 4)])
    store, failure = refreshed(shard)
    assert (store.summary.edges, failure) == (2, None)
