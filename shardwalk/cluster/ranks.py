"""Finds this process's rank under mpirun, torchrun, srun, an Indexed Job or Paddle."""

import os
from dataclasses import dataclass

from shardwalk.cluster.ip_list import Role
from shardwalk.environment import whole_number
from shardwalk.errors import UserError
from shardwalk.events import log
from shardwalk.graph4rec import paddle
from shardwalk.machine import allowed_cores

_MPI = [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]
# The innermost launcher comes first, since torchrun and mpirun are often started by srun.
_RANKS = [
    ("RANK", "WORLD_SIZE"),
    *_MPI,
    # A batch script has SLURM_PROCID too, but only srun's tasks have a step.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


@dataclass(frozen=True)
class Rank:
    """This process's number, and how many processes of its role the launcher started."""

    number: int
    of: int = 1


def find_rank(role: Role, needs_mpi: bool = False) -> Rank | None:
    if not needs_mpi and paddle.is_present():
        return Rank(*paddle.rank(role is Role.WORKER, role is Role.PARAMETERS))
    for number, count in _MPI if needs_mpi else _RANKS:
        if number in os.environ and count in os.environ:
            return Rank(whole_number(number), whole_number(count))
    if needs_mpi:
        remedy = "Start it as `mpirun --bind-to none -np N python -m …`, or leave --mode out."
        raise UserError("--mode mpi", "mpirun has given this process no rank", remedy)
    if "JOB_COMPLETION_INDEX" in os.environ:
        return Rank(whole_number("JOB_COMPLETION_INDEX"))
    return None


def team_rank() -> Rank | None:
    """Return this worker's rank, if it is one of several that were given a rendezvous."""
    rank = find_rank(Role.WORKER) if "MASTER_ADDR" in os.environ else None
    return rank if rank and rank.of > 1 else None


def server_id(role: Role, given: int | None, mode: str | None) -> int:
    if given is not None:
        return given
    rank = find_rank(role, needs_mpi=mode == "mpi")
    return rank.number if rank else 0


def share_of_cores() -> int | None:
    """Divide this machine's cores among the processes of one role that a launcher put here."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return max(1, allowed_cores() // max(1, whole_number("LOCAL_WORLD_SIZE")))
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        peers = max(1, whole_number("OMPI_COMM_WORLD_LOCAL_SIZE"))
        share = max(1, (os.cpu_count() or 1) // peers)
        if len(os.sched_getaffinity(0)) == 1 < share:
            log.warning("mpirun has bound this process to one core. Pass it `--bind-to none`.")
        return min(share, allowed_cores())
    return None
