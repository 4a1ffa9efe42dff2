"""Opens the graphs that a job needs after training, one at a time and only on demand."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from shardwalk.config.settings import Config
from shardwalk.graph.client import GraphClient
from shardwalk.graph.connect import connect_graph, open_local_graph
from shardwalk.graph.loader import KeptScan
from shardwalk.training.new_data import NewData

if TYPE_CHECKING:
    from shardwalk.rpc.client import ClusterConnector

Opened = AbstractContextManager[GraphClient]


class Graphs(contextlib.ExitStack):
    """Keeps the last graph open. Asking for another closes it, as there may be no room for two."""

    def __init__(self, config: Config, network: "ClusterConnector | None" = None) -> None:
        super().__init__()
        self._config, self._network = config, network
        self._open: tuple[str, GraphClient] | None = None
        self._kept_scan: KeptScan | None = None

    @property
    def is_at_hand(self) -> bool:
        """Whether a graph can be had without reading the input files."""
        return bool(self._open or self._network)

    def keep_training(self, graph: GraphClient) -> None:
        self._get("training", lambda: graph)

    def training(self) -> Opened:
        """Opens the graph that is trained on, which lacks the edges of `eval.hold_out`."""
        return self._get("training", lambda: self._load(whole=False))

    def whole(self) -> Opened:
        """Opens the graph of all the config's edges."""
        if not self._config.holds_out:
            return self.training()
        return self._get("whole", lambda: self._load(whole=True))

    def with_new(self, new_data: NewData, trained: Config, with_old: bool) -> Opened:
        """Opens the graph of the new data, with or without all the config's edges."""
        return self._get(f"new {with_old}", lambda: new_data.graph(trained, with_old))

    def _load(self, whole: bool) -> GraphClient:
        if self._network:
            return connect_graph(self._config, self._network, refresh=False, whole=whole)
        return open_local_graph(self._config, whole=whole, kept_scan=self._kept_scan)

    def _get(self, kind: str, load: Callable[[], GraphClient]) -> Opened:
        if self._open is None or self._open[0] != kind:
            self._open = None
            self.close()
            self._open = kind, self.enter_context(load())
            self._kept_scan = self._open[1].kept_scan
        return contextlib.nullcontext(self._open[1])
