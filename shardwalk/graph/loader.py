"""Keeps a process's shard in step with its input files."""

import secrets
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shardwalk.config.schema import NodeType
from shardwalk.config.settings import Config
from shardwalk.data.files import InputFile, content_digest, list_files, version_digest
from shardwalk.data.sources import EdgeSource, Inputs, feature_sources, inputs_of, reading_settings
from shardwalk.durable import writing_to
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import Progress, log
from shardwalk.formats.summary import digest
from shardwalk.graph import cache
from shardwalk.graph.build import Allocator, ShardSpec, load
from shardwalk.graph.feature_reading import with_features
from shardwalk.graph.memory_guard import MemoryGuard, SpillFolder
from shardwalk.graph.store import Store
from shardwalk.machine import allowed_cores
from shardwalk.parallel import Pool


def graph_settings(config: Config) -> dict[str, str]:
    """What a worker's config must share with the servers'."""
    return {
        "etype2files": ", ".join(sorted(config.etype2files)),
        "symmetry": str(config.symmetry).lower(),
        "shard_num": str(config.shard_num),
        "min_count": str(config.min_count),
        "slots": ", ".join(config.slots) or "empty",
        "dense_features": str(config.dense_features).lower(),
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
    return ShardLoader(config, trains=False).load(inputs)


class ShardLoader:
    def __init__(
        self, config: Config, server_id: int = 0, servers: int | None = None, trains: bool = True
    ) -> None:
        """With no count of `servers` this is no server. If it `trains`, the model must fit too."""
        self.config, self._trains = config, trains and servers is None
        self.placement = ShardSpec(
            config.symmetry, config.shard_num, server_id, servers or 1, config.min_count
        )
        self.store: Store | None = None
        self.inputs: dict[str, str] = {}
        self.failure: ShardwalkError | None = None
        self.progress = Progress("Loading")
        self._version = ""
        self._lock = threading.Lock()

    def load(self, inputs: Inputs | None = None) -> Store:
        """Loads the config's files, or else the given inputs, which are never cached."""
        self.progress = Progress("Loading")
        if inputs is not None:
            store = self._pack(inputs, self._room(trains=False, mapped=False))
            self.store = self._with_features(store, inputs.features)
            return self.store
        for name, path in (self.config.etype2files | self.config.ntype2files).items():
            log.info("Reading %s from %s", name, path)
        self._version = self._current_version()
        self.inputs = visible_inputs(self.config)
        room = self._room(self._trains, mapped=bool(self.config.cache_dir))
        store = self._through_cache(room) if self.config.cache_dir else self._read_files(room)
        self.store = self._with_features(store, feature_sources(self.config))
        return self.store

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

    def _room(self, trains: bool, mapped: bool) -> MemoryGuard:
        spills = SpillFolder(Path(tempfile.gettempdir()), "TMPDIR")
        if self.config.cache_dir:
            folder = Path(self.config.cache_dir, self.config.task_name).absolute()
            spills = SpillFolder(folder, "cache_dir")
        with writing_to(spills.path, spills.setting):
            spills.path.mkdir(parents=True, exist_ok=True)
            return MemoryGuard(self.config, self.placement.servers, trains, mapped, spills)

    def _pack(self, inputs: Inputs, room: MemoryGuard, zeros: Allocator = np.zeros) -> Store:
        with (
            writing_to(room.spills.path, room.spills.setting),
            Pool(self.config.threads or allowed_cores()) as pool,
        ):
            store = load(inputs, self.placement, room, pool, self.progress, zeros)
        self.progress.end()
        return store

    def _with_features(self, store: Store, sources: dict[NodeType, EdgeSource]) -> Store:
        if not sources:
            return store
        with Pool(self.config.threads or allowed_cores()) as pool:
            return with_features(store, sources, self.config, self.placement.servers, pool)

    def _read_files(self, room: MemoryGuard, zeros: Allocator = np.zeros) -> Store:
        store = self._pack(inputs_of(self.config), room, zeros)
        if self._version != self._current_version():
            remedy = "Run again once they are complete."
            raise JobError("etype2files", "the files changed while they were being read", remedy)
        return store

    def _through_cache(self, room: MemoryGuard) -> Store:
        config, placement = self.config, self.placement
        path = room.spills.path / f"shard-{placement.server_id}-of-{placement.servers}.bin"
        names = [*config.etype2files, *config.ntype2files]
        version = self._version
        if unstamped := next((file for file in self._files() if not _is_stamped(file)), None):
            log.warning(
                "%s has no date or ETag to show a change, so it is read again.", unstamped.path
            )
            version = secrets.token_hex(8)
        key = digest([names, version, placement, reading_settings(config)])
        with writing_to(path.parent, "cache_dir"):
            if (store := cache.read_shard(path, key)) is None:
                with cache.sole_writer(path):
                    # Another process may have written it while this one waited.
                    if (store := cache.read_shard(path, key)) is None:
                        return self._write_cache(path, key)
        room.require_memory(store.size)
        log.info("The input has not changed, so the graph is mapped from %s", path)
        return store

    def _write_cache(self, path: Path, key: str) -> Store:
        why = "is of other input, settings or format" if path.exists() else "is not there yet"
        log.info("Writing the cache %s, which %s", path, why)
        with cache.ShardWriter(path) as writer:
            # The old file's space is free now.
            room = self._room(self._trains, mapped=True)
            writer.commit(self._read_files(room, writer.zeros), key)
        store = cache.read_shard(path, key)
        assert store is not None
        return store

    def _files(self) -> list[InputFile]:
        paths = [*self.config.etype2files.values(), *self.config.ntype2files.values()]
        return [file for path in paths for file in list_files(path)]

    def _current_version(self) -> str:
        paths = [*self.config.etype2files.values(), *self.config.ntype2files.values()]
        return digest([version_digest(list_files(path)) for path in paths])


def _is_stamped(file: InputFile) -> bool:
    return any(mark != "None" for mark in file.version.split())
