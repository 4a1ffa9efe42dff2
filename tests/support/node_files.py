"""Node files with features for the toy shop's items."""

import numpy as np
from harness import write_edges


def node_lines(items, kind):
    dense = np.eye(8, dtype=int) * 5 + 100
    return [
        (
            "item",
            n,
            f"s shelf:{n % 8},colour:{n % 3}"
            if kind == "slots"
            else "f " + " ".join(map(str, dense[n % 8])),
        )
        for n in items
    ]


def featured(kind="slots"):
    nodes = {"ntype2files": {"item": write_edges("nodes.tsv", node_lines(range(1000, 1320), kind))}}
    return nodes | ({"slots": ["shelf", "colour"]} if kind == "slots" else {"dense_features": True})
