"""How a load's time and memory grow with the edges, and how evenly shards split around hubs."""

from concurrent.futures import ProcessPoolExecutor

import click
from generated import Cost, TimedShop, load_shop
from measure import print_header, print_machine, print_row

from shardwalk.units import count_text, parse_count, size_text


def cost_of(shop: TimedShop, server_id: int, servers: int) -> tuple[Cost, int]:
    store, cost = load_shop(shop, server_id, servers)
    return cost, int(max(strengths.max(initial=0) for strengths in store.strengths.values()))


def in_a_new_process(shop: TimedShop, server_id: int = 0, servers: int = 1) -> tuple[Cost, int]:
    with ProcessPoolExecutor(1) as process:
        return process.submit(cost_of, shop, server_id, servers).result()


@click.group(help=__doc__)
def main() -> None:
    print_machine()


@main.command()
@click.argument("counts", type=parse_count, nargs=-1, required=True)
def sizes(counts: tuple[int, ...]) -> None:
    """Loads graphs of these many edges, such as 10M 100M 1B, with a node for each 100."""
    print_header("Edges", "CPU seconds", "ns an edge", "Peak", "Peak, B a stored edge", "Lists, B")
    for edges in counts:
        cost, _ = in_a_new_process(TimedShop.of(edges, edges // 100))
        print_row(
            count_text(edges),
            f"{cost.cpu_seconds:.1f}",
            f"{1e9 * cost.cpu_seconds / edges:.0f}",
            size_text(cost.peak_bytes),
            f"{cost.peak_bytes / cost.stored_edges:.2f}",
            f"{cost.adjacency_bytes / cost.stored_edges:.2f}",
        )


@main.command()
@click.option("--edges", type=parse_count, default="100M")
@click.option("--servers", default=4)
def balance(edges: int, servers: int) -> None:
    """Loads each shard of a graph in which 5 items have a quarter of the edges."""
    shop = TimedShop.of(edges, edges // 100, communities=5, item_skew=7.6)
    print_header("Server", "Stored edges", "Of an even share", "Lists", "Peak")
    hubs = []
    for server_id in range(servers):
        cost, hub = in_a_new_process(shop, server_id, servers)
        hubs.append(hub)
        share = f"{cost.stored_edges * servers / (2 * edges):.3f}"
        memory = map(size_text, (cost.adjacency_bytes, cost.peak_bytes))
        print_row(server_id, f"{cost.stored_edges:,}", share, *memory)
    print(f"\nThe largest hub has {max(hubs):,} edges.")


if __name__ == "__main__":
    main()
