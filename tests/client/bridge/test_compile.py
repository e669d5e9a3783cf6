"""`torch.compile` of a parallelized model hands its segments to the user's backend."""

import collections

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.registry import lookup_backend
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GPT2Config, GPT2LMHeadModel, MixtralForCausalLM

import shardplan.torch
from shardplan import InvalidArgumentError
from tests.client.bridge import test_copies, zoo
from tests.client.bridge.memory import Memory
from tests.client.bridge.training import (
    assert_close,
    gradients_of,
    loss_of,
    parallel_model,
    plan_of,
)

aten = torch.ops.aten

CUT_BATCH = {"input_ids": [Shard(0)], "labels": [Shard(0)]}


def deep_llama():
    return zoo.llama(num_hidden_layers=4)


def two_mixtures():
    config = zoo.CASES["mixtral"].model().config
    config.num_hidden_layers = 2
    return MixtralForCausalLM(config)


def checkpointed_gpt2():
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 1, "n_positions": 16, "vocab_size": 64}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    model.gradient_checkpointing_enable()
    return model


def long_text():
    return zoo.text(8, 64)


DEEP = zoo.Case(deep_llama, long_text)
CHECKPOINTED = zoo.Case(checkpointed_gpt2, zoo.text)
MIXTURE = zoo.Case(two_mixtures, zoo.text)


class Backend(TorchDispatchMode):
    """Notes the graphs that it gets. As a mode, it notes the ops that run outside of them."""

    def __init__(self, inner="eager"):
        super().__init__()
        self.graphs, self.runs, self.outside, self.keywords = [], collections.Counter(), set(), []
        self._inner, self._is_inside = lookup_backend(inner), False

    def __call__(self, graph, examples, **keywords):
        self.graphs.append(graph)
        self.keywords.append(keywords)
        compiled = self._inner(graph, examples)

        def run(*args):
            self.runs[graph] += 1
            self._is_inside = True
            results = compiled(*args)
            self._is_inside = False
            return results

        return run

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not self._is_inside:
            self.outside.add(func)
        return func(*args, **(kwargs or {}))

    def graphs_with(self, op):
        return [x for x in self.runs if x.graph.find_nodes(op="call_function", target=op)]

    def runs_of(self, op):
        return [self.runs[graph] for graph in self.graphs_with(op)]


def step(call, model, case, number):
    model.zero_grad()
    loss = loss_of(call, case, number)  # The batch sets the seed.
    loss.backward()
    return loss.detach(), gradients_of(model)


def run_compiled(model, case, inner):
    """Steps match the eager ones, and only the first compiles. The notes are of the last."""
    backend = Backend(inner)
    compiled = torch.compile(model, backend=backend)
    found = [step(compiled, model, case, 0)]
    count = len(backend.graphs)
    backend.runs.clear()
    model.zero_grad()
    with backend:
        loss = loss_of(compiled, case, 1)
        loss.backward()
    found.append((loss.detach(), gradients_of(model)))
    assert len(backend.graphs) == count
    assert_close(found, [step(model, model, case, number) for number in range(2)])
    return backend


def ops_outside_and_draws(case, plan):
    backend = run_compiled(parallel_model(case, plan), case, "eager")
    return set(map(str, backend.outside)), sum(backend.runs_of(torch.ops.shardplan.draw.default))


@pytest.fixture(scope="module")
def data_parallel(client):
    cluster = zoo.slow_cluster((4,)) | {"links": [{"latency_seconds": 1e-5}]}
    return plan_of(client, DEEP, (4,), pins={"*": None} | CUT_BATCH, cluster=cluster, overlap=True)


@pytest.fixture
def one_rank(data_parallel):
    """Its peers are not there, so nothing is added to its loss or its gradients."""
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        yield shardplan.torch.parallelize(
            DEEP.model(), data_parallel, DeviceMesh("cpu", [0, 1, 2, 3])
        )
    finally:
        dist.destroy_process_group()


