"""Keeps a process's shard in step with its input files."""

import threading
from collections.abc import Callable

from graph_server.files import content_digest, list_files, version_digest
from graph_server.load import Placement, load
from graph_server.sources import Inputs, inputs_of
from graph_server.store import Store
from shardwalk_core.errors import JobError, ShardwalkError, UserError
from shardwalk_core.events import Progress, log
from shardwalk_core.machine import allowed_cores
from shardwalk_core.parallel import Pool
from shardwalk_core.settings import Config
from shardwalk_core.summary import digest


def graph_settings(config: Config) -> dict[str, str]:
    """What a worker's config must share with the servers'."""
    return {
        "etype2files": ", ".join(sorted(config.etype2files)),
        "symmetry": str(config.symmetry).lower(),
        "shard_num": str(config.shard_num),
    }


def visible_inputs(config: Config) -> dict[str, str]:
    """A digest for each relation whose files this machine can see."""
    digests = {}
    for name, path in config.etype2files.items():
        try:
            digests[name] = content_digest(list_files(path))
        except UserError:
            continue
    return digests


def load_store(config: Config, inputs: Inputs | None = None) -> Store:
    """The whole graph, in this process."""
    return Holder(config).load(inputs)


class Holder:
    def __init__(self, config: Config, server_id: int = 0, servers: int = 1) -> None:
        self.config = config
        self.placement = Placement(config.symmetry, config.shard_num, server_id, servers)
        self.store: Store | None = None
        self.inputs: dict[str, str] = {}
        self.failure: ShardwalkError | None = None
        self.progress = Progress("Loading")
        self._version = ""
        self._lock = threading.Lock()

    def load(self, inputs: Inputs | None = None) -> Store:
        """Loads the config's files, or else the given inputs."""
        if inputs is None:
            for name, path in (self.config.etype2files | self.config.ntype2files).items():
                log.info("Reading %s from %s", name, path)
            self._version = self._current_version()
            self.inputs = visible_inputs(self.config)
        self.progress = Progress("Loading")
        with Pool(self.config.threads or allowed_cores()) as pool:
            store = load(inputs or inputs_of(self.config), self.placement, pool, self.progress)
        if inputs is None and self._version != self._current_version():
            remedy = "Run again once they are complete."
            raise JobError("etype2files", "the files changed while they were being read", remedy)
        self.progress.end()
        self.store = store
        return store

    def refresh(self, on_change: Callable[[], None]) -> None:
        """Starts a load in the background if the files have changed, or the last load failed."""
        with self._lock:
            if self.store is None and self.failure is None:
                return
            if self.store is not None and self._version == self._current_version():
                return
            log.info("The input files have changed.")
            # The old graph goes first, because there may be no room for two.
            self.store = self.failure = None
            on_change()
            threading.Thread(target=self._reload, args=[on_change], daemon=True).start()

    def _reload(self, on_change: Callable[[], None]) -> None:
        try:
            self.load()
        except ShardwalkError as error:
            log.error("%s", error)
            self.failure = error
        except Exception as error:
            log.exception("the load failed")
            self.failure = JobError("loading", repr(error), "See that server's log.")
        on_change()

    def _current_version(self) -> str:
        paths = [*self.config.etype2files.values(), *self.config.ntype2files.values()]
        return digest([version_digest(list_files(path)) for path in paths])
