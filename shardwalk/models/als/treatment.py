"""Decides how far weights and other relations count.

ALS is quick, so it judges first. The model that then wins has the last word.
"""

from collections.abc import Callable

from msgspec.structs import replace

from shardwalk.config.schema import Relation
from shardwalk.config.settings import Config
from shardwalk.models.als.method import Als
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.search import MIN_GAIN, Search, Trial
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.ranking.validation import Validation

# A relation that does not help keeps this little weight, for the nodes that have no other edges.
_USELESS = 0.01
_WEIGHTS_FOR_ALS, _WEIGHTS_FOR_WINNER = (0.3, 1.0, 3.0), (1.0, 3.0, 10.0)
# Two short trainings differ by chance more than two ALS fits do.
_MIN_WINNER_GAIN = 1.02
# No relation can have these names.
TIME, WEIGHTS = "time", "weights"


def open_choices(edges: Edges, config: Config, target: Relation) -> list[str]:
    """Name what the data leaves to validation: relations, and perhaps TIME and WEIGHTS."""
    relations = [one for one in sorted(edges.declared) if one in edges.sizes]
    others = [str(one) for one in relations if one not in (target, target.reversed)]
    # With one node type and no target named, every relation is as much the aim as the first.
    if len(edges.counts) == 1 and not (config.target or (config.eval and config.eval.etype)):
        others = []
    choices = [name for name in others if name not in config.relation_weights]
    if config.weighting in (None, "auto") and any(map(edges.is_weighted, relations)):
        choices.append(WEIGHTS)
    return choices + [TIME] * (edges.sample(target).times is not None)


def trial_of(validation: Validation, config: Config, state: RankingState) -> Trial:
    graph = GraphMatrix(validation.edges, state, config, validation.pool)
    return Trial(validation, config, state, graph, Als.by_default(graph, config).fit())


def choose_treatment(validation: Validation, config: Config, state: RankingState) -> Trial:
    """Start from the target's plain pairs, and add only what raises the recall."""
    relations, trials = _open_relations(state), list[Trial]()

    def score(state: RankingState) -> float:
        # Only the best trial so far is kept, beside the new one.
        trials[:] = [one for one in trials if _is_alike(one.state, search.state)]
        trials.append(trial_of(validation, config, state))
        return trials[-1].scorer(trials[-1].als)(state)

    is_open = WEIGHTS in state.open_choices
    state = replace(
        state,
        weighting="none" if is_open else state.weighting,
        relation_weights=dict.fromkeys(relations, _USELESS) | state.relation_weights,
    )
    search = Search(state, score)
    for name in relations:
        before = search.recall
        for weight in _WEIGHTS_FOR_ALS:
            weights = search.state.relation_weights | {name: weight}
            if not search.improves(relation_weights=weights) and weight >= 1:
                break
        search.note_gain(name, before)
    if is_open:
        before = search.recall
        if search.improves(weighting="log"):
            search.improves(weighting="raw")
        search.note_gain(WEIGHTS, before)
    best = next(one for one in trials if _is_alike(one.state, search.state))
    return Trial(validation, config, search.state, best.graph, best.als)


def review_treatment(
    tune: Callable[[RankingState], tuple[RankingState, float]],
    treatment: RankingState,
    best: RankingState,
    recall: float,
) -> tuple[RankingState, float]:
    """Let the winner overrule ALS. `tune` made `best` and `recall` of ALS's `treatment`.

    Weights that help ALS can harm another model. And ALS must fit all relations with the same
    vectors, so it can lose by a relation that a model that propagates gains much from.
    """
    gains = dict(treatment.gains)
    if gains.get(WEIGHTS):
        plain = replace(treatment, weighting="none")
        state, found = tune(plain)
        gains[WEIGHTS] = recall / max(found, 1e-9) - 1
        if 1 + gains[WEIGHTS] < MIN_GAIN:
            treatment, best, recall, gains[WEIGHTS] = plain, state, max(found, recall), 0
    for name in _open_relations(treatment):
        for weight in (one for one in _WEIGHTS_FOR_WINNER if one > best.relation_weights[name]):
            raised = replace(treatment, relation_weights=best.relation_weights | {name: weight})
            state, found = tune(raised)
            if found <= _MIN_WINNER_GAIN * recall:
                break
            gains[name] = (1 + gains[name]) * found / max(recall, 1e-9) - 1
            treatment, best, recall = raised, state, found
    return replace(best, gains=best.gains | gains), recall


def _open_relations(state: RankingState) -> list[str]:
    return [name for name in state.open_choices if name not in (TIME, WEIGHTS)]


def _is_alike(one: RankingState, other: RankingState) -> bool:
    return replace(one, gains=other.gains) == other
