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

from graph_server.holder import load_store
from shardwalk_core.config import make_config


def write_files(folder: Path, edges: int) -> dict[str, Path]:
    chance = np.random.default_rng(0)
    table = pa.table({name: chance.integers(0, edges // 50, edges) for name in ("user", "item")})
    names = ("edges.tsv", "edges.parquet", "edges.tsv.gz", "quoted.csv")
    tsv, parquet, packed, quoted = (folder / name for name in names)
    pyarrow.csv.write_csv(
        table, tsv, pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    )
    pyarrow.parquet.write_table(table, parquet)
    packed.write_bytes(gzip.compress(tsv.read_bytes(), 1))
    pyarrow.csv.write_csv(table, quoted, pyarrow.csv.WriteOptions(quoting_style="all_valid"))
    return {"TSV": tsv, "Parquet": parquet, "TSV, gzip": packed, "CSV, all quoted": quoted}


@click.command(help=__doc__)
@click.option("--edges", default=10_000_000)
@click.option("--repeats", default=3)
def main(edges: int, repeats: int) -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(Path(folder), edges)
        seconds: dict[str, list[float]] = {name: [] for name in files}
        fingerprints = set()
        for _ in range(repeats):
            for name, path in files.items():
                settings = {"model": "deepwalk", "etype2files": {"user2item": str(path)}}
                started = time.perf_counter()
                fingerprints.add(load_store(make_config(settings, Path(), str)).fingerprint)
                seconds[name].append(time.perf_counter() - started)
    assert len(fingerprints) == 1, "the files gave different graphs"
    print_header("File", "Seconds to load", "Time against TSV")
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["TSV"])
        print_row(name, spread(times, 2), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
