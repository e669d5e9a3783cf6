"""The client: one method per RPC."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

from shardplan import _checks, _decode, _encode
from shardplan._batching import send_in_batches
from shardplan._cache import AnswerCache, cache_key
from shardplan._messages import read_message
from shardplan._model_config import ModelConfig, encode_config
from shardplan._transport import Connection, Deadline, checked_timeout
from shardplan.catalog import Rule, ServerInfo
from shardplan.cost import ClusterLike, Hardware, Sustained
from shardplan.errors import DeadlineExceededError, InvalidArgumentError, ShardplanError
from shardplan.inference import Answer, CustomRule, Policy, Query, StrategyList
from shardplan.job import Layout, Measurement, Trainer
from shardplan.job_plan import JobPlan
from shardplan.placement import Mesh, Tensor
from shardplan.plan import Plan
from shardplan.reshard import Reshard
from shardplan.shards import ShardLayout
from shardplan.tls import Tls
from shardplan.v1 import cost_pb2, job_pb2
from shardplan.v1.catalog_pb2 import GetServerInfoRequest, ListRulesRequest
from shardplan.v1.graph_pb2 import PlanGraphRequest
from shardplan.v1.inference_pb2 import InferSpmdRequest, InferSpmdResponse, ListStrategiesRequest
from shardplan.v1.shards_pb2 import LocateShardsRequest


class Client:
    """A connection to shardplan servers. Threads may share it, and a forked child reconnects.

    Every method raises ShardplanError on failure, and takes a `timeout_seconds` that overrides
    the client's own. A call that a server turns away for now, or does not finish, is tried again
    with backoff until that timeout.

    Args:
        address: "host:port", or any other gRPC target. The first call connects, and calls go to
            its addresses in turn. None is 127.0.0.1:50051. But if the first call finds nothing
            there, and `tls` is None, it starts a private server, which ends with this client.
        tls: None for plaintext.
        timeout_seconds: How long a method may take, retries included; `math.inf` for no limit.
        plan_timeout_seconds: The same for `plan_graph` and `plan_job`, which can take far longer.
        connect_timeout_seconds: How long a call tries to connect again if this client has never
            reached a server, so that a wrong address or certificate is reported soon.
        reconnect_timeout_seconds: How long a call waits for a server once it has lost them all.
        cache_size: How many answers of `infer` and `infer_batch` are kept; 0 for none.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        tls: Tls | None = None,
        timeout_seconds: float = 30.0,
        plan_timeout_seconds: float = 600.0,
        connect_timeout_seconds: float = 5.0,
        reconnect_timeout_seconds: float = 20.0,
        cache_size: int = 4096,
    ) -> None:
        if _checks.integer("cache_size", cache_size) < 0:
            raise _checks.mismatch("cache_size", cache_size, "0 or more")
        self._timeout_seconds = checked_timeout(timeout_seconds)
        self._plan_timeout_seconds = checked_timeout(plan_timeout_seconds, "plan_timeout_seconds")
        self._cache = AnswerCache(cache_size)
        self._limits: Mapping[str, int] | None = None
        self._last_calls: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._connection = Connection(
            address, tls, connect_timeout_seconds, reconnect_timeout_seconds
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        if raised:
            self._last_calls.clear()
        self.close()

    def close(self) -> None:
        """Cancels calls in flight, disconnects, and ends the private server if there is one.

        Later calls raise ValueError. A PyTorch plan that has put off `eval()` mode plans it first.
        """
        try:
            while self._last_calls:
                if method := self._last_calls.pop()():
                    method()
        finally:
            self._connection.close()
            self._cache.clear()

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def _call_before_closing(self, method: Callable[[], None]) -> None:
        """Unless its object is gone by then."""
        self._last_calls = [x for x in self._last_calls if x()] + [weakref.WeakMethod(method)]

    def wait_until_ready(self, *, timeout_seconds: float | None = None) -> ServerInfo:
        """Waits for a server that is still starting, where other methods would soon give up."""
        try:
            return self._server_info(self._deadline(timeout_seconds), wait_for_ready=True)
        except DeadlineExceededError as error:
            raise DeadlineExceededError(
                f"no server at {self._connection.address} was ready in time. "
                + self._connection.advice
            ) from error

    def infer(
        self,
        op: str,
        mesh: Mesh,
        inputs: Sequence[Tensor | None],
        attrs: Mapping[str, object] | None = None,
        *,
        outputs: Sequence[Tensor | None] = (),
        reverse: bool = False,
        custom_rules: Sequence[CustomRule] = (),
        policy: Policy = "propagate",
        cluster: ClusterLike | None = None,
        explain: bool = False,
        timeout_seconds: float | None = None,
    ) -> Answer:
        """Places the inputs and outputs of one operator.

        Args:
            op: The operator, by its PaddlePaddle name.
            mesh: The mesh that every operand lives on.
            inputs: In the rule's order, with list operands flat and None for absent ones.
            attrs: The operator's attributes by name.
            outputs: Every output, for `reverse` and for rules that cannot infer output shapes.
                Only with `reverse` may they have placements.
            reverse: Whether the outputs' placements lead, and not the inputs'.
            custom_rules: Rules for ops that are not built in.
            policy: "propagate" follows the given placements; "cheapest" takes the least time.
            cluster: What prices the answer.
            explain: Whether to say why, and to price the answer under either policy.
        """
        deadline = self._deadline(timeout_seconds)
        request = _encode.infer_request(
            Query(
                op,
                mesh,
                inputs,
                attrs,
                outputs=outputs,
                reverse=reverse,
                custom_rules=custom_rules,
                policy=policy,
                cluster=cluster,
                explain=explain,
            )
        )
        key = cache_key(request)
        answer = self._cache.get(key)
        if answer is None:
            answer = self._remember(
                key, self._connection.call("InferSpmd", request, deadline), mesh
            )
        return answer

    def infer_batch(
        self, queries: Iterable[Query], *, timeout_seconds: float | None = None
    ) -> list[Answer | ShardplanError]:
        """Answers any number of queries, in order, and under one deadline.

        A bad query gets its error in place of an answer. Only a failed call raises.
        """
        deadline = self._deadline(timeout_seconds)
        checked = _checks.each("queries", queries, lambda at, q: _checks.instance(at, q, Query))
        results: dict[bytes | int, Answer | ShardplanError] = {}
        # A query that cannot be encoded has no cache key, and goes by its position.
        keys: list[bytes | int] = []
        unanswered: dict[bytes, tuple[InferSpmdRequest, Mesh]] = {}
        for position, query in enumerate(checked):
            try:
                request = _encode.infer_request(query)
            except InvalidArgumentError as error:
                keys.append(position)
                results[position] = error
                continue
            keys.append(key := cache_key(request))
            if (answer := self._cache.get(key)) is not None:
                results[key] = answer
            else:
                unanswered[key] = (request, query.mesh)
        if unanswered:
            results.update(self._ask_in_batches(unanswered, deadline))
        return [results[key] for key in keys]

    def list_strategies(
        self,
        op: str,
        mesh: Mesh,
        inputs: Sequence[Tensor | None],
        attrs: Mapping[str, object] | None = None,
        *,
        outputs: Sequence[Tensor | None] = (),
        reverse: bool = False,
        custom_rules: Sequence[CustomRule] = (),
        cluster: ClusterLike | None = None,
        limit: SupportsIndex = 0,
        timeout_seconds: float | None = None,
    ) -> StrategyList:
        """Every sound way to run one operator, cheapest first. The arguments are those of `infer`.

        At most `limit` are listed; 0 leaves that to the server.
        """
        deadline = self._deadline(timeout_seconds)
        query = Query(
            op,
            mesh,
            inputs,
            attrs,
            outputs=outputs,
            reverse=reverse,
            custom_rules=custom_rules,
            cluster=cluster,
        )
        request = ListStrategiesRequest(
            request=_encode.infer_request(query), limit=_checks.integer("limit", limit, 32)
        )
        return _decode.strategy_list(
            self._connection.call("ListStrategies", request, deadline), mesh
        )

    def plan_reshard(
        self,
        mesh: Mesh,
        tensor: Tensor,
        target: Tensor,
        *,
        cluster: ClusterLike | None = None,
        timeout_seconds: float | None = None,
    ) -> Reshard:
        """The cheapest steps from `tensor` to `target`, which differs only in its placement."""
        deadline = self._deadline(timeout_seconds)
        request = _encode.reshard_request(mesh, tensor, target, cluster)
        response = self._connection.call("PlanReshard", request, deadline)
        return _decode.reshard(response.reshard, request.tensor, mesh)

    def plan_graph(
        self,
        request: PlanGraphRequest | Mapping[str, Any] | str | bytes,
        *,
        timeout_seconds: float | None = None,
    ) -> Plan:
        """Places every tensor of a model, or of its training step.

        Args:
            request: From `Graph.request`, or any PlanGraphRequest: a message, a dict or JSON.
        """
        deadline = self._plan_deadline(timeout_seconds)
        message = read_message("request", request, PlanGraphRequest)
        response = self._connection.call("PlanGraph", message, deadline)
        mesh = _decode.mesh_of(message.process_mesh)
        # An older server does not state the budget.
        budget_bytes = response.memory_budget_bytes or message.cluster.memory_bytes
        return Plan(mesh, response, memory_budget_bytes=budget_bytes)

    def plan_job(
        self,
        model: ModelConfig,
        *,
        hardware: Hardware | Mapping[str, Any],
        sequence_length: SupportsIndex,
        global_batch: SupportsIndex,
        trainer: str | Trainer | Mapping[str, Any] = "megatron",
        layout: Layout | Mapping[str, Any] | None = None,
        limit: SupportsIndex = 5,
        measured: Measurement | Mapping[str, Any] | None = None,
        with_requests: bool = False,
        sustained: Sustained | Mapping[str, Any] | None = None,
        timeout_seconds: float | None = None,
    ) -> JobPlan:
        """Finds the best layouts for training a model. That none fits is no error.

        A dict in the form of the schema's message may stand for each of the value types.

        Args:
            model: The contents of a Hugging Face config.json, the path of that file or of its
                folder, or a config object of transformers.
            hardware: With its number of devices.
            sequence_length: The tokens in one sequence.
            global_batch: How many sequences one optimizer step takes.
            trainer: "megatron", "torchtitan", "paddleformers" or "shardplan", or a Trainer with
                its switches.
            layout: What is already decided. The rest is searched.
            limit: How many candidates to return at most.
            measured: Scales every time in the answer, so that this one is predicted exactly.
            with_requests: Whether each candidate comes with a request for `plan_graph`.
            sustained: Its fields override those that were fitted to published runs.
        """
        deadline = self._plan_deadline(timeout_seconds)
        if isinstance(trainer, str):
            trainer = Trainer(trainer)
        request = job_pb2.PlanJobRequest(
            model=encode_config(model),
            hardware=_encode.message("hardware", hardware, Hardware, cost_pb2.Hardware),
            sequence_length=_checks.integer("sequence_length", sequence_length),
            global_batch=_checks.integer("global_batch", global_batch),
            trainer=_encode.message("trainer", trainer, Trainer, job_pb2.Trainer),
            layout=_encode.message("layout", layout, Layout, job_pb2.Layout),
            limit=_checks.count("limit", limit),
            measured=_encode.message(
                "measured", measured, Measurement, job_pb2.PlanJobRequest.Measurement
            ),
            with_requests=_checks.instance("with_requests", with_requests, bool),
            sustained=_encode.message("sustained", sustained, Sustained, cost_pb2.Sustained),
        )
        return JobPlan(request, self._connection.call("PlanJob", request, deadline))

    def locate_shards(
        self,
        mesh: Mesh,
        tensor: Tensor,
        process_ids: Iterable[SupportsIndex] = (),
        *,
        timeout_seconds: float | None = None,
    ) -> ShardLayout:
        """Says which block of the tensor each listed process holds. None listed means all."""
        deadline = self._deadline(timeout_seconds)
        request = LocateShardsRequest(
            process_mesh=_encode.process_mesh(mesh),
            tensor=_encode.tensor_spec("tensor", tensor, mesh),
            process_ids=_checks.each("process_ids", process_ids, _checks.integer),
        )
        return _decode.shard_layout(self._connection.call("LocateShards", request, deadline))

    def list_rules(self, *, timeout_seconds: float | None = None) -> dict[str, Rule]:
        """The built-in rules by op."""
        deadline = self._deadline(timeout_seconds)
        return _decode.rules(self._connection.call("ListRules", ListRulesRequest(), deadline))

    def server_info(self, *, timeout_seconds: float | None = None) -> ServerInfo:
        """The server's version and limits."""
        return self._server_info(self._deadline(timeout_seconds))

    def _deadline(self, timeout_seconds: float | None) -> Deadline:
        return Deadline(self._timeout_seconds if timeout_seconds is None else timeout_seconds)

    def _plan_deadline(self, timeout_seconds: float | None) -> Deadline:
        return Deadline(self._plan_timeout_seconds if timeout_seconds is None else timeout_seconds)

    def _server_info(self, deadline: Deadline, wait_for_ready: bool = False) -> ServerInfo:
        response = self._connection.call(
            "GetServerInfo", GetServerInfoRequest(), deadline, wait_for_ready
        )
        return _decode.server_info(response)

    def _remember(self, key: bytes, response: InferSpmdResponse, mesh: Mesh) -> Answer:
        answer = _decode.answer(response, mesh)
        self._cache.put(key, answer)
        return answer

    def _ask_in_batches(
        self, unanswered: Mapping[bytes, tuple[InferSpmdRequest, Mesh]], deadline: Deadline
    ) -> Iterator[tuple[bytes, Answer | ShardplanError]]:
        if self._limits is None:
            self._limits = self._server_info(deadline).limits
        outcomes = send_in_batches(
            (request for request, _ in unanswered.values()),
            self._limits,
            lambda batch: self._connection.call("BatchInferSpmd", batch, deadline),
        )
        for (key, (_, mesh)), outcome in zip(unanswered.items(), outcomes, strict=True):
            if isinstance(outcome, ShardplanError):
                yield key, outcome
            else:
                yield key, self._remember(key, outcome, mesh)
