"""The property test of ListStrategies and CHEAPEST: one random call, and all its strategies."""

import itertools
import random
from collections.abc import Hashable, Sequence

import grpc
import numpy as np

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.answer import (
    Answer,
    Placed,
    decode_answer,
    decode_placement,
    encode_placement,
)
from tests.soundness.simulator.calls import Call, random_call
from tests.soundness.simulator.costs import Cost, at_most, random_cluster, total
from tests.soundness.simulator.execution import check_sound
from tests.soundness.simulator.features import features_of
from tests.soundness.simulator.kernel_costs import check_strategy_cost, kernel_cost
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Mesh, Placement, WrongAnswerError
from tests.soundness.simulator.properties import Response, Tally, call_name
from tests.soundness.simulator.requests import MESHES, Request, base_request, changed, place
from tests.soundness.simulator.reshards import Reshard, check_steps, plan_reshard, read_reshard
from tests.soundness.simulator.server import DEADLINE_SECONDS, Server

Strategy = inference_pb2.Strategy

_FORWARD_REQUESTS = 2


def _key(answer: Answer) -> Hashable:
    return answer.inputs, answer.outputs, tuple(answer.obligations.items())


def _keys(answers: Sequence[Answer]) -> set[Hashable]:
    return set(map(_key, answers))


def _as_strategy(response: Response) -> Strategy:
    return Strategy(
        **{field.name: getattr(response, field.name) for field in Strategy.DESCRIPTOR.fields}
    )


