"""Decides whether a result may take the place of the published one."""

import math
from collections.abc import Iterator

from shardwalk.config.settings import Gate
from shardwalk.evaluation.scores import Scores
from shardwalk.formats.run_record import Run

DEFAULT_RATIO = 0.7
# A default floor lets a fall pass that is within this many standard deviations of chance.
_DEVIATIONS = 2.0


def count_shortfalls(gate: Gate, new: Run, last: Run) -> Iterator[str]:
    """Says which counts of nodes, edges and rows left out have changed too much since `last`."""
    for key, noun, now, before in (
        ("min_node_ratio", "nodes", new.nodes, last.nodes),
        ("min_edge_ratio", "edges", new.edges, last.edges),
    ):
        floor = getattr(gate, key)
        for name, count in before.items():
            left = now.get(name, 0)
            if _has_fallen(left, count, floor, noise=math.sqrt(count) if left else 0):
                yield (
                    f"the count of {name} {noun} is {left:,} against {count:,} last time, "
                    f"and gate.{key} is {_ratio(floor):g}"
                )
    for name in sorted(new.rows_left_out.keys() & last.rows_left_out.keys()):
        share, earlier = _share_left_out(new, name), _share_left_out(last, name)
        if share - earlier > gate.max_left_out_rise:
            yield (
                f"{share:.0%} of the rows of {name} have an empty id or a negative weight, against "
                f"{earlier:.0%} last time, and gate.max_left_out_rise is {gate.max_left_out_rise:g}"
            )


def score_shortfalls(gate: Gate, scores: Scores, before: dict[str, float] | None) -> Iterator[str]:
    """Says which scores are too low. `before` has the published scores, or None on a first run."""
    edges, floor = scores.edges, gate.min_recall_ratio
    if edges and edges.recall < gate.min_recall:
        yield f"recall@{edges.k} is {edges.recall:.4f}, and gate.min_recall is {gate.min_recall:g}"
    if before is None:
        return
    comparable = {name: one for name, one in scores.comparable.items() if name in before}
    if floor and not any(name.startswith("recall@") for name in comparable):
        yield "gate.min_recall_ratio is set, but no published run has a recall to compare with"
    for name, (score, cases) in comparable.items():
        noise = math.sqrt(before[name] * (1 - before[name]) / cases)
        # A floor that the user has set is for the recall alone.
        own = floor if name.startswith("recall@") or floor == 0 else None
        if _has_fallen(score, before[name], own, noise):
            yield (
                f"{name} is {score:.4f} against {before[name]:.4f} last time, "
                f"and gate.min_recall_ratio is {_ratio(own):g}"
            )


def _has_fallen(now: float, before: float, floor: float | None, noise: float) -> bool:
    """A floor that the user has set is exact. The default one allows for noise."""
    is_beyond_noise = floor is not None or before - now > _DEVIATIONS * noise
    return now < _ratio(floor) * before and is_beyond_noise


def _ratio(floor: float | None) -> float:
    return DEFAULT_RATIO if floor is None else floor


def _share_left_out(run: Run, relation: str) -> float:
    rows = run.rows_left_out[relation]
    return rows / max(1, rows + run.edges.get(relation, 0))
