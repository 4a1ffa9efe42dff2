"""`shardwalk launch ssh`."""

import shlex

from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.launch import agent
from shardwalk.launch.hosts import OnHosts

# ssh keeps an option's first value, so the user's words come before these.
_OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=3"]


def plan(
    flags: Flags, config: Config, workers: int | None, ssh: str, python: str, folder: str
) -> OnHosts:
    try:
        program = shlex.split(ssh) or ["ssh"]
    except ValueError as error:
        raise UserError("--ssh", str(error).lower(), "Quote it as for a shell.") from None
    # The remote shell parses this again. It alone knows where ~ is.
    home = "~/" * python.startswith("~/")
    command = home + shlex.join([python.removeprefix(home), *agent.WORDS])
    options = [word for option in _OPTIONS for word in ("-o", option)]

    def reach(host: str) -> list[str]:
        return [*program, "-T", *options, host, command]

    return OnHosts.plan(flags, config, workers, reach, folder, moved=["save_dir", "cache_dir"])
