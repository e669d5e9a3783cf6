"""A loopback server for what the real one will not do on demand: fail, stall, or count calls."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from shardplan.v1 import catalog_pb2, graph_pb2, inference_pb2, service_pb2_grpc


class MockPlanner(service_pb2_grpc.ShardPlannerServicer):
    """Answers every op with its own inputs as outputs, and records what it was sent."""

    def __init__(self):
        self.address = None
        self.requests = []
        self.batches = []
        self.seconds_left = []
        # Each call that finds a (code, message) here fails with it, and uses it up.
        self.failures = []
        self.stalls = False
        self.obligations = []
        self.rules = []
        self.limits = {"max_batch_items": 1000, "max_batch_infer_spmd_request_bytes": 1 << 24}
        self.max_reply_items = 1000

    def InferSpmd(self, request, context):
        self.requests.append(request)
        self._begin(context)
        return self._answer(request)

    def BatchInferSpmd(self, batch, context):
        self.batches.append(batch)
        self._begin(context)
        if len(batch.requests) > self.max_reply_items:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the reply is past max_reply_bytes")
        return inference_pb2.BatchInferSpmdResponse(
            results=[{"response": self._answer(request)} for request in batch.requests]
        )

    def PlanGraph(self, request, context):
        self.requests.append(request)
        self._begin(context)
        return graph_pb2.PlanGraphResponse()

    def GetServerInfo(self, request, context):
        return catalog_pb2.GetServerInfoResponse(version="mock", limits=self.limits)

    def ListRules(self, request, context):
        return catalog_pb2.ListRulesResponse(rules=self.rules)

    def _begin(self, context):
        self.seconds_left.append(context.time_remaining())
        if self.failures:
            context.abort(*self.failures.pop(0))
        if self.stalls:
            caller_gone = threading.Event()
            if context.add_callback(caller_gone.set):
                caller_gone.wait()

    def _answer(self, request):
        return inference_pb2.InferSpmdResponse(
            inputs=request.inputs, outputs=request.inputs, obligations=self.obligations
        )


@contextlib.contextmanager
def running_mock():
    planner = MockPlanner()
    with ThreadPoolExecutor(4) as workers:
        server = grpc.server(workers, options=[("grpc.max_receive_message_length", -1)])
        service_pb2_grpc.add_ShardPlannerServicer_to_server(planner, server)
        planner.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield planner
        finally:
            server.stop(grace=None).wait()
