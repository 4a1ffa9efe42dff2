"""The one description of a job's processes, which every launcher starts from."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.config.loading import config_text
from shardwalk.config.settings import LATEST, Config
from shardwalk.graph.admission import second_worker
from shardwalk.paths import is_url

_MODULES = {
    Role.GRAPH: "graph_server",
    Role.PARAMETERS: "param_server",
    Role.AGGREGATOR: "param_server.aggregator",
    Role.WORKER: "trainer",
}


@dataclass(frozen=True)
class Task:
    role: Role
    number: int

    @property
    def log_name(self) -> str:
        name = "worker" if self.role is Role.WORKER else _MODULES[self.role].rpartition(".")[2]
        return f"{name}-{self.number}"

    def __str__(self) -> str:
        return f"{self.role.value} {self.number}"


@dataclass(frozen=True)
class LaunchSpec:
    config: Config
    counts: dict[Role, int]
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    splits_columns: bool = False

    def __post_init__(self) -> None:
        if (workers := self.counts[Role.WORKER]) > 1 and not (
            self.splits_columns or self.counts[Role.PARAMETERS]
        ):
            raise second_worker("the cluster", f"{workers} are asked for")

    @staticmethod
    def of(config: Config, graph_servers: int, param_servers: int, workers: int) -> "LaunchSpec":
        counts = {Role.GRAPH: graph_servers, Role.PARAMETERS: param_servers, Role.WORKER: workers}
        return LaunchSpec(config, counts)

    @staticmethod
    def of_list(config: Config, cluster: Cluster, workers: int) -> "LaunchSpec":
        return LaunchSpec(
            config, {role: len(cluster.of(role)) for role in Role} | {Role.WORKER: workers}
        )

    @property
    def tasks(self) -> list[Task]:
        return [
            Task(role, number) for role, count in self.counts.items() for number in range(count)
        ]

    def words(self, role: Role, number: object) -> list[str]:
        """What follows the interpreter in a task's command, but for its config and its list."""
        # -P keeps a trainer.py in the user's working folder from standing in for ours.
        module = ["-P", "-m", _MODULES[role]]
        if role is not Role.WORKER:
            return [*module, "--server_id", str(number)]
        shared = ["--workers", str(self.counts[role]), "--run_id", self.run_id]
        return [*module, "--worker_id", str(number), *shared]

    def config_text(self, moved: Sequence[str] = ()) -> str:
        """The config for other machines, on which paths are as they are here.

        Under the `moved` keys, a path within the working folder is made relative to theirs.
        """
        config = self.config
        changes: dict[str, object] = {}
        for key in moved:
            value = getattr(config, key)
            if isinstance(value, dict):
                changes[key] = {name: _relative(path) for name, path in value.items()}
            elif key == "eval" and config.eval:
                test, labels = _relative(config.eval.test), _relative(config.eval.labels)
                changes[key] = replace(config.eval, test=test, labels=labels)
            else:
                changes[key] = _relative(value)
        return config_text(replace(config, **changes))


def list_text(addresses: dict[Task, str]) -> str:
    return "".join(
        f"{address}{' ps' * (task.role is Role.PARAMETERS)}\n"
        for task, address in addresses.items()
    )


def _relative(path: str | None) -> str | None:
    if path is None or path == LATEST or is_url(path) or not Path(path).is_relative_to(Path.cwd()):
        return path
    return os.path.join(os.curdir, os.path.relpath(path))
