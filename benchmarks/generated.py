"""Loads a generated graph straight from the generator, and accounts for what that took."""

import time
from dataclasses import dataclass, field
from typing import Any

from generator import Shop

from shardwalk._native import EdgeBatch
from shardwalk.config.schema import Relation
from shardwalk.config.settings import Config
from shardwalk.data.sources import Inputs
from shardwalk.graph.loader import ShardLoader
from shardwalk.graph.store import Store
from shardwalk.machine import memory_status

RELATION = "user2item"


@dataclass(frozen=True)
class TimedShop(Shop):
    drawing: list[float] = field(default_factory=list)

    def batch(self, span: range) -> EdgeBatch:
        started = time.thread_time()
        batch = super().batch(span)
        self.drawing.append(time.thread_time() - started)
        return batch


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    """Without the generator's."""
    peak_bytes: int
    adjacency_bytes: int
    stored_edges: int


def load_shop(
    shop: TimedShop, server_id: int = 0, servers: int = 1, **settings: Any
) -> tuple[Store, Cost]:
    config = Config(model="metapath2vec", etype2files={RELATION: "generated"}, **settings)
    shop.drawing.clear()
    started = time.process_time()
    store = ShardLoader(config, server_id, servers).load(Inputs({Relation.parse(RELATION): shop}))
    seconds = time.process_time() - started - sum(shop.drawing)
    return store, Cost(seconds, memory_status("VmHWM"), store.adjacency_bytes, store.stored_edges)
