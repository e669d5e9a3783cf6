"""Whole models as PlanGraph requests, for tests and benchmarks. Needs only the standard library."""

import math
from collections.abc import Sequence

from tests.workloads.builder import Builder, Json
from tests.workloads.hard import HARD_MODELS
from tests.workloads.jobs import JOBS, job_request
from tests.workloads.models import MODELS
from tests.workloads.pins import PINS

__all__ = ["HARD_MODELS", "JOBS", "MODELS", "PINS", "job_request", "plan_request"]

_NVLINK = {"bytes_per_second": 450e9, "latency_seconds": 5e-6}
_NETWORK = {"bytes_per_second": 50e9, "latency_seconds": 20e-6}
_NVLINK_WIDTH = 8
_DEVICE_BYTES = 80 * 10**9
# Less than replicas take: 2 bytes forward, and 16 with mixed-precision Adam.
_FORWARD_BYTES_PER_PARAMETER, _TRAINING_BYTES_PER_PARAMETER = 1.8, 12


def plan_request(
    model: str,
    *,
    layers: int = 2,
    mesh: Sequence[int] | None = None,
    tiny: bool = False,
    training: bool = False,
    pins: str = "none",
    batch: int | None = None,
) -> Json:
    """A PlanGraphRequest in its JSON form.

    A tiny model is small enough to execute, and has no memory budget. The mesh is 4x8 by default,
    or 2x2 for a tiny model. The batch grows with the mesh by default.
    """
    models = MODELS | HARD_MODELS
    for field, value, known in (("model", model, models), ("pins", pins, PINS)):
        if value not in known:
            raise ValueError(f"{field}: got {value!r}, expected one of {', '.join(known)}")
    mesh = list(mesh or ((2, 2) if tiny else (4, 8)))
    graph = Builder(mesh, layers, tiny, pins, batch)
    models[model](graph)

    parameters = sum(math.prod(i["tensor"]["shape"]) for i in graph.inputs if i["parameter"])
    bytes_each = _TRAINING_BYTES_PER_PARAMETER if training else _FORWARD_BYTES_PER_PARAMETER
    innermost = _NVLINK if mesh[-1] <= _NVLINK_WIDTH else _NETWORK
    return {
        "process_mesh": {"shape": mesh},
        "graph": {"inputs": graph.inputs, "nodes": graph.nodes, "outputs": [{"name": "loss"}]},
        "cluster": {
            "links": [dict(link) for link in [*[_NETWORK] * (len(mesh) - 1), innermost]],
            "flops_per_second": 700e12,
            "memory_bytes_per_second": 3e12,
            "memory_bytes": 0 if tiny else min(_DEVICE_BYTES, int(parameters * bytes_each)),
        },
        **({"training": {"loss": "loss"}} if training else {}),
    }
