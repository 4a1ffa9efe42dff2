"""The trainer of every ranking model. It chooses a method and its settings, and runs its steps.

An item of the job is one step on the whole graph. On a cluster all workers make each step together,
as split.py describes, so they train the model that one process does.
"""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from shardwalk.arrays import Floats, lengths, padded_width
from shardwalk.config.schema import Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.events import measure
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import Plan
from shardwalk.machine import allowed_memory
from shardwalk.models.als.method import Als
from shardwalk.models.als.treatment import (
    TIME,
    WEIGHTS,
    choose_treatment,
    open_choices,
    review_treatment,
    trial_of,
)
from shardwalk.models.base import Diverged, Trainer, WorkerContext
from shardwalk.models.dense import typical_length
from shardwalk.models.meter import Meter
from shardwalk.models.ranking.edges import Edges
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.method import DEGREE, EMBEDDING, Method
from shardwalk.models.ranking.split import TABLE_SHARE, Split
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.ranking.validation import Validation, sample_edges
from shardwalk.models.warm_start import WarmStartPolicy, frozen_nodes
from shardwalk.models.work import PhaseResult, Tables, Work
from shardwalk.parallel import even_split
from shardwalk.params.group import Group
from shardwalk.serving.fold_in import FoldIn, Weighting, WeightingKind
from shardwalk.units import size_text

# A cluster's rows go back to the servers after each episode, which costs as much as a step.
_EPISODES = 4
# On the same edges, a search takes at least this many times as long as a start.
_STARTS_IN_A_SEARCH = 8
_ABOUT_THE_DATA = (
    *("weighting", "relation_weights", "open_choices", "gains"),
    *("lean", "half_life", "trend", "trend_window"),
)


def target_of(config: Config, place: str = "target") -> Relation:
    """Return the relation that the vectors should rank."""
    name = config.target or (config.eval and config.eval.etype) or next(iter(config.etype2files))
    return Schema.of(config).relation(name, place)


