"""`shardwalk launch`. Each subcommand imports its work late, so that --help is quick."""

import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from shardwalk.cli.flags import (
    PROCESSES,
    graph_counts,
    job_config,
    json_flag,
    print_result,
    role_counts,
)
from shardwalk.command import PATH, Flags, cluster_flags, config_flags, stacked
from shardwalk.units import parse_size

if TYPE_CHECKING:
    from shardwalk.launch.spec import LaunchSpec

_dry_run = click.option("--dry_run", is_flag=True, help="Print what would run, and start nothing.")
_python = click.option(
    "--python",
    default=sys.executable,
    metavar="PATH",
    help="The interpreter there. By default, this one's path.",
)
_workers = click.option("--workers", type=PROCESSES, help="By default, one for each `worker` line.")
_memory = click.option(
    "--memory",
    type=parse_size,
    default="16GiB",
    show_default=True,
    metavar="SIZE",
    help="The memory within which a worker plans its work. A small job asks for less.",
)
_command = click.option("--command", default="shardwalk infer")
_sized_job = stacked(config_flags(), role_counts(), graph_counts(), _dry_run)


def _infer_command(flags: Flags) -> str:
    """Leave the cluster out, because it has stopped by the time the user runs this."""
    return Flags(flags.conf, flags.overrides).command_line("shardwalk infer")


def _job_from(given: dict[str, Any], machines: int = 1) -> "LaunchSpec":
    from shardwalk.errors import UserError
    from shardwalk.launch.spec import LaunchSpec

    if given["param_servers"] == 0:
        raise UserError("--param_servers", "a launched job needs one at least", "Leave it out.")
    roles = (given[role] or machines for role in ("graph_servers", "param_servers", "workers"))
    flags = Flags(given["conf"], given["overrides"])
    job = LaunchSpec.of(job_config(flags), *roles)
    return replace(job, command=_infer_command(flags), edges=given["edges"], nodes=given["nodes"])


@click.group()
def launch() -> None:
    """Run a whole job on a cluster, from its servers to its embeddings."""


@launch.command()
@config_flags()
@cluster_flags()
@_workers
@_python
@click.option(
    "--ssh", "program", default="ssh", metavar="COMMAND", help="Such as 'ssh -p 2222 -l me'."
)
@click.option(
    "--remote_dir", default="~/shardwalk", show_default=True, help="The hosts' working folder."
)
@_dry_run
@json_flag
def ssh(
    workers: int | None,
    python: str,
    program: str,
    remote_dir: str,
    dry_run: bool,
    as_json: bool,
    **shared: Any,
) -> None:
    """On the hosts of an ip_list.txt, through the system's ssh and its config."""
    from shardwalk.cluster.ip_list import DEFAULT_LIST
    from shardwalk.launch.ssh import plan
    from shardwalk.pipeline import launched

    shared["ip_config"] = shared["ip_config"] or DEFAULT_LIST
    flags = Flags(**shared)
    planned = plan(flags, job_config(flags), workers, program, python, remote_dir)
    if dry_run:
        click.echo(planned)
    else:
        result = launched(planned.job.config, _infer_command(flags), planned.run)
        print_result(result, as_json, quiet=True)


@launch.command()
@_sized_job
@click.option("--address", help="Ray's. By default, a running cluster, or else a new local one.")
@json_flag
def ray(address: str | None, dry_run: bool, as_json: bool, **given: Any) -> None:
    """On Ray, in one placement group."""
    from shardwalk.launch import on_ray
    from shardwalk.pipeline import launched

    job = _job_from(given)
    if dry_run:
        click.echo(on_ray.describe(job))
    else:
        result = launched(job.config, job.command, partial(on_ray.run, job, address))
        print_result(result, as_json, quiet=True)


@launch.command()
@_sized_job
@click.option("--machines", type=PROCESSES, help="Slurm nodes. By default, one for each worker.")
@_memory
@_python
@click.argument("sbatch_options", nargs=-1, metavar="[-- SBATCH_OPTIONS]")
def slurm(
    machines: int | None,
    memory: int,
    python: str,
    sbatch_options: tuple[str, ...],
    dry_run: bool,
    **given: Any,
) -> None:
    """On Slurm. It submits a batch script and waits, or with --dry_run prints the script."""
    from shardwalk.launch.resources import requests_for
    from shardwalk.launch.slurm import SlurmScript
    from shardwalk.machine import allowed_cores

    machines = machines or given["workers"] or 1
    job = _job_from(given, machines)
    batch = SlurmScript(job, requests_for(job, allowed_cores(), memory), machines, python)
    if dry_run:
        click.echo(batch.script, nl=False)
    else:
        raise click.exceptions.Exit(batch.submit(sbatch_options))


@launch.command()
@_sized_job
@click.option(
    "--image", default="shardwalk", show_default=True, help="Built from deploy/Dockerfile."
)
@click.option(
    "--volume", default="shardwalk", show_default=True, help="A claim that all pods share."
)
@click.option("--namespace", help="By default, kubectl's.")
@click.option(
    "--secret",
    "secret_names",
    multiple=True,
    metavar="NAME",
    help="A Secret whose keys become variables in every pod, such as S3's credentials.",
)
@_memory
def k8s(
    image: str,
    volume: str,
    namespace: str | None,
    secret_names: tuple[str, ...],
    memory: int,
    dry_run: bool,
    **given: Any,
) -> None:
    """On Kubernetes. It applies manifests and waits, or with --dry_run prints them."""
    from shardwalk.launch.kubernetes import Kubectl, manifests_for, show

    manifests = manifests_for(_job_from(given), memory, image, volume, secret_names)
    if dry_run:
        click.echo(show(manifests))
    else:
        Kubectl(manifests, namespace).run()


@launch.command(hidden=True)
@config_flags()
@click.option("--ip_config", type=PATH, required=True)
@_workers
@_memory
@_command
def srun(workers: int | None, memory: int, command: str, **shared: Any) -> None:
    """Run the job inside a Slurm allocation. The batch script calls this."""
    from shardwalk.launch.slurm import plan_in_allocation
    from shardwalk.pipeline import launched

    flags = Flags(**shared)
    planned = plan_in_allocation(flags, job_config(flags), workers, memory)
    launched(planned.job.config, command, planned.run)


@launch.command(hidden=True)
@config_flags()
@cluster_flags()
@click.option("--run_id", required=True)
@_command
def finish(run_id: str, command: str, **shared: Any) -> None:
    """Wait for a run's workers, and publish their result. The infer pod calls this."""
    from shardwalk.launch.kubernetes import finish_after
    from shardwalk.pipeline import launched

    flags = Flags(**shared)
    config = job_config(flags)
    launched(config, command, partial(finish_after, run_id, flags.network(config)))
