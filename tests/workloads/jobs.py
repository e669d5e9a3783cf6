"""Llama-3 training jobs that people really run, on H100s. Each graph is one microbatch."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from tests.workloads.builder import Builder, Json
from tests.workloads.models import LlamaSizes, sized_llama


class Job(NamedTuple):
    sizes: LlamaSizes
    layers: int
    mesh: tuple[int, ...]
    batch: int  # Sequences in a microbatch.
    step_tokens: int
    training: Json
    options: Json


JOBS = {
    "llama-70b": Job(
        LlamaSizes(seq=8192, hidden=8192, heads=64, kv_heads=8, ffn=28672),
        layers=80,
        mesh=(8, 8),
        batch=8,
        step_tokens=4 * 2**20,
        training={"recompute": True, "overlap": True},
        options={"fused": True},
    ),
    "llama-405b": Job(
        LlamaSizes(seq=8192, hidden=16384, heads=128, kv_heads=8, ffn=53248),
        layers=126,
        mesh=(16, 64, 8),
        batch=64,
        step_tokens=16 * 2**20,
        training={"recompute": True, "overlap": True, "pipeline": {"mesh_dim": 0}},
        options={"fused": True},
    ),
    "llama-8b-long": Job(
        LlamaSizes(seq=131072, hidden=4096, heads=32, kv_heads=8, ffn=14336),
        layers=32,
        mesh=(8,),
        batch=1,
        step_tokens=131072,
        training={"recompute": True},
        options={"context_parallel": True},
    ),
}
_TINY_BATCH, _TINY_MICROBATCHES = 4, 4


def job_request(
    name: str,
    *,
    layers: int | None = None,
    mesh: Sequence[int] | None = None,
    tiny: bool = False,
    pins: str = "none",
) -> Json:
    """A PlanGraphRequest in its JSON form, with the hardware's default budget.

    A tiny job is small enough to execute. By default it has 2 layers, and each mesh dim has size 2.
    """
    if name not in JOBS:
        raise ValueError(f"name: got {name!r}, expected one of {', '.join(JOBS)}")
    job = JOBS[name]
    microbatches = job.step_tokens // (job.batch * job.sizes.seq)
    if tiny:
        job = job._replace(layers=2, mesh=(2,) * len(job.mesh), batch=_TINY_BATCH)
        microbatches = min(microbatches, _TINY_MICROBATCHES)
    mesh = list(mesh or job.mesh)
    graph = Builder(mesh, job.layers if layers is None else layers, tiny, pins, job.batch)
    graph.weight_dtype = "float32"
    sized_llama(graph, job.sizes, rotary=True)
    return {
        "process_mesh": {"shape": mesh},
        "graph": {"inputs": graph.inputs, "nodes": graph.nodes, "outputs": [{"name": "loss"}]},
        "cluster": {"hardware": {"device": "h100"}},
        "training": {
            "loss": "loss",
            "compute_dtype": "bfloat16",
            "microbatches": microbatches,
            **copy.deepcopy(job.training),
        },
        **job.options,
    }
