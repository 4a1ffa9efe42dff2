"""The calculator, the survey behind it, and the checks that a load will fit."""

import gzip
import re
import resource
import shutil
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from harness import (
    ROOT,
    command,
    community_hit_rate,
    config_of,
    shardwalk,
    shardwalk_json,
    write_config,
    write_edges,
    write_ip_list,
)

from shardwalk import machine
from shardwalk.config.schema import Relation
from shardwalk.data.sources import Inputs, inputs_of
from shardwalk.errors import UserError
from shardwalk.estimate.calculator import estimate, graph_size
from shardwalk.graph import memory_guard
from shardwalk.graph.loader import ShardLoader
from shardwalk.graph.size_sample import survey
from shardwalk.models.registry import MODELS
from shardwalk.parallel import Pool
from shardwalk.sizing.graph_size import FeatureSize
from shardwalk.units import parse_size

sys.path.append(str(ROOT / "benchmarks"))
from generator import Shop

MIB, GIB = 1 << 20, 1 << 30
TEN_BILLION = {"edges": 10**10, "nodes": 20_000_000, "dim": 64}
SAMPLED = ("propagation=sampled",)
ROLES = ("graph_server", "param_server", "worker", "infer")
FILES = {"user2item": "edges.tsv"}
USER2ITEM = Relation.parse("user2item")


def limited_to(size, kind=resource.RLIMIT_RSS):
    return lambda: resource.setrlimit(kind, (size, size))


def need_and_limit(message):
    sizes = re.search(r"needs (\S+ \S+) of memory, and the limit here is (\S+ \w+)", message)
    return parse_size(sizes[1]), parse_size(sizes[2])


class CountedShop:
    left_out, timed = 0, False

    def __init__(self, shop):
        self.shop, self.size, self.weighted, self.edges_read = shop, shop.size, shop.weighted, 0

    def batches(self):
        for size, make in self.shop.batches():
            self.edges_read += size
            yield size, make


def test_the_generator_writes_the_graph_that_it_streams():
    shop = Shop.of(50_000, 2000, weighted=True)
    shop.write(Path("edges.tsv"))
    config = config_of(etype2files=FILES)
    assert (
        ShardLoader(config).load().summary
        == ShardLoader(config).load(Inputs({USER2ITEM: shop})).summary
    )
    users, items, _ = shop.draw(range(10_000))
    assert np.mean(shop.community(users) == shop.community(items)) == pytest.approx(0.905, abs=0.02)


def test_ten_billion_edges_fit_on_one_machine():
    counts = ["--nodes", "20M", "--dim", 64, "--memory", "64GiB"]
    said = shardwalk_json("estimate", "--edges", "10B", *counts)
    assert 30 * GIB < said["graph_server"]["peak_bytes"] < said["one_process_bytes"] < 64 * GIB
    assert said["total_bytes"] == sum(said[r]["count"] * said[r]["peak_bytes"] for r in ROLES)
    text = shardwalk("estimate", "--edges", "1e10", *counts).stdout
    for words in ("10B edges", "per process", "projection", "fits on one machine", "ip_list.txt"):
        assert words in text


@pytest.mark.parametrize("model", MODELS)
def test_servers_divide_what_they_hold_and_weights_cost(model):
    one = estimate(**TEN_BILLION, model=model)
    four = estimate(**TEN_BILLION, model=model, graph_servers=4, param_servers=4)
    for role in ROLES[:2]:
        assert 0.25 < getattr(four, role).peak_bytes / getattr(one, role).peak_bytes < 0.32
    weighted = estimate(**TEN_BILLION, model=model, weighted=True)
    extra = weighted.graph_server.peak_bytes - one.graph_server.peak_bytes
    assert extra == pytest.approx(8 * one.stored_edges, rel=0.01)
    table = 20_000_000 * 64 * 4
    if model in ("auto", "lightgcn"):
        # The native LightGCN's infer propagates whole tables only if it has the room.
        large, small = (estimate(**TEN_BILLION, model=model, memory=n * GIB) for n in (64, 8))
        assert 3 * table < large.infer.peak_bytes < 4.5 * table
        assert small.infer.peak_bytes < 1.2 * table
        one = estimate(**TEN_BILLION, model=model, overrides=SAMPLED)
    assert one.infer.peak_bytes < table / 2


