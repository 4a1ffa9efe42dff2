"""The flags of `python -m graph_server`."""

from typing import Any

import click

from shardwalk import command


@click.command(context_settings=command.CONTEXT)
@command.server_flags()
@command.config_flags(default="metapath2vec.yaml")
@command.cluster_flags()
@click.option("--shard_num", type=click.IntRange(1), help="Override the config's shard_num.")
def main(
    server_id: int | None, mode: str | None, bind: str | None, shard_num: int | None, **shared: Any
) -> None:
    """Load one shard of the graph, and serve walks and neighbours until stopped."""
    from .serve import serve

    if shard_num:
        shared["overrides"] += (f"shard_num={shard_num}",)
    serve(command.Flags(**shared), server_id, mode, bind)


if __name__ == "__main__":
    command.run_command(main, "python -m graph_server")