class RankingTrainer(Trainer):
    """It tries each of the methods. The first serves if the graph is too small for that.

    With `is_quick`, it validates only if weights, other relations or times call for a choice.
    """

    def __init__(
        self, context: WorkerContext, methods: Sequence[type[Method]], is_quick: bool
    ) -> None:
        super().__init__(context)
        self._methods = {method.name: method for method in methods}
        self._config, self._is_quick = context.config, is_quick
        self._edges, self._target = Edges.of(context.graph), target_of(context.config)
        if self._target not in self._edges.sizes:
            raise UserError("target", f"{self._target} has no edges", "Name another relation.")
        times = " ".join(one.time_digest for one in context.graph.summary.relations).strip()
        self.facts = {"the ranked relation": f'"{self._target}"', "the times' digest": f'"{times}"'}
        # Time changes the rows on export, as propagation does.
        propagates = bool(times) or any(one.propagates for one in methods)
        self.warm_start = self._policy = _WarmStart(propagates)
        self._method: Method | None = None
        self._graph: tuple[object, GraphMatrix] | None = None

    def plan(self) -> Plan:
        steps = max(one.steps for one in self._methods.values())
        if not self.context.is_shared:
            return Plan(self._config.epochs or steps, 1)
        size, workers = math.ceil(steps / _EPISODES), self._fewest_workers()
        return Plan(self._config.epochs or steps, size, least_units=workers, grouped=True)

    def start(self, work: Work, tables: Tables, is_warm: bool) -> PhaseResult:
        config, group, self._method = self._config, tables.group, None
        frozen = frozen_nodes(config, self.context.graph.summary, tables)

        def decide() -> bytes:
            return ((self._inherited() if is_warm else None) or self._search()).encode().encode()

        with contextlib.ExitStack() as early_rows:
            started = None if is_warm else self._start_early(tables, early_rows)
            state = RankingState.decode(group.from_leader(decide).decode())
            kind = self._methods[state.model]
            if kind is not started:
                # Rows whose block never ends are never stored.
                early_rows.pop_all()
        if state.recalls and not group.rank:
            measure(1, validation_recall=state.recalls[state.model])
        graph, steps = self._graph_for(state), kind.steps_for(self.context.graph.summary.edges)
        state = replace(
            kind.defaults(graph, config, state), fold_in=_fold_in(graph, state, config, kind)
        )
        split, source = self._split(graph, group), self._target.source
        kept_still = frozen if config.freeze else None
        if is_warm:
            with tables.edit(EMBEDDING, split.rows) as table:
                state = _with_row_length(state, split, table, frozen, kind.propagates)
                method = kind(graph, config, state, kept_still, split)
                method.restart(table)
            # Around frozen rows, the others have more to relearn.
            least = kind.min_warm_steps * (2 if config.freeze else 1)
            steps = min(steps, max(least, math.ceil(self._policy.share * steps)))
        else:
            method = kind(graph, config, state, kept_still, split)
            if kind is not started:
                with tables.edit(EMBEDDING, split.rows) as table:
                    method.start(table)
        with tables.edit(DEGREE, split.rows) as degrees:
            split.of_type(degrees, source)[:, 0] = graph.edge_counts(split.share[source])
        self._method = method
        return PhaseResult(state.encode(), config.epochs or steps, " ".join(state.notes))

    def train(self, work: Work, tables: Tables, meter: Meter) -> None:
        if work.part:
            return
        group = tables.group
        edges = len(even_split(self.context.graph.summary.edges, group.rank, group.size))
        with contextlib.ExitStack() as stack:
            with meter.timing("sampling"):
                method = self._take_method(RankingState.decode(work.state), tables)
            method.seed = work.seed
            with meter.timing("transfer"):
                arrays = [
                    stack.enter_context(tables.edit(name, method.split.rows, name != EMBEDDING))
                    for name in (spec.name for spec in method.tables(self._config))
                ]
            for done, number in enumerate(range(work.first, work.first + work.count), 1):
                with meter.timing("arithmetic"):
                    loss = method.step(arrays, number, work.total)
                if not math.isfinite(loss):
                    raise Diverged()
                meter.count(edges, loss * edges, edges)
                meter.share_done = done / work.count
            with meter.timing("transfer"):
                stack.close()
        self._method = method

    def close(self) -> None:
        """Free the method's memory before the export needs its own."""
        self._method = self._graph = None

    def _take_method(self, state: RankingState, tables: Tables) -> Method:
        """Take the last method if every member's still fits, and otherwise make a new one.

        Members exchange values while a method fills its caches, so all must be equally far.
        """
        config, group, method, self._method = self._config, tables.group, self._method, None
        old = method.split.group if method and method.state == state else None
        fits = old is not None and (old.rank, old.size) == (group.rank, group.size)
        if not group.sum(np.array([int(not fits)]))[0] and method:
            method.split.group = group
            return method
        del method
        graph = self._graph_for(state)
        frozen = frozen_nodes(config, self.context.graph.summary, tables) if config.freeze else None
        return self._methods[state.model](graph, config, state, frozen, self._split(graph, group))

    def _start_early(self, tables: Tables, stack: contextlib.ExitStack) -> type[Method] | None:
        """While member 0 searches, have others start the first method. Return it if they do."""
        config, kind, group = self._config, next(iter(self._methods.values())), tables.group
        if group.size == 1 or not kind.starts_untuned:
            return None
        if set(open_choices(self._edges, config, self._target)) - {TIME}:
            return None
        summary, memory = self.context.graph.summary, allowed_memory()
        # Each helper must be sent every row, so there are only enough to keep up with the search.
        sample = sample_edges(
            summary.edges, summary.nodes, config, self.context.pool.threads, memory
        )
        fits = 2 * 4 * summary.nodes * config.embed_size < TABLE_SHARE * memory
        wanted = math.ceil(summary.edges / sample / _STARTS_IN_A_SEARCH) if fits else group.size
        helpers = group.helpers(
            min(group.size - 1, int(group.concatenate(np.array([wanted])).max()))
        )
        if group.rank:
            state = self._configured(RankingState(kind.name, weighting="none"))
            graph = self._graph_for(state)
        if helpers:
            method = kind(graph, config, state, None, self._split(graph, helpers))
            method.start(stack.enter_context(tables.edit(EMBEDDING, method.split.rows)))
        if len(self._methods) == 1:
            stack.close()
        return kind

    def _split(self, graph: GraphMatrix, group: Group) -> Split:
        return Split(graph.types, padded_width(self._config.embed_size), group)

    def _fewest_workers(self) -> int:
        """Count the workers that it takes merely to hold the rows, and refuse fewer."""
        specs, memory = next(iter(self._methods.values())).tables(self._config), allowed_memory()
        # A step has at least one more array of their size.
        need = 2 * 4 * self.context.graph.summary.nodes * sum(one.columns for one in specs)
        if (fewest := math.ceil(need / memory)) > self.context.expected_workers:
            cause = (
                f"the workers together need more than {size_text(need)}, and this one may use "
                f"{size_text(memory)}"
            )
            remedy = (
                "`shardwalk estimate` says how many it takes. Give that number to --workers, or "
                "list them in ip_list.txt."
            )
            raise UserError("memory", cause, remedy)
        return fewest

    def _graph_for(self, state: RankingState) -> GraphMatrix:
        treatment = state.weighting, state.relation_weights
        if self._graph is None or self._graph[0] != treatment:
            self._graph = None
            self._graph = (
                treatment,
                GraphMatrix(self._edges, state, self._config, self.context.pool),
            )
        return self._graph[1]

    def _configured(self, state: RankingState) -> RankingState:
        """Let the config overrule a state."""
        config = self._config
        return replace(
            state,
            target=str(self._target),
            weighting=state.weighting if config.weighting in (None, "auto") else config.weighting,
            relation_weights=state.relation_weights | config.relation_weights,
        )

    def _search(self) -> RankingState:
        """Let each method tune itself on the validation split, and take the best."""
        edges, config, target = self._edges, self._config, self._target
        choices = open_choices(edges, config, target)
        weighting: WeightingKind = "log" if WEIGHTS in choices else "none"
        first = RankingState(next(iter(self._methods)), weighting=weighting, open_choices=choices)
        state = self._configured(first)
        if self._is_quick and not choices:
            return state
        if (validation := Validation.of(edges, target, config, self.context.pool)) is None:
            return state
        trial = choose_treatment(validation, config, state)
        states, recalls, row = {}, dict[str, float](), 4 * padded_width(config.embed_size)
        for name, method in self._methods.items():
            if len(self._methods) == 1 or method.suits(target, edges.counts, row, allowed_memory()):
                states[name], recalls[name] = method.tune(trial, max(recalls.values(), default=0))
        name = max(recalls, key=recalls.__getitem__)
        best, treatment = states[name], trial.state
        del trial
        if name != Als.name:
            best, recalls[name] = review_treatment(
                lambda state: self._methods[name].tune(trial_of(validation, config, state), 0),
                treatment,
                best,
                recalls[name],
            )
        return replace(best, recalls=recalls)

    def _inherited(self) -> RankingState | None:
        """Return the settings of the checkpoint that a warm start took, if it has any of use."""
        if (earlier := self._policy.earlier) is None:
            return None
        state = RankingState.decode(earlier.position.notes)
        if not state.model and earlier.job.settings["model"] == '"lightgcn"':
            # torch trained it, on the raw weights, and stored its settings under the same keys.
            state = replace(state, model="lightgcn", weighting="raw")
        if state.model not in self._methods:
            return None
        state = replace(state, recalls={}, gains={})
        if not set(open_choices(self._edges, self._config, self._target)) <= {*state.open_choices}:
            # The model's own settings stay, because the coordinates depend on them.
            found = self._search()
            state = replace(state, **{name: getattr(found, name) for name in _ABOUT_THE_DATA})
        return self._configured(state)


