"""Chooses how messages are compressed. `auto` times the links and the codecs, and compares."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from shardwalk.config.settings import Config
from shardwalk.events import log
from shardwalk.graph.client import GraphClient
from shardwalk.models.registry import model_of
from shardwalk.params.client import ParameterClient
from shardwalk.rpc import graph_pb2
from shardwalk.rpc import params_pb2 as pb
from shardwalk.rpc.codecs import (
    CompressionOptions,
    decode_numbers,
    decode_rows,
    encode_numbers,
    encode_rows,
)

_FIXED = {
    "none": CompressionOptions(),
    "bf16": CompressionOptions(pb.BFLOAT16, pb.BFLOAT16),
    "int8": CompressionOptions(pb.INT8, pb.INT8, packs_rows=True, packs_nodes=True),
    "powersgd": CompressionOptions(
        pb.INT8, pb.INT8, packs_rows=True, packs_nodes=True, low_rank=True
    ),
}
_PROBE_BYTES = 1 << 20
_TRIAL_VALUES = 1 << 16
# A lossy encoding must save this many times its cost, because timings are rough and it adds noise.
_MARGIN = 4
_BITS = {pb.FLOAT32: 32, pb.BFLOAT16: 16, pb.INT8: 8}


def choose_compression(
    config: Config, graph: GraphClient, parameters: ParameterClient
) -> CompressionOptions:
    model, to_rows, to_graph = model_of(config), 0.0, 0.0
    if config.propagation == "full" and "propagation" in model.keys:
        # Feature split gives one process's result, unless it is asked to round.
        options = _FIXED["none" if config.compression in ("auto", "none") else "bf16"]
    elif config.compression != "auto":
        options = _FIXED[config.compression]
    elif model.family == "walk" and not model.pushes_gradients and not parameters.local:
        # Skip-gram's pairs are packed on any link, and its plan says when rows need 8 bits.
        options = _FIXED["bf16"]
    else:
        padding = bytes(_PROBE_BYTES)
        if not parameters.local:
            to_rows = max(
                _quickest(partial(one.describe, pb.DescribeRequest(padding=padding)))
                for one in {parameters.servers[0], parameters.servers[-1]}
            )
        if not graph.is_local:
            to_graph = max(
                _quickest(partial(one.describe, graph_pb2.DescribeRequest(padding=padding)))
                for one in {graph.servers[0], graph.servers[-1]}
            )
        options = options_for(
            to_rows / _PROBE_BYTES, to_graph / _PROBE_BYTES, graph.summary.nodes, config.embed_size
        )
    if parameters.local:
        return CompressionOptions(packs_nodes=options.packs_nodes and not graph.is_local)
    if to_rows:
        log.info(
            "The link to the rows carries %.0f Mbit/s, so they travel in %d bits.",
            8e-6 * _PROBE_BYTES / to_rows,
            _BITS[options.rows],
        )
    return options


def options_for(to_rows: float, to_graph: float, nodes: int, columns: int) -> CompressionOptions:
    """Choose the cheapest codecs, given each link's cost in seconds per byte."""
    if not (to_rows or to_graph):
        return CompressionOptions()
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((max(1, _TRIAL_VALUES // columns), columns), np.float32)
    numbers = rng.integers(nodes, size=_TRIAL_VALUES, dtype=np.uint32)

    def row_cost(encoding: pb.Encoding) -> float:
        seconds = _quickest(
            lambda: decode_rows(encode_rows(rows, encoding), encoding, np.empty_like(rows))
        )
        return to_rows * len(encode_rows(rows, encoding)) + seconds * (
            _MARGIN if encoding == pb.INT8 else 1
        )

    # float32 is never chosen, because bfloat16 is as cheap as a copy and costs no quality.
    encoding = min((pb.BFLOAT16, pb.INT8), key=row_cost)
    saved = numbers.nbytes - len(encode_numbers(numbers, True))
    packing = 2 * _quickest(lambda: decode_numbers(encode_numbers(numbers, True), True))
    return CompressionOptions(
        encoding,
        pb.BFLOAT16,
        to_rows * saved > packing,
        to_graph * saved > packing,
        encoding == pb.INT8,
    )


def _quickest(work: Callable[[], object], tries: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once() for _ in range(tries))
