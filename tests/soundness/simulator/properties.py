"""The seeded property test: asks the server about one random call, and checks every answer."""

import collections
import dataclasses
import math
import random
from typing import Any

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from shardplan.v1 import inference_pb2, service_pb2_grpc
from tests.soundness.simulator.answer import Answer, decode_answer, decode_placement
from tests.soundness.simulator.calls import Call, random_call
from tests.soundness.simulator.execution import check_sound
from tests.soundness.simulator.features import CUT, features_of
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Mesh, WrongAnswerError
from tests.soundness.simulator.requests import MESHES, Request, place_randomly, random_base_request
from tests.soundness.simulator.server import DEADLINE_SECONDS, Server
from tests.soundness.simulator.trial import Trial

Response = inference_pb2.InferSpmdResponse

_MESHES_PER_CALL = 2


@dataclasses.dataclass
class Tally:
    """What a run did and found."""

    # "requests" splits into "executed", "repeated" (the same answer for the same call),
    # "guarantee void" and "failed". "asked again" counts the extra requests that check stability,
    # and "strategies" the listed strategies that were executed.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # Executed answers by feature, and by op those that cut something.
    features: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    cut_answers: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # Each is a line for a conformance cases file, with the fault and the answer added.
    failures: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        self.features += other.features
        self.cut_answers += other.cut_answers
        self.failures += other.failures

    def add_executed(self, op: str, features: set[str]) -> None:
        self.features.update(features)
        self.cut_answers[op] += CUT in features

    def add_failure(self, name: str, fault: Exception, request: Request, answer: Message) -> None:
        failure = {"name": name, "fault": str(fault)}
        for key, message in (("request", request), ("answer", answer)):
            failure[key] = json_format.MessageToDict(message, preserving_proto_field_name=True)
        self.failures.append(failure)


def _is_replicated(request: Request) -> bool:
    specs = (*request.inputs, *request.outputs)
    return not any(decode_placement(spec).used_dims() for spec in specs)


def _voids_guarantee(answer: Answer, trial: Trial, mesh: Mesh) -> bool:
    """Whether an output's unknown size, which follows from the inputs', is cut unevenly."""
    return any(
        size == UNKNOWN_SIZE and true_size % math.prod(mesh[d] for d in cuts)
        for tensor, value in zip(answer.outputs, trial.outputs, strict=False)
        if tensor and value and UNKNOWN_SIZE in tensor.shape
        for size, true_size, cuts in zip(
            tensor.shape, value.shape, tensor.placement.cuts, strict=False
        )
    )


def _with_own_placements(request: Request, response: Response) -> Request:
    again = Request()
    again.CopyFrom(request)
    del again.inputs[:], again.outputs[:]
    again.inputs.extend(response.inputs)
    if request.outputs:
        again.outputs.extend(response.outputs)
    return again


class _CallChecker:
    """Checks the answers to many requests for one call, executing each distinct one once."""

    def __init__(self, stub: service_pb2_grpc.ShardPlannerStub, call: Call, name: str) -> None:
        self._stub, self._call, self._name = stub, call, name
        self._rng = np.random.default_rng(call.trial.seed)
        self._sound: dict[tuple[Mesh, bytes], Answer] = {}
        self._to_ask_again: dict[tuple[Mesh, bytes, int], tuple[Request, Response]] = {}
        self.tally = Tally()

    def _ask(self, batch: inference_pb2.BatchInferSpmdRequest) -> list[tuple[Request, Any]]:
        results = self._stub.BatchInferSpmd(batch, timeout=DEADLINE_SECONDS).results
        return list(zip(batch.requests, results, strict=True))

    def _report(self, request: Request, result: Any, fault: Exception) -> None:
        self.tally.add_failure(self._name, fault, request, result.response)

    def check(self, batch: inference_pb2.BatchInferSpmdRequest) -> None:
        for request, result in self._ask(batch):
            try:
                outcome = self._check_answer(request, _response_of(result))
            except WrongAnswerError as fault:
                outcome = "failed"
                self._report(request, result, fault)
            self.tally.counts["requests"] += 1
            self.tally.counts[outcome] += 1
        self._check_stability()

    def _check_answer(self, request: Request, response: Response) -> str:
        mesh = tuple(request.process_mesh.shape)
        key = (mesh, response.SerializeToString())
        answer = self._sound.get(key)
        outcome = "repeated" if answer else self._execute(request, response, key)
        if outcome == "guarantee void":
            return outcome
        self._to_ask_again.setdefault((*key, request.direction), (request, response))
        moves = any(tensor.placement.used_dims() for tensor in self._sound[key].tensors())
        if moves and _is_replicated(request):
            raise WrongAnswerError("nothing given is cut or partial, but the answer is")
        return outcome

    def _execute(self, request: Request, response: Response, key: tuple[Mesh, bytes]) -> str:
        mesh, trial = key[0], self._call.trial
        answer = decode_answer(response, mesh)
        if len(answer.inputs) != len(request.inputs):
            raise WrongAnswerError("the answer does not list the inputs that were given")
        if _voids_guarantee(answer, trial, mesh) and any(
            UNKNOWN_SIZE in spec.shape for spec in request.inputs
        ):
            return "guarantee void"
        check_sound(trial, mesh, answer, self._rng)
        self._sound[key] = answer
        is_reverse = request.direction == Request.REVERSE
        self.tally.add_executed(request.op, features_of(answer, mesh, is_reverse))
        return "executed"

    def _check_stability(self) -> None:
        """Asking again, with an answer's own placements, must change nothing."""
        batch = inference_pb2.BatchInferSpmdRequest(
            requests=[_with_own_placements(*pair) for pair in self._to_ask_again.values()]
        )
        if not batch.requests:
            return
        self.tally.counts["asked again"] += len(batch.requests)
        for (mesh, first, _), (request, result) in zip(
            self._to_ask_again, self._ask(batch), strict=True
        ):
            try:
                response = _response_of(result)
                if response.SerializeToString() != first and (
                    decode_answer(response, mesh).without_unit_dims(mesh)
                    != self._sound[mesh, first].without_unit_dims(mesh)
                ):
                    raise WrongAnswerError("these placements were an answer, but are changed")
            except WrongAnswerError as fault:
                self._report(request, result, fault)


def _response_of(result: Any) -> Response:
    if result.HasField("error"):
        raise WrongAnswerError(f"refused with code {result.error.code}: {result.error.message}")
    return result.response


def call_name(op: str, seed: int, number: int) -> str:
    """Seeds the call, and names its failures."""
    return f"{op}/seed-{seed}/call-{number}"


def check_random_call(server: Server, op: str, seed: int, number: int, requests: int) -> Tally:
    """Checks an op's call of that number. It is the same whatever else a run covers."""
    name = call_name(op, seed, number)
    call = random_call(op, server.rules, name)
    rng = random.Random(call.trial.seed)
    meshes = rng.sample(MESHES, _MESHES_PER_CALL)
    bases = [(mesh, random_base_request(call, mesh, rng)) for mesh in meshes]
    batch = inference_pb2.BatchInferSpmdRequest()
    for position in range(requests):
        mesh, base = bases[position % len(bases)]
        request = batch.requests.add()
        request.CopyFrom(base)
        place_randomly(request, call, mesh, rng)
    checker = _CallChecker(server.stub, call, name)
    # An unsound answer may well divide by zero; the comparison reports that.
    with np.errstate(all="ignore"):
        checker.check(batch)
    return checker.tally
