"""Runs graph servers as threads that call each other directly."""

from concurrent.futures import ThreadPoolExecutor

from shardwalk.graph import team
from shardwalk.graph.client import GraphClient
from shardwalk.graph.loader import ShardLoader
from shardwalk.graph.service import GraphService
from shardwalk.rpc import graph_pb2 as pb
from shardwalk.rpc.calls import Unreachable


class Cluster:
    """Graph servers that are threads. Each call goes to whichever service now has that place."""

    def __init__(self, servers):
        self.services, self.on_fetch = [None] * servers, lambda server: None
        self._stubs = [Stub(self, server) for server in range(servers)]
        self._threads = ThreadPoolExecutor(2 * servers)

    def start(self, server, config):
        peers = team.Peers(server, self._stubs, self._stubs, wait_seconds=120)
        shard = ShardLoader(config, server, len(self._stubs), peers=peers)
        self.services[server] = GraphService(shard)
        return self._threads.submit(shard.load)

    def graph(self):
        described = [one.describe(pb.DescribeRequest()) for one in self.services]
        return GraphClient(self.services, described)


class Stub:
    def __init__(self, cluster, server):
        self._cluster, self._server = cluster, server

    def roll_call(self, request):
        return self._service().roll_call(request)

    def fetch(self, request):
        self._cluster.on_fetch(self._server)
        return self._service().fetch(request)

    def _service(self):
        if service := self._cluster.services[self._server]:
            return service
        raise Unreachable(self._server, "no answer", "Start it.")


def load_on(servers, config):
    cluster = Cluster(servers)
    for load in [cluster.start(server, config) for server in range(servers)]:
        load.result()
    return cluster.graph()
