"""Loads this process's shard from the inputs or the cache, and reloads it when they change."""

import contextlib
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardwalk.config.graph import GraphOptions
from shardwalk.config.schema import NodeType, Relation
from shardwalk.data.files import (
    SAMPLE_BYTES,
    InputFile,
    checksum_of,
    content_digest,
    list_files,
    samples_of,
    version_digest,
)
from shardwalk.data.shares import ALONE, Readers
from shardwalk.data.sources import EdgeSource, Inputs, feature_sources, inputs_of, reading_settings
from shardwalk.durable import locked, writing_to
from shardwalk.errors import JobError, ShardwalkError, UserError
from shardwalk.events import Progress, log
from shardwalk.formats.summary import digest
from shardwalk.graph import cache
from shardwalk.graph.build import Allocator, ShardBuilder, ShardSpec
from shardwalk.graph.feature_reading import with_features
from shardwalk.graph.memory_guard import Footprint, MemoryGuard, SpillFolder
from shardwalk.graph.scan import Scan, Scanner
from shardwalk.graph.store import Store
from shardwalk.graph.team import Peers, Team
from shardwalk.parallel import Pool
from shardwalk.paths import is_url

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


@dataclass
class KeptScan:
    """The scan behind a training graph. It gives the held-out edges and the whole graph too."""

    scan: Scan | None
    """None once the whole graph has used it up."""
    version: str
    inputs: dict[str, str]


