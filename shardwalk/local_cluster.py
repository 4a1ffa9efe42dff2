"""A job's roles as processes on this machine."""

import contextlib
import dataclasses
import secrets
import socket
import sys
import tempfile
from pathlib import Path

from shardwalk.supervise import Process, Supervisor
from shardwalk_core.cluster import Cluster, Role
from shardwalk_core.command import Flags, log_path
from shardwalk_core.config import find_config
from shardwalk_core.events import log
from shardwalk_core.machine import allowed_cores
from shardwalk_core.rpc_client import Network
from shardwalk_core.security import TOKEN_VARIABLE, Security
from shardwalk_core.settings import Config

_MODULES = {Role.GRAPH: "graph_server", Role.PARAMETERS: "param_server"}


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


class LocalCluster(contextlib.ExitStack):
    def __init__(self, flags: Flags, config: Config) -> None:
        super().__init__()
        assert flags.conf is not None
        self._flags = dataclasses.replace(flags, conf=str(find_config(flags.conf)))
        self._config = config
        self._environment: dict[str, str] = {}
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shardwalk-")))
        self.supervisor = self.enter_context(Supervisor())

    def start_servers(self, graph_servers: int, param_servers: int) -> Network:
        ports = free_ports(graph_servers + param_servers)
        lines = [
            f"127.0.0.1:{port}{' ps' * (i >= graph_servers)}\n" for i, port in enumerate(ports)
        ]
        ip_config = self._scratch / "ip_list.txt"
        ip_config.write_text("".join(lines))
        self._flags = Flags(self._flags.conf, self._flags.overrides, ip_config)
        # Loopback is open to this machine's other users.
        security = Security(secrets.token_hex(16))
        self._environment = {TOKEN_VARIABLE: security.token}
        cluster = Cluster.read(ip_config)
        log.info("Each process keeps a log in %s", log_path(self._config, "run").parent)
        for member in cluster.servers:
            module = _MODULES[member.role]
            argv = self._argv(
                module, len(cluster.of(member.role)), "--server_id", str(member.number)
            )
            self.supervisor.start(
                Process(
                    str(member),
                    argv,
                    log_path(self._config, f"{module}-{member.number}"),
                    stops_first=member.role is Role.PARAMETERS and member.number == 0,
                    environment=self._environment,
                )
            )
        return Network(cluster, security, self._config.wait_seconds)

    def run_workers(self, count: int) -> None:
        shared = ["--workers", str(count), "--run_id", secrets.token_hex(8)]
        for number in range(count):
            self.supervisor.start(
                Process(
                    f"worker {number}",
                    self._argv("trainer", count, "--worker_id", str(number), *shared),
                    log_path(self._config, f"worker-{number}"),
                    is_worker=True,
                    speaks=number == 0,
                    stops_first=True,
                    environment=self._environment,
                )
            )
        self.supervisor.wait_for_workers()

    def _argv(self, module: str, peers: int, *words: str) -> list[str]:
        threads = self._config.threads or max(1, allowed_cores() // peers)
        # -P keeps a trainer.py in the user's working folder from standing in for ours.
        return [
            *(sys.executable, "-P", "-m", module, *words),
            *self._flags.config_words(),
            *self._flags.cluster_words(),
            *("--set", f"threads={threads}"),
        ]
