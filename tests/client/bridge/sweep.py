"""Runs PyTorch's OpInfo and ModuleInfo samples through the bridge. Prints a JSON line for each."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import gc
import io
import itertools
import json
import multiprocessing
import random
import re
import traceback
import warnings

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardplan
import shardplan.torch
from shardplan.torch._tracing.options import ImportOptions
from tests.client.bridge.kernels import WholeRun
from tests.client.bridge.meshes import device_mesh
from tests.client.bridge.pool import Pool
from tests.client.bridge.samples import MODULES, OPS, outcome_of, samples_of
from tests.client.bridge.traces import trace
from tests.support.server_process import running_server

# Most are in float64, where no fault can hide behind rounding.
_DTYPES = ("float64", "float32", "bfloat16", "complex128", "int64", "bool")
_TOLERANCES = {
    torch.bfloat16: 0.05,
    torch.float16: 0.01,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
}
_UNINITIALIZED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
_REFUSAL = re.compile(r"model: |graph\S*dtype: got")
_EDGES = (0.5, 0)
_BATCH = 32
_DRAWS = 100
_OPTIONS = ImportOptions(replicate_unsupported=True)
_MOST_NODES = 4
# Computing takes so long here that a plan cuts whatever it can.
_CLUSTER = {"flops_per_second": 1e3, "memory_bytes_per_second": 1e4}


class _Batch(nn.Module):
    """Many samples in one model, since tracing one has a high fixed cost."""

    def __init__(self, samples):
        super().__init__()
        self.samples = nn.ModuleList(copy.deepcopy(samples))
        self.anchor = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self):
        results, terms = [], [self.anchor]
        for index, sample in enumerate(self.samples):
            try:
                results.append(sample())
                terms += sample.loss_terms(results[-1])
            except Exception as error:
                error.sample_index = index
                raise
        return {"loss": torch.stack(terms).sum(), "results": results}

    def outcomes(self, returned, whole=lambda x: x):
        returned["loss"].backward()
        pairs = zip(self.samples, returned["results"], strict=True)
        return [outcome_of(sample, results, whole) for sample, results in pairs]


def _difference(actual, expected, values=True):
    """In the precision of the narrowest tensor, and relative to each tensor's largest number."""
    tensors = [x for x in expected.values() if torch.is_tensor(x)]
    tolerance = max([1e-7, *(_TOLERANCES.get(x.dtype, 0) for x in tensors)])
    if actual.keys() != expected.keys():
        return f"got {list(actual)}, expected {list(expected)}"
    for name, wanted in expected.items():
        got = actual[name]
        if not (torch.is_tensor(got) and torch.is_tensor(wanted)):
            if repr(got) != repr(wanted):
                return f"{name}: got {got}, expected {wanted}"
        elif (got.shape, got.dtype, got.layout) != (wanted.shape, wanted.dtype, wanted.layout):
            return f"{name}: got {_describe(got)}, expected {_describe(wanted)}"
        elif values and wanted.numel():
            got, wanted = got.to_dense(), wanted.to_dense()
            close = got == wanted
            if wanted.is_floating_point() or wanted.is_complex():
                wide = torch.complex128 if wanted.is_complex() else torch.float64
                got, wanted = got.to(wide), wanted.to(wide)
                scale = max(float(wanted.abs().nan_to_num(0, 0).max()), 1)
                close = torch.isclose(got, wanted, 0, tolerance * scale, equal_nan=True)
            if not close.all():
                got, wanted = (x[~close][:3].tolist() for x in (got, wanted))
                return f"{name}: got {got}, expected {wanted}"
    return None


def _assert_close(got, wanted):
    assert not (difference := _difference({"shards": got}, {"shards": wanted})), difference


def _describe(x):
    return f"{x.dtype} {list(x.shape)} {x.layout}"


def _draws(sample):
    before = torch.get_rng_state()
    copy.deepcopy(sample)()
    return not torch.equal(before, torch.get_rng_state())


def _has_values(sample):
    return not _UNINITIALIZED.fullmatch(sample.name)


def _of_sample(nodes, index):
    prefix = f"samples.{index}."
    return [x for x in nodes if any((name or "").startswith(prefix) for name in x.outputs)]


def _verdict(nodes, difference, cut):
    if difference:
        return {"verdict": "wrong", "why": difference}
    replicated = sorted({x.op for x in nodes if x.op.startswith("replicated:")})
    if replicated:  # Without replicate_unsupported, these very ops are refused.
        return {"verdict": "replicated", "why": " ".join(x.partition("#")[0] for x in replicated)}
    return {"verdict": "right", "cut": bool(cut)}