def test_workers_share_the_rows_or_are_told_to_sample():
    proposal = estimate(**TEN_BILLION, model="auto", memory=16 * GIB).proposal
    assert proposal.ip_list.count("worker") > 2
    assert max(one.peak_bytes for one in proposal.machines) <= 16 * GIB
    said = estimate(**TEN_BILLION, model="auto", memory=2 * GIB)
    assert said.proposal is None
    assert "`model: lightgcn` and `propagation: sampled`" in str(said)
    assert not estimate(**TEN_BILLION, model="auto", memory=512 * GIB).remedy
    assert not estimate(**TEN_BILLION, model="metapath2vec", memory=GIB).remedy


@pytest.mark.parametrize(("model", "overrides"), [("metapath2vec", ()), ("lightgcn", SAMPLED)])
@pytest.mark.parametrize("memory", [8 * GIB, 16 * GIB, 64 * GIB, 512 * GIB])
def test_a_proposed_list_is_valid_and_fits(model, overrides, memory):
    job = TEN_BILLION | {"model": model, "overrides": overrides, "memory": memory}
    proposal = estimate(**job).proposal
    Path("list.txt").write_text(proposal.ip_list.replace("HOST", "127.0.0."))
    again = estimate(**job, ip_config=Path("list.txt"))
    peaks = sorted(one.peak_bytes for one in again.machines)
    assert peaks == sorted(one.peak_bytes for one in proposal.machines)
    assert peaks[-1] <= memory
    assert sum(peaks) == again.total_bytes > (len(peaks) - 1) * memory / 2


def test_an_aggregator_in_the_list_is_counted_on_its_machine():
    lines = "127.0.0.1:1\n127.0.0.1:2 ps\n127.0.0.2 worker\n"
    Path("without.txt").write_text(lines)
    Path("with.txt").write_text(lines + "127.0.0.2:3 aggregator\n")
    without, busy, idle = (
        estimate(edges=10**8, nodes=10**6, model=model, ip_config=Path(f"{name}.txt"))
        for model, name in (("gin", "without"), ("gin", "with"), ("deepwalk", "with"))
    )
    added = busy.aggregator.peak_bytes
    assert (without.aggregator.count, busy.aggregator.count) == (0, 1)
    assert busy.total_bytes == without.total_bytes + added
    assert busy.machines[1].peak_bytes == without.machines[1].peak_bytes + added
    assert 0 < idle.aggregator.peak_bytes < added
    assert "aggregator, x 1" in str(busy)


def test_features_and_neural_layers_are_counted():
    edges = write_edges("edges.tsv", [(n % 500, n) for n in range(20_000)])
    lines = [("item", n, f"s tag:{n},tag:{n % 7}x", "f 1 2 3") for n in range(20_000)]
    plain = {"etype2files": {"user2item": edges}, "model": "lightgcn"}
    features = {"ntype2files": {"item": write_edges("nodes.tsv", lines)}, "slots": ["tag"]}
    config = config_of(**plain, **features, dense_features=True)
    size, _ = graph_size(config, from_files=True)
    assert (
        size.features
        == ShardLoader(config).load().size.features
        == FeatureSize(40_000, 20_007, 60_000)
    )
    bare, layered, featured = (
        estimate(conf=str(write_config(**plain | more)))
        for more in ({}, {"model": "gin"}, {"model": "gin", **features})
    )
    assert bare.worker.peak_bytes < layered.worker.peak_bytes < featured.worker.peak_bytes
    assert bare.infer.peak_bytes + 200 * MIB < layered.infer.peak_bytes
    assert featured.param_server.peak_bytes - layered.param_server.peak_bytes > 20_007 * 64 * 16


