"""Compression, the aggregator, and stale gradients."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
from harness import (
    ROOT,
    community_hit_rate,
    config_of,
    shardwalk,
    shardwalk_json,
    write_config,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from param_server.aggregation import AggregatorService
from shardwalk.formats.job import TableLayout, TableSpec
from shardwalk.formats.summary import TypeRows
from shardwalk.launch.local import free_ports
from shardwalk.params.service import ParameterService
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.codecs import (
    PowerSgd,
    decode_numbers,
    decode_rows,
    encode_numbers,
    encode_rows,
    row_bytes,
)
from shardwalk.rpc.host import Host
from shardwalk.training.compression import options_for

some_rows = arrays(
    np.float32,
    st.tuples(st.integers(1, 9), st.integers(1, 40)),
    elements=st.floats(-(2.0**90), 2.0**90, width=32),
)


def there_and_back(rows, form):
    data, back = encode_rows(rows, form), np.empty_like(rows)
    assert len(data) == row_bytes(*rows.shape, form)
    decode_rows(data, form, back)
    return back


@given(some_rows)
def test_each_form_keeps_what_it_promises_and_any_nan(rows):
    assert np.array_equal(there_and_back(rows, pb.FLOAT32), rows)
    np.testing.assert_allclose(there_and_back(rows, pb.BFLOAT16), rows, rtol=2**-8, atol=1e-38)
    assert np.all(
        np.abs(there_and_back(rows, pb.INT8) - rows)
        <= np.abs(rows).max(axis=1, keepdims=True) / 126 + 1e-35
    )
    rows[0, 0] = np.nan
    assert not any(
        np.isfinite(there_and_back(rows, form)[0]).all() for form in (pb.BFLOAT16, pb.INT8)
    )


def test_eight_bits_round_without_bias():
    rows = np.tile(np.float32([1, 0.002]), (20_000, 1))
    assert there_and_back(rows, pb.INT8)[:, 1].mean() == pytest.approx(0.002, rel=0.05)


@given(st.lists(st.integers(0, 2**32 - 1)), st.integers(0, 32))
def test_any_numbers_come_back_packed(numbers, shift):
    numbers = (np.array(numbers, np.uint64) >> np.uint64(shift)).astype(np.uint32)
    data = encode_numbers(numbers, packed=True)
    assert decode_numbers(data, packed=True).tolist() == numbers.tolist()
    assert len(data) <= 24 + len(numbers) * (33 - shift) / 8


def test_what_low_rank_factors_miss_arrives_later():
    gradient = np.random.default_rng(0).normal(size=(96, 80)).astype(np.float32)
    codec, received = PowerSgd(96, 80), np.empty((300, 120, 64), np.float32)
    for into in received:
        decode_rows(data := codec.encode(gradient), pb.LOW_RANK, into)
    assert len(data) < gradient.nbytes / 10

    def error(steps):
        return np.linalg.norm(
            received[:steps].mean(axis=0).ravel() - gradient.ravel()
        ) / np.linalg.norm(gradient)

    assert error(1) > 0.8
    assert error(300) < 0.1


def test_auto_compresses_only_where_the_link_makes_it_pay():
    slow, instant = 8 / 10e6, 1e-15
    wire = options_for(slow, instant, 70_000, 64)
    assert (wire.rows, wire.write_backs, wire.packs_rows, wire.packs_nodes) == (
        pb.INT8,
        pb.BFLOAT16,
        True,
        False,
    )
    wire = options_for(instant, slow, 70_000, 64)
    assert (wire.rows, wire.low_rank, wire.packs_rows, wire.packs_nodes) == (
        pb.BFLOAT16,
        False,
        False,
        True,
    )


@pytest.mark.nightly
def test_each_codec_trains_as_well_on_fewer_bytes():
    wide = "torch.nn.Sequential(torch.nn.Linear(dim, 1024), torch.nn.Linear(1024, dim))"
    Path("wide.py").write_text(
        (ROOT / "user_configs/gated.py").read_text().replace("torch.nn.Linear(dim, dim)", wide)
    )
    conf, sent = write_config(model="custom", encoder="wide.py:Gated", epochs=3), []
    for codec in ("none", "int8", "powersgd"):
        result = shardwalk_json(
            "run",
            "--conf",
            conf,
            "--set",
            f"compression={codec}",
            "--param_servers",
            2,
            "--graph_servers",
            2,
        )
        sent.append(sum(server["received_bytes"] for server in result["param_servers"]))
        assert community_hit_rate() > 0.9
    assert sent[0] > 3 * sent[1] > 6 * sent[2]


@pytest.mark.slow
def test_partitions_follow_the_codec_and_pairs_are_always_packed():
    def moved(servers):
        return sum(one["sent_bytes"] + one["received_bytes"] for one in servers)

    flags, rows = ["--conf", write_config(), "--workers", 2, "--graph_servers", 2], []
    for codec in ("none", "int8"):
        result = shardwalk_json("run", *flags, "--set", f"compression={codec}")
        rows.append(moved(result["param_servers"]))
        # A pair takes 18 bits here. Unpacked, it and its share of the queries would take 10 bytes.
        assert moved(result["graph_servers"]) < 3.2 * result["pairs"]
        assert community_hit_rate() > 0.9
    assert rows[0] > 2.8 * rows[1]


class Counting(ParameterService):
    """A parameter server with 10 rows of 2 zeros."""

    def __init__(self):
        super().__init__(config_of())
        layout = TableLayout(
            [TypeRows("n", 0, 10)], [TableSpec(name, 2) for name in ("t", "t.mean", "t.square")], 0
        )
        self.open(pb.OpenRequest(generation="g", layout=msgspec.json.encode(layout)))
        self.calls = []

    def gather(self, request):
        self.calls.append(request)
        return super().gather(request)

    def push(self, request):
        self.calls.append(request)
        return super().push(request)

    @property
    def last_gradients(self):
        """With no momentum, Adam's mean is the last gradient."""
        return self.tables("g").values["t.mean"][:, 0].tolist()