def _run_whole(client, traced, samples, nodes=None, seed=0):
    model, begun = _Batch(samples), set()

    def seeded(owner, kernel, *operands):
        if owner not in begun:  # So that a sample draws what it draws alone.
            begun.add(owner)
            torch.default_generator.manual_seed(seed)
        return kernel(*operands)

    messages = traced.graph.request(shardplan.Mesh([1])).graph.nodes
    owners = [tuple(max(node.outputs).split(".")[:2]) for node in messages]
    kernels = [functools.partial(seeded, *x) for x in zip(owners, traced.kernels, strict=True)]
    run = WholeRun(client, dataclasses.replace(traced, kernels=kernels), model, (), {}, nodes)
    with torch.no_grad():
        updated = {name: run.values[new].clone() for name, new in traced.updated.items()}
    for name, value in updated.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value)
    return run, model.outcomes(run.returned())


class _StableSort(TorchDispatchMode):
    """PyTorch leaves the order of ties open. A plan keeps them in order."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is not torch.ops.aten.sort:
            return func(*args, **kwargs or {})
        named = dict(zip(("dim", "descending"), args[1:], strict=False)) | (kwargs or {})
        return torch.ops.aten.sort.stable(args[0], **named | {"stable": True})


def _expected(sample, nodes):
    with _StableSort() if any(x.op == "argsort" for x in nodes) else contextlib.nullcontext():
        return sample.outcome()


def _at_edges(sample, nodes, scale):
    """The sample at the edges and its outcome, unless PyTorch refuses those numbers."""
    with contextlib.suppress(Exception):
        edgy = sample.at_edges(scale)
        outcome = _expected(edgy, nodes)
        # An empty result depends on no number, though PyTorch may divide by zero for its gradient.
        if any(x.numel() for name, x in outcome.items() if name.startswith("result")):
            return edgy, outcome
    return sample, _expected(sample, nodes)


def _difference_in_distribution(client, sample):
    """Of the first two moments of every number, by more than five standard errors."""
    traced = trace(_Batch([sample]), (), {}, _OPTIONS, training=None)
    nodes = _run_whole(client, traced, [sample])[0].nodes
    ours = [_run_whole(client, traced, [sample], nodes, seed)[1][0] for seed in range(_DRAWS)]
    theirs = [sample.outcome(seed) for seed in range(_DRAWS)]
    difference = _difference(ours[0], theirs[0], values=False)
    for name, power in itertools.product(() if difference else theirs[0], (1, 2)):
        got, wanted = (
            torch.stack([x[name] for x in xs]).cdouble() ** power for xs in (ours, theirs)
        )
        error = ((got.var(0) + wanted.var(0)) / _DRAWS).sqrt()
        if not ((got.mean(0) - wanted.mean(0)).abs() <= 5 * error + 1e-7).all():
            return f"{name}: has another distribution"
    return difference


def in_one_process(client, samples):
    """Runs the kernels whole, also at the edges, and then under every strategy."""
    traced = trace(_Batch(samples), (), {}, _OPTIONS, training=None)
    compared = [_has_values(x) for x in samples]
    run, outcomes = _run_whole(client, traced, samples)
    owned = [_of_sample(run.nodes, i) for i in range(len(samples))]
    found = list(map(_difference, outcomes, map(_expected, samples, owned), compared))
    for scale in _EDGES if "float64" in samples[0].label else ():
        edgy, expected = zip(*map(_at_edges, samples, owned, itertools.repeat(scale)), strict=True)
        _, outcomes = _run_whole(client, traced, edgy, run.nodes)
        for i, row in enumerate(zip(outcomes, expected, compared, strict=True)):
            if not found[i] and (difference := _difference(*row)):
                found[i] = f"at edges {scale}, {difference}"
    verdicts = []
    for i, (nodes, difference) in enumerate(zip(owned, found, strict=True)):
        if difference and _draws(samples[i]):  # It may turn the same noise into other numbers.
            difference = _difference_in_distribution(client, samples[i])
        elif difference and "bfloat16" in samples[i].label:  # PyTorch's may be the less exact.
            difference = _difference(outcomes[i], samples[i].exact_outcome()) and difference
        cut = 0
        try:
            some = random.Random(0).sample(nodes, min(len(nodes), _MOST_NODES))
            cut = 0 if difference else run.check_every_strategy(some, _assert_close)
        except AssertionError as error:
            difference = f"{error}: {error.__cause__!r}"
        verdicts.append(_verdict(nodes, difference, cut) | {"values": compared[i]})
    return verdicts


def _whole(x):
    if not isinstance(x, DTensor):
        return x
    # Gloo cannot gather int16.
    return x.int().full_tensor().short() if x.dtype == torch.int16 else x.full_tensor()


def _on_a_rank(samples, plan):
    warnings.simplefilter("ignore")
    model = shardplan.torch.parallelize(_Batch(samples), plan, device_mesh(plan.mesh.shape))
    # Plain pickling cannot take every dtype.
    torch.save(model.outcomes(model(), _whole), saved := io.BytesIO())
    return saved.getvalue()


def _pins(samples):
    """Each mesh dim cuts a random dim of each tensor."""
    pins = {}
    for i, sample in enumerate(samples):
        rng = random.Random(sample.label)
        for name, x in sample.tensors().items():
            axes = [axis for axis, size in enumerate(x.shape) if size > 1]
            picks = [rng.choice(axes) for _ in range(2) if axes]
            cuts = [[dim for dim, x in enumerate(picks) if x == axis] for axis in range(x.ndim)]
            pins[f"samples.{i}.{name}"] = cuts
    return pins


def on_four_ranks(client, pool, samples):
    """Plans a training step on a 2x2 mesh, and runs it."""
    plan = shardplan.torch.plan(
        client,
        _Batch(samples),
        mesh=(2, 2),
        training=True,
        cluster=_CLUSTER,
        pins=_pins(samples),
        replicate_unsupported=True,
    )
    ranks = [
        torch.load(io.BytesIO(x), weights_only=False) for x in pool.run(_on_a_rank, samples, plan)
    ]
    forward, verdicts = [x for x in plan.nodes if x.backward_of is None], []
    for i, sample in enumerate(samples):
        nodes = _of_sample(forward, i)
        expected, values = _expected(sample, nodes), _has_values(sample) and not _draws(sample)
        differences = [_difference(outcomes[i], expected, values) for outcomes in ranks]
        placed = [x for node in nodes for x in (*node.strategy.inputs, *node.strategy.outputs) if x]
        difference = next(filter(None, differences), None)
        verdict = _verdict(nodes, difference, any(any(x.cuts) for x in placed))
        verdicts.append(verdict | {"values": values})
    return verdicts


def _blamed(error):
    """The samples that an error points to."""
    named = [x for modules in getattr(error, "ops", {}).values() for x in modules]
    blamed = {int(x.split(".")[1]) for x in named if x.startswith("samples.")}
    while error and not blamed:
        blamed = {error.sample_index} if hasattr(error, "sample_index") else set()
        error = error.__cause__
    return blamed


def _failure(error):
    # Any other error of the server's is about a graph that we should not have sent.
    if isinstance(error, shardplan.InvalidArgumentError) and _REFUSAL.match(str(error)):
        return {"verdict": "refused", "why": str(error)}
    return {"verdict": "crashed", "why": "".join(traceback.format_exception(error)[-6:])}


def _judged(check, samples):
    """Each sample with its verdict. Only a batch that fails is split."""
    if not samples:
        return []
    try:
        return list(zip(samples, check(samples), strict=True))
    except Exception as error:
        blamed, failure = _blamed(error), _failure(error)
    if len(samples) == 1:
        return [(samples[0], failure)]
    if not blamed:
        half = len(samples) // 2
        return _judged(check, samples[:half]) + _judged(check, samples[half:])
    # The same op is likely to fail again, which would waste the rest's trace.
    names = {samples[i].name for i in blamed}
    kin = [x for i, x in enumerate(samples) if i not in blamed and x.name in names]
    rest = [x for x in samples if x.name not in names]
    return [(samples[i], failure) for i in blamed] + _judged(check, kin) + _judged(check, rest)


def _report(where, label, verdict):
    suite = "OpInfo" if label.partition(" ")[0] in OPS else "ModuleInfo"
    print(json.dumps({"suite": suite, "where": where, "sample": label, **verdict}), flush=True)


def _in_batches(where, check, samples):
    """Gives the samples that ran."""
    samples = iter(samples)
    while batch := list(itertools.islice(samples, _BATCH)):
        for sample, verdict in _judged(check, batch):
            _report(where, sample.label, verdict)
            if verdict["verdict"] in ("right", "replicated"):
                yield sample


def _runnable(names, dtype, count):
    for name in names:
        for label, sample in samples_of(name, dtype, count):
            if sample is None:
                _report("one process", label, {"verdict": "left out"})
            else:
                yield sample


def sweep(client, pool, names, flags):
    alone, first = functools.partial(in_one_process, client), {}
    for dtype in flags.dtypes:
        count = flags.samples if dtype == "float64" else 1
        for sample in _in_batches("one process", alone, _runnable(names, dtype, count)):
            first.setdefault(sample.name, sample)
    together = functools.partial(on_four_ranks, client, pool)
    list(_in_batches("four ranks", together, list(first.values())[:: flags.stride]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="as in nn.functional.pad.reflect or nn.GRU")
    parser.add_argument("--share", type=int, help="take this many random names as well")
    parser.add_argument("--samples", type=int, default=4, help="of each name, in float64")
    parser.add_argument("--dtypes", nargs="+", default=_DTYPES)
    parser.add_argument("--stride", type=int, default=1, help="every nth name runs on four ranks")
    flags = parser.parse_args()
    known = [*OPS, *MODULES]
    if unknown := set(flags.names) - set(known):
        parser.error(f"PyTorch has no samples of {sorted(unknown)}")
    names = [*flags.names, *random.Random(0).sample(known, flags.share or 0)] or known
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["tests.client.bridge.sweep"])
    gc.freeze()  # Every full collection would walk PyTorch's test suite.
    pool = Pool()
    with running_server() as address, shardplan.Client(address) as client:
        sweep(client, pool, list(dict.fromkeys(names)), flags)
    pool.close()


if __name__ == "__main__":
    main()
