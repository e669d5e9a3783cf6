"""Serialized requests that are costly in one way or another."""

import functools
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.wrappers_pb2 import BytesValue

from shardplan.v1.graph_pb2 import PlanGraphRequest, PlanGraphResponse
from shardplan.v1.inference_pb2 import InferSpmdRequest
from shardplan.v1.shards_pb2 import LocateShardsRequest
from tests.workloads import plan_request

MIB = 1 << 20

RELU = InferSpmdRequest(
    op="relu", process_mesh={"shape": [4, 8]}, inputs=[{"shape": [64, 4096]}]
).SerializeToString()


@functools.cache
def llama(layers: int = 32) -> bytes:
    request = plan_request("llama", layers=layers, training=True)
    return ParseDict(request, PlanGraphRequest()).SerializeToString()


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited field on the wire. `number` is below 16, and `payload` is not empty."""
    return bytes([number << 3 | 2]) + BytesValue(value=payload).SerializeToString()[1:]


def variant(request: bytes, number: int) -> bytes:
    """A plan request that is as costly, and equal to no other variant."""
    return request + PlanGraphRequest(relative_gap=0.01 + number * 1e-9).SerializeToString()


def padded(request: bytes, mebibytes: int) -> bytes:
    """The same plan request, made longer by inputs that nothing reads."""
    inputs = [{"name": f"{i}".ljust(MIB - 16), "tensor": {}} for i in range(mebibytes)]
    return request + PlanGraphRequest(graph={"inputs": inputs}).SerializeToString()


@functools.cache
def perceptron(layers: int) -> bytes:
    """A training step, which takes some 8 kB of the server's memory for each layer."""
    square = {"shape": [1000, 1000]}
    inputs: list[dict[str, Any]] = [{"name": "x0", "tensor": square}]
    nodes = []
    for i in range(layers):
        inputs.append({"name": f"w{i}", "tensor": square, "parameter": True})
        nodes.append({"op": "matmul", "inputs": [f"x{i}", f"w{i}"], "outputs": [f"y{i}"]})
        nodes.append({"op": "relu", "inputs": [f"y{i}"], "outputs": [f"x{i + 1}"]})
    nodes.append({"op": "mean", "inputs": [f"x{layers}"], "outputs": ["loss"]})
    return PlanGraphRequest(
        process_mesh={"shape": [2, 2]},
        training={"loss": "loss"},
        graph={"inputs": inputs, "nodes": nodes, "outputs": [{"name": "loss"}]},
    ).SerializeToString()


@functools.cache
def slow_plan() -> bytes:
    """Takes some 60 MB, and keeps a worker busy for some 25 s before it yields a plan.

    The time is the solver's. Any other work reaches its limit, and is refused, within seconds.
    """
    request = plan_request("rnn", mesh=(2, 2, 2, 4), training=True)
    return ParseDict(request, PlanGraphRequest(relative_gap=0)).SerializeToString()


def lean_plan() -> bytes:
    """Keeps a worker busy for a few seconds, in too little memory to move the server's peak."""
    return PlanGraphRequest(
        process_mesh={"shape": range(2, 10)},
        graph={
            "inputs": [{"name": "x", "tensor": {"shape": [719]}}],
            "nodes": [{"op": "relu", "inputs": ["x"], "outputs": ["y"]}],
            "outputs": [{"name": "y"}],
        },
    ).SerializeToString()


def swelling_inference() -> bytes:
    """Just within the limit on size, and parsed into fifty times as much before it is refused."""
    empty_input = InferSpmdRequest(inputs=[{}]).SerializeToString()
    return RELU + empty_input * ((4 * MIB - len(RELU)) // len(empty_input))


def many_shards(processes: int) -> bytes:
    """A LocateShards request whose reply takes some 400 bytes for each process."""
    return LocateShardsRequest(
        process_mesh={"shape": [processes]}, tensor={"shape": [-1] * 32}
    ).SerializeToString()


@functools.lru_cache(maxsize=1)
def fingerprint(reply: bytes) -> str:
    return PlanGraphResponse.FromString(reply).fingerprint
