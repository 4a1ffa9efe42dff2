"""The trainer of every ranking model. It chooses a method and its settings, and runs its steps.

An item of the job is one pass over all edges. One worker makes it, on whole tables, so a cluster
trains exactly what one process does.
"""

import contextlib
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from shardwalk.arrays import Floats
from shardwalk.config.schema import Relation, Schema
from shardwalk.config.settings import Config
from shardwalk.formats.checkpoint import Manifest
from shardwalk.formats.job import Plan
from shardwalk.models.base import Diverged, Trainer, WorkerContext
from shardwalk.models.meter import Meter
from shardwalk.models.ranking.dense import lengths
from shardwalk.models.ranking.matrix import GraphMatrix
from shardwalk.models.ranking.method import EMBEDDING, Method
from shardwalk.models.ranking.state import RankingState
from shardwalk.models.ranking.validation import Validation
from shardwalk.models.warm_start import WarmStartPolicy, frozen_nodes
from shardwalk.models.work import PhaseResult, Tables, Work


def target_of(config: Config, place: str = "target") -> Relation:
    """Return the relation that the vectors should rank."""
    name = config.target or (config.eval and config.eval.etype) or next(iter(config.etype2files))
    return Schema.of(config).relation(name, place)


class RankingTrainer(Trainer):
    """With `validates`, it tries each of the methods. The first serves if it cannot."""

    def __init__(
        self, context: WorkerContext, methods: Sequence[type[Method]], validates: bool
    ) -> None:
        super().__init__(context)
        self._methods = {method.name: method for method in methods}
        self._config, self._validates = context.config, validates
        self._target = target_of(context.config)
        self.facts = {"the ranked relation": f'"{self._target}"'}
        self.warm_start = self._policy = _WarmStart(any(one.propagates for one in methods))
        self._method: Method | None = None

    def plan(self) -> Plan:
        return Plan(self._config.epochs or max(one.steps for one in self._methods.values()), 1)

    def start(self, work: Work, tables: Tables, is_warm: bool) -> PhaseResult:
        state = self._inherited() if is_warm else None
        state = state or self._search()
        method = self._methods[state.model]
        steps = method.steps
        with tables.edit(EMBEDDING) as table:
            if is_warm:
                state = self._hold_row_length(state, table, tables)
                # Around frozen rows, the others have more to relearn.
                least = method.min_warm_steps * (2 if self._config.freeze else 1)
                steps = min(steps, max(least, math.ceil(self._policy.share * steps)))
            else:
                self._method_for(state, tables).start(table)
        return PhaseResult(state.encode(), self._config.epochs or steps, str(state))

    def train(self, work: Work, tables: Tables, meter: Meter) -> None:
        if work.part:
            return
        with contextlib.ExitStack() as stack:
            with meter.timing("sampling"):
                method = self._method_for(RankingState.decode(work.state), tables)
            with meter.timing("transfer"):
                specs = method.tables(self._config)
                arrays = [stack.enter_context(tables.edit(spec.name)) for spec in specs]
            for number in range(work.first, work.first + work.count):
                with meter.timing("arithmetic"):
                    loss = method.step(arrays, number, work.total)
                if not math.isfinite(loss):
                    raise Diverged()
                edges = self.context.graph.summary.edges
                meter.count(edges, loss * edges, edges)
            with meter.timing("transfer"):
                stack.close()

    def close(self) -> None:
        """Free the method's memory before the export needs its own."""
        self._method = None
        self.__dict__.pop("_graph", None)

    @cached_property
    def _graph(self) -> GraphMatrix:
        return GraphMatrix.of(self.context.graph, self.context.pool)

    def _method_for(self, state: RankingState, tables: Tables) -> Method:
        if self._method is None or self._method.state != state:
            config, summary = self._config, self.context.graph.summary
            frozen = frozen_nodes(config, summary, tables) if config.freeze else None
            self._method = self._methods[state.model](self._graph, config, state, frozen)
        return self._method

    def _search(self) -> RankingState:
        """Let each method tune itself on the validation split, and take the best."""
        graph, config, target = self._graph, self._config, self._target
        methods = list(self._methods.values())
        validation = Validation.of(graph, target, config) if self._validates else None
        if validation is None:
            return methods[0].first_state(graph, config, target)
        states, recalls = {}, dict[str, float]()
        for method in methods:
            if len(methods) == 1 or method.suits(target, len(graph.types[target.source])):
                rival = max(recalls.values(), default=0)
                states[method.name], recalls[method.name] = method.tune(validation, config, rival)
        best = replace(states[max(recalls, key=recalls.__getitem__)], recalls=recalls)
        return self._methods[best.model].defaults(graph, config, best)

    def _inherited(self) -> RankingState | None:
        """Return the settings of the checkpoint that a warm start took, if it has any of use."""
        if (earlier := self._policy.earlier) is None:
            return None
        state = RankingState.decode(earlier.position.notes)
        # A LightGCN that torch trained has its settings under the same keys.
        is_lightgcn = earlier.job.settings["model"] == '"lightgcn"'
        model = state.model or ("lightgcn" if is_lightgcn else "")
        if model not in self._methods:
            return None
        state = replace(state, model=model, target=str(self._target), recalls={})
        return self._methods[model].defaults(self._graph, self._config, state)

    def _hold_row_length(self, state: RankingState, table: Floats, tables: Tables) -> RankingState:
        """Note the rows' typical length, which a warm job's steps are measured by.

        LightGCN's steps only ever lengthen its rows, so they are scaled back every night.
        """
        is_frozen = frozen_nodes(self._config, self.context.graph.summary, tables)
        moving = lengths(table)[~is_frozen]
        length = float(np.median(moving)) if len(moving) else 0
        if length and state.row_length and self._policy.propagates and not is_frozen.any():
            table *= np.float32(state.row_length / length)
            return state
        return replace(state, row_length=length or 1)


class _WarmStart(WarmStartPolicy):
    """Copies the rows, and notes the source for `RankingTrainer.start`, which follows at once."""

    def __init__(self, propagates: bool) -> None:
        super().__init__(EMBEDDING)
        self.propagates, self.share = propagates, 1.0
        self.earlier: Manifest | None = None

    def shorten_schedule(self, work: Work, share: float, earlier: Manifest | None) -> PhaseResult:
        self.share, self.earlier = share, earlier
        return PhaseResult()
