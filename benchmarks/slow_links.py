"""Gowalla with the servers on one host and the workers on another: codecs, and the aggregator."""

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
    run_job,
    shardwalk,
    timed,
    write_config,
)

CODECS = ("none", "bf16", "int8", "auto")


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
        f"{run.seconds:.0f}",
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
@click.option("--model", default="lightgcn")
@click.option("--epochs", type=int, help="By default, the model's own length.")
@click.option("--rate", "rates", multiple=True, default=["100mbit", "1gbit", "none"])
@click.option("--codec", "codecs", multiple=True, default=CODECS)
def codecs(
    data: Path, model: str, epochs: int | None, rates: tuple[str, ...], codecs: tuple[str, ...]
) -> None:
    print_header("Link", "Compression", *COLUMNS)
    for rate in rates:
        for codec in codecs:
            run = across(
                rate, 1, **dataset(data, "gowalla"), model=model, epochs=epochs, compression=codec
            )
            print_row(rate, codec, *cells(run))


@main.command()
@data_folder
@click.option("--epochs", type=int)
def aggregator(data: Path, epochs: int | None) -> None:
    print_header("Four workers", *COLUMNS)
    for name, aggregates in (("direct", False), ("behind an aggregator", True)):
        run = across(
            "none",
            4,
            aggregates,
            **dataset(data, "gowalla"),
            model="lightgcn",
            epochs=epochs,
            compression="bf16",
        )
        print_row(name, *cells(run))


@main.command()
@data_folder
def split(data: Path) -> None:
    """The leader's peak memory, with vectors wide enough for the tables to be most of it."""
    print_header("Workers", "Peak MiB of one", "Recall@20")
    for workers in (1, 2, 3, 4):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"model": "lightgcn", "propagation": "full", "embed_size": 250, "epochs": 1}
            result = run_job(
                Path(folder), "--workers", workers, **dataset(data, "gowalla"), **settings
            ).result
            print_row(
                workers,
                result["workers"][0]["tally"]["usage"]["peak_bytes"] >> 20,
                f"{result['eval']['recall']:.5f}",
            )


if __name__ == "__main__":
    main()
