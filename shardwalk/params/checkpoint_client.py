"""Checkpoint files on the parameter servers' disks, which may be separate from the caller's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from shardwalk.formats.checkpoint import Checkpoint, Manifest, Part, decode_manifest
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.services import ParametersApi


class CheckpointClient:
    """Has the servers write, verify, send and delete part files."""

    def __init__(self, servers: Sequence[ParametersApi]) -> None:
        self.servers = servers

    def save(self, generation: str, task: str, name: str) -> list[Part]:
        request = pb.SaveRequest(generation=generation, task=task, checkpoint=name)
        with ThreadPoolExecutor(len(self.servers)) as calls:
            replies = calls.map(lambda server: server.save(request), self.servers)
            return [part for reply in replies for part in _parts(reply)]

    def prune(self, generation: str, task: str, keep: list[str]) -> None:
        # Server 0 goes first, because it has the manifests.
        for server in self.servers:
            server.prune(pb.PruneRequest(generation=generation, task=task, keep=keep))

    def lost_parts(self, manifest: Manifest) -> list[Part]:
        """Return the parts that no server can read."""
        lost = manifest.parts
        for server in self.servers:
            request = pb.PartList(
                task=manifest.job.task, checkpoint=manifest.name, parts=msgspec.json.encode(lost)
            )
            intact = set(_parts(server.verify(request)))
            lost = [part for part in lost if part not in intact]
        return lost

    def checkpoints(self, task: str) -> list[Checkpoint]:
        """List the task's checkpoints, the newest first, with their folders on server 0."""
        reply = self.servers[0].manifests(pb.ManifestsRequest(task=task))
        manifests = [decode_manifest(data, self.servers[0]) for data in reply.manifests]
        return [self.checkpoint(str(Path(reply.folder).parent), one) for one in manifests]

    def checkpoint(self, save_dir: str, manifest: Manifest) -> Checkpoint:
        """Open a checkpoint. Parts that are not under `save_dir` are fetched from the servers."""
        folder = Path(save_dir, manifest.job.task, manifest.name)
        return Checkpoint(folder, manifest, partial(self._fetch, manifest))

    def share_record(self, task: str, record: bytes) -> bytes:
        """Give server 0 an output's record of runs, which may be empty, and get all that it has."""
        return self.servers[0].share_record(pb.ShareRecordRequest(task=task, record=record)).records

    def _fetch(self, manifest: Manifest, part: Part) -> bytes | None:
        request = pb.ReadPartRequest(
            task=manifest.job.task, checkpoint=manifest.name, part=part.file
        )
        for server in self.servers:
            pieces, request.offset = [], 0
            while request.offset < part.size and (data := server.read_part(request).data):
                pieces.append(data)
                request.offset += len(data)
            if pieces:
                return b"".join(pieces)
        return None


def _parts(reply: pb.PartList) -> list[Part]:
    return msgspec.json.decode(reply.parts, type=list[Part])
