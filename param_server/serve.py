"""Runs a parameter server: binds its port, and serves job after job until it is stopped."""

import numpy as np

from shardwalk.cluster.ip_list import Role
from shardwalk.command import Flags
from shardwalk.coordinator.service import CoordinatorService
from shardwalk.events import log
from shardwalk.params.client import ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.server_process import ServerProcess
from shardwalk.signals import LAST_SAVE_SECONDS


def serve(flags: Flags, server_id: int | None, mode: str | None, bind: str | None) -> None:
    # Once glibc has freed a block of this size, it keeps twice that for reuse. Otherwise it gives
    # each message's memory back to the system, and the next must fault it in again.
    np.empty(24 << 20, np.uint8)
    process = ServerProcess(Role.PARAMETERS, flags, server_id, mode, bind)
    config, server, members = process.config, process.server, process.cluster.of(Role.PARAMETERS)
    service = ParameterService(config, server, process.number, len(members), process.cluster.lines)
    server.add(service)
    coordinator = None
    if process.number == 0:
        every = ParameterClient([service, *map(process.network.parameters, members[1:])])
        server.add(coordinator := CoordinatorService(config.save_dir, every))

    def metrics() -> dict[str, float]:
        return service.metrics() | (coordinator.metrics() if coordinator else {})

    def save_before_leaving() -> None:
        if coordinator:
            coordinator.shut_down(save=True, seconds=LAST_SAVE_SECONDS)
        else:
            service.stay_for_last_save(LAST_SAVE_SECONDS)

    with process.serving(metrics, save_before_leaving):
        server.set_ready(True)
        log.info("Parameter server %d is ready on %s", process.number, server.address)
        log.info("It keeps its part files under %s", config.save_dir)
