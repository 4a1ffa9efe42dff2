"""Gowalla with the servers on one host and the workers on another: codecs, and the aggregator."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
from datasets import dataset
from generator import Shop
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
                rate,
                1,
                **dataset(data, "gowalla"),
                model=model,
                epochs=epochs,
                compression=codec,
                # Only the sampled path moves rows for each batch.
                propagation="sampled" if model == "lightgcn" else None,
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
            propagation="sampled",
            epochs=epochs,
            compression="bf16",
        )
        print_row(name, *cells(run))


@main.command()
def split() -> None:
    """The leader's peak memory, and how much of it a job of 4 columns does not have."""
    print_header("Workers", "Peak MiB of one", "MiB for the columns", "Loss")
    with tempfile.TemporaryDirectory() as name:
        edges = Shop.of(1_000_000, 600_000).write(Path(name, "edges.tsv"))
        settings = {"model": "lightgcn", "propagation": "full", "epochs": 1, "output_format": "npy"}

        def leader(workers: int, columns: int) -> dict[str, Any]:
            own = {"etype2files": {"user2item": str(edges)}, "task_name": f"job{workers}-{columns}"}
            run = run_job(Path(name), "--workers", workers, **settings, **own, embed_size=columns)
            return run.result["workers"][0]["tally"]

        base = leader(1, 4)["usage"]["peak_bytes"]
        for workers in (1, 2, 3, 4):
            tally = leader(workers, 130)
            peak, loss = tally["usage"]["peak_bytes"], tally["loss_sum"] / tally["loss_count"]
            print_row(workers, peak >> 20, (peak - base) >> 20, f"{loss:.5f}")


if __name__ == "__main__":
    main()
