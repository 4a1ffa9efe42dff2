"""Loads this process's shard from the inputs or the cache, and reloads it when they change."""

import secrets
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from shardwalk.config.graph import GraphOptions
from shardwalk.config.schema import NodeType
from shardwalk.data.files import InputFile, content_digest, list_files, version_digest
from shardwalk.data.sources import EdgeSource, Inputs, feature_sources, inputs_of, reading_settings
from shardwalk.durable import locked, writing_to
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import Progress, log
from shardwalk.formats.summary import digest
from shardwalk.graph import cache
from shardwalk.graph.build import Allocator, ShardSpec, build_shard
from shardwalk.graph.feature_reading import with_features
from shardwalk.graph.memory_guard import Footprint, MemoryGuard, SpillFolder
from shardwalk.graph.store import Store
from shardwalk.parallel import Pool

Listing = dict[str, list[InputFile]]
"""The files behind each input path."""


def graph_settings(options: GraphOptions) -> dict[str, str]:
    """Returns the settings that shape the graph, on which workers and servers must agree."""
    return {
        "etype2files": ", ".join(sorted(options.etype2files)),
        "symmetry": str(options.symmetry).lower(),
        "shard_num": str(options.shard_num),
        "min_count": str(options.min_count),
        "weighting": options.stored_weighting,
        "slots": ", ".join(options.slots) or "empty",
        "dense_features": str(options.dense_features).lower(),
    }


def visible_inputs(options: GraphOptions) -> dict[str, str]:
    """Returns a digest of each relation's files, for those that this machine can read."""
    digests = {}
    for name, path in options.etype2files.items():
        try:
            digests[name] = content_digest(list_files(path))
        except UserError:
            continue
    return digests


def load_store(options: GraphOptions, inputs: Inputs | None = None) -> Store:
    """Loads the whole graph in this process."""
    return ShardLoader(options).load(inputs)


