"""The `shardwalk` command. Each subcommand imports its work late, so that --help is quick."""

import json
from pathlib import Path
from typing import Any, NoReturn

import click

from shardwalk_core.command import CONTEXT, PATH, Flags, cluster_flags, config_flags, run_command
from shardwalk_core.units import parse_count, parse_size

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_PROCESSES = click.IntRange(1, 4096)


def _role_counts(command: Any) -> Any:
    command = click.option("--workers", type=_PROCESSES, help="Worker processes.")(command)
    command = click.option(
        "--param_servers", type=click.IntRange(0, 4096), help="Parameter servers."
    )(command)
    return click.option("--graph_servers", type=_PROCESSES, help="Graph servers.")(command)


def _print_json(result: object) -> None:
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(result)))


@click.group(context_settings=CONTEXT)
@click.version_option(package_name="shardwalk")
def shardwalk() -> None:
    """Turn edge files into node embeddings, in one process or on a cluster."""


@shardwalk.command()
@config_flags()
@_role_counts
@cluster_flags()
@_json_flag
def run(
    graph_servers: int | None,
    param_servers: int | None,
    workers: int | None,
    as_json: bool,
    **shared: Any,
) -> None:
    """Train, write embeddings, and score them if the config names held-out data.

    By default this is one process. With counts of roles it starts that cluster on this machine.
    With --ip_config it uses servers that are running already.
    """
    from shardwalk.job import Shape, run_job

    result = run_job(Flags(**shared), Shape(graph_servers, param_servers, workers))
    if as_json:
        _print_json(result)


@shardwalk.command()
@config_flags()
@click.option("--infer_from", type=PATH, help="A checkpoint. By default, the task's newest.")
@click.option("--output_dir", help="Override the config's output_dir.")
@click.option("--save_dir", "folder", type=PATH, help="The output folder itself, as in Graph4Rec.")
@click.option("--format", "output_format", help="Override the config's output_format.")
@cluster_flags()
def infer(
    infer_from: Path | None,
    output_dir: str | None,
    folder: Path | None,
    output_format: str | None,
    **shared: Any,
) -> None:
    """Turn a checkpoint's part files into embeddings."""
    from shardwalk.job import infer_job

    flags = Flags(**shared)
    chosen = {"output_dir": output_dir, "output_format": output_format}
    config = flags.config(*(f"{key}={json.dumps(value)}" for key, value in chosen.items() if value))
    infer_job(flags, config, infer_from, folder)


@shardwalk.command("eval")
@config_flags()
@_json_flag
def evaluate(as_json: bool, **shared: Any) -> None:
    """Score the embeddings on the config's held-out edges."""
    from shardwalk.evaluate import evaluate

    scores = evaluate(Flags(**shared).config())
    _print_json(scores) if as_json else click.echo(scores)


@shardwalk.command()
@config_flags()
@cluster_flags()
@_json_flag
def check(as_json: bool, **shared: Any) -> None:
    """Check the config and its data, or with a list the servers, without training."""
    from shardwalk.check import check
    from shardwalk_core.events import log

    found, problems = check(Flags(**shared))
    _print_json(found) if as_json else click.echo(found)
    for problem in problems[:-1]:
        log.error("%s", problem)
    if problems:
        raise problems[-1]


@shardwalk.command()
@config_flags()
@cluster_flags()
def walk(**shared: Any) -> None:
    """Print one epoch's walks, one a line, as type:id."""
    from shardwalk.walk import print_walks

    print_walks(Flags(**shared))


@shardwalk.command()
@config_flags(required=False)
@click.option("--edges", type=parse_count, metavar="N", help="Input lines, such as 10B or 1e10.")
@click.option("--nodes", type=parse_count, metavar="N", help="Nodes of all types, such as 20M.")
@click.option("--dim", type=click.IntRange(1, 4096), help="Values in a vector.")
@click.option("--model", help="By default, metapath2vec.")
@click.option("--weighted", is_flag=True, help="The edges have weights.")
@_role_counts
@click.option("--ip_config", "--ip", "ip_config", type=PATH, help="The cluster to size.")
@click.option("--memory", type=parse_size, metavar="SIZE", help="One machine's, such as 64GiB.")
@_json_flag
def estimate(as_json: bool, **given: Any) -> None:
    """Say how much memory each process of a job needs, from a config or from counts."""
    from shardwalk.estimate import estimate

    result = estimate(**given)
    _print_json(result) if as_json else click.echo(result)


@shardwalk.command()
@cluster_flags()
@_json_flag
def status(as_json: bool, **shared: Any) -> None:
    """Show each server of a cluster, and its job. Exits 1 if any does not answer."""
    from shardwalk.control import survey

    found = survey(Flags(**shared).network(None))
    _print_json(found) if as_json else click.echo(found)
    found.require_all()


@shardwalk.command()
@cluster_flags()
def stop(**shared: Any) -> None:
    """End a cluster's servers."""
    from shardwalk.control import stop_servers

    stop_servers(Flags(**shared).network(None))


def main() -> NoReturn:
    run_command(shardwalk, "shardwalk")
