"""Asks the server for plans. None is returned before its cost, memory and pins are checked."""

import re
from typing import Any

import grpc
from google.protobuf import json_format

from tests.soundness.plans.plan import Plan, Request, read_plan
from tests.soundness.plans.promises import check_promises
from tests.soundness.simulator.requests import changed
from tests.soundness.simulator.server import DEADLINE_SECONDS, Server
from tests.workloads import plan_request


def workload(model: str, **options: Any) -> Request:
    return json_format.ParseDict(plan_request(model, **options), Request())


def checked_plan(server: Server, request: Request) -> Plan:
    response = server.stub.PlanGraph(request, timeout=DEADLINE_SECONDS)
    plan = read_plan(request, response, server.rules)
    check_promises(plan)
    return plan


def plan_if_it_fits(server: Server, request: Request) -> Plan | None:
    try:
        return checked_plan(server, request)
    except grpc.RpcError as error:
        if least_memory_in(error) is None:
            raise
        return None


def with_budget(request: Request, memory_bytes: int) -> Request:
    limited = changed(request)
    limited.cluster.memory_bytes = memory_bytes
    return limited


def least_memory_in(error: grpc.RpcError) -> int | None:
    """The bytes that a refusal for lack of memory names. None for any other error."""
    named = re.search(r"least\D*(\d+) bytes", error.details())
    return int(named[1]) if named and error.code() == grpc.StatusCode.FAILED_PRECONDITION else None


def tightest_plan(server: Server, request: Request, slack: float = 1.0) -> Plan:
    """The plan under the least budget that the server can meet, times `slack`."""
    try:
        return checked_plan(server, with_budget(request, 1))
    except grpc.RpcError as error:
        least = least_memory_in(error)
        if least is None:
            raise
    return checked_plan(server, with_budget(request, int(least * slack)))
