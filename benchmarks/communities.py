"""metapath2vec and LightGCN on one cluster: its memory, and whether they find the communities."""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from generator import Shop
from measure import print_header, print_machine, print_row, shardwalk, timed, write_config

from shardwalk.arrays import unit_rows
from shardwalk.formats.embeddings import read_vectors
from shardwalk.launch.local import free_ports
from shardwalk.units import count_text, parse_count, size_text

# Short, to keep the run to a few minutes.
MODELS = {
    "metapath2vec": {"walk_times": 3, "walk_len": 12, "embed_size": 32},
    "lightgcn": {
        "max_time": 120,
        "embed_size": 32,
        "sample_num_list": [3],
        "neg_num": 64,
    },
}
QUERIES = 1000


def hit_rates(shop: Shop, folder: Path) -> tuple[float, float]:
    """How often an item's nearest item, and a user's best item, is of its own community."""
    users, items = (read_vectors(folder, name) for name in ("user", "item"))
    of_user, of_item = (
        shop.community(np.array(list(map(int, one.ids)), np.uint64)) for one in (users, items)
    )
    # Rows are in hash order, so the first are a random sample.
    units = unit_rows(items.values)
    nearest = [np.argpartition(units @ unit, -2)[-2] for unit in units[:QUERIES]]
    best = [(items.values @ user).argmax() for user in users.values[:QUERIES]]
    return (
        np.mean(of_item[nearest] == of_item[:QUERIES]),
        np.mean(of_item[best] == of_user[:QUERIES]),
    )


@click.command(help=__doc__)
@click.option("--edges", type=parse_count, default="100M")
@click.option("--file", type=Path, help="Keep the edges here, and use them if they are there.")
@click.argument("models", type=click.Choice(list(MODELS)), nargs=-1)
def main(edges: int, file: Path | None, models: tuple[str, ...]) -> None:
    shop = Shop.of(edges, edges // 100)
    print_machine()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as servers:
        folder = Path(name)
        file = (file or folder / "edges.tsv").absolute()
        if not file.exists():
            shop.write(file)
        shared = {"etype2files": {"user2item": str(file)}, "output_format": "npy"}
        conf = write_config(folder, model="metapath2vec", **shared)
        lines = zip(free_ports(3), ("", "ps", "ps"), strict=True)
        (folder / "ip_list.txt").write_text("".join(f"127.0.0.1:{p} {r}\n" for p, r in lines))
        where = ["--ip_config", "ip_list.txt", "--json"]
        for module, number in (("graph_server", 0), ("param_server", 0), ("param_server", 1)):
            argv = [sys.executable, "-m", module, "--conf", conf, "--server_id", str(number)]
            server = subprocess.Popen(argv, cwd=folder, stderr=subprocess.DEVNULL)
            servers.callback(server.wait)
            servers.callback(server.terminate)

        columns = ("Pairs", "Workers' CPU seconds", "Nearest item", "A user's best item")
        print_header("Model", *columns, "Graph server's peak so far", "B a stored edge")
        for model in models or MODELS:
            write_config(folder, model=model, threads=1, **shared, **MODELS[model])
            result = timed(shardwalk("run", "--conf", conf, "--workers", 2, *where), folder).result
            seconds = sum(one["tally"]["usage"]["cpu_seconds"] for one in result["workers"])
            rates = (f"{rate:.3f}" for rate in hit_rates(shop, Path(result["embeddings"])))
            peak = result["graph_servers"][0]["peak_bytes"]
            memory = size_text(peak), f"{peak / (2 * edges):.2f}"
            print_row(model, count_text(result["pairs"]), f"{seconds:.0f}", *rates, *memory)
        (status,) = timed(shardwalk("status", *where), folder).result["graph_servers"]
    print(f"\nChance is {1 / shop.communities:.2f}.")
    print(f"The lists take {status['adjacency_bytes'] / (2 * edges):.2f} bytes a stored edge.")


if __name__ == "__main__":
    main()
