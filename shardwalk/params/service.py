"""Serves one range of the tables' rows. proto/params.proto states each call's contract."""

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from shardwalk.arrays import MESSAGE_BYTES, padded_width
from shardwalk.config.keys import FOLDER_NAME
from shardwalk.config.settings import Config
from shardwalk.durable import writing_to
from shardwalk.errors import StaleError, UserError
from shardwalk.events import log
from shardwalk.formats import checkpoint, run_record
from shardwalk.formats.job import TableLayout
from shardwalk.ids import Ids
from shardwalk.machine import allowed_memory
from shardwalk.parallel import Pool
from shardwalk.params.tables import Tables
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.calls import Busy, checking_request, require, usage_message
from shardwalk.rpc.common_pb2 import Empty
from shardwalk.rpc.host import IN_PROCESS, Host
from shardwalk.rpc.services import ParametersApi
from shardwalk.units import size_text

# The rest of the memory is for ids, messages, parts being written and the interpreter.
_TABLE_SHARE = 0.85
# Except while it saves, a job's coordinator calls Describe far more often than this.
_COORDINATOR_SILENCE_SECONDS = 5.0


class ParameterService(ParametersApi):
    """Holds one generation's tables at a time, and reads and writes this server's part files."""

    def __init__(
        self,
        config: Config,
        host: Host = IN_PROCESS,
        server_id: int = 0,
        servers: int = 1,
        cluster_lines: Sequence[str] = (),
    ) -> None:
        self._config, self._host, self._cluster_lines = config, host, cluster_lines
        self._server_id, self._servers = server_id, servers
        self._pool = Pool(config.thread_count)
        self._open: tuple[str, Tables] | None = None
        self._stopping, self._coordinator_due = False, 0.0

    def stay_for_last_save(self, seconds: float) -> None:
        """Ask the coordinator for a checkpoint, and wait until it closes the tables or is gone.

        The request goes in the reply to its next Describe. That connection is already open, whereas
        the coordinator's name may have stopped resolving by now.
        """
        self._stopping, deadline = True, time.monotonic() + seconds
        while self._open and time.monotonic() < min(deadline, self._coordinator_due):
            time.sleep(0.02)

    def tables(self, generation: str) -> Tables:
        held = self._open
        if held is None or held[0] != generation:
            raise StaleError("its tables have been rebuilt")
        return held[1]

    def metrics(self) -> dict[str, float]:
        held = self._open
        return self._host.usage().figures | {"table_bytes": held[1].size if held else 0}

    def describe(self, _: pb.DescribeRequest) -> pb.Description:
        held = self._open
        self._coordinator_due = time.monotonic() + _COORDINATOR_SILENCE_SECONDS
        return pb.Description(
            server_id=self._server_id,
            cluster=self._cluster_lines,
            generation=held[0] if held else "",
            table_bytes=held[1].size if held else 0,
            usage=usage_message(self._host.usage()),
            stopping=self._stopping,
        )

    def open(self, request: pb.OpenRequest) -> Empty:
        require(bool(request.generation), "a generation is needed")
        held = self._open
        if not request.layout:
            if held and held[0] == request.generation:
                self._open = None
        elif not held or held[0] != request.generation:
            if self._stopping:
                raise Busy("it is stopping")
            with checking_request():
                layout = msgspec.json.decode(request.layout, type=TableLayout)
            self._check_fit(layout)
            self._open = held = None
            tables = Tables(layout, self._server_id, self._servers, self._pool)
            self._open, self._coordinator_due = (request.generation, tables), math.inf
        return Empty()

    def put_ids(self, request: pb.PutIdsRequest) -> Empty:
        with checking_request():
            ids = Ids.unpack(request.id_text, request.id_offsets)
        self.tables(request.generation).put_ids(request.first_row, ids)
        return Empty()

    def pull(self, request: pb.Slice) -> pb.Rows:
        return pb.Rows(values=self.tables(request.generation).pull(request))

    def overwrite(self, request: pb.OverwriteRequest) -> Empty:
        tables = self.tables(request.slice.generation)
        (tables.stage if request.is_staged else tables.overwrite)(request.slice, request.values)
        return Empty()

    def gather(self, request: pb.GatherRequest) -> pb.Rows:
        return self.tables(request.generation).gather(request)

    def assign(self, request: pb.AssignRequest) -> Empty:
        self.tables(request.rows.generation).assign(request)
        return Empty()

    def push(self, request: pb.PushRequest) -> pb.PushReply:
        return pb.PushReply(applied=self.tables(request.rows.generation).push(request, self._pool))

    def copy(self, request: pb.CopyRequest) -> Empty:
        self.tables(request.generation).copy(request)
        return Empty()

    def exchange(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        return pb.ExchangeReply(pieces=self.tables(request.generation).relay.exchange(request))

    def commit(self, request: pb.CommitRequest) -> Empty:
        self.tables(request.generation).relay.commit(request.group)
        return Empty()

    def save(self, request: pb.SaveRequest) -> pb.PartList:
        folder = self._folder(request.task, request.checkpoint)
        self._coordinator_due = math.inf
        with writing_to(folder, "save_dir"):
            parts = self.tables(request.generation).save(folder)
        if self._cluster_lines:
            log.info("Wrote %s of parts to %s", size_text(sum(part.size for part in parts)), folder)
        return pb.PartList(parts=msgspec.json.encode(parts))

    def verify(self, request: pb.PartList) -> pb.PartList:
        folder = self._folder(request.task, request.checkpoint)
        with checking_request():
            parts = msgspec.json.decode(request.parts, type=list[checkpoint.Part])
        intact = [part for part in parts if checkpoint.is_intact(folder, part)]
        return pb.PartList(parts=msgspec.json.encode(intact))

    def prune(self, request: pb.PruneRequest) -> Empty:
        self.tables(request.generation)
        checkpoint.prune(self._folder(request.task), request.keep)
        return Empty()

    def manifests(self, request: pb.ManifestsRequest) -> pb.ManifestsReply:
        found = checkpoint.list_checkpoints(self._folder(request.task))
        return pb.ManifestsReply(
            manifests=[msgspec.json.encode(one.manifest) for one in found],
            folder=str(self._folder(request.task)),
        )

    def read_part(self, request: pb.ReadPartRequest) -> pb.ReadPartReply:
        require(bool(re.search(checkpoint.PART_NAME, request.part)), "not a part's name")
        path = self._folder(request.task, request.checkpoint) / request.part
        if not path.exists() or request.offset >= path.stat().st_size:
            return pb.ReadPartReply()
        with path.open("rb") as file:
            file.seek(request.offset)
            return pb.ReadPartReply(data=file.read(MESSAGE_BYTES))

    def share_record(self, request: pb.ShareRecordRequest) -> pb.ShareRecordReply:
        folder = self._folder(request.task)
        with checking_request():
            return pb.ShareRecordReply(records=run_record.remember(folder, request.record))

    def stop(self, _: Empty) -> Empty:
        self._host.stop()
        return Empty()

    def _folder(self, task: str, name: str | None = None) -> Path:
        """Check the caller's names, so that the folder is always inside this server's save_dir."""
        require(bool(re.search(FOLDER_NAME, task)), "not a task's name")
        require(name is None or bool(re.search(checkpoint.NAME, name)), "not a checkpoint's name")
        return Path(self._config.save_dir, task, name or "")

    def _check_fit(self, layout: TableLayout) -> None:
        widths = [padded_width(t.columns) if t.padded else t.columns for t in layout.tables]
        whole, limit = 4 * layout.nodes * sum(widths), allowed_memory()
        if whole / self._servers > _TABLE_SHARE * limit:
            raise UserError(
                "memory",
                f"this process's rows need {size_text(whole / self._servers)}, "
                f"and it may use {size_text(limit)} in all",
                f"Use {int(whole / (_TABLE_SHARE * limit)) + 1} parameter servers with that much "
                "each, or lower embed_size.",
            )