def test_equal_layers_share_whole_graphs(one_rank):
    backend = run_compiled(one_rank, DEEP, "eager")
    assert backend.outside.isdisjoint([aten.mm.default, aten.rsqrt_.default, aten.add.Tensor])
    for op in (aten.silu.default, aten.silu_backward.default):
        assert sum(backend.runs_of(op)) == 4 and max(backend.runs_of(op)) >= 3, op
        for graph in backend.graphs_with(op):
            assert len(graph.graph.find_nodes(op="call_function", target=aten.mm.default)) >= 7


def test_a_graph_frees_each_input_at_its_last_read(one_rank):
    peaks = []
    for call in (one_rank, torch.compile(one_rank, backend="aot_eager")):
        step(call, one_rank, DEEP, 0)
        one_rank.zero_grad()
        with Memory() as memory:
            loss_of(call, DEEP).backward()
        peaks.append(memory.peak)
    assert peaks[1] <= 1.01 * peaks[0]


def test_a_replay_draws_the_mask_of_an_eager_step(client, pool):
    plan = plan_of(client, CHECKPOINTED, (2, 2))
    assert any(node.role == "replay" and node.op == "dropout" for node in plan.nodes)
    for outside, graphs_that_draw in pool.run(ops_outside_and_draws, CHECKPOINTED, plan):
        assert graphs_that_draw and not any("dropout" in x or "bernoulli" in x for x in outside)


def test_experts_run_between_graphs_in_a_pipeline(client, pool):
    plan = plan_of(client, MIXTURE, (2, 2), microbatches=4, pipeline=0)
    for outside, _ in pool.run(ops_outside_and_draws, MIXTURE, plan):
        assert "aten.silu.default" in outside and "aten.rsqrt_.default" not in outside


def compile_in_each_way(plan):
    model = parallel_model("mlp", plan)
    expected = step(model, model, "mlp", 0)

    def check(backend, found):
        assert_close(found, expected)
        assert backend.runs_of(aten.gelu.default) == [1]
        assert backend.runs_of(aten.gelu_backward.default) == [1]

    def larger(*args):
        loss = model(*args)
        (loss * 2 - loss).backward()
        return loss.detach()

    model.zero_grad()
    backend = Backend()
    loss = torch.compile(larger, backend=backend)(*zoo.CASES["mlp"].batch()[0])
    check(backend, (loss, gradients_of(model)))
    # Dynamo traced the function's own arithmetic, and nothing of the runtime.
    assert (
        sum(not x.graph.find_nodes(op="placeholder", target="inputs") for x in backend.graphs) < 3
    )

    backend.runs.clear()
    step(model, model, "mlp", 0)
    assert not backend.runs

    with pytest.raises(InvalidArgumentError, match="without fullgraph=True"):
        step(torch.compile(model, backend=Backend(), fullgraph=True), model, "mlp", 0)

    backend = Backend()
    model.compile(backend=backend, options={"level": 3})
    check(backend, step(model, model, "mlp", 0))
    assert backend.keywords == [{"options": {"level": 3}}] * len(backend.graphs)


def test_each_way_to_compile_reaches_the_backend(client, pool):
    pool.run(compile_in_each_way, plan_of(client, "mlp", (2, 2)))


def compiled_step_with_noise(plan):
    model = parallel_model(test_copies.NOISY, plan)
    loss = loss_of(torch.compile(model, backend="eager"), test_copies.NOISY)
    with test_copies.LikeCuda():
        loss.backward()
    return {name: x.grad.to_local() for name, x in model.named_parameters()}


def test_copies_get_equal_gradients(client, pool):
    alone = test_copies.NOISY.model()
    loss_of(alone, test_copies.NOISY).backward()
    plan = test_copies.plan_with_copies(client, test_copies.NOISY)
    first, *others = pool.run(compiled_step_with_noise, plan)
    assert_close(first, gradients_of(alone))
    assert_close(others, [first] * 3, tolerance=0)


def steps_with_and_without_inductor(case, plan):
    model = parallel_model(case, plan)
    return [step(call, model, case, 0) for call in (torch.compile(model), model)]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [DEEP, CHECKPOINTED], ids=["llama", "dropout"])
def test_inductors_kernels_match_the_eager_ones(client, pool, case):
    for got, expected in pool.run(
        steps_with_and_without_inductor, case, plan_of(client, case, (4,))
    ):
        assert_close(got, expected)
