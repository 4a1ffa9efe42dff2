"""Decides whether a result may take the place of the last published one."""

from collections.abc import Iterator

from shardwalk.config.settings import Gate
from shardwalk.formats.embeddings import EmbeddingsManifest


def shortfalls(
    gate: Gate, new: EmbeddingsManifest, last: EmbeddingsManifest | None
) -> Iterator[str]:
    """Each floor that is not reached, in words. A first run has nothing to be compared with."""
    recalls = {name: score for name, score in new.scores.items() if name.startswith("recall@")}
    for name, score in recalls.items():
        if score < gate.min_recall:
            yield f"{name} is {score:.4f}, and gate.min_recall is {gate.min_recall:g}"
    if last is None:
        return
    figures: list[tuple[str, str, float, float]] = [
        *(
            ("min_recall_ratio", name, score, last.scores.get(name, 0))
            for name, score in recalls.items()
        ),
        *(
            ("min_node_ratio", f"the count of {name} nodes", new.nodes.get(name, 0), count)
            for name, count in last.nodes.items()
        ),
        *(
            ("min_edge_ratio", f"the count of {name} edges", new.edges.get(name, 0), count)
            for name, count in last.edges.items()
        ),
    ]
    for key, what, now, before in figures:
        if now < (floor := getattr(gate, key) or 0) * before:
            now_text, before_text = (
                f"{one:,}" if isinstance(one, int) else f"{one:.4f}" for one in (now, before)
            )
            yield (
                f"{what} is {now_text} against {before_text} last time, and gate.{key} is {floor:g}"
            )
