"""What must hold during and after a storm."""

from pathlib import Path

import numpy as np

from shardwalk.arrays import unit_rows
from shardwalk.errors import ShardwalkError
from shardwalk.formats.checkpoint import list_checkpoints
from shardwalk.formats.embeddings import read_vectors
from shardwalk.graph.client import GraphClient

TOY_NODES = {"user": 480, "item": 320}


def check_graph(served: GraphClient, local: GraphClient) -> None:
    assert served.fingerprint == local.fingerprint, "the graph is not that of one process"
    for of_type in local.summary.types:
        assert list(served.ids_of(of_type.name)) == list(local.ids_of(of_type.name))
    for direction in local.summary.directions:
        ours, theirs = (graph.lists(direction.relation) for graph in (served, local))
        assert np.array_equal(ours.sizes, theirs.sizes), direction
        assert np.array_equal(ours.indices, theirs.indices), direction


def check_checkpoint(folder: Path) -> None:
    """Check that the newest checkpoint is whole, unless it is pruned while it is read."""
    for newest in list_checkpoints(folder / "checkpoints/job")[:1]:
        try:
            assert sum(len(rows.ids) for rows in newest) == newest.manifest.job.layout.nodes
        except (ShardwalkError, OSError):
            if (newest.folder / "manifest.json").exists():
                raise


def check_output(folder: Path, calm: Path | None) -> None:
    """Check that no node is lost, and that the communities are found.

    If `calm` is given, the vectors must be those of the undisturbed job in that folder.
    """
    assert "Traceback" not in (folder / "output.txt").read_text(), folder
    for name, count in TOY_NODES.items():
        found = read_vectors(folder / "embeddings/job", name)
        assert len(set(found.ids)) == count, f"a node is lost in {folder}"
        if calm:
            wanted = read_vectors(calm / "embeddings/job", name).values
            error = np.linalg.norm(found.values - wanted) / np.linalg.norm(wanted)
            assert error < 0.01, f"the vectors in {folder} are {error:.1%} from those in {calm}"
    items = read_vectors(folder / "embeddings/job", "item")
    communities, units = np.array([int(name) % 8 for name in items.ids]), unit_rows(items.values)
    nearest = (units @ units.T - 2 * np.eye(len(units))).argmax(axis=1)
    assert np.mean(communities[nearest] == communities) > 0.9, f"{folder} has poor vectors"
