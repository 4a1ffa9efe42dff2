"""How fast the same edges load from each kind of file, as a ratio to clean TSV."""

import gzip
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from measure import print_header, print_machine, print_row, spread

from shardwalk.config.loading import make_config
from shardwalk.graph.loader import ShardLoader


def ids_by_kind(nodes: int) -> dict[str, pa.Array]:
    scattered = np.random.default_rng(0).integers(0, 1 << 63, nodes)
    return {
        "Counted from 0": pa.array(np.arange(nodes)),
        "64-bit": pa.array(scattered),
        "Text": pa.array([f"n{number:016x}" for number in scattered]),
    }


def write_files(folder: Path, ids: pa.Array, edges: int) -> dict[str, Path]:
    rng = np.random.default_rng(0)
    users, items = (ids.take(rng.integers(0, len(ids), edges)) for _ in range(2))
    table = pa.table({"user": users, "item": items})
    names = ("edges.tsv", "edges.parquet", "edges.tsv.gz", "quoted.csv")
    tsv, parquet, packed, quoted = (folder / name for name in names)
    plain = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(table, tsv, plain)
    pyarrow.parquet.write_table(table, parquet)
    packed.write_bytes(gzip.compress(tsv.read_bytes(), 1))
    pyarrow.csv.write_csv(table, quoted, pyarrow.csv.WriteOptions(quoting_style="all_valid"))
    return {"TSV": tsv, "Parquet": parquet, "TSV, gzip": packed, "CSV, all quoted": quoted}


def loading_seconds(files: dict[str, Path], repeats: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in files}
    fingerprints = set()
    for _ in range(repeats):
        for name, path in files.items():
            settings = {"model": "deepwalk", "etype2files": {"user2item": str(path)}}
            started = time.perf_counter()
            fingerprints.add(ShardLoader(make_config(settings, Path(), str)).load().fingerprint)
            seconds[name].append(time.perf_counter() - started)
    assert len(fingerprints) == 1, "the files gave different graphs"
    return seconds


@click.command(help=__doc__)
@click.option("--edges", default=10_000_000)
@click.option("--repeats", default=3)
def main(edges: int, repeats: int) -> None:
    print_machine()
    print_header("Ids", "File", "Seconds to load", "Time against TSV")
    for kind, ids in ids_by_kind(edges // 50).items():
        with tempfile.TemporaryDirectory() as folder:
            seconds = loading_seconds(write_files(Path(folder), ids, edges), repeats)
        for name, times in seconds.items():
            ratio = statistics.median(times) / statistics.median(seconds["TSV"])
            print_row(kind, name, spread(times, 2), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
