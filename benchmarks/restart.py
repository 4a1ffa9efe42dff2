"""A graph server's time to be ready: from the files, and then from its cache."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from generator import Shop
from measure import print_header, print_machine, print_row, write_config

from shardwalk.launch.local import free_ports
from shardwalk.units import parse_count, size_text


@click.command(help=__doc__)
@click.option("--edges", type=parse_count, default="100M")
@click.option("--file", type=Path, help="Keep the edges here, and use them if they are there.")
@click.option("--limit", default=280, help="MiB of the server's own memory, as `ulimit -d` sets.")
def main(edges: int, file: Path | None, limit: int) -> None:
    def limited() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (limit << 20, limit << 20))

    print_machine()
    print_header("Start", "Seconds")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file = (file or folder / "edges.tsv").absolute()
        if not file.exists():
            Shop.of(edges, edges // 100).write(file)
        files = {"user2item": str(file)}
        conf = write_config(folder, model="metapath2vec", etype2files=files, cache_dir="cache")
        (folder / "ip_list.txt").write_text(f"127.0.0.1:{free_ports(1)[0]}\n")
        argv = [sys.executable, "-m", "graph_server", "--conf", conf]
        for start in ("First", "Second"):
            started, said = time.perf_counter(), ""
            with subprocess.Popen(
                argv, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=limited
            ) as server:
                while "is ready" not in said:
                    said += server.stderr.readline() or sys.exit(said)
                print_row(start, f"{time.perf_counter() - started:.1f}")
                server.terminate()
        (shard,) = folder.glob("cache/*/shard-*")
        size = size_text(shard.stat().st_size)
        print(f"\nThe cache takes {size}. The server's own memory was limited to {limit} MiB.")


if __name__ == "__main__":
    main()