class ShardLoader:
    """Holds one graph server's shard, or the whole graph if `servers` is None.

    With a `footprint`, a load is refused unless the model fits beside the graph. Without
    `peers`, a server reads all the input itself.
    """

    def __init__(
        self,
        config: GraphOptions,
        server_id: int = 0,
        servers: int | None = None,
        footprint: Footprint | None = None,
        peers: Peers | None = None,
    ) -> None:
        self.peers = peers or Peers(server_id)
        self.kept_scan: KeptScan | None = None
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
            self.is_whole = whole and self._holds_out
            self.progress = Progress("Loading" + " with the held-out edges" * self.is_whole)
            try:
                self.store = self._load(inputs)
            finally:
                self.peers.may_load = False
            return self.store

    def load_held_out(self, kept: KeptScan, relation: Relation) -> bool:
        """Loads only a relation's held-out edges, if the scan is still there."""
        scan = kept.scan and kept.scan.only_held_out(relation)
        # With no edge, the reading of the files says why.
        if not scan or not scan.totals()[relation].edges:
            return False
        with self._guard(mapped=False) as guard, Pool(self.config.thread_count) as pool:
            builder = ShardBuilder(scan, self.placement, guard, pool, self.progress)
            self.store = builder.build(keeps_scan=True)
        return True

    def _load(self, inputs: Inputs | None) -> Store:
        options = self.config
        if inputs is not None:
            with self._guard(mapped=False) as guard:
                team = Team(guard.spills.path, self.placement.server_id)
                store = self._build(inputs, team, guard)
            return self._with_features(store, inputs.features)
        for name, path in (options.etype2files | options.ntype2files).items():
            log.debug("Reading %s from %s", name, path)
        listing = self._list_files()
        self._version = _version_of(listing)
        store = self._through_cache(listing) if options.cache_dir else self._read(listing)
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
            self.peers.may_load = True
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
                    self.peers.may_load = self._refreshes > 0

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

    def _spill_folder(self) -> SpillFolder:
        if self.config.cache_dir:
            folder = Path(self.config.cache_dir, self.config.task_name).absolute()
            return SpillFolder(folder, "cache_dir")
        return SpillFolder(Path(tempfile.gettempdir()), "TMPDIR")

    @contextlib.contextmanager
    def _guard(self, mapped: bool, readers: int = 1) -> Iterator[MemoryGuard]:
        """Within the block, a failed write is blamed on the spills' folder."""
        spills = self._spill_folder()
        with writing_to(spills.path, spills.setting):
            spills.path.mkdir(parents=True, exist_ok=True)
            yield MemoryGuard(self.config, self._servers, self._footprint, mapped, spills, readers)

    def _build(
        self, source: Inputs | Scan, team: Team, guard: MemoryGuard, zeros: Allocator = np.zeros
    ) -> Store:
        # glibc keeps freed memory for reuse up to twice the largest block that it has seen freed.
        # Freeing a large one now saves the page faults of fresh buffers for each block of a file.
        np.empty(16 << 20, np.uint8)
        options = self.config
        with Pool(options.thread_count) as pool, team.disconnecting_at_a_signal():
            if isinstance(source, Inputs):
                scanner = Scanner(source, options, team, guard, pool, self.progress)
                source = scanner.run(keeps_held_out=self._servers is None)
            builder = ShardBuilder(source, self.placement, guard, pool, self.progress, zeros)
            keeps = bool(source.held_out) and guard.has_disk_for_two(builder.size())
            # Features are matched with the ids of all the nodes.
            store = builder.build(all_ids=options.has_features, keeps_scan=keeps)
        self.kept_scan = KeptScan(source, self._version, self.inputs) if keeps else None
        self.progress.end()
        return store

    def _with_features(self, store: Store, sources: dict[NodeType, EdgeSource]) -> Store:
        if not sources:
            return store
        with Pool(self.config.thread_count) as pool:
            return with_features(store, sources, self.config, self.placement.servers, pool)

    def _read(self, listing: Listing, cached: tuple[Path, str] | None = None) -> Store:
        """Reads the files with any peers that need them too. `cached` is a cache's path and key."""
        options, spills = self.config, self._spill_folder()
        paths = sorted(options.etype2files.items()) + sorted(options.ntype2files.items())
        inputs = [(name, listing[path]) for name, path in paths]
        settings = graph_settings(options) | reading_settings(options)
        parts = [
            (name, [(file.size, file.suffix, file.member, file.partitions) for file in files])
            for name, files in inputs
        ]
        key = digest([settings, self.placement.servers, self.is_whole, parts])
        files = list({file.path: file for _, of_input in inputs for file in of_input}.values())

        def read(team: Team) -> Store:
            if not _have_same_bytes(files, team):
                log.warning("the graph servers' files differ, so each reads all of its own.")
                team = Team(team.folder, team.server_id)
            with contextlib.ExitStack() as stack:
                writer = stack.enter_context(cache.ShardWriter(cached[0])) if cached else None
                # A guard that is made now sees the disk space that an old cache has just freed.
                guard = stack.enter_context(self._guard(bool(cached), team.size))
                store = self._read_with(team, listing, guard, writer.zeros if writer else np.zeros)
                return writer.commit(store, cached[1]) if writer and cached else store

        with writing_to(spills.path, spills.setting):
            size = sum(file.size for file in files)
            return self.peers.together(read, spills.path, key, size, self._refreshes > 0)

    def _read_with(
        self, team: Team, listing: Listing, guard: MemoryGuard, zeros: Allocator
    ) -> Store:
        kept = self.kept_scan
        if self.is_whole and kept and kept.scan and kept.version == self._version:
            scan, kept.scan, self.inputs = kept.scan.whole(), None, kept.inputs
            return self._build(scan, team, guard, zeros)
        self.inputs = self._content_digests(listing, team)
        store = self._build(inputs_of(self.config, self.is_whole, team), team, guard, zeros)
        # This also keeps each member's spill until the others have all that they need from it.
        if any(team.gather(self._version != _version_of(self._list_files()), bool)):
            remedy = "Run again once they are complete."
            raise JobError("etype2files", "the files changed while they were being read", remedy)
        return store

    def _content_digests(self, listing: Listing, readers: Readers) -> dict[str, str]:
        """Returns `content_digest` of each relation's files. Each reader samples some of them."""
        paths = sorted(self.config.etype2files.items())
        shares = {path: listing[path][readers.rank :: readers.size] for _, path in paths}
        own = {path: samples_of(files) for path, files in shares.items()}
        gathered = readers.gather({name: own[path] for name, path in paths}, dict[str, list[str]])
        return {
            name: digest(sorted(sample for theirs in gathered for sample in theirs[name]))
            for name, _ in paths
        }

    def _through_cache(self, listing: Listing) -> Store:
        spec = self.placement
        name = f"shard-{spec.server_id}-of-{spec.servers}{'-whole' if self.is_whole else ''}.bin"
        path, key = self._spill_folder().path / name, self._cache_key(listing)

        def waiting() -> None:
            log.info("Waiting for the process that is writing %s", path)

        with self._guard(mapped=True) as guard:
            if (store := cache.read_shard(path, key)) is None:
                with locked(path.with_name(f".{path.name}.lock"), waiting):
                    # Another process may have written the file while this one waited.
                    if (store := cache.read_shard(path, key)) is None:
                        why = "is out of date or damaged" if path.exists() else "is not there yet"
                        log.info("Writing the cache %s, which %s", path, why)
                        return self._read(listing, (path, key))
        self.peers.may_load = False
        guard.require_memory(store.size)
        self.inputs = self._content_digests(listing, ALONE)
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
        paths = [options.etype2files, options.ntype2files, self.is_whole]
        if options.has_features and self.placement.servers > 1:
            paths.append("with all ids")
        version = digest([version_digest(files, SAMPLE_BYTES) for files in listing.values()])
        return digest(
            [cache.OLDEST_USED, paths, version, self.placement, reading_settings(options)]
        )

    def _list_files(self) -> Listing:
        paths = {*self.config.etype2files.values(), *self.config.ntype2files.values()}
        return {path: list_files(path) for path in sorted(paths)}


def _version_of(listing: Listing) -> str:
    return digest([version_digest(files) for files in listing.values()])


def _have_same_bytes(files: list[InputFile], team: Team) -> bool:
    """Each member parses only a part, so copies are read whole to compare their checksums."""
    if team.size == 1:
        return True
    # A date alone does not tell one object from another, as an ETag or an inode does.
    marks = [(file.version or team.attempt, is_url(file.path) and file.path) for file in files]
    if len(set(team.gather(digest(marks), str))) == 1:
        return True
    log.info("Comparing the checksums of the graph servers' copies of the files")
    return len(set(team.gather(digest(list(map(checksum_of, files))), str))) == 1
