"""`python -m param_server.aggregator`."""

import threading
from typing import Any

import click

from shardwalk import command


@click.command(context_settings=command.CONTEXT)
@command.server_flags()
@command.config_flags()
@command.cluster_flags()
def main(server_id: int | None, mode: str | None, bind: str | None, **shared: Any) -> None:
    """Sum nearby workers' gradients on their way to the parameter servers, until stopped."""
    from param_server.aggregation import AggregatorService
    from shardwalk.cluster import ranks
    from shardwalk.cluster.ip_list import Address, Role
    from shardwalk.events import log
    from shardwalk.monitoring import serving_metrics
    from shardwalk.params import aggregator_client, client
    from shardwalk.rpc.server import Server

    flags, number = command.Flags(**shared), ranks.server_id(Role.AGGREGATOR, server_id, mode)
    config = flags.config()
    network = flags.network(config)
    cluster = network.cluster
    member = cluster.server(Role.AGGREGATOR, number)
    server = Server(member, Address.parse(bind, "--bind") if bind else None, network.security)
    command.start_log(config, f"aggregator-{number}")
    param_servers = [network.connect(one, client.SERVICE) for one in cluster.of(Role.PARAMETERS)]
    server.add(
        aggregator_client.SERVICE, AggregatorService(param_servers, server, number, cluster.lines)
    )
    with (
        server.running(),
        serving_metrics(config, "aggregator", number, lambda: server.usage().figures),
    ):
        server.set_ready(True)
        log.info("Aggregator %d is ready on %s", number, bind or member.address)
        threading.Event().wait()


if __name__ == "__main__":
    command.run_command(main, "python -m param_server.aggregator")
