"""A job with its servers on one host and its workers on another: codecs, and the aggregator."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from datasets import dataset
from hosts import HOSTS, running, two_hosts
from measure import (
    Timed,
    print_header,
    print_machine,
    print_row,
    shardwalk,
    timed,
    write_config,
)

from shardwalk.models.registry import MODELS

DATA_SET = "movietweetings"


def across(rate: str, workers: int, aggregates: bool = False, **settings: Any) -> Timed:
    with (
        tempfile.TemporaryDirectory() as name,
        two_hosts(None if rate == "none" else rate, pinned=False) as hosts,
        contextlib.ExitStack() as stack,
    ):
        folder, roles = Path(name), [(0, "graph_server", "8813"), (0, "param_server", "8900 ps")]
        roles += [(1, "param_server.aggregator", "8950 aggregator")] * aggregates
        (folder / "hosts.txt").write_text(
            "".join(f"{HOSTS[host]}:{line}\n" for host, _, line in roles)
        )
        flags = [
            "--conf",
            write_config(folder, **settings),
            "--ip_config",
            "hosts.txt",
            "--insecure",
        ]
        for host, module, _ in roles:
            stack.enter_context(
                running([*hosts[host], sys.executable, "-m", module, *flags], folder)
            )
        return timed([*hosts[1], *shardwalk("run", *flags, "--workers", workers, "--json")], folder)


def cells(run: Timed) -> list[str]:
    (rows,) = run.result["param_servers"]
    sizes = (run.result["wire_bytes"], rows["received_bytes"], rows["sent_bytes"])
    return [
        f"{run.seconds:.1f}",
        *(f"{size / 1e6:,.0f}" for size in sizes),
        f"{run.result['eval']['recall']:.4f}",
    ]


COLUMNS = ("Seconds", "MB in all", "MB to the rows", "MB from them", "Recall@20")
data_folder = click.argument("data", type=click.Path(exists=True, path_type=Path))


@click.group(help=__doc__)
def main() -> None:
    print_machine()


@main.command()
@data_folder
@click.option("--model", "models", multiple=True, default=["lightgcn", "metapath2vec", "graphsage"])
@click.option("--rate", default="100mbit", help="Or none.")
def codecs(data: Path, models: tuple[str, ...], rate: str) -> None:
    print_header("Model", "Compression", *COLUMNS)
    for model in models:
        # A lone worker of the other models moves hardly any rows.
        has_gradients = MODELS[model].pushes_gradients
        workers, epochs = (1, 2) if has_gradients else (2, None)
        for codec in ("none", "bf16", "int8", *["powersgd"] * has_gradients):
            keys = dataset(data, DATA_SET) | {"model": model, "epochs": epochs}
            print_row(model, codec, *cells(across(rate, workers, **keys, compression=codec)))


@main.command()
@data_folder
@click.option("--rate", default="100mbit", help="Or none.")
def aggregator(data: Path, rate: str) -> None:
    keys = dataset(data, DATA_SET) | {"model": "graphsage", "epochs": 1, "compression": "int8"}
    print_header("Four workers", *COLUMNS)
    for name, aggregates in (("direct", False), ("behind an aggregator", True)):
        print_row(name, *cells(across(rate, 4, aggregates, **keys)))


if __name__ == "__main__":
    main()
