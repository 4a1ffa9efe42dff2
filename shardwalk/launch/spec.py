"""Describes a job's processes. Every launcher starts from this description."""

import json
import os
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from shardwalk.cluster.ip_list import Cluster, Role
from shardwalk.command import OVERRIDES_VARIABLE
from shardwalk.config.loading import config_text
from shardwalk.config.settings import LATEST, Config, with_paths
from shardwalk.graph.admission import second_worker
from shardwalk.paths import is_url
from shardwalk.redaction import without_secrets


@dataclass(frozen=True)
class Task:
    """One process of a job."""

    role: Role
    number: int

    @property
    def log_name(self) -> str:
        return f"{self.role.process}-{self.number}"

    def __str__(self) -> str:
        return f"{self.role.value} {self.number}"


@dataclass(frozen=True)
class LaunchSpec:
    """A config, and how many processes of each role are to run it."""

    config: Config
    counts: dict[Role, int]
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    command: str = "shardwalk infer"
    """The command that publishes this job's result, which the gate's message names."""
    edges: int | None = None
    nodes: int | None = None
    """The graph's size as the user states it, for edge files that this machine cannot see."""

    @staticmethod
    def of(config: Config, graph_servers: int, param_servers: int, workers: int) -> "LaunchSpec":
        if workers > 1 and not param_servers:
            raise second_worker("--param_servers 0", f"--workers is {workers}")
        counts = {Role.GRAPH: graph_servers, Role.PARAMETERS: param_servers, Role.WORKER: workers}
        return LaunchSpec(config, counts)

    @staticmethod
    def of_list(config: Config, cluster: Cluster, workers: int) -> "LaunchSpec":
        if workers > 1 and not cluster.of(Role.PARAMETERS):
            raise second_worker(cluster.path or "the cluster", f"{workers} are asked for")
        counts = {role: len(cluster.of(role)) for role in Role}
        return LaunchSpec(config, counts | {Role.WORKER: workers})

    @property
    def servers(self) -> list[Task]:
        return [task for task in self.tasks if task.role is not Role.WORKER]

    @property
    def tasks(self) -> list[Task]:
        return [
            Task(role, number) for role, count in self.counts.items() for number in range(count)
        ]

    def argv(self, role: Role, number: object) -> list[str]:
        """Return what follows the interpreter in a task's command, except its config and list."""
        # With -P, no file in the user's working folder can stand in for a module of ours.
        module = ["-Pm", "shardwalk.launch", role.module]
        if role is not Role.WORKER:
            return [*module, "--server_id", str(number)]
        shared = ["--workers", str(self.counts[role]), "--run_id", self.run_id]
        return [*module, "--worker_id", str(number), *shared]

    def remote_config(self, moved: Sequence[str] = ()) -> tuple[str, dict[str, str]]:
        """Return the config's text for other machines, and the environment that completes it.

        The text has no secrets: a URL with a password or a signature travels in the environment.
        Paths stay as they are here, except that those under the `moved` keys become relative.
        """
        document = yaml.safe_load(config_text(with_paths(self.config, moved, _relative)))
        overrides = []
        for key, value in document.items():
            if (redacted := _redacted(value)) != value:
                document[key] = redacted
                overrides.append(f"{key}={json.dumps(value, ensure_ascii=False)}")
        text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)
        return text, {OVERRIDES_VARIABLE: shlex.join(overrides)} if overrides else {}


def list_text(addresses: dict[Task, str]) -> str:
    return "".join(
        f"{address}{' ps' * (task.role is Role.PARAMETERS)}\n"
        for task, address in addresses.items()
    )


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return without_secrets(value) if isinstance(value, str) else value


def _relative(path: str) -> str:
    if path == LATEST or is_url(path) or not Path(path).is_relative_to(Path.cwd()):
        return path
    return os.path.join(os.curdir, os.path.relpath(path))
