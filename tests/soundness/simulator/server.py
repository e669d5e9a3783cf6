"""The simulator's connection to a server."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import grpc

from shardplan.v1 import catalog_pb2, service_pb2_grpc
from tests.soundness.simulator.rules import Rule, decode_rules

DEADLINE_SECONDS = 120


class Server(NamedTuple):
    stub: service_pb2_grpc.ShardPlannerStub
    rules: dict[str, Rule]


@contextlib.contextmanager
def connect(address: str) -> Iterator[Server]:
    # The server is local, so a proxy from the environment must not come between.
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        stub = service_pb2_grpc.ShardPlannerStub(channel)
        listed = stub.ListRules(catalog_pb2.ListRulesRequest(), timeout=DEADLINE_SECONDS)
        yield Server(stub, decode_rules(listed))
