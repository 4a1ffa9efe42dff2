"""What the commands share: flags, logs, signals and exit codes.

Heavy modules are imported inside the functions that need them, so that --help is quick.
"""

import gc
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from shardwalk.redaction import without_secrets
from shardwalk.signals import Terminated, raise_on_sigterm

if TYPE_CHECKING:
    from shardwalk.cluster.ip_list import Cluster
    from shardwalk.config.loading import Check
    from shardwalk.config.settings import Config
    from shardwalk.rpc.client import ClusterConnector

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]

# A supervisor sets this for its children, and holds their standard input open.
LIFELINE_VARIABLE = "SHARDWALK_LIFELINE"
_SUPERVISED = bool(os.environ.pop(LIFELINE_VARIABLE, None))
# This variable holds --set values, quoted as for a shell. It keeps secrets out of files and argv.
OVERRIDES_VARIABLE = "SHARDWALK_SET"
CONTEXT = {
    "token_normalize_func": lambda name: name.replace("-", "_"),
    "help_option_names": ["-h", "--help"],
    "max_content_width": 100,
}
PATH = click.Path(path_type=Path)


def stacked(*options: Decorator) -> Decorator:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _log_as_json(_: object, __: object, wanted: bool) -> None:
    from shardwalk import events

    if wanted:
        os.environ[events.JSON_VARIABLE] = "1"
        events.show_on_console(_SUPERVISED)


def config_flags(default: str | None = None, required: bool = True) -> Decorator:
    choice: dict[str, Any] = {"default": default} if default else {"required": required}
    return stacked(
        click.option("--conf", "--config", "conf", metavar="FILE", help="The config.", **choice),
        click.option(
            "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config key."
        ),
        click.option(
            "--json_logs",
            is_flag=True,
            expose_value=False,
            is_eager=True,
            callback=_log_as_json,
            help="Log lines of JSON.",
        ),
    )


def cluster_flags() -> Decorator:
    return stacked(
        click.option("--ip_config", "--ip", "ip_config", type=PATH, help="The cluster's list."),
        click.option("--token_file", type=PATH, help="Holds the token. Or set SHARDWALK_TOKEN."),
        click.option("--tls_dir", type=PATH, help="Holds ca.pem, cert.pem and key.pem, for TLS."),
        click.option("--insecure", is_flag=True, help="Serve other machines with no token."),
    )


def mode_flag() -> Decorator:
    return click.option(
        "--mode", type=click.Choice(["mpi"]), help="Insist on a rank from mpirun, as in Graph4Rec."
    )


def server_flags() -> Decorator:
    return stacked(
        click.option(
            "--server_id",
            type=click.IntRange(0),
            help="Which of this role's lines in the list to serve. By default, its rank, or 0.",
        ),
        mode_flag(),
        click.option("--bind", metavar="HOST:PORT", help="Listen here, behind a port mapping."),
    )


@dataclass(frozen=True)
class Flags:
    """The values of config_flags() and cluster_flags()."""

    conf: str | None = None
    overrides: tuple[str, ...] = ()
    ip_config: Path | None = None
    token_file: Path | None = None
    tls_dir: Path | None = None
    insecure: bool = False

    def config(self, *overrides: str, check: "Check | None" = None) -> "Config":
        from msgspec.structs import replace

        from shardwalk.cluster.ranks import share_of_cores
        from shardwalk.config.loading import find_config, load_config

        assert self.conf is not None
        every = [*overrides_from_environment(), *self.overrides, *overrides]
        config = load_config(find_config(self.conf), every, check)
        return replace(config, threads=config.threads or share_of_cores())

    def resolve_cluster(
        self, config: "Config | None", search_folder: bool = False
    ) -> "ClusterConnector | None":
        """Return the cluster that the flags or the environment name, or None for one process."""
        from shardwalk.cluster.ip_list import resolve_cluster

        cluster = resolve_cluster(self.ip_config, search_folder)
        return self._connector(config, cluster) if cluster else None

    def network(self, config: "Config | None") -> "ClusterConnector":
        """Return a cluster for a command that always needs one. The bundled list is the default."""
        from shardwalk.cluster.ip_list import Cluster

        found = self.resolve_cluster(config, search_folder=True)
        return found or self._connector(config, Cluster.bundled())

    def _connector(self, config: "Config | None", cluster: "Cluster") -> "ClusterConnector":
        """Without a config, calls are tried once."""
        from shardwalk.errors import UserError
        from shardwalk.rpc.client import ClusterConnector
        from shardwalk.rpc.security import Security

        remote = [member for member in cluster.members if not member.address.is_loopback]
        if config and remote and self._is_bundled(config):
            raise UserError(
                remote[0].place,
                f"{remote[0].address} is not on loopback, but {self.conf} uses the toy data",
                "Pass --conf with a config that names your own edge files.",
            )
        security = Security.load(self.token_file, self.insecure, self.tls_dir)
        return ClusterConnector(cluster, security, config.wait_seconds if config else 0)

    def _is_bundled(self, config: "Config") -> bool:
        from shardwalk.config.loading import BUNDLED, find_config, uses_toy_data

        folder = find_config(self.conf or "").resolve().parent
        return folder == BUNDLED / "user_configs" and uses_toy_data(config)

    def config_argv(self) -> list[str]:
        assert self.conf is not None
        return ["--conf", self.conf, *(word for one in self.overrides for word in ("--set", one))]

    def cluster_argv(self) -> list[str]:
        paths = {
            "ip_config": self.ip_config,
            "token_file": self.token_file,
            "tls_dir": self.tls_dir,
        }
        argv = [word for name, path in paths.items() if path for word in (f"--{name}", str(path))]
        return argv + ["--insecure"] * self.insecure

    def command_line(self, program: str) -> str:
        """Write another command with the same config and cluster, to paste into a shell."""
        argv = map(without_secrets, self.config_argv() + self.cluster_argv())
        return f"{program} {shlex.join(argv)}"


