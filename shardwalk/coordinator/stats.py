"""Converts a worker's statistics between their stored form and their message."""

import msgspec

from shardwalk.formats.job import WorkerStats
from shardwalk.rpc import params_pb2 as pb


def stats_message(stats: WorkerStats) -> pb.WorkerStats:
    return pb.WorkerStats(**msgspec.to_builtins(stats))


def stats_from(message: pb.WorkerStats) -> WorkerStats:
    return msgspec.convert(message, WorkerStats, from_attributes=True)
