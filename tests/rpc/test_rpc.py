"""The wire: its limits, its guards, and what a retry does."""

import contextlib
import shutil
import subprocess
import threading
import time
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
from shardwalk.formats.job import TableLayout, TableSpec
from shardwalk.formats.summary import TypeRows
from shardwalk.graph.client import SERVICE as GRAPH
from shardwalk.graph.client import GraphClient
from shardwalk.models.gnn.normalisation import Normalisation
from shardwalk.models.gnn.propagators import SampledPropagator
from shardwalk.params.client import COORDINATOR, Move, ParameterClient, Partition
from shardwalk.params.client import SERVICE as PARAMETERS
from shardwalk.rpc import calls, client, graph_pb2, params_pb2
from shardwalk.rpc import server as rpc_server
from shardwalk.rpc.security import Security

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
    parameters.pull(Partition("t", LEASE, holder=2**64 - 1), rows, values)
    return values


@contextlib.contextmanager
def serving(service, member=None):
    """A graph server in this process."""
    member = member or Cluster.read(Path(write_ip_list())).members[0]
    server = rpc_server.Server(member, None, Security())
    server.add(GRAPH, service)
    with server.running():
        yield server, member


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
    write_config(walk_times=1)
    write_ip_list(graph_servers=2, param_servers=1)
    for module, server_id in (("graph_server", 0), ("graph_server", 1), ("param_server", 0)):
        processes.server(module, server_id, "--tls_dir", "tls")
    shardwalk("run", *ON_CLUSTER, "--tls_dir", "tls")
    assert (
        "TLS handshake failed"
        in shardwalk("run", *ON_CLUSTER, "--tls_dir", "stranger", code=2).stderr
    )
    assert "--tls_dir" in shardwalk("check", *ON_CLUSTER, code=1).stderr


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
        GraphClient.connect(config, network(), refresh=False) as graph,
        ParameterClient.connect(network()) as rows,
    ):
        nodes = graph.summary.nodes
        sampler = SampledPropagator(graph, Normalisation.of(graph), [25, 10])
        wanted = sampler.around(
            np.arange(60_000, dtype=np.uint32), 2, None, np.random.default_rng(0)
        ).rows
        open_table(rows, nodes, 32)
        before, pulled = whole_table(rows, nodes, 32), np.empty((len(wanted), 32), np.float32)
        assert pulled.nbytes > 16 << 20
        rows.gather("t", LEASE, nodes, wanted, pulled)
        np.testing.assert_allclose(pulled, before[wanted], rtol=2**-8)
        rows.push("t", LEASE, nodes, wanted, np.ones_like(pulled), Move(0.5, 0.9, 1))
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


def test_malformed_requests_get_errors_and_change_nothing(processes):
    config = config_of()
    servers = processes.cluster(graph_servers=1, param_servers=1)
    graph_member, rows_member = network().cluster.members
    with (
        GraphClient.connect(config, network(), refresh=False) as graph,
        ParameterClient.connect(network()) as rows,
    ):
        open_table(rows, 800, 3)
        before = whole_table(rows, 800, 3)
        known = {
            "graph": graph.fingerprint,
            "generation": "g",
            "readers": 1,
            "source": "t",
            "target": "t",
        }
        coordinator = network().connect(rows_member, COORDINATOR)
        calls = [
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
                remote.call(method.name, data.draw(messages(method.input_type, known)))
            except (ShardwalkError, StaleError) as error:
                assert "Exception calling application" not in str(error)
                assert not isinstance(error, calls.Unreachable)
                refused.add(method.name)

        for remote, method in calls:
            call_with_nonsense(remote, method)
        assert refused >= {"Walks", "Ask", "Pull", "Overwrite", "Push", "Save", "ReadPart", "Join"}
        with pytest.raises(JobError, match="Open failed"):
            rows.servers[0].call("Open", params_pb2.OpenRequest(generation="h", layout=b"{"))
        np.testing.assert_array_equal(whole_table(rows, 800, 3), before)
        coordinator.close()
    assert all(server.poll() is None for server in servers)
    assert health(graph_member) == health_pb2.HealthCheckResponse.SERVING


def test_a_push_that_is_not_finite_moves_no_row(processes):
    write_config()
    processes.cluster(graph_servers=1, param_servers=1)
    with ParameterClient.connect(network()) as rows:
        open_table(rows, 4, 3)
        before, gradients = whole_table(rows, 4, 3), np.ones((4, 3), np.float32)
        for gradients[2, 1] in (np.nan, np.inf, -np.inf):
            with pytest.raises(JobError, match="not finite"):
                rows.push("t", LEASE, 4, np.arange(4, dtype=np.uint32), gradients, Move(1, 0.9, 1))
        np.testing.assert_array_equal(whole_table(rows, 4, 3), before)


class Describer:
    def __init__(self, seconds=0.0):
        self.seconds, self.calls = seconds, 0

    def __getattr__(self, other_call):
        return None

    def describe(self, _):
        self.calls += 1
        time.sleep(self.seconds)
        return graph_pb2.Description(server_id=7)


def describe(member, retry_seconds=20):
    with contextlib.closing(network(retry_seconds).connect(member, GRAPH)) as remote:
        return remote.call("Describe", graph_pb2.DescribeRequest()).server_id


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
