"""A parameter server's life: bind, then serve job after job until stopped."""

import threading

from shardwalk.cluster.ip_list import Address, Role
from shardwalk.command import Flags, start_log
from shardwalk.config.settings import Config
from shardwalk.coordinator.service import LAST_SAVE_SECONDS, CoordinatorService
from shardwalk.events import log
from shardwalk.monitoring import serving_metrics
from shardwalk.params.client import COORDINATOR, SERVICE, ParameterClient
from shardwalk.params.service import ParameterService
from shardwalk.rpc.calls import Direct
from shardwalk.rpc.server import Server


def serve(flags: Flags, config: Config, server_id: int, bind: str | None) -> None:
    network = flags.network(config)
    member = network.cluster.server(Role.PARAMETERS, server_id)
    members = network.cluster.of(Role.PARAMETERS)
    server = Server(member, Address.parse(bind, "--bind") if bind else None, network.security)
    start_log(config, f"param_server-{server_id}")
    service = ParameterService(config, server, server_id, len(members), network.cluster.lines)
    server.add(SERVICE, service)
    coordinator = None
    if server_id == 0:
        others = [network.connect(other, SERVICE) for other in members[1:]]
        coordinator = CoordinatorService(
            config.save_dir, ParameterClient([Direct(service), *others])
        )
        server.add(COORDINATOR, coordinator)

    def figures() -> dict[str, float]:
        return service.figures() | (coordinator.figures() if coordinator else {})

    with server.running(), serving_metrics(config, "param_server", server_id, figures):
        server.set_ready(True)
        log.info("Parameter server %d is ready on %s", server_id, bind or member.address)
        log.info("It keeps its part files under %s", config.save_dir)
        threading.Event().wait()
    if coordinator:
        coordinator.shut_down(save=True, seconds=LAST_SAVE_SECONDS)
