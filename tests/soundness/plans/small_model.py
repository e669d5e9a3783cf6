"""A language model that is quick to execute, with whatever a training option needs to act on."""

import random
from collections.abc import Collection, Mapping
from typing import Any

from shardplan.v1 import inference_pb2
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.plan import Request
from tests.soundness.simulator.rules import Rule

BATCH, LENGTH, HIDDEN, WORDS = 2, 8, 8, 6


class _Model:
    """The last mesh dim but one cuts the batch, and the last one the weights."""

    def __init__(self, g: Graph, parts: Collection[str], pins_weights: bool, dtype: str) -> None:
        self._g, self._parts, self._pins_weights, self._dtype = g, parts, pins_weights, dtype
        self._data, self._model = len(g.mesh) - 2, len(g.mesh) - 1

    def _weight(self, shape: str, cuts: str) -> str:
        pin = f" [{cuts.format(d=self._data, m=self._model)}]"
        return self._g.parameter(shape + pin * self._pins_weights)

    def _batch(self, rest: str, dtype: str, **flags: bool) -> str:
        cuts = f"{self._data},-" + ",-" * rest.count("x")
        return self._g.data(f"{BATCH}x{LENGTH}{rest} [{cuts}] {dtype}", **flags)

    def _attention(self, x: str) -> str:
        g = self._g
        q = g.op("matmul", x, self._weight(f"{HIDDEN}x{HIDDEN}", "{d},{m}"))
        q = g.op("reshape", q, shape=[BATCH, LENGTH, 1, HIDDEN])
        y = g.op("flash_attn", q, q, q, causal=True, dropout=0.2)
        g.pin(y, f"[{self._data},{self._model},-,-]")
        return g.op("add", x, g.op("reshape", y, shape=[BATCH, LENGTH, HIDDEN]))

    def _experts(self, x: str) -> str:
        g, tokens = self._g, BATCH * LENGTH
        rows = g.op("reshape", x, shape=[tokens, HIDDEN])
        # With so many experts, it is the tokens that are worth moving.
        up, down = (
            g.parameter(f"32x{s} [{self._data},-,-]") for s in (f"{HIDDEN}x4", f"2x{HIDDEN}")
        )
        routes = (g.data(f"{tokens}x2 [{self._data},-] {d}") for d in ("int64", self._dtype))
        y = g.op("moe_experts", rows, up, down, *routes)
        g.pin(y, f"[{self._data},-]", open_mesh_dims=[self._model])
        return g.op("add", x, g.op("reshape", y, shape=[BATCH, LENGTH, HIDDEN]))

    def _layer(self, x: str) -> str:
        g = self._g
        y = g.op("rms_norm", x, self._weight(f"{HIDDEN}", "-"), epsilon=0.1)
        y = g.op("gelu", g.op("matmul", y, self._weight(f"{HIDDEN}x12", "{d},{m}")))
        y = g.op("matmul", g.op("dropout", y, p=0.3), self._weight(f"12x{HIDDEN}", "{m},{d}"))
        return g.op("add", x, y)

    def build(self, layers: int) -> None:
        g, parts = self._g, self._parts
        g.scope = "embedding"
        table = self._weight(f"{WORDS}x{HIDDEN}", "{m},{d}")
        x = embedded = g.op("embedding", self._batch("", "int64"), table)
        if "prompt" in parts:
            prompt = self._batch(f"x{HIDDEN}", self._dtype, needs_gradient=True)
            x = g.op("add", x, prompt)
        for layer in range(layers):
            g.scope = f"layer.{layer}"
            x = self._attention(x) if "attention" in parts and layer == 0 else x
            x = self._experts(x) if "experts" in parts and layer == 1 else x
            x = self._layer(x)
            if "probe" in parts and layer == 0:
                g.request.training.output_gradients.append(g.output(x))
        g.scope = "head"
        if "skip" in parts:
            x = g.op(
                "multiply", x, g.op("add", embedded, prompt) if "prompt" in parts else embedded
            )
        head = table if "tie" in parts else self._weight(f"{WORDS}x{HIDDEN}", "{m},{d}")
        logits = g.op("matmul", x, head, transpose_y=True)
        if "outside loss" in parts:
            g.request.training.output_gradients.append(g.output(logits))
            return
        losses = g.node("cross_entropy_with_softmax", logits, self._batch("x1", "int64"))[1]
        g.request.training.loss = g.output(g.op("mean", losses))


def small_model(
    rules: Mapping[str, Rule],
    policy: str,
    *,
    parts: Collection[str] = (),
    layers: int = 2,
    stages: int = 0,
    replayed: Collection[str] = (),
    **training: Any,
) -> Request:
    """Its segments are the embedding, the layers and the head. Each stage has a 2x2 mesh.

    `parts` are what `_Model.build` may add, and `replayed` the ops that are pinned ALWAYS. Under
    PROPAGATE, the weights are pinned as FSDP and tensor parallelism together would store them.
    """
    g = Graph(rules, (stages, 2, 2) if stages else (2, 2), random.Random(0))
    _Model(g, parts, policy == "PROPAGATE", training.get("compute_dtype", "float32")).build(layers)
    request = g.finish()
    request.policy = inference_pb2.Policy.Value(policy)
    request.context_parallel, request.expert_parallel = "attention" in parts, "experts" in parts
    request.training.MergeFrom(Request.Training(**training))
    if stages:
        request.training.pipeline.SetInParent()
    for node in request.graph.nodes:
        if node.op in replayed:
            node.recompute = node.ALWAYS
    # Kernels are so slow that even these tensors are worth cutting.
    request.cluster.flops_per_second, request.cluster.memory_bytes_per_second = 30, 1e3
    for link in request.cluster.links:
        link.bytes_per_second, link.latency_seconds = 1e3, 0.1
    return request
