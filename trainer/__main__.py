"""The flags of `python -m trainer`."""

from typing import Any

import click

from shardwalk import command


@click.command(context_settings=command.CONTEXT)
@command.config_flags()
@command.cluster_flags()
@click.option(
    "--worker_id", type=click.IntRange(0, 1 << 20), help="By default, its rank, or one is given."
)
@command.mode_flag()
@click.option(
    "--workers", type=click.IntRange(1, 4096), default=1, help="How many workers to expect in all."
)
@click.option("--run_id", default="", hidden=True)
def main(worker_id: int | None, mode: str | None, workers: int, run_id: str, **shared: Any) -> None:
    """Train as one worker, and leave a checkpoint of part files."""
    from shardwalk.cluster.ip_list import Role
    from shardwalk.cluster.ranks import find_rank
    from shardwalk.training.session import WorkerOptions

    from .standalone import train

    if worker_id is None and (rank := find_rank(Role.WORKER, needs_mpi=mode == "mpi")):
        worker_id, workers = rank.number, max(workers, rank.of)
    train(command.Flags(**shared), WorkerOptions(worker_id, workers, run_id))


if __name__ == "__main__":
    command.run_command(main, "python -m trainer")
