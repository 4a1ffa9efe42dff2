"""What a service needs from the process around it."""

from shardwalk import machine


class Host:
    """A process that listens on no port. `rpc.server.Server` is the subclass that does."""

    def set_ready(self, ready: bool) -> None:
        pass

    def stop(self) -> None:
        pass

    def usage(self) -> machine.Usage:
        return machine.usage()


IN_PROCESS = Host()
