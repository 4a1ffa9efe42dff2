"""The flags of `python -m param_server.aggregator`, and its start-up."""

from typing import Any

import click

from shardwalk import command


@click.command(context_settings=command.CONTEXT)
@command.server_flags()
@command.config_flags()
@command.cluster_flags()
def main(server_id: int | None, mode: str | None, bind: str | None, **shared: Any) -> None:
    """Sum nearby workers' gradients on their way to the parameter servers, until stopped."""
    from shardwalk.cluster.ip_list import Role
    from shardwalk.events import log
    from shardwalk.server_process import ServerProcess

    from .aggregation import AggregatorService

    process = ServerProcess(Role.AGGREGATOR, command.Flags(**shared), server_id, mode, bind)
    server, cluster = process.server, process.cluster
    param_servers = list(map(process.network.parameters, cluster.of(Role.PARAMETERS)))
    server.add(AggregatorService(param_servers, server, process.number, cluster.lines))
    with process.serving(lambda: server.usage().figures):
        server.set_ready(True)
        log.info("Aggregator %d is ready on %s", process.number, server.address)


if __name__ == "__main__":
    command.run_command(main, "python -m param_server.aggregator")
