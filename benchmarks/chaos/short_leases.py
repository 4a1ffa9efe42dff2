"""Shortens the product's waits, in a process that imports this before the product."""

from chaos.roles import LEASE_SECONDS
from shardwalk.coordinator import workers
from shardwalk.data import blocks

workers.HEARTBEAT_SECONDS, workers.SILENCE_SECONDS = LEASE_SECONDS / 10, LEASE_SECONDS
blocks.BLOCK_CHARACTERS = 1500

# These modules copy the constants above, so they are imported after those are set.
from graph_server import serve  # noqa: E402
from shardwalk.coordinator import job  # noqa: E402
from shardwalk.data import shares  # noqa: E402
from shardwalk.graph import team  # noqa: E402

job._RIVAL_SECONDS, job._GATHER_SECONDS = LEASE_SECONDS / 4, LEASE_SECONDS
serve._LOADING_RETRY_SECONDS = LEASE_SECONDS
team._GRACE_SECONDS, team.patience = LEASE_SECONDS / 4, lambda _: LEASE_SECONDS / 2
# Even the toy shop's files are then divided among the servers.
shares.MIN_CUT_BYTES = 2000
