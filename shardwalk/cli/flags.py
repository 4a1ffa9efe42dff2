"""Flags that several of the `shardwalk` commands take."""

import json
from typing import TYPE_CHECKING

import click

from shardwalk.command import Decorator, Flags, stacked
from shardwalk.units import parse_count

if TYPE_CHECKING:
    from shardwalk.config.settings import Config

PROCESSES = click.IntRange(1, 4096)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def role_counts() -> Decorator:
    return stacked(
        click.option("--graph_servers", type=PROCESSES, help="Graph servers."),
        click.option("--param_servers", type=click.IntRange(0, 4096), help="Parameter servers."),
        click.option("--workers", type=PROCESSES, help="Worker processes."),
    )


def graph_counts() -> Decorator:
    return stacked(
        click.option(
            "--edges", type=parse_count, metavar="N", help="Input lines, such as 10B or 1e10."
        ),
        click.option(
            "--nodes", type=parse_count, metavar="N", help="Nodes of all types, such as 20M."
        ),
    )


def job_config(flags: Flags) -> "Config":
    """Loads the config, and checks it against its model."""
    from shardwalk.models.registry import validate

    return flags.config(check=validate)


def print_result(result: object, as_json: bool, quiet: bool = False) -> None:
    """Prints a result. With `quiet` only JSON is printed, as the log has said the rest."""
    import msgspec

    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(result)))
    elif not quiet:
        click.echo(result)
