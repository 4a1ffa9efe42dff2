"""What graph servers that load together read, compute and hold, against one server."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
from measure import print_header, print_machine, print_row, write_config

from shardwalk.launch.local import free_ports
from shardwalk.parallel import chunks
from shardwalk.units import count_text, parse_count, size_text

SERVER = Path(__file__).with_name("counted_server.py")


@dataclass(frozen=True)
class Cost:
    """Of one server, from its start until it is ready."""

    cpu_seconds: float
    read_bytes: int
    peak_bytes: int
    held_bytes: int
    graph: str


def load_on(servers: int, path: Path, folder: Path) -> list[Cost]:
    conf = write_config(
        folder, model="metapath2vec", etype2files={"user2item": str(path)}, threads=2
    )
    (folder / "ip_list.txt").write_text("".join(f"127.0.0.1:{p}\n" for p in free_ports(servers)))
    with contextlib.ExitStack() as stack:
        started = []
        for number in range(servers):
            argv = [sys.executable, SERVER, "--conf", conf, "--server_id", str(number)]
            pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(
                stack.enter_context(subprocess.Popen(argv, cwd=folder, text=True, **pipes))
            )
            stack.callback(started[-1].terminate)
        graphs = [ready_line(server).partition("(")[2] for server in started]
        used = [(psutil.Process(one.pid).cpu_times(), memory_of(one.pid)) for one in started]
        for server in started:
            server.send_signal(signal.SIGUSR1)
        return [
            Cost(cpu.user + cpu.system, int(next(server.stdout)), *memory, graph)
            for server, (cpu, memory), graph in zip(started, used, graphs, strict=True)
        ]


def ready_line(server: subprocess.Popen[str]) -> str:
    said = []
    for line in server.stderr or ():
        if "is ready" in line:
            return line
        said.append(line)
    sys.exit("".join(said))


def memory_of(pid: int) -> tuple[int, int]:
    lines = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(lines["VmHWM"].split()[0]) << 10, int(lines["VmRSS"].split()[0]) << 10


def write_input(path: Path, form: str, edges: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from generator import Shop

    shop = Shop.of(edges, edges // 100)
    if form == "file":
        shop.write(path)
    elif form == "parts":
        path.mkdir()
        for part in range(50):
            Shop.of(edges // 50, edges // 100, seed=part).write(path / f"part-{part:02}")
    else:
        spans, schema = list(shop.chunks()), pa.schema({"user": pa.uint64(), "item": pa.uint64()})
        with pq.ParquetWriter(path, schema) as writer:
            for group in chunks(0, len(spans), 32):
                drawn = np.hstack([shop.draw(spans[at])[:2] for at in group])
                writer.write_table(pa.table(list(drawn), schema=schema))


def write_many_nodes(path: Path, nodes: int) -> None:
    """Writes as many edges as nodes, in which every node occurs. An id has 10 digits."""
    import pyarrow as pa
    import pyarrow.csv

    users, items = nodes - nodes // 5, nodes // 5
    plain = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t")
    with path.open("wb") as file:
        for span in chunks(0, nodes, 1 << 20):
            lines = np.arange(span.start, span.stop)
            ends = {"user": lines % users, "item": lines * 1_000_003 % items}
            table = pa.table({name: 10**9 + 97 * numbers for name, numbers in ends.items()})
            pyarrow.csv.write_csv(table, file, plain)


@click.group(help=__doc__)
def main() -> None:
    print_machine()


@main.command()
@click.option("--edges", type=parse_count, default="100M")
@click.option("--form", "forms", type=click.Choice(["file", "parts", "parquet"]), multiple=True)
@click.option("--servers", default=8)
def once(edges: int, forms: tuple[str, ...], servers: int) -> None:
    """The bytes read and the CPU, with a node for each 100 edges."""
    print_header("Input", "Servers", "Read, times its size", "CPU seconds", "Against one server")
    for form in forms or ("file", "parts", "parquet"):
        with tempfile.TemporaryDirectory() as name:
            write_input(path := Path(name, "edges"), form, edges)
            size = sum(one.stat().st_size for one in (path.iterdir() if path.is_dir() else [path]))
            runs = [load_on(count, path, Path(name)) for count in (1, servers)]
        assert len({one.graph for costs in runs for one in costs}) == 1, "the graphs differ"
        for costs in runs:
            read, cpu = sum(one.read_bytes for one in costs), sum(one.cpu_seconds for one in costs)
            ratio = f"{cpu / runs[0][0].cpu_seconds:.2f}"
            print_row(
                f"{form}, {size_text(size)}", len(costs), f"{read / size:.3f}", f"{cpu:.1f}", ratio
            )


@main.command()
@click.option("--nodes", type=parse_count, default="50M")
@click.argument("counts", type=int, nargs=-1)
def ids(nodes: int, counts: tuple[int, ...]) -> None:
    """The fullest server's memory on these many servers, by default 1, 4 and 8."""
    print_header("Nodes", "Servers", "Peak", "Once ready", "CPU seconds of all")
    with tempfile.TemporaryDirectory() as name:
        write_many_nodes(path := Path(name, "edges"), nodes)
        for count in counts or (1, 4, 8):
            costs = load_on(count, path, Path(name))
            peak, held = max(one.peak_bytes for one in costs), max(one.held_bytes for one in costs)
            cpu = f"{sum(one.cpu_seconds for one in costs):.1f}"
            print_row(count_text(nodes), count, size_text(peak), size_text(held), cpu)


if __name__ == "__main__":
    main()
