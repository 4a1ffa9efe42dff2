"""Groups whose members are threads of the test, with parameter servers in the same process."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from shardwalk.config.settings import Config
from shardwalk.errors import StaleError
from shardwalk.formats.job import TableLayout, TableSpec
from shardwalk.formats.summary import TypeRows
from shardwalk.params.client import ParameterClient
from shardwalk.params.group import Group, Link
from shardwalk.params.service import ParameterService
from shardwalk.rpc import params_pb2 as pb


def open_servers(count, kind=ParameterService):
    config = Config(model="als", etype2files={})
    client = ParameterClient([kind(config, server_id=n, servers=count) for n in range(count)])
    client.open_tables("g", TableLayout([TypeRows("n", 0, 4)], [TableSpec("t", 1)], 0))
    return client


def in_group(work, size, servers):
    """Returns each member's result. A member that fails breaks the group, as a lost one does."""
    errors, is_broken = [], threading.Event()

    def check():
        if is_broken.is_set():
            raise StaleError("the lease has run out")

    def member(rank):
        lease = pb.Lease(generation="g", min_valid_token=1, unit=rank, members=size)
        try:
            return work(Group(Link(servers, lease, check, contextlib.nullcontext)))
        except Exception as error:
            errors.append(error)
            is_broken.set()

    with servers, ThreadPoolExecutor(size) as threads:
        results = list(threads.map(member, range(size)))
    if errors:
        raise errors[0]
    return results
