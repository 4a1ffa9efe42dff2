"""What the three kinds of server do alike: find their line in the list, listen, and wait."""

import contextlib
import time
from collections.abc import Callable, Iterator

from shardwalk.cluster import ranks
from shardwalk.cluster.address import Address
from shardwalk.cluster.ip_list import Role
from shardwalk.command import Flags, start_log
from shardwalk.config.loading import Check
from shardwalk.monitoring import Metrics, serving_metrics
from shardwalk.rpc.server import Server


class ServerProcess:
    """A server's config, its cluster, and its port, which is bound but not yet served."""

    def __init__(
        self,
        role: Role,
        flags: Flags,
        server_id: int | None,
        mode: str | None,
        bind: str | None,
        check: Check | None = None,
    ) -> None:
        self._role, self.config = role, flags.config(check=check)
        self.number = ranks.server_id(role, server_id, mode)
        self.network = flags.network(self.config)
        self.cluster = self.network.cluster
        member = self.cluster.server(role, self.number)
        place = "--bind" if bind else member.place
        address = Address.parse(bind, place) if bind else self.cluster.listen_address(member)
        address = address.resolved(place, self.config.wait_seconds)
        self.server = Server(address, place, self.network.security)
        start_log(self.config, f"{role.process}-{self.number}")

    @contextlib.contextmanager
    def serving(
        self, metrics: Metrics, on_stop: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Start to serve, run the block, and then go on serving until a signal or a Stop call."""
        with (
            self.server.running(on_stop),
            serving_metrics(self.config, self._role.process, self.number, metrics),
        ):
            yield
            # Python handles a signal only when this thread wakes. An endless wait would miss one
            # that came just before it, or that went to another thread.
            while True:
                time.sleep(0.2)
