"""Times Shardy's propagation of a PlanGraphRequest, and counts what XLA's plan for it sends."""

import functools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from jax import numpy as jnp
from jaxlib.mlir.passmanager import PassManager

from tests.bench.peers import hlo
from tests.bench.peers.jax_step import Json, lowered_step
from tests.bench.peers.serving import serve

PROCESSES = 64


def propagation(request: Json) -> float:
    """The CPU seconds of Shardy's pipeline alone: no tracing, verifying or compiling."""
    module = _traced(json.dumps(request))
    with module.context:
        passes = PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        passes.enable_verifier(False)
        copy = module.operation.clone()  # The passes rewrite what they run on.
        before = time.process_time()
        passes.run(copy.operation)
        return time.process_time() - before


def bytes_sent(request: Json) -> float:
    """By one process, in the program as the partitioner leaves it."""
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        lowered_step(request).compile(dump)
        (partitioned,) = Path(folder).glob("*.after_spmd-partitioning.*")
        program = partitioned.read_text()
    dtypes = (jnp.dtype(entry["tensor"]["dtype"]) for entry in request["graph"]["inputs"])
    widest_float = max(dtype.itemsize for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
    return hlo.bytes_sent(program, widest_float)


@functools.lru_cache(maxsize=1)
def _traced(request: str) -> Any:
    return lowered_step(json.loads(request)).compiler_ir()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", PROCESSES)
    jax.config.update("jax_use_shardy_partitioner", True)
    serve(f"jax {jax.__version__}", propagation, bytes_sent)