class ShardLoader:
    """Holds one graph server's shard, or the whole graph if `servers` is None.

    With a `footprint`, a load is refused unless the model fits beside the graph.
    """

    def __init__(
        self,
        config: GraphOptions,
        server_id: int = 0,
        servers: int | None = None,
        footprint: Footprint | None = None,
    ) -> None:
        self.config, self._servers, self._footprint = config, servers, footprint
        self.placement = ShardSpec(
            config.symmetry,
            config.shard_num,
            server_id,
            servers or 1,
            config.min_count,
            config.stored_weighting,
        )
        self.store: Store | None = None
        self.inputs: dict[str, str] = {}
        self.failure: ShardwalkError | None = None
        self.progress = Progress("Loading")
        self._version = ""
        self.is_whole = self._wants_whole = False
        self._refreshes = 0
        self._lock, self._loading = threading.Lock(), threading.RLock()

    def load(self, inputs: Inputs | None = None, whole: bool = False) -> Store:
        """Loads the configured files, or else the given inputs, which are never cached.

        With `whole`, the files' edges include those that `eval.hold_out` keeps from training.
        """
        with self._loading:
            self.progress, self.is_whole = Progress("Loading"), whole and self._holds_out
            self.store = self._load(inputs)
            return self.store

    def _load(self, inputs: Inputs | None) -> Store:
        options = self.config
        if inputs is not None:
            store = self._build(inputs, self._guard(mapped=False))
            return self._with_features(store, inputs.features)
        for name, path in (options.etype2files | options.ntype2files).items():
            log.debug("Reading %s from %s", name, path)
        listing = self._list_files()
        self._version = _version_of(listing)
        contents = {path: content_digest(listing[path]) for path in {*options.etype2files.values()}}
        self.inputs = {name: contents[path] for name, path in options.etype2files.items()}
        guard = self._guard(mapped=bool(options.cache_dir))
        store = self._through_cache(listing, guard) if options.cache_dir else self._read(guard)
        return self._with_features(store, feature_sources(options))

    def state(self) -> tuple[Store | None, ShardwalkError | None]:
        """Returns the shard, or why its load failed. Both are None until that is known."""
        with self._lock:
            if self._refreshes:
                return None, None
            return None if self.failure else self.store, self.failure

    def refresh(self, on_change: Callable[[], None], whole: bool = False) -> None:
        """Reloads the shard if its files or `whole` have changed, or if its last load failed.

        This returns at once, because even listing the files may take minutes on a slow store.
        """
        whole = whole and self._holds_out
        with self._lock:
            is_busy = self._refreshes or (self.store is None and self.failure is None)
            if is_busy and whole == self._wants_whole:
                return
            self._wants_whole = whole
            self._refreshes += 1
        threading.Thread(target=self._refresh, args=[on_change], daemon=True).start()

    @property
    def _holds_out(self) -> bool:
        return bool(self.config.eval and self.config.eval.hold_out)

    def _refresh(self, on_change: Callable[[], None]) -> None:
        with self._loading:
            try:
                self._reload_if_changed(on_change, self._wants_whole)
            except ShardwalkError as error:
                log.error("%s", error)
                self.failure = error
            except Exception as error:
                log.exception("the load failed")
                self.failure = JobError("loading", repr(error), "See that server's log.")
            finally:
                with self._lock:
                    self._refreshes -= 1

    def _reload_if_changed(self, on_change: Callable[[], None], whole: bool) -> None:
        self.failure, self.progress = None, Progress("Checking the input files")
        if whole != self.is_whole:
            log.info("Loading the graph %s its held-out edges.", "with" if whole else "without")
        elif self.store is None or self._version != _version_of(self._list_files()):
            log.info("The input files have changed.")
        else:
            return
        # The old graph is dropped first, because there may be no memory for two.
        self.store = None
        on_change()
        self.load(whole=whole)
        on_change()

    def _guard(self, mapped: bool) -> MemoryGuard:
        spills = SpillFolder(Path(tempfile.gettempdir()), "TMPDIR")
        if self.config.cache_dir:
            folder = Path(self.config.cache_dir, self.config.task_name).absolute()
            spills = SpillFolder(folder, "cache_dir")
        with writing_to(spills.path, spills.setting):
            spills.path.mkdir(parents=True, exist_ok=True)
            return MemoryGuard(self.config, self._servers, self._footprint, mapped, spills)

    def _build(self, inputs: Inputs, guard: MemoryGuard, zeros: Allocator = np.zeros) -> Store:
        with (
            writing_to(guard.spills.path, guard.spills.setting),
            Pool(self.config.thread_count) as pool,
        ):
            store = build_shard(inputs, self.placement, guard, pool, self.progress, zeros)
        self.progress.end()
        return store

    def _with_features(self, store: Store, sources: dict[NodeType, EdgeSource]) -> Store:
        if not sources:
            return store
        with Pool(self.config.thread_count) as pool:
            return with_features(store, sources, self.config, self.placement.servers, pool)

    def _read(self, guard: MemoryGuard, zeros: Allocator = np.zeros) -> Store:
        store = self._build(inputs_of(self.config, self.is_whole), guard, zeros)
        if self._version != _version_of(self._list_files()):
            remedy = "Run again once they are complete."
            raise JobError("etype2files", "the files changed while they were being read", remedy)
        return store

    def _through_cache(self, listing: Listing, guard: MemoryGuard) -> Store:
        spec = self.placement
        name = f"shard-{spec.server_id}-of-{spec.servers}{'-whole' if self.is_whole else ''}.bin"
        path = guard.spills.path / name
        key = self._cache_key(listing)

        def waiting() -> None:
            log.info("Waiting for the process that is writing %s", path)

        with writing_to(path.parent, "cache_dir"):
            if (store := cache.read_shard(path, key)) is None:
                with locked(path.with_name(f".{path.name}.lock"), waiting):
                    # Another process may have written the file while this one waited.
                    if (store := cache.read_shard(path, key)) is None:
                        return self._write_cache(path, key)
        guard.require_memory(store.size)
        log.info("The input has not changed, so the graph is mapped from %s", path)
        return store

    def _cache_key(self, listing: Listing) -> str:
        """Returns a digest of everything that decides what the shard holds."""
        options = self.config
        for file in (file for files in listing.values() for file in files):
            if not file.is_versioned:
                log.warning(
                    "%s has no date or ETag to show a change, so it is read again.", file.path
                )
                return secrets.token_hex(8)
        # The format is part of the key, so a file without a checksum is never trained on.
        paths = [options.etype2files, options.ntype2files, self.is_whole]
        return digest(
            [cache.FORMAT_VERSION, paths, self._version, self.placement, reading_settings(options)]
        )

    def _write_cache(self, path: Path, key: str) -> Store:
        why = "is out of date or damaged" if path.exists() else "is not there yet"
        log.info("Writing the cache %s, which %s", path, why)
        with cache.ShardWriter(path) as writer:
            # A new guard sees the disk space that the old file has just freed.
            return writer.commit(self._read(self._guard(mapped=True), writer.zeros), key)

    def _list_files(self) -> Listing:
        paths = {*self.config.etype2files.values(), *self.config.ntype2files.values()}
        return {path: list_files(path) for path in sorted(paths)}


def _version_of(listing: Listing) -> str:
    return digest([version_digest(files) for files in listing.values()])
