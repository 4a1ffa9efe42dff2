"""Trains PyTorch-BigGraph on a file of pairs, and prints the seconds of its training alone.

The last argument is a JSON object of its settings. Its release needs a torch of its own time, and
so an old Python.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from torchbiggraph.config import parse_config
from torchbiggraph.train import train


def import_edges(path: str, output: Path) -> None:
    """Writes its input format directly, which is many times as fast as its own importer."""
    ends = np.array(Path(path).read_text().split()).reshape(-1, 2).T
    with h5py.File(output / "edges_0_0.h5", "w") as edges:
        edges.attrs["format_version"] = 1
        edges["rel"] = np.zeros(ends.shape[1], np.int64)
        for name, side, end in (("user", "lhs", ends[0]), ("item", "rhs", ends[1])):
            ids, edges[side] = np.unique(end, return_inverse=True)
            (output / f"entity_count_{name}_0.txt").write_text(str(len(ids)))
            (output / f"{name}.txt").write_text("\n".join(ids))


def main(path: str, output: Path, settings: dict[str, object]) -> None:
    config = parse_config(
        {
            "entity_path": str(output),
            "edge_paths": [str(output)],
            "checkpoint_path": str(output / "model"),
            "entities": {name: {"num_partitions": 1} for name in ("user", "item")},
            "relations": [{"name": "pairs", "lhs": "user", "rhs": "item"}],
            "global_emb": False,
            # By default it keeps edges back for its own scores, and starts all but one worker late.
            "eval_fraction": 0.0,
            "hogwild_delay": 0.0,
            **settings,
        }
    )
    import_edges(path, output)
    started = time.perf_counter()
    train(config)
    seconds = time.perf_counter() - started
    for name in config.entities:
        with h5py.File(output / f"model/embeddings_{name}_0.v{config.num_epochs}.h5") as stored:
            table = stored["embeddings"][...]
        if config.comparator == "cos":
            table /= np.linalg.norm(table, axis=1, keepdims=True)
        np.save(output / f"{name}.npy", table)
    print(json.dumps({"seconds": seconds}))


# Its workers import this file.
if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
