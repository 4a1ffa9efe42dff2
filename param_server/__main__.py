"""The flags of `python -m param_server`."""

from typing import Any

import click

from shardwalk import command


@click.command(context_settings=command.CONTEXT)
@command.server_flags()
@command.config_flags()
@command.cluster_flags()
def main(server_id: int | None, mode: str | None, bind: str | None, **shared: Any) -> None:
    """Hold a share of the rows, job after job, until stopped. Number 0 also leases out the work."""
    from .serve import serve

    serve(command.Flags(**shared), server_id, mode, bind)


if __name__ == "__main__":
    command.run_command(main, "python -m param_server")