class _ListChecker:
    """Checks the lists for several requests of one call on one mesh."""

    def __init__(self, server: Server, call: Call, name: str, mesh: Mesh) -> None:
        self._stub, self._call, self._name, self._mesh = server.stub, call, name, mesh
        self._rng, self._values = random.Random(name), np.random.default_rng(call.trial.seed)
        self._cluster = random_cluster(mesh, self._rng)
        # The executed strategies with their kernels' costs, and the checked reshards with theirs.
        self._kernels: dict[Hashable, Cost] = {}
        self._moves: dict[tuple[Placed, Placement, bytes], Cost] = {}
        # What is being checked, for the report of a failure.
        self._request, self._answer = Request(), Strategy()
        self.tally = Tally()

    def check(self) -> None:
        try:
            self._check_requests()
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise
            fault = WrongAnswerError(f"refused with {error.code().name}: {error.details()}")
            self.tally.add_failure(self._name, fault, self._request, Strategy())
        except WrongAnswerError as fault:
            self.tally.add_failure(self._name, fault, self._request, self._answer)

    def _new_request(self, direction: int) -> Request:
        self._request = request = base_request(self._call, self._mesh)
        request.cluster.CopyFrom(self._cluster)
        request.direction = direction
        if direction == Request.FORWARD and not self._call.target.op.reads_output_shapes:
            del request.outputs[:]
        place(request.inputs, self._mesh, self._rng)
        return request

    def _check_requests(self) -> None:
        request = self._new_request(Request.FORWARD)
        if any(UNKNOWN_SIZE in spec.shape for spec in self._infer(request).outputs):
            self._expect_refusal(request, grpc.StatusCode.INVALID_ARGUMENT)
            return
        lists = [
            self._check_forward(self._new_request(Request.FORWARD))
            for _ in range(_FORWARD_REQUESTS)
        ]
        if any(_keys(other) != _keys(lists[0]) for other in lists[1:]):
            raise WrongAnswerError("the strategies depend on the given placements")

        request = self._new_request(Request.REVERSE)
        for spec, tensor in zip(request.outputs, self._rng.choice(lists[0]).outputs, strict=True):
            if tensor:
                spec.dist_attr.CopyFrom(encode_placement(tensor.placement))
        self._check_reverse(request, lists[0])
        request = self._new_request(Request.REVERSE)
        place(request.outputs, self._mesh, self._rng)
        self._check_reverse(request, lists[0])

    def _infer(self, request: Request, **fields: object) -> Response:
        return self._stub.InferSpmd(changed(request, **fields), timeout=DEADLINE_SECONDS)

    def _list(self, request: Request) -> inference_pb2.ListStrategiesResponse:
        wrapped = inference_pb2.ListStrategiesRequest(request=request)
        return self._stub.ListStrategies(wrapped, timeout=DEADLINE_SECONDS)

    def _expect_refusal(self, request: Request, code: grpc.StatusCode) -> None:
        for ask in (self._list, lambda r: self._infer(r, policy=inference_pb2.CHEAPEST)):
            try:
                ask(request)
            except grpc.RpcError as error:
                if error.code() != code:
                    raise
            else:
                raise WrongAnswerError(f"it was answered, expected {code.name}")

    def _check_forward(self, request: Request) -> list[Answer]:
        answers, least = self._check_list(request)
        answer, cost = self._check_strategy(
            request, _as_strategy(self._infer(request, explain=True))
        )
        if answer not in answers:
            raise WrongAnswerError("PROPAGATE's answer is not listed")
        if not at_most(least, cost.seconds):
            raise WrongAnswerError(f"PROPAGATE takes {cost.seconds} s, but CHEAPEST {least} s")
        return answers

    def _check_reverse(self, request: Request, every: Sequence[Answer]) -> None:
        wanted = [decode_placement(spec) for spec in request.outputs]
        fitting = [
            answer
            for answer in every
            if all(
                tensor is None or tensor.placement == placement
                for tensor, placement in zip(answer.outputs, wanted, strict=True)
            )
        ]
        if not fitting:
            self._expect_refusal(request, grpc.StatusCode.FAILED_PRECONDITION)
            self.tally.counts["outputs out of reach"] += 1
        elif _keys(self._check_list(request)[0]) != _keys(fitting):
            raise WrongAnswerError("REVERSE does not list just those that give the outputs")

    def _check_list(self, request: Request) -> tuple[list[Answer], float]:
        """The listed answers, and the seconds of the first."""
        listed = self._list(request)
        if listed.truncated or not listed.strategies:
            raise WrongAnswerError("the list is truncated or empty")
        checked = [self._check_strategy(request, strategy) for strategy in listed.strategies]
        answers, seconds = [answer for answer, _ in checked], [cost.seconds for _, cost in checked]
        if len(_keys(answers)) < len(answers):
            raise WrongAnswerError("a strategy is listed twice")
        if not all(itertools.starmap(at_most, itertools.pairwise(seconds))):
            raise WrongAnswerError(f"the list is not cheapest first: {seconds}")
        self._answer = _as_strategy(self._infer(request, policy=inference_pb2.CHEAPEST))
        if self._answer != listed.strategies[0]:
            raise WrongAnswerError("CHEAPEST is not the first of the list")
        return answers, seconds[0]

    def _check_strategy(self, request: Request, strategy: Strategy) -> tuple[Answer, Cost]:
        self._answer = strategy
        answer = decode_answer(strategy, self._mesh)
        if len(answer.inputs) != len(request.inputs):
            raise WrongAnswerError("the answer does not list the inputs that were given")
        if len(strategy.reshards) != len(request.inputs) * (request.direction == Request.FORWARD):
            raise WrongAnswerError(f"the answer has {len(strategy.reshards)} reshards")
        kernel = self._execute(answer)
        moves = total(
            self._check_move(needed._replace(placement=decode_placement(spec)), needed, reshard)
            for spec, needed, reshard in zip(
                request.inputs, answer.inputs, strategy.reshards, strict=False
            )
            if needed
        )
        return answer, check_strategy_cost(strategy, kernel, moves)

    def _execute(self, answer: Answer) -> Cost:
        call, mesh = self._call, self._mesh
        key = _key(answer)
        if key not in self._kernels:
            check_sound(call.trial, mesh, answer, self._values)
            self._kernels[key] = kernel_cost(call.target, call.attrs, answer, mesh, self._cluster)
            self.tally.counts["strategies"] += 1
            self.tally.add_executed(call.target.rule.op, features_of(answer, mesh, False))
        return self._kernels[key]

    def _check_move(self, given: Placed, needed: Placed, reshard: Reshard) -> Cost:
        """It must be priced right, and cost no more than PlanReshard's."""
        key = (given, needed.placement, reshard.SerializeToString())
        if key not in self._moves:
            steps, cost = read_reshard(reshard, given, needed.placement, self._mesh, self._cluster)
            check_steps(steps, given, self._mesh, self._values)
            alone = plan_reshard(self._stub, given, needed.placement, self._mesh, self._cluster)
            if not at_most(cost.seconds, alone.cost.seconds):
                raise WrongAnswerError(f"PlanReshard moves {given} in {alone.cost.seconds} s")
            self._moves[key] = cost
        return self._moves[key]


def check_listed_strategies(
    server: Server, op: str, seed: int, number: int, meshes: Sequence[Mesh] = MESHES
) -> Tally:
    """Checks the same call as `check_random_call` does, on one of the meshes."""
    name = call_name(op, seed, number)
    call = random_call(op, server.rules, name)
    checker = _ListChecker(server, call, name, random.Random(call.trial.seed).choice(meshes))
    with np.errstate(all="ignore"):
        checker.check()
    return checker.tally
