"""Checks the held-out file before training, when a mistake costs seconds and not a night."""

from graph_server.sources import held_out_source
from shardwalk_core.errors import UserError
from shardwalk_core.schema import Schema
from shardwalk_core.settings import Config


def check_held_out(config: Config) -> None:
    if config.eval is None:
        return
    source = held_out_source(config, Schema.of(config).relation(config.eval.etype, "eval.etype"))
    if not sum(len(parse()) for _, parse in source.batches()):
        raise UserError(config.eval.test, "there is no edge here", "Check eval.test.")
