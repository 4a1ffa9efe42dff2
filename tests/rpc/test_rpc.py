"""The wire: its limits, its guards, and what a retry does."""

import contextlib
import logging
import shutil
import subprocess
import threading
import time
import typing
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import (
    command,
    config_of,
    network,
    shardwalk,
    wait_until,
    write_config,
    write_edges,
    write_ip_list,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwalk.cluster.ip_list import Cluster
from shardwalk.errors import JobError, ShardwalkError, StaleError, UserError
from shardwalk.events import log
from shardwalk.formats.job import TableLayout, TableSpec
from shardwalk.formats.summary import TypeRows
from shardwalk.graph.connect import connect_graph
from shardwalk.params.client import ParameterClient, Partition
from shardwalk.params.tables import AdamStep
from shardwalk.rpc import calls, client, graph_pb2, params_pb2
from shardwalk.rpc import server as rpc_server
from shardwalk.rpc.security import Security
from shardwalk.rpc.services import AggregatorApi, CoordinatorApi, GraphApi, ParametersApi, Service

GRAPH, PARAMETERS = GraphApi.descriptor, ParametersApi.descriptor
COORDINATOR = CoordinatorApi.descriptor
ON_CLUSTER = ["--conf", "job.yaml", "--ip_config", "cluster.txt"]
LEASE = params_pb2.Lease(generation="g", number=1)


def health(member):
    with grpc.insecure_channel(str(member.address), [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return check(health_pb2.HealthCheckRequest(), timeout=20, wait_for_ready=True).status


def open_table(parameters, rows, columns):
    tables = [
        TableSpec("t", columns, 1.0),
        TableSpec("t.mean", columns),
        TableSpec("t.square", columns),
    ]
    parameters.open_tables("g", TableLayout([TypeRows("n", 0, rows)], tables, 0))


def whole_table(parameters, rows, columns):
    values = np.empty((rows, columns), np.float32)
    parameters.pull(Partition("t", LEASE, fencing_token=2**64 - 1), rows, values)
    return values


@contextlib.contextmanager
def serving(service, member=None):
    """A graph server in this process."""
    member = member or Cluster.read(Path(write_ip_list())).members[0]
    server = rpc_server.Server(member.address, member.place, Security())
    server.add(service)
    with server.running():
        yield server, member


@pytest.mark.slow
def test_a_token_guards_every_call_but_health_and_is_never_shown(processes):
    token = "correct-horse-battery"
    write_config(walk_times=1)
    Path("token").write_text(token + "\n")
    servers = processes.cluster(graph_servers=1, param_servers=1, env={"SHARDWALK_TOKEN": token})
    graph, rows = network().cluster.members
    for member, service in ((graph, GRAPH), (rows, PARAMETERS), (rows, COORDINATOR)):
        assert health(member) == health_pb2.HealthCheckResponse.SERVING
        for wrong, cause in (("", "needs a token"), (token[:-1], "token is wrong")):
            with contextlib.closing(network(token=wrong).connect(member, service)) as remote:
                for method in service.methods:
                    with pytest.raises(UserError, match=cause):
                        remote.call(method.name, GetMessageClass(method.input_type)())
    assert "SHARDWALK_TOKEN" in command("trainer", *ON_CLUSTER, code=2).stderr

    run = processes.start("shardwalk", "run", *ON_CLUSTER, "--token_file", "token", "--workers", 2)
    children = wait_until(lambda: psutil.Process(run.pid).children(), "the workers")
    shown = [" ".join(child.cmdline()) for child in children] + [run.ends_with(0)]
    shown += [server.said for server in servers] + [
        log.read_text() for log in Path("logs/job").iterdir()
    ]
    assert token not in "".join(shown)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is missing")
def test_tls(processes):
    for folder in ("tls", "stranger"):
        Path(folder).mkdir()
        make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(
            ["openssl", *make.split(), *names], cwd=folder, check=True, capture_output=True
        )
        shutil.copy(f"{folder}/cert.pem", f"{folder}/ca.pem")
    edges = [(n, n * 7 % 50) for n in range(500)]
    write_config(walk_times=1, etype2files={"user2item": write_edges("edges.tsv", edges[1:])})
    servers = processes.cluster(graph_servers=2, param_servers=1, flags=("--tls_dir", "tls"))
    first_load = servers[0].said
    # Servers that start apart may load alone, but a job makes them reload at the same time.
    write_edges("edges.tsv", edges)
    shardwalk("run", *ON_CLUSTER, "--tls_dir", "tls")
    reload = servers[0].said.removeprefix(first_load)
    assert "together with graph server 1" in reload and "starts again" not in reload
    assert (
        "TLS handshake failed"
        in shardwalk("run", *ON_CLUSTER, "--tls_dir", "stranger", code=2).stderr
    )
    assert "--tls_dir" in shardwalk("check", *ON_CLUSTER, code=1).stderr
    # The certificate names the IP address alone, so it is for the wrong host now.
    Path("cluster.txt").write_text(
        Path("cluster.txt").read_text().replace("127.0.0.1", "localhost")
    )
    with pytest.raises(UserError, match=r"TLS handshake failed: .*not valid for 'localhost'"):
        secure = network(tls_dir=Path("tls"))
        secure.graph(secure.cluster.members[0]).describe(graph_pb2.DescribeRequest())


def test_large_samples_pulls_and_pushes_need_no_setting_and_pass_by_a_proxy(processes, monkeypatch):
    dead_end = f"http://{Cluster.read(Path(write_ip_list())).members[0].address}"
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, dead_end)
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    edges = write_edges("edges.tsv", [(n, n * 7 % 50_000) for n in range(150_000)])
    config = config_of(etype2files={"u2i": edges})
    processes.cluster(graph_servers=2, param_servers=2)
    with (
        connect_graph(config, network(), refresh=False) as graph,
        ParameterClient.connect(network()) as rows,
    ):
        nodes = graph.summary.nodes
        wanted = np.random.default_rng(0).permutation(nodes).astype(np.uint32)
        relation = graph.summary.relations[0].relation
        asked = np.tile(np.array(graph.summary.type(relation.source).rows, np.uint32), 10)
        drawn = graph.neighbours_at(relation, asked, np.zeros(len(asked)))
        assert asked.nbytes > 4 << 20
        assert len(np.unique(drawn)) == 50_000
        open_table(rows, nodes, 32)
        before, pulled = whole_table(rows, nodes, 32), np.empty((len(wanted), 32), np.float32)
        assert pulled.nbytes > 16 << 20
        rows.gather("t", LEASE, nodes, wanted, pulled)
        np.testing.assert_allclose(pulled, before[wanted], rtol=2**-8)
        rows.push("t", LEASE, nodes, wanted, np.ones_like(pulled), AdamStep(0.5, 0.9, 1))
        before[wanted] -= 0.5
        np.testing.assert_allclose(whole_table(rows, nodes, 32), before, atol=1e-5)


def field_values(field, known):
    if field.name in known:
        return st.just(known[field.name])
    if field.message_type:
        one = messages(field.message_type, known)
    else:
        one = {
            field.TYPE_STRING: st.sampled_from(["", "t", "..", "../job", "x" * 300]),
            # Six bytes would be a whole row, and might make a request that is sound.
            field.TYPE_BYTES: st.binary(max_size=5) | st.sampled_from([b"\xff" * 8, b"{}", b"[]"]),
            field.TYPE_ENUM: st.sampled_from([0, 1, 2, 99]),
            field.TYPE_BOOL: st.booleans(),
            field.TYPE_FLOAT: st.sampled_from([0, 1, -1, float("nan"), float("inf")]),
        }.get(field.type, st.sampled_from([0, 1, 2, 24, 799, 800, 65_535, 2**32 - 1]))
    return st.lists(one, max_size=2) if field.is_repeated else one


def messages(descriptor, known):
    fields = {field.name: field_values(field, known) for field in descriptor.fields}
    return st.builds(GetMessageClass(descriptor), **fields)


@pytest.mark.slow
def test_malformed_requests_get_errors_and_change_nothing(processes):
    config = config_of()
    servers = processes.cluster(graph_servers=1, param_servers=1)
    graph_member = network().cluster.members[0]
    with (
        connect_graph(config, network(), refresh=False) as graph,
        ParameterClient.connect(network()) as rows,
    ):
        open_table(rows, 800, 3)
        before = whole_table(rows, 800, 3)
        known = {
            "graph": graph.fingerprint,
            "generation": "g",
            "source": "t",
            "target": "t",
        }
        coordinator = network().coordinator()
        targets = [
            (remote, method)
            for remote, service in (
                (graph.servers[0], GRAPH),
                (rows.servers[0], PARAMETERS),
                (coordinator, COORDINATOR),
            )
            for method in service.methods
            if method.name not in ("Stop", "Open")
        ]
        refused = set()

        @settings(max_examples=30)
        @given(st.data())
        def call_with_nonsense(remote, method, data):
            try:
                remote.handler(method.name)(data.draw(messages(method.input_type, known)))
            except (ShardwalkError, StaleError) as error:
                assert not isinstance(error, calls.Unreachable)
                refused.add(method.name)

        for remote, method in targets:
            call_with_nonsense(remote, method)
        assert refused >= {
            "Walks",
            "Query",
            "Pull",
            "Overwrite",
            "Push",
            "Save",
            "ReadPart",
            "Join",
        }
        with pytest.raises(JobError, match="Open failed"):
            rows.servers[0].open(params_pb2.OpenRequest(generation="h", layout=b"{"))
        np.testing.assert_array_equal(whole_table(rows, 800, 3), before)
        coordinator.close()
    assert all(server.poll() is None for server in servers)
    for server in servers:
        assert not server.said.partition("Traceback")[2][:2000]
    assert health(graph_member) == health_pb2.HealthCheckResponse.SERVING


def test_a_push_that_is_not_finite_moves_no_row(processes):
    write_config()
    processes.cluster(graph_servers=1, param_servers=1)
    with ParameterClient.connect(network()) as rows:
        open_table(rows, 4, 3)
        before, gradients = whole_table(rows, 4, 3), np.ones((4, 3), np.float32)
        for gradients[2, 1] in (np.nan, np.inf, -np.inf):
            with pytest.raises(JobError, match="not finite"):
                rows.push(
                    "t", LEASE, 4, np.arange(4, dtype=np.uint32), gradients, AdamStep(1, 0.9, 1)
                )
        np.testing.assert_array_equal(whole_table(rows, 4, 3), before)


class Describer(Service):
    descriptor = GRAPH

    def __init__(self, seconds=0.0):
        self.seconds, self.calls = seconds, 0

    def __getattr__(self, other_call):
        return None

    def describe(self, _):
        self.calls += 1
        time.sleep(self.seconds)
        return graph_pb2.Description(server_id=7)


def describe(member, retry_seconds=20):
    with network(retry_seconds).graph(member) as remote:
        return remote.describe(graph_pb2.DescribeRequest()).server_id


@pytest.mark.parametrize("api", [GraphApi, ParametersApi, AggregatorApi, CoordinatorApi])
def test_each_interface_has_exactly_the_calls_and_types_of_its_proto(api):
    assert len(api.__abstractmethods__) == len(api.descriptor.methods)
    for method in api.descriptor.methods:
        hints = typing.get_type_hints(api.handler(api, method.name))
        assert hints["request"].DESCRIPTOR is method.input_type
        assert hints["return"].DESCRIPTOR is method.output_type


@pytest.mark.parametrize("kind", [TypeError, ValueError, KeyError, AssertionError])
def test_a_fault_in_a_handler_is_logged_as_ours_with_its_traceback(kind, monkeypatch):
    class Faulty(Describer):
        def describe(self, _):
            raise kind("our mistake")

    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(log, "handlers", [handler])
    with serving(Faulty()) as (_, member), pytest.raises(JobError, match="See that server's log"):
        describe(member)
    (record,) = records
    assert record.levelno == logging.ERROR
    shown = logging.Formatter().format(record)
    assert all(part in shown for part in ("a fault in Shardwalk", "Traceback", kind.__name__))


def test_health_says_not_serving_until_the_shard_is_loaded():
    with serving(Describer()) as (server, member):
        assert health(member) == health_pb2.HealthCheckResponse.NOT_SERVING
        server.set_ready(True)
        assert health(member) == health_pb2.HealthCheckResponse.SERVING


def test_another_protocol_version_is_named(monkeypatch):
    with serving(Describer()) as (_, member):
        remote = network().connect(member, GRAPH)
        ours = calls.PROTOCOL_VERSION
        monkeypatch.setattr(calls, "PROTOCOL_VERSION", "99")
        with pytest.raises(UserError, match=f"the server speaks 99, but the caller {ours}"):
            remote.call("Describe", graph_pb2.DescribeRequest())


def test_a_long_silent_call_outlives_many_pings(monkeypatch):
    def hundredfold(options):
        return [(key, value // 100 if key.endswith("_ms") else value) for key, value in options]

    monkeypatch.setattr(client, "_OPTIONS", hundredfold(client._OPTIONS))
    monkeypatch.setattr(rpc_server, "_OPTIONS", hundredfold(rpc_server._OPTIONS))
    with serving(service := Describer(seconds=2)) as (_, member):
        assert describe(member) == 7
    assert service.calls == 1


def test_a_call_waits_for_a_late_server_unless_told_not_to():
    member = Cluster.read(Path(write_ip_list())).members[0]
    with pytest.raises(calls.Unreachable, match="no answer"):
        describe(member, retry_seconds=0)
    answers = []
    caller = threading.Thread(target=lambda: answers.append(describe(member)))
    caller.start()
    time.sleep(0.5)
    with serving(Describer(), member):
        caller.join(timeout=10)
    assert answers == [7]
