"""The typed interface of each service in proto/, where the calls' contracts are written.

A service implements its interface, and a caller in the same process uses that object directly. A
caller in another process gets a stub with the same methods from `ClusterConnector`. This module
does not import grpc.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Protocol, Self, cast

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from shardwalk.rpc import graph_pb2 as graph
from shardwalk.rpc import params_pb2 as params
from shardwalk.rpc.common_pb2 import Empty


class Transport(Protocol):
    """Carries a stub's messages to another process. `method` is the name in the .proto file."""

    def call(self, method: str, request: Message) -> Any: ...

    def close(self) -> None: ...


class Service(ABC):
    """What all the interfaces share. As a context manager, it closes a stub's connection."""

    descriptor: ClassVar[ServiceDescriptor]
    is_local = True

    @classmethod
    def over(cls, transport: Transport) -> Self:
        """Make a stub whose methods go through the transport."""
        return cast(Self, _Stub(cls.descriptor, transport))

    def handler(self, method: str) -> Callable[[Any], Any]:
        """Find the method that serves an incoming call."""
        return getattr(self, _python_name(method))

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return "this process"


class _Stub(Service):
    """A service in another process."""

    is_local = False

    def __init__(self, descriptor: ServiceDescriptor, transport: Transport) -> None:
        self._transport = transport
        for method in descriptor.methods:
            setattr(self, _python_name(method.name), partial(transport.call, method.name))

    def close(self) -> None:
        self._transport.close()

    def __str__(self) -> str:
        return str(self._transport)


def _python_name(method: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower()


class GraphApi(Service):
    """One shard of the graph. `shardwalk.graph.service` implements it."""

    descriptor = graph.DESCRIPTOR.services_by_name["Graph"]

    @abstractmethod
    def describe(self, request: graph.DescribeRequest, /) -> graph.Description: ...

    @abstractmethod
    def roll_call(self, request: Empty, /) -> graph.LoadState: ...

    @abstractmethod
    def fetch(self, request: graph.FetchRequest, /) -> graph.FetchReply: ...

    @abstractmethod
    def nodes(self, request: graph.NodesRequest, /) -> graph.NodesReply: ...

    @abstractmethod
    def weighted_degrees(
        self, request: graph.WeightedDegreesRequest, /
    ) -> graph.WeightedDegreesReply: ...

    @abstractmethod
    def walks(self, request: graph.WalksRequest, /) -> graph.WalksReply: ...

    @abstractmethod
    def pairs(self, request: graph.PairsRequest, /) -> graph.PairsReply: ...

    @abstractmethod
    def features(self, request: graph.FeaturesRequest, /) -> graph.FeaturesReply: ...

    @abstractmethod
    def query(self, request: graph.QueryRequest, /) -> graph.QueryReply: ...

    @abstractmethod
    def lists(self, request: graph.ListsRequest, /) -> graph.ListsReply: ...

    @abstractmethod
    def put_columns(self, request: graph.PutColumnsRequest, /) -> Empty: ...

    @abstractmethod
    def sums(self, request: graph.SumsRequest, /) -> graph.SumsReply: ...

    @abstractmethod
    def admit(self, request: graph.AdmitRequest, /) -> graph.AdmitReply: ...

    @abstractmethod
    def stop(self, request: Empty, /) -> Empty: ...


class ParametersApi(Service):
    """One range of the tables' rows. `shardwalk.params.service` implements it."""

    descriptor = params.DESCRIPTOR.services_by_name["Parameters"]

    @abstractmethod
    def describe(self, request: params.DescribeRequest, /) -> params.Description: ...

    @abstractmethod
    def open(self, request: params.OpenRequest, /) -> Empty: ...

    @abstractmethod
    def put_ids(self, request: params.PutIdsRequest, /) -> Empty: ...

    @abstractmethod
    def pull(self, request: params.Slice, /) -> params.Rows: ...

    @abstractmethod
    def overwrite(self, request: params.OverwriteRequest, /) -> Empty: ...

    @abstractmethod
    def gather(self, request: params.GatherRequest, /) -> params.Rows: ...

    @abstractmethod
    def assign(self, request: params.AssignRequest, /) -> Empty: ...

    @abstractmethod
    def push(self, request: params.PushRequest, /) -> params.PushReply: ...

    @abstractmethod
    def copy(self, request: params.CopyRequest, /) -> Empty: ...

    @abstractmethod
    def exchange(self, request: params.ExchangeRequest, /) -> params.ExchangeReply: ...

    @abstractmethod
    def commit(self, request: params.CommitRequest, /) -> Empty: ...

    @abstractmethod
    def save(self, request: params.SaveRequest, /) -> params.PartList: ...

    @abstractmethod
    def verify(self, request: params.PartList, /) -> params.PartList: ...

    @abstractmethod
    def prune(self, request: params.PruneRequest, /) -> Empty: ...

    @abstractmethod
    def manifests(self, request: params.ManifestsRequest, /) -> params.ManifestsReply: ...

    @abstractmethod
    def read_part(self, request: params.ReadPartRequest, /) -> params.ReadPartReply: ...

    @abstractmethod
    def share_record(self, request: params.ShareRecordRequest, /) -> params.ShareRecordReply: ...

    @abstractmethod
    def stop(self, request: Empty, /) -> Empty: ...


class AggregatorApi(Service):
    """A proxy that sums gradients. `param_server.aggregation` implements it."""

    descriptor = params.DESCRIPTOR.services_by_name["Aggregator"]

    @abstractmethod
    def describe(self, request: params.DescribeRequest, /) -> params.Description: ...

    @abstractmethod
    def gather(self, request: params.GatherRequest, /) -> params.Rows: ...

    @abstractmethod
    def push(self, request: params.PushRequest, /) -> params.PushReply: ...

    @abstractmethod
    def stop(self, request: Empty, /) -> Empty: ...


class CoordinatorApi(Service):
    """The source of a job's leases. `shardwalk.coordinator.service` implements it."""

    descriptor = params.DESCRIPTOR.services_by_name["Coordinator"]

    @abstractmethod
    def join(self, request: params.JoinRequest, /) -> params.JoinReply: ...

    @abstractmethod
    def next(self, request: params.NextRequest, /) -> params.Lease: ...

    @abstractmethod
    def claim(self, request: params.ClaimRequest, /) -> params.ClaimReply: ...

    @abstractmethod
    def complete(self, request: params.CompleteRequest, /) -> Empty: ...

    @abstractmethod
    def heartbeat(self, request: params.HeartbeatRequest, /) -> params.JobStatus: ...

    @abstractmethod
    def status(self, request: Empty, /) -> params.JobStatus: ...

    @abstractmethod
    def is_alive(self, request: Empty, /) -> params.IsAliveReply: ...
