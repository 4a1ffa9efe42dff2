"""Loads more than 2^32 edges in one direction, and checks lists and walks at its far end."""

from dataclasses import dataclass, field

import click
import numpy as np
from generated import TimedShop, load_shop
from generator import Numbers
from measure import print_header, print_machine, print_row

from shardwalk import _native
from shardwalk.graph.store import Store
from shardwalk.units import parse_count, size_text

USERS, ITEMS, WATCHED, WALKS = 2_000, 20_000, 3, 3_000_000
# Quick to draw, and each list lacks most of the items, so a wrong step would show.
MAKE = {"user_skew": 1, "item_skew": 2, "loyalty": 1.0}


@dataclass(frozen=True)
class WatchedShop(TimedShop):
    """Notes some users' edges as they are drawn, apart from the loader."""

    watched: tuple[int, ...] = ()
    noted: dict[tuple[int, int], Numbers] = field(default_factory=dict)

    def draw(self, span: range) -> tuple[Numbers, Numbers, np.ndarray]:
        users, items, weights = super().draw(span)
        for user in self.watched:
            self.noted[user, span.start] = items[users == user]
        return users, items, weights

    def items_of(self, user: int) -> Numbers:
        return np.sort(np.concatenate([v for (key, _), v in self.noted.items() if key == user]))


@click.command(help=__doc__)
@click.option("--edges", type=parse_count, default="4.32B")
def main(edges: int) -> None:
    print_machine()
    # Rows depend on the ids alone, so a small graph of the same users tells which come last.
    small, _ = load_shop(TimedShop(100 * USERS, USERS, ITEMS, **MAKE), symmetry=False)
    last = tuple(map(int, ids_of(small)[-WATCHED:]))
    shop = WatchedShop(edges, USERS, ITEMS, **MAKE, watched=last)
    store, cost = load_shop(shop, symmetry=False)
    print(
        f"{cost.stored_edges:,} entries in {size_text(cost.adjacency_bytes)}, with a peak of "
        f"{size_text(cost.peak_bytes)}, in {cost.cpu_seconds:.0f} CPU seconds.\n"
    )
    assert cost.stored_edges == edges
    print_header("The list from entry", "Edges", "Chi-square for each degree of freedom")
    ids, users = ids_of(store), store.summary.type("user")
    for row, user in enumerate(shop.watched, len(ids) - WATCHED):
        drawn = shop.items_of(user)
        _, listed, _ = store.shard.lists(0, row, row + 1, len(drawn))
        assert ids[row] == user and np.array_equal(np.sort(ids[listed]), drawn)

        plan = _native.WalkPlan([_native.Metapath(row, 1, [0], False)], 2, row, 1, 1)
        steps = ids[_native.walk(store.shard, plan, 0, WALKS, 1024)[0][1::2]]
        items, counts = np.unique(drawn, return_counts=True)
        assert len(steps) == WALKS and np.isin(steps, items).all()
        expected = counts * WALKS / len(drawn)
        found = np.bincount(np.searchsorted(items, steps), minlength=len(items))
        chi_square = ((found - expected) ** 2 / expected).sum() / (len(items) - 1)
        assert abs(chi_square - 1) < 6 * (2 / len(items)) ** 0.5
        start = store.lists[0].starts[2 * (row - users.first)]
        print_row(f"{start:,}", f"{len(drawn):,}", f"{chi_square:.3f}")


def ids_of(store: Store) -> Numbers:
    return np.array(list(map(int, store.ids)), np.uint64)


if __name__ == "__main__":
    main()