def overrides_from_environment() -> list[str]:
    from shardwalk.errors import UserError

    try:
        return shlex.split(os.environ.get(OVERRIDES_VARIABLE, ""))
    except ValueError as error:
        remedy = "Write KEY=VALUE pairs, quoted as for a shell."
        raise UserError(OVERRIDES_VARIABLE, str(error).lower(), remedy) from None


def start_log(config: "Config", process: str) -> None:
    from shardwalk.events import keep_in_file

    keep_in_file(log_path(config, process))
    # A supervisor receives its children's metrics, and writes them itself.
    if config.tensorboard and not _SUPERVISED and process.startswith(("run", "worker")):
        from shardwalk.monitoring import chart_in_tensorboard

        chart_in_tensorboard(log_path(config, process).with_name("tensorboard"))


def log_path(config: "Config", process: str) -> Path:
    return Path(config.log_dir, config.task_name, f"{process}.log")


def note_toy_data(config: "Config") -> None:
    from shardwalk.config.loading import uses_toy_data
    from shardwalk.events import log

    if uses_toy_data(config):
        log.info("This config uses the bundled toy data. Set etype2files to train on your own.")


def run_command(command: click.Command, name: str) -> NoReturn:
    """Run a command as the whole process, and exit with its code."""
    # Nothing here uses numpy's threaded BLAS, whose idle threads spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # torch's idle threads would otherwise spin on the cores that the native kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # gRPC's default resolver ignores NSS, and so may not find a name that the system does.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    # At its default, the collector takes a sixth of the time that imports do.
    gc.set_threshold(50_000)
    from shardwalk.machine import share_one_heap

    share_one_heap()
    raise_on_sigterm()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if _SUPERVISED:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    code = _exit_code(command, name)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            code = code or 1
    # Every file is closed by now. Threads that still wait on a lost server must not hold us up.
    os._exit(code)


def _exit_code(command: click.Command, name: str) -> int:
    from shardwalk import events
    from shardwalk.errors import ShardwalkError, StaleError

    events.show_on_console(_SUPERVISED)
    try:
        with command.make_context(name, sys.argv[1:]) as context:
            command.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except ShardwalkError as error:
        events.log.error("%s", error)
        return error.exit_code
    except StaleError as error:
        events.log.error("%s. Run the command again.", error)
        return 1
    except MemoryError:
        events.log.error("out of memory. Run `shardwalk estimate` to size the job.")
        return 1
    except BrokenPipeError:
        # The reader of our output, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = error.filename or "reading or writing"
        events.log.error(
            "%s: %s. Check the disk and its permissions.", place, error.strerror or error
        )
        return 1
    except (KeyboardInterrupt, Terminated) as stop:
        events.log.info("Stopped by %s.", "SIGTERM" if isinstance(stop, Terminated) else "Ctrl-C")
        return 1
    except Exception:
        events.log.exception("this is a fault in Shardwalk. Please report it.")
        return 1
    return 0


def _exit_with_supervisor() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)
