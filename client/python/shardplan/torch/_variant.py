"""The plan for one kind of call of a model."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardplan.placement import Mesh
from shardplan.plan import Plan
from shardplan.torch._arguments import describe, tensors_among
from shardplan.torch._rewriting.rewrite import Rewrite
from shardplan.torch._tracing.trace import Seeds
from shardplan.v1.graph_pb2 import PlanGraphResponse


@dataclass(frozen=True)
class Variant:
    """A job may meet hundreds, so the server's answer is kept compressed.

    Attributes:
        shapes: What `shapes_of` gives for the call.
        seeds: Empty for a forward pass.
        rewrite: What makes the call's trace the graph that was planned.
        custom_calls: The calls that the custom rules were given for. None if that is not known.
    """

    shapes: tuple[str, ...]
    seeds: Seeds
    rewrite: Rewrite
    custom_calls: tuple[str, ...] | None
    memory_budget_bytes: int
    packed: bytes = field(repr=False)

    def plan(self, mesh: Mesh) -> Plan:
        response = PlanGraphResponse.FromString(zlib.decompress(self.packed))
        return Plan(mesh, response, memory_budget_bytes=self.memory_budget_bytes)

    def encode(self) -> dict[str, Any]:
        """As JSON."""
        return vars(self) | {
            "rewrite": self.rewrite.encode(),
            "memory_budget_bytes": str(self.memory_budget_bytes),
            "packed": base64.b64encode(self.packed).decode(),
        }

    @classmethod
    def decode(cls, content: Mapping[str, Any]) -> "Variant":
        calls = content["custom_calls"]
        return cls(
            tuple(content["shapes"]),
            tuple(content["seeds"]),
            Rewrite.decode(content["rewrite"]),
            None if calls is None else tuple(calls),
            int(content["memory_budget_bytes"]),
            base64.b64decode(content["packed"]),
        )


def pack(response: PlanGraphResponse) -> bytes:
    return zlib.compress(response.SerializeToString(deterministic=True), level=1)


def shapes_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """It rules out most variants before any graph is compared."""
    return tuple(sorted(map(describe, tensors_among(args, kwargs))))
