"""The `shardwalk` command. Each subcommand imports its work late, so that --help is quick."""

import json
from pathlib import Path
from typing import Any, NoReturn

import click

from shardwalk.cli.flags import graph_counts, job_config, json_flag, print_result, role_counts
from shardwalk.cli.launch import launch
from shardwalk.command import CONTEXT, PATH, Flags, cluster_flags, config_flags, run_command
from shardwalk.units import parse_size

_LIST_LENGTH = click.IntRange(1, 10_000)


@click.group(context_settings=CONTEXT)
@click.version_option(package_name="shardwalk")
def shardwalk() -> None:
    """Turn edge files into node embeddings, in one process or on a cluster."""


@shardwalk.command("run")
@config_flags()
@role_counts()
@cluster_flags()
@json_flag
def run_job(as_json: bool, **given: Any) -> None:
    """Train, write embeddings, and score them if the config names held-out data.

    By default this is one process. With counts of roles it starts that cluster on this machine.
    With --ip_config it uses servers that are running already.
    """
    from shardwalk.cli.run import run

    counts = [given.pop(role) for role in ("graph_servers", "param_servers", "workers")]
    print_result(run(Flags(**given), *counts), as_json, quiet=True)


@shardwalk.command()
@config_flags()
@click.option(
    "--infer_from",
    type=PATH,
    help="A checkpoint. By default, the task's newest that was not rejected.",
)
@click.option("--output_dir", help="Override the config's output_dir.")
@click.option("--save_dir", "folder", help="The output folder itself, as in Graph4Rec.")
@click.option("--format", "output_format", help="Override the config's output_format.")
@click.option(
    "--new_edges", multiple=True, metavar="RELATION=PATH", help="Edges that came after training."
)
@click.option(
    "--new_nodes",
    multiple=True,
    metavar="TYPE=PATH",
    help="New rows of a feature table or node file.",
)
@click.option(
    "--drop_new", is_flag=True, help="Drop the edges and nodes that earlier infers added."
)
@cluster_flags()
def infer(
    infer_from: Path | None,
    output_dir: str | None,
    folder: str | None,
    output_format: str | None,
    new_edges: tuple[str, ...],
    new_nodes: tuple[str, ...],
    drop_new: bool,
    **shared: Any,
) -> None:
    """Turn a checkpoint's part files into embeddings, also for nodes that are new since."""
    from shardwalk.cli.infer import InferRunner, infer
    from shardwalk.formats.folders import named_folder

    task = job_config(Flags(**shared)) if output_dir else None
    chosen = {"output_dir": output_dir, "output_format": output_format}
    shared["overrides"] += tuple(
        f"{key}={json.dumps(value)}" for key, value in chosen.items() if value
    )
    flags = Flags(**shared)
    config = job_config(flags)
    runner = InferRunner(
        config,
        flags.command_line("shardwalk infer"),
        flags.resolve_cluster(config),
        named_folder(folder) if folder else None,
        source=infer_from,
        new_edges=new_edges,
        new_nodes=new_nodes,
        drops_new=drop_new,
        task=task,
    )
    infer(runner)


@shardwalk.command("eval")
@config_flags()
@cluster_flags()
@json_flag
def evaluate(as_json: bool, **shared: Any) -> None:
    """Score the embeddings on the config's held-out data, beside baselines."""
    from shardwalk.pipeline import score_output

    flags = Flags(**shared)
    config = job_config(flags)
    scores = score_output(config, flags.resolve_cluster(config))
    print_result(scores.as_json() if as_json else scores, as_json)


@shardwalk.command()
@click.argument("folder", metavar="DIR")
@click.argument("node", metavar="TYPE:ID")
@click.option("--type", "among", help="The neighbours' type. By default, the node's own.")
@click.option("-k", default=10, type=_LIST_LENGTH, show_default=True, help="Neighbours to show.")
@click.option("--names", metavar="FILE", help="Lines of `id<TAB>name`, to show beside them.")
@json_flag
def similar(
    folder: str, node: str, among: str | None, k: int, names: str | None, as_json: bool
) -> None:
    """Show a node's nearest neighbours in an embeddings folder."""
    from shardwalk.cli.similar import similar
    from shardwalk.formats.folders import named_folder

    print_result(similar(named_folder(folder), node, among, k, names), as_json)


