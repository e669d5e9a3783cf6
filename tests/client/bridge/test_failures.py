"""A rank that fails or runs out of data takes the others with it, and leaves none hanging."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan import FailedPreconditionError
from shardplan.torch._runtime import deadlock
from tests.client.bridge import zoo
from tests.client.bridge.pool import DIED, Pool
from tests.client.bridge.test_features import DEEP_LLAMA
from tests.client.bridge.training import loss_of, parallel_model, plan_of

TIMEOUT_SECONDS = 8  # It must also cover the ranks' unequal times to trace the model.


class Sabotage(TorchDispatchMode):
    """Strikes at the third receive, when microbatches are in flight in every stage."""

    def __init__(self, dies):
        super().__init__()
        self._dies, self._receives = dies, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._receives += func is torch.ops.c10d.recv_.default
        if self._receives == 3 and func is torch.ops.aten.mm.default:
            if self._dies:
                os._exit(1)
            raise MemoryError("out of memory")
        return func(*args, **(kwargs or {}))


def fail_in_a_step(plan, dies):
    model = parallel_model(DEEP_LLAMA, plan)
    sabotage = Sabotage(dies) if dist.get_rank() == 1 else contextlib.nullcontext()
    with pytest.raises((RuntimeError, MemoryError)) as raised, sabotage:
        loss_of(model, DEEP_LLAMA).backward()
    # A loop that skips the batch would pair its collectives with those of the failed step.
    with pytest.raises(FailedPreconditionError, match="an earlier call failed midway"):
        loss_of(model, DEEP_LLAMA)
    return "raised" if raised.type is MemoryError else "followed"


@pytest.mark.parametrize("fate", ["raised", DIED])
def test_the_others_fail_within_the_timeout(client, pytestconfig, fate):
    if pytestconfig.getoption("gpu"):
        pytest.skip("NCCL ends the other processes, and raises nothing")
    plan = plan_of(client, DEEP_LLAMA, (2, 2), pipeline=0, microbatches=4)
    with contextlib.closing(Pool(timeout_seconds=TIMEOUT_SECONDS)) as pool:
        fates = pool.run(fail_in_a_step, plan, fate == DIED)
    assert fates == ["followed", fate, "followed", "followed"]


def run_out_of_data(plan, then):
    deadlock._TICK_SECONDS = 0.1
    model, is_short = parallel_model("mlp", plan), dist.get_rank() == 1
    (x, labels), _ = zoo.CASES["mlp"].batch()
    for is_late in (is_short, not is_short):  # A rank that is only slow is waited for.
        time.sleep(1.0 * is_late)
        model(x, labels).backward()
        time.sleep(1.0 * is_late)
        dist.barrier()
    if is_short:
        with pytest.raises(RuntimeError):
            weight = model.layers[0].weight
            dist.barrier() if then == "barrier" else weight.full_tensor().sum().item()
    else:
        with pytest.raises(FailedPreconditionError, match=r"not make this call.*run out of data"):
            model(x, labels)


@pytest.fixture
def own_pool(pytestconfig):
    with contextlib.closing(Pool(2, pytestconfig.getoption("gpu"), timeout_seconds=3600)) as pool:
        yield pool


@pytest.mark.parametrize("then", ["barrier", "gather"])
def test_a_rank_that_runs_out_of_data_is_not_waited_for(client, own_pool, pytestconfig, then):
    """The pool's patience ends long before the process group's timeout."""
    plan = plan_of(client, "mlp", (2,), batch="per_rank", pins={"*.weight": [0, None]})
    fate = DIED if pytestconfig.getoption("gpu") else None
    assert own_pool.run(run_out_of_data, plan, then) == [fate] * 2