def _fold_in(graph: GraphMatrix, state: RankingState, config: Config, kind: type[Method]) -> FoldIn:
    """Return the recipe for new sources, whose weights come raw."""
    stored = config.stored_weighting
    weighting = graph.weightings[graph.target] if stored == "raw" else Weighting(state.weighting)
    mean_degree = graph.pairs[graph.target] / np.count_nonzero(graph.degrees[graph.target])
    return FoldIn(weighting, float(mean_degree), state.lean, state.half_life, kind.fold_in_ridge)


def _with_row_length(
    state: RankingState, split: Split, table: Floats, frozen: NDArray[np.bool_], rescales: bool
) -> RankingState:
    """Note the rows' typical length, which a warm job's steps are measured by.

    LightGCN's steps only ever lengthen its rows, so they are scaled back every night.
    """
    found = split.group.concatenate(lengths(table)[~split.own(frozen)])
    length = typical_length(found[:, None])
    if rescales and state.row_length and not frozen.any():
        table *= np.float32(state.row_length / length)
        return state
    return replace(state, row_length=length)


class _WarmStart(WarmStartPolicy):
    """Copies the rows, and notes the source for `RankingTrainer.start`, which follows at once."""

    def __init__(self, propagates: bool) -> None:
        super().__init__(EMBEDDING)
        self.propagates, self.share = propagates, 1.0
        self.earlier: Manifest | None = None

    def shorten_schedule(self, work: Work, share: float, earlier: Manifest | None) -> PhaseResult:
        self.share, self.earlier = share, earlier
        return PhaseResult()
