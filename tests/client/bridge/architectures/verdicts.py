"""Trains one step of a tiny model of transformers alone and on a pool's ranks, and compares."""

import contextlib
import copy
import dataclasses
import gc
import warnings

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import shardplan
import shardplan.torch
from tests.client.bridge import zoo
from tests.client.bridge.architectures.models import tiny_model, working_batch
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.training import gradients_of

_TOLERANCE = 1e-3  # Of each gradient's norm.
_NOISE = 1e-6  # Of the largest. A gradient that cancels out is nothing but rounding.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`kind` is right, refused, crashed, wrong, uncut, or left out if one process cannot run it."""

    kind: str
    why: str = ""


def judge(model_type, address):
    """Every rank of a pool calls this."""
    with _quiet():
        try:
            model = tiny_model(model_type)
            batch = working_batch(model_type, model)
            expected = _step(copy.deepcopy(model), batch)
        except Exception as error:
            return Verdict("left out", _described(error))
        try:
            return _compared(model, batch, expected, address)
        except shardplan.ShardplanError as error:
            return Verdict("refused", " ".join(error.message.split()))
        except Exception as error:
            return Verdict("crashed", _described(error))


def _compared(model, batch, expected, address):
    shape = (dist.get_world_size(),)
    with shardplan.Client(address) as client:
        options = {"training": True, "cluster": zoo.slow_cluster(shape), "relative_gap": 0.5}
        plan = shardplan.torch.plan(client, model, (), batch, mesh=shape, **options)
        plan.origin.plan_evaluation = None  # Closing the client would trace that mode too.
        found = _step(shardplan.torch.parallelize(model, plan, device_mesh(shape)), batch)
    floor = _NOISE * max(x.norm() for x in expected.values())
    for name in sorted(found.keys() | expected.keys()):
        got, want = (x.get(name, torch.zeros(())) for x in (found, expected))
        if not (got - want).norm() <= _TOLERANCE * want.norm() + floor:
            return Verdict("wrong", f"{name} is off by {(got - want).norm() / want.norm():.1e}")
    weights = [given.tensor for given in plan.inputs if given.parameter]
    results = [x for node in plan.nodes for x in node.strategy.outputs if x]
    is_cut = all(any(any(x.cuts) for x in tensors) for tensors in (weights, results))
    return Verdict("right" if is_cut else "uncut")


def _step(model, batch):
    returned = model(**{name: x.clone() for name, x in batch.items()})
    loss = returned.get("loss")
    if loss is None:  # Some leave it to the caller.
        logits = returned.logits
        loss = (logits.full_tensor() if isinstance(logits, DTensor) else logits).square().mean()
    if not loss.isfinite():
        raise ValueError(f"its loss is {loss}")
    loss.backward()
    return gradients_of(model) | {"the loss": loss.detach()}


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


@contextlib.contextmanager
def _quiet():
    gc.freeze()  # Or each collection walks the modules of all the types so far.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    transformers.logging.set_verbosity(verbosity)