@shardwalk.command()
@config_flags()
@click.option(
    "--output",
    type=PATH,
    required=True,
    help="Gets lines of source, item, rank and score. A .csv file is written for spreadsheets.",
)
@click.option("-k", default=20, type=_LIST_LENGTH, show_default=True, help="Items for each source.")
@click.option("--etype", help="A relation from the sources' type to the items'.")
@click.option(
    "--seen",
    multiple=True,
    metavar="RELATION",
    help="Leave out only this one's edges. By default, all.",
)
@click.option("--keep_seen", is_flag=True, help="Also list what a source has an edge to.")
@click.option("--only", metavar="FILE", help="List only the items in this file or table.")
@click.option("--without", metavar="FILE", help="Never list the items in this one.")
@click.option(
    "--approximate/--exact", default=None, help="Through FAISS or not. By default, by the size."
)
@json_flag
def recommend(conf: str, overrides: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write each source's best items, without those that it has an edge to."""
    from shardwalk.cli.recommend import recommend

    print_result(recommend(job_config(Flags(conf, overrides)), **options), as_json, quiet=True)


@shardwalk.command()
@config_flags()
@cluster_flags()
def rollback(**shared: Any) -> None:
    """Bring back the embeddings that were published before the present ones."""
    from shardwalk.cli.infer import roll_back

    flags = Flags(**shared)
    roll_back(flags, job_config(flags))


@shardwalk.command()
@click.argument("paths", nargs=-1, required=True, metavar="DATA...")
@click.option(
    "--output", type=PATH, default="job.yaml", show_default=True, help="The config to write."
)
@click.option("--encoding", default="utf-8", show_default=True, help="Of the data files.")
@click.option("--columns", help="The source, the destination and perhaps a weight: user,item.")
@click.option("--format", "file_format", help="The files' format, such as adjacency.")
def init(**options: Any) -> None:
    """Look at data files, or a folder of them, and write a commented config."""
    from shardwalk.cli.init import init

    init(**options)


@shardwalk.command()
@config_flags()
@cluster_flags()
@json_flag
def check(as_json: bool, **shared: Any) -> None:
    """Check the config and its data, or with a list the servers, without training."""
    from shardwalk.diagnostics.check import check
    from shardwalk.events import log

    found, problems = check(Flags(**shared))
    print_result(found, as_json)
    for problem in problems[:-1]:
        log.error("%s", problem)
    if problems:
        raise problems[-1]


@shardwalk.command()
@config_flags()
@cluster_flags()
def walk(**shared: Any) -> None:
    """Print one epoch's walks, one a line, as type:id."""
    from shardwalk.cli.walk import print_walks

    print_walks(Flags(**shared))


@shardwalk.command()
@config_flags(required=False)
@graph_counts()
@click.option("--dim", type=click.IntRange(1, 4096), help="Values in a vector.")
@click.option("--model", help="By default, metapath2vec.")
@click.option("--weighted", is_flag=True, help="The edges have weights.")
@role_counts()
@click.option("--ip_config", "--ip", "ip_config", type=PATH, help="The cluster to size.")
@click.option("--memory", type=parse_size, metavar="SIZE", help="One machine's, such as 64GiB.")
@click.option("--cores", type=click.IntRange(1, 4096), help="One machine's.")
@click.option(
    "--gbit", type=click.FloatRange(0.001, 10_000), default=10, help="Its link, a second."
)
@json_flag
def estimate(as_json: bool, **given: Any) -> None:
    """Say how much memory each process of a job needs, from a config or from counts."""
    from shardwalk.estimate.calculator import estimate

    print_result(estimate(**given), as_json)


@shardwalk.command()
@cluster_flags()
@json_flag
def status(as_json: bool, **shared: Any) -> None:
    """Show each server of a cluster, and its job. Exits 1 if any does not answer."""
    from shardwalk.control import survey

    found = survey(Flags(**shared).network(None))
    print_result(found, as_json)
    found.require_all()


@shardwalk.command()
@cluster_flags()
def stop(**shared: Any) -> None:
    """End a cluster's servers."""
    from shardwalk.control import stop_servers

    stop_servers(Flags(**shared).network(None))


shardwalk.add_command(launch)


def main() -> NoReturn:
    run_command(shardwalk, "shardwalk")