def test_machines_that_are_too_small_are_said_to_be():
    said = estimate(**TEN_BILLION, memory=GIB)
    assert said.proposal is None
    assert "No cluster of 1 GiB machines fits" in str(said)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "the graph is not given"),
        ({"edges": 5}, "--nodes is not given"),
        ({"edges": 5, "nodes": 50}, "cannot join"),
        ({"edges": 10**11, "nodes": 10**10}, "--nodes: the limit"),
        ({**TEN_BILLION, "model": "litegcn"}, "Did you mean lightgcn"),
        ({**TEN_BILLION, "workers": 2, "param_servers": 0}, "only one worker"),
        ({**TEN_BILLION, "graph_servers": 2000}, "virtual shards"),
    ],
)
def test_bad_questions_are_refused(given, cause):
    with pytest.raises(UserError, match=cause):
        estimate(**given)


@pytest.mark.parametrize("model", MODELS)
def test_the_smallest_graph_has_an_estimate(model):
    assert 0 < estimate(edges=1, nodes=1, model=model, memory=GIB).graph_server.peak_bytes < GIB


def test_small_files_are_counted_exactly_and_weights_of_one_cost_nothing():
    edges = [(f"u{n % 70}", n % 30) for n in range(1000)]
    conf = write_config(etype2files=FILES)
    write_edges("edges.tsv", edges)
    plain = estimate(conf=conf)
    assert (plain.edges, plain.nodes, plain.basis) == (1000, 100, "Counted in the files.")
    write_edges("edges.tsv", [(*edge, 1) for edge in edges])
    assert estimate(conf=conf).graph_server == plain.graph_server
    assert estimate(conf=conf, edges=10**9, nodes=10**6).stored_edges == 2 * 10**9


@pytest.mark.parametrize("form", ["shuffled", "sorted", "gzip"])
def test_a_sample_projects_the_edges_the_nodes_and_the_lists(form):
    path = Shop.of(800_000, 80_000).write(Path("edges.tsv"))
    if form == "sorted":
        path.write_bytes(b"".join(sorted(path.read_bytes().splitlines(keepends=True))))
    if form == "gzip":
        path = Path("edges.tsv.gz")
        path.write_bytes(gzip.compress(Path("edges.tsv").read_bytes(), 1))
    config = config_of(etype2files={"user2item": str(path)})
    with Pool(1) as pool:
        found = survey(inputs_of(config), True, pool, most_edges=100_000)
    store = ShardLoader(config).load()
    assert found.edges_read < 250_000
    assert found.size.edges == pytest.approx(800_000, rel=0.1)
    assert found.size.nodes == pytest.approx(store.summary.nodes, rel=0.1)
    packed = sum(one.packed_bytes for one in found.size.directions.values())
    assert packed == pytest.approx(sum(one.packed.nbytes for one in store.lists), rel=0.15)


