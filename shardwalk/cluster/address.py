"""A host and a port: parsing it, resolving it, and checking that a server can listen on it."""

import contextlib
import errno
import ipaddress
import re
import socket
import time
from dataclasses import dataclass
from functools import cached_property

from shardwalk.errors import JobError, UserError, excerpt
from shardwalk.events import log

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Address:
    """A name or an IP address. Only a worker's has no port."""

    host: str
    port: int | None

    @staticmethod
    def parse(text: str, place: str, needs_port: bool = True) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]*))(?::(\d{1,5}))?", text, re.ASCII)
        port = int(match[3]) if match and match[3] else None
        if not match or (needs_port and port is None) or not (port is None or 0 < port < 65536):
            remedy = "Write host:port, such as 10.0.0.1:8813, with a port from 1 to 65535."
            raise UserError(place, f"{excerpt(text)} is not an address", remedy)
        return Address((match[1] or match[2]).lower(), port)

    @cached_property
    def ips(self) -> frozenset[IpAddress]:
        """The result of one look-up. It is empty if the name did not resolve then."""
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
            return frozenset(ipaddress.ip_address(entry[4][0]) for entry in found)
        return frozenset()

    @property
    def is_loopback(self) -> bool:
        return bool(self.ips) and all(ip.is_loopback for ip in self.ips)

    @property
    def is_own_name(self) -> bool:
        """Whether this is a machine's name that resolves to loopback on that machine alone.

        Debian and Ubuntu put `127.0.1.1 <hostname>` in /etc/hosts.
        """
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(self.host)
            return False
        return self.is_loopback and "localhost" not in re.split(r"[.\d-]", self.host)

    def resolved(self, place: str, seconds: float) -> "Address":
        """Wait for the name to resolve. A new pod's or machine's name may take a while to."""
        address, started = self, time.monotonic()
        while not address.ips:
            if time.monotonic() - started >= seconds:
                cause = f"the name {self.host} does not resolve"
                raise JobError(place, cause, "Correct it, or use the machine's IP address.")
            if address is self:
                log.info("Waiting for the name %s to resolve (%s)", self.host, place)
            time.sleep(0.5)
            address = Address(self.host, self.port)
        return address

    def check_bindable(self, place: str) -> None:
        """Try a bind, because gRPC gives no reason when one fails, and accepts a partial one."""
        failures = []
        for ip in self.ips:
            try:
                with socket.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET) as trial:
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    trial.bind((str(ip), self.port))
            except OSError as error:
                failures.append(error)
        if any(error.errno == errno.EADDRINUSE for error in failures):
            raise UserError(
                place,
                f"port {self.port} is in use on {self.host}",
                "If an earlier server holds it, see `shardwalk status` and end it with "
                "`shardwalk stop`. Otherwise choose another port.",
            )
        if len(failures) < len(self.ips):
            return
        if failures[0].errno == errno.EADDRNOTAVAIL:
            raise UserError(
                place,
                f"{self} is not an address of this machine",
                "Pass the --server_id of this machine's line, or --bind behind a port mapping.",
            )
        cause = f"cannot listen on {self}: {failures[0].strerror}"
        raise UserError(place, cause, "Choose another address or port.")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"
