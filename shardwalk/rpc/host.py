"""What a service needs from the process around it."""

from shardwalk import machine


class Host:
    """A process that makes direct calls only. rpc_server.Server is the one that listens."""

    def set_ready(self, ready: bool) -> None:
        pass

    def stop(self) -> None:
        pass

    def usage(self) -> machine.Usage:
        return machine.usage()
