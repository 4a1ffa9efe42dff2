"""`shardwalk launch ssh`: reaches each host through the system's ssh."""

import shlex

from shardwalk.command import Flags
from shardwalk.config.settings import Config
from shardwalk.errors import UserError
from shardwalk.launch import agent
from shardwalk.launch.hosts import OnHosts

# ssh keeps an option's first value, so the user's options come before these.
_OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=3"]


def plan(
    flags: Flags, config: Config, workers: int | None, ssh: str, python: str, folder: str
) -> OnHosts:
    try:
        program = shlex.split(ssh) or ["ssh"]
    except ValueError as error:
        raise UserError("--ssh", str(error).lower(), "Quote it as for a shell.") from None
    # The remote shell parses this again. Only it knows where ~ is, so that stays unquoted.
    home = "~/" * python.startswith("~/")
    command = home + shlex.join([python.removeprefix(home), *agent.ARGV])
    options = [part for option in _OPTIONS for part in ("-o", option)]

    def agent_argv(host: str) -> list[str]:
        return [*program, "-T", *options, host, command]

    return OnHosts(flags, config, workers, agent_argv, folder, moved=["save_dir", "cache_dir"])