def wanted(*rows):
    return pb.GatherRequest(generation="g", table="t", rows=np.array(rows, np.uint32).tobytes())


def push(stream, sequence, rows, value, **more):
    gradients = np.full((len(rows), 2), value, np.float32).tobytes()
    return pb.PushRequest(
        rows=wanted(*rows),
        gradients=gradients,
        stream=stream,
        sequence=sequence,
        rate=0.1,
        step=1,
        **more,
    )


def together(aggregator, *pushes):
    with ThreadPoolExecutor(len(pushes)) as calls:
        return [reply.applied for reply in calls.map(aggregator.push, pushes)]


def known_workers(pool_bytes=1 << 20):
    aggregator = AggregatorService([server := Counting()], Host(), pool_bytes=pool_bytes)
    aggregator.push(push(1, 1, [9], 0))
    together(aggregator, push(2, 1, [9], 0), push(1, 2, [9], 0))
    # The first to come waits for as long as its last step took.
    threading.Event().wait(0.5)
    server.calls.clear()
    return aggregator, server


def test_gradients_are_summed_and_no_part_is_ever_applied_twice():
    aggregator, server = known_workers()
    first, second = push(1, 3, [0, 1], 2), push(2, 3, [1, 2], 4)
    assert together(aggregator, first, second) == [True, True]
    assert (len(server.calls), server.last_gradients[:3]) == (1, [1, 3, 2])
    # A worker whose reply was lost goes direct, or comes again beside a new push.
    assert not server.push(first).applied
    threading.Event().wait(0.5)
    assert together(aggregator, first, push(2, 4, [1], 8)) == [False, True]
    assert server.last_gradients[:3] == [1, 8, 2]


def test_a_sum_of_two_steps_keeps_as_little_momentum_as_they_would():
    aggregator, server = known_workers()
    together(aggregator, *(push(stream, 3, [0], 4, momentum=0.5) for stream in (1, 2)))
    assert server.last_gradients[0] == (1 - 0.5**2) * 4


def test_what_does_not_fit_the_pool_goes_straight_on():
    aggregator, server = known_workers(pool_bytes=2 * 3 * 8)
    assert together(aggregator, push(1, 3, [0, 1], 2), push(2, 3, [2, 3], 4)) == [True, True]
    assert (len(server.calls), server.last_gradients[:4]) == (2, [2, 2, 4, 4])
    assert len(aggregator.gather(wanted(*range(10))).values) == 10 * 8


def test_pulls_are_shared_until_the_next_push():
    aggregator = AggregatorService([server := Counting()], Host())
    aggregator.gather(wanted(1, 2))
    aggregator.gather(wanted(2, 3, 1))
    assert [request.rows for request in server.calls] == [wanted(1, 2).rows, wanted(3).rows]
    aggregator.push(push(1, 1, [2], 1))
    assert np.frombuffer(
        aggregator.gather(wanted(1, 2)).values, np.float32
    ).tolist() == pytest.approx([0, 0, -0.1, -0.1])


def test_a_dense_gradient_that_has_missed_too_many_steps_is_dropped():
    server, bound = Counting(), pb.Staleness(version=0, most_missed=2)
    applied = [
        server.push(push(1, step, [0], step, staleness=bound)).applied for step in range(1, 6)
    ]
    assert applied == [True, True, True, False, False]
    assert (server.gather(wanted(0)).version, server.last_gradients[0]) == (3, 3)


@pytest.mark.nightly
def test_workers_use_an_aggregator_and_go_direct_when_it_dies(processes):
    ports, on_cluster = (
        free_ports(3),
        [
            "--conf",
            write_config(model="decoupled_gcn", epochs=40, threads=1),
            "--ip_config",
            "cluster.txt",
        ],
    )
    Path("cluster.txt").write_text(
        "".join(
            f"127.0.0.1:{port} {role}\n"
            for port, role in zip(ports, ("", "ps", "aggregator"), strict=True)
        )
    )
    *_, aggregator = [
        processes.server(module, 0)
        for module in ("graph_server", "param_server", "param_server.aggregator")
    ]
    aggregator.wait_for("is ready")
    run = processes.start("shardwalk", "run", *on_cluster, "--workers", 2).wait_for("Epoch 2")
    (state,) = shardwalk_json("status", "--ip_config", "cluster.txt")["aggregators"]
    assert state["usage"]["received_bytes"] > 1e6
    aggregator.kill()
    assert "Going direct" in run.ends_with(0)
    assert community_hit_rate() > 0.9
    shardwalk("stop", "--ip_config", "cluster.txt")
