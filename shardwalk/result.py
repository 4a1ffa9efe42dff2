"""Defines the result of a finished job."""

import msgspec

from shardwalk.formats.job import WorkerRecord
from shardwalk.machine import Usage
from shardwalk.training.warm.drift import WarmReport


class RunResult(msgspec.Struct, kw_only=True):
    """What `--json` prints. The names of its fields are a promise to users."""

    job_id: str
    checkpoint: str
    embeddings: str
    nodes: dict[str, int]
    pairs: int
    wire_bytes: int
    workers: list[WorkerRecord]
    graph_servers: list[Usage]
    param_servers: list[Usage]
    run: Usage
    warm_start: WarmReport | None
    eval: dict[str, object] | None
    seconds: float = 0.0
