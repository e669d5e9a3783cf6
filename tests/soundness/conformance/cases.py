"""Runs one case: asks the server, compares the answer, and executes it."""

import math
from collections.abc import Mapping
from typing import Any

import grpc
import numpy as np
from google.protobuf import json_format

from shardplan.v1 import inference_pb2
from tests.soundness.conformance import traps, wants
from tests.soundness.simulator.answer import Answer, decode_answer
from tests.soundness.simulator.calls import NoKernelError, trial_for_request
from tests.soundness.simulator.execution import check_sound
from tests.soundness.simulator.layout import WrongAnswerError
from tests.soundness.simulator.server import DEADLINE_SECONDS, Server

Request = inference_pb2.InferSpmdRequest

# Over all of a case's tensors. Cases run at their stated sizes or not at all.
MAX_EXECUTED_ELEMENTS = 8_000_000
_SEED = 0


class CaseFailedError(Exception):
    """The server's reply is not one that the case accepts."""


def ask(server: Server, request: Request) -> Answer:
    response = server.stub.InferSpmd(request, timeout=DEADLINE_SECONDS)
    return decode_answer(response, tuple(request.process_mesh.shape))


def _is_too_large(request: Request, answer: Answer) -> bool:
    unknown = 2 * math.prod(request.process_mesh.shape)
    elements = sum(math.prod(unknown if n < 0 else n for n in t.shape) for t in answer.tensors())
    return elements > MAX_EXECUTED_ELEMENTS


def _execute(server: Server, request: Request, answer: Answer) -> None:
    try:
        trial = trial_for_request(request, server.rules, _SEED)
    except (RuntimeError, IndexError, ValueError, NoKernelError) as error:
        raise CaseFailedError(f"answered, but the op does not run unsharded: {error}") from error
    with np.errstate(all="ignore"):
        check_sound(trial, tuple(request.process_mesh.shape), answer, np.random.default_rng(_SEED))


def _check_answer(server: Server, case: Mapping[str, Any], request: Request) -> str:
    want = case.get("want", {})
    answer = ask(server, request)
    if "error" in want:
        raise CaseFailedError(f"answered, want {want['error']}")
    differences = wants.differences(want, answer)
    if differences and not case.get("loose"):
        raise CaseFailedError("; ".join(differences))
    if differences and (moved := wants.needless_moves(want, request, answer)):
        raise CaseFailedError(f"moves inputs {moved}, which want leaves alone")

    remark = " (loose)" if differences else ""
    if _is_too_large(request, answer):
        if not want:
            raise CaseFailedError("only execution could accept this answer, but it is too large")
        return "too large to execute" + remark
    _execute(server, request, answer)
    if "right" in case and not traps.is_right(
        case["name"], request, answer, lambda r: ask(server, r)
    ):
        raise CaseFailedError(f"sound, but not right: {case['right']}")
    return "executed" + remark


def run_case(server: Server, case: Mapping[str, Any]) -> str:
    """Says how the case passed, or raises CaseFailedError.

    A case with neither `want` nor `right`, such as a failure that the simulator printed, needs
    only a sound answer.
    """
    try:
        return _check_answer(server, case, json_format.ParseDict(case["request"], Request()))
    except grpc.RpcError as error:
        if error.code().name == case.get("want", {}).get("error"):
            return "refused as wanted"
        raise CaseFailedError(f"refused with {error.code().name}: {error.details()}") from None
    except (WrongAnswerError, json_format.ParseError) as error:
        raise CaseFailedError(str(error)) from error