@pytest.mark.slow
def test_a_graph_of_twice_the_limit_is_refused_with_a_count_of_servers_that_fits(processes):
    block = "".join(f"{n % 499}\t{n % 503}\t2\n" for n in range(100_000))
    Path("edges.tsv").write_text(105 * block)
    write_config(etype2files=FILES, threads=1, walk_times=1)
    limit, flags = 110 * MIB, ["--conf", "job.yaml", "--ip_config", write_ip_list()]
    refusal = command("graph_server", *flags, code=2, preexec_fn=limited_to(limit)).stderr
    assert need_and_limit(refusal)[0] > 2 * limit == 2 * need_and_limit(refusal)[1]

    write_ip_list(int(re.search(r"fits on (\d+) graph servers", refusal)[1]))
    server = processes.server("graph_server", 0, preexec_fn=limited_to(limit)).wait_for("is ready")
    status = Path(f"/proc/{server.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 < limit


@pytest.mark.parametrize(
    ("shop", "most_read"),
    [(Shop.of(10**10, 1000), 1_000_000), (Shop.of(5_000_000, 10**9), 3_000_000)],
)
def test_too_many_edges_or_nodes_stop_a_load_early(shop, most_read, monkeypatch):
    monkeypatch.setattr(memory_guard, "allowed_memory", lambda: 200 * MIB)
    monkeypatch.setattr("shardwalk.graph.size_sample.THOROUGH_EDGES", 100_000)
    counted = CountedShop(shop)
    with pytest.raises(UserError, match="the limit here is 200 MiB"):
        ShardLoader(config_of(), 0, 1).load(Inputs({USER2ITEM: counted}))
    assert counted.edges_read < most_read


def test_one_process_counts_the_model_and_a_server_does_not(monkeypatch):
    monkeypatch.setattr(memory_guard, "allowed_memory", lambda: 300 * MIB)
    write_edges("edges.tsv", [(n, n) for n in range(10_000)])
    config = config_of(etype2files=FILES, embed_size=4096, cache_dir="cache")
    assert ShardLoader(config, 0, 1).load().stored_edges == 20_000
    refusal = shardwalk("run", "--conf", "job.yaml", code=2, preexec_fn=limited_to(300 * MIB))
    assert re.search(r"one process needs .* \d parameter servers", refusal.stderr)


def test_with_a_cache_the_lists_need_not_fit(monkeypatch):
    Path("edges.tsv").write_text(20 * "".join(f"{n % 499}\t{n % 503}\t2\n" for n in range(100_000)))
    monkeypatch.setattr(memory_guard, "allowed_memory", lambda: 89 * MIB)
    settings = {"etype2files": FILES, "threads": 1, "walk_times": 1}
    with pytest.raises(UserError, match="set cache_dir, to run from disk"):
        ShardLoader(config_of(**settings), 0, 1).load()
    before = machine.memory_status("RssAnon")
    store = ShardLoader(config_of(**settings, cache_dir="cache"), 0, 1).load()
    assert machine.memory_status("RssAnon") - before < store.adjacency_bytes / 4


def test_spills_that_will_not_fit_on_the_disk_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(UserError, match=r"needs \S+ KiB of disk, and 0.977 KiB is free"):
        ShardLoader(config_of()).load()


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_cgroup_limits_the_memory(name, monkeypatch):
    Path("ours").write_text("4:memory:/jobs/7\n" if "/" in name else "0::/jobs/7\n")
    monkeypatch.setattr(machine, "_OUR_CGROUPS", Path("ours"))
    Path("cgroup/memory").mkdir(parents=True)
    Path("cgroup", name).write_text("123456789\n")
    monkeypatch.setattr(machine, "_CGROUPS", Path("cgroup"))
    assert machine.allowed_memory() == 123456789


def test_node2vec_around_a_hub_stays_near_its_estimate():
    edges = [("hub", n) for n in range(100_000)] + [(n, n + 1) for n in range(100_000)]
    files = {"node2node": write_edges("edges.tsv", edges)}
    short = {"walk_times": 1, "walk_len": 10, "win_size": 1, "embed_size": 16}
    conf = write_config(model="node2vec", q=0.5, etype2files=files, threads=2, **short)
    used = shardwalk_json("run", "--conf", conf)["run"]["peak_bytes"]
    assert estimate(conf=conf).one_process_bytes == pytest.approx(used, rel=0.15)


def test_a_cluster_is_near_its_estimate_and_keeps_nothing_in_shared_memory(processes):
    """Containers often have only 64 MB of that."""
    conf = write_config(embed_size=128, walk_times=30, threads=1)
    servers = processes.cluster(1, 1)
    worker, maps = processes.worker().wait_for("Joined"), ""
    for process in (worker, *servers):
        maps += Path(f"/proc/{process.pid}/maps").read_text()
    assert not re.search("/dev/shm|memfd:|SYSV", maps)
    worker.ends_with(0)
    used = shardwalk_json("run", "--conf", conf, "--ip_config", "cluster.txt")
    assert community_hit_rate() > 0.9
    said = estimate(conf=conf, ip_config=Path("cluster.txt"))
    for role in ROLES[:2]:
        peak = used[f"{role}s"][0]["peak_bytes"]
        assert getattr(said, role).peak_bytes == pytest.approx(peak, rel=0.15)


def test_the_projection_names_the_limit_and_a_faster_link_lifts_it():
    def sixteen(gbit):
        sizes = estimate(edges=10**10, nodes=20 * 10**6, memory=64 * GIB, gbit=gbit).scaling.sizes
        return next(one for one in sizes if one.machines == 16)

    slow, fast = sixteen(1), sixteen(100)
    assert (slow.limit, fast.limit) == ("network", "cores")
    assert slow.efficiency < fast.efficiency / 2
    assert slow.bytes_per_pair == fast.bytes_per_pair < 10
