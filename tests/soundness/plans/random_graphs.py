"""Seeded random graphs: one call of any op, or a tangle of common ones."""

import itertools
import math
import random
from collections.abc import Callable, Mapping

from shardplan.v1 import inference_pb2, placement_pb2
from tests.soundness.plans.graph import Graph
from tests.soundness.plans.plan import Plan, Request
from tests.soundness.simulator.answer import encode_placement
from tests.soundness.simulator.calls import Call, random_call, resolve
from tests.soundness.simulator.costs import random_cluster
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.partials import is_floating
from tests.soundness.simulator.requests import MESHES, changed, place
from tests.soundness.simulator.rules import Rule, by_name, flatten
from tests.soundness.simulator.trial import TensorType
from tests.soundness.simulator.values import REALS


def _names_per_tensor(operands: Mapping[str, object]) -> list[str]:
    return [name for name, entry in operands.items() for _ in flatten([entry])]


def _finish(g: Graph, rng: random.Random, may_be_partial: Callable[[str], bool]) -> Request:
    """Picks a policy, and pins some inputs."""
    request = g.finish()
    request.policy = rng.choice((inference_pb2.PROPAGATE, *[inference_pb2.CHEAPEST] * 2))
    share = 1 if request.policy == inference_pb2.PROPAGATE else rng.choice((0, 0.3, 0.7))
    for given in request.graph.inputs:
        if rng.random() < share:
            place([given.tensor], g.mesh, rng)
            if given.parameter or not may_be_partial(given.name):
                del given.tensor.dist_attr.partial[:]
    return request


def _differentiable_call(
    op: str, rules: Mapping[str, Rule], seed: str
) -> tuple[Call, list[int], list[int]]:
    """A call, with the flat positions of the inputs and of the results that carry gradients."""
    for attempt in itertools.count():
        call = random_call(op, rules, f"{seed}/{attempt}")
        rule, gradient = call.target.rule, resolve(op + "_grad", rules, call.custom_rules).rule
        inputs, results = (
            [
                position
                for position, name in enumerate(_names_per_tensor(by_name(operands, values)))
                if values[position]
                and is_floating(values[position].dtype)
                and not call.target.op.values_of(name).dtypes
                and any(operand.name == name + "_grad" for operand in graded)
            ]
            for operands, values, graded in (
                (rule.inputs, call.trial.inputs, gradient.outputs),
                (rule.outputs, call.trial.outputs, gradient.inputs),
            )
        )
        if inputs and results:
            return call, inputs, results


def _add_call(g: Graph, call: Call, inputs: list[str]) -> list[str]:
    g.request.custom_rules.extend(call.custom_rules)
    shapes = [result.shape for result in call.trial.outputs if result]
    return g.node(call.target.rule.op, *inputs, output_shapes=shapes, **call.attrs)


def forward_graph_around(op: str, rules: Mapping[str, Rule], seed: str) -> Request:
    """Some results of a random call are the outputs."""
    rng, call = random.Random(seed), random_call(op, rules, seed)
    g = Graph(rules, rng.choice(MESHES), rng)
    results = _add_call(g, call, [g.data(tensor) if tensor else "" for tensor in call.inputs])
    for name in rng.choices(list(filter(None, results)), k=2):
        g.output(name)
    return _finish(g, rng, lambda name: False)


def graph_around(op: str, rules: Mapping[str, Rule], seed: str) -> Request:
    """Trains some inputs of a random call on some of its results."""
    rng = random.Random(seed)
    call, inputs, results = _differentiable_call(op, rules, seed)
    g = Graph(rules, rng.choice(MESHES), rng)

    def some(positions: list[int]) -> list[int]:
        return rng.sample(positions, rng.choice((len(positions), rng.randint(1, len(positions)))))

    trained = some(inputs)
    names = [
        g.data(tensor, parameter=position in inputs, frozen=position in set(inputs) - set(trained))
        if tensor
        else ""
        for position, tensor in enumerate(call.inputs)
    ]
    outputs = _add_call(g, call, names)
    g.train(*(outputs[position] for position in some(results)))

    # Terms of a partial do not combine exactly, so ties and zeros would not survive.
    operands = _names_per_tensor(by_name(call.target.rule.inputs, call.inputs))
    exact = {
        n for n, o in zip(names, operands, strict=False) if call.target.op.values_of(o) is not REALS
    }
    return _finish(g, rng, lambda name: name not in exact)


class _Tangle:
    """Grows a graph. Each move reads one earlier tensor, and often more."""

    def __init__(self, g: Graph, rng: random.Random) -> None:
        self._g, self._rng = g, rng
        self._sizes = [rng.choice((2, 3, 4, 4, 5, 6, 8)) for _ in range(2)]
        self._parameters: list[str] = []
        self.pool = [self._start() for _ in range(rng.randint(1, 2))]

    def _size(self) -> int:
        return self._rng.choice(self._sizes)

    def _start(self) -> str:
        leading = tuple(self._size() for _ in range(self._rng.randint(1, 2)))
        if self._rng.random() < 0.5:
            x = self._g.data(TensorType((*leading, self._size())))
            return self._g.op("add", x, self._g.parameter(TensorType(self._g.shape(x)[-1:])))
        ids = self._g.data(TensorType(leading, "int64"))
        return self._g.op(
            "embedding", ids, self._weight((self._size(), self._size()), frozen=False)
        )

    def _weight(self, shape: Shape, frozen: bool | None = None) -> str:
        """Often one that is already in use."""
        alike = [name for name in self._parameters if self._g.shape(name) == shape]
        if alike and self._rng.random() < 0.5:
            return self._rng.choice(alike)
        frozen = self._rng.random() < 0.15 if frozen is None else frozen
        self._parameters.append(self._g.parameter(TensorType(shape), frozen))
        return self._parameters[-1]

    def _alike(self, x: str) -> str:
        return self._rng.choice([y for y in self.pool if self._g.shape(y) == self._g.shape(x)])

    def grow(self) -> None:
        g, rng = self._g, self._rng
        x = rng.choice(self.pool[-3:] if rng.random() < 0.7 else self.pool)
        shape, size = g.shape(x), self._size()
        rank, last = len(shape), shape[-1]
        axis = rng.randrange(rank)
        factors = list(shape)
        rng.shuffle(factors)
        moves: list[Callable[[], str | list[str]]] = [
            lambda: g.op(rng.choice(("tanh", "sigmoid", "gelu", "silu", "assign")), x),
            lambda: g.op("scale", x, scale=0.5, bias=rng.choice((0.0, 1.0))),
            lambda: g.op("cast", g.op("cast", x, dtype="bfloat16"), dtype="float32"),
            lambda: g.op(rng.choice(("softmax", "log_softmax", "cumsum")), x, axis=axis),
            lambda: g.op("dropout", x, p=0.3),
            lambda: g.op(rng.choice(("add", "subtract", "multiply", "swiglu")), x, self._alike(x)),
            lambda: g.op(rng.choice(("add", "multiply")), x, self._weight(shape[axis:])),
            lambda: g.op("add_n", x, self._alike(x), self._alike(x)),
            lambda: g.op("matmul", x, self._weight((last, size))),
            lambda: g.op("matmul", x, self._weight((size, last)), transpose_y=True),
            lambda: g.op("matmul", x, g.op("transpose", self._weight((size, last)), perm=[1, 0])),
            lambda: g.op("linear_v2", x, self._weight((last, size)), self._weight((size,))),
            lambda: g.op("rms_norm", x, self._weight((last,)), epsilon=0.1),
            lambda: g.op(
                "layer_norm", x, "", self._weight((last,)), epsilon=0.1, begin_norm_axis=rank - 1
            ),
            lambda: g.op("transpose", x, perm=rng.sample(range(rank), rank)),
            lambda: g.op("reshape", x, shape=rng.choice((factors, [-1, last], [shape[0], -1]))),
            lambda: g.op(rng.choice(("sum", "mean", "logsumexp")), x, axis=[axis], keepdim=True),
            lambda: g.op("expand", x, shape=[size if n == 1 else n for n in shape]),
            lambda: g.op("slice", x, axes=[axis], starts=[0], ends=[2]),
            lambda: g.node("unbind", g.op("stack", x, self._alike(x), axis=axis), axis=axis),
            lambda: g.node(
                "split_with_num", g.op("concat", x, self._alike(x), axis=axis), num=2, axis=axis
            ),
            lambda: g.node(
                "cross_entropy_with_softmax", x, g.data(TensorType((*shape[:-1], 1), "int64"))
            )[1],
        ]
        if rank > 1 and math.prod(shape) * shape[-2] < 2000:
            moves.append(lambda: g.op("matmul", g.op("tanh", x), self._alike(x), transpose_y=True))
        self.pool += flatten([rng.choice(moves)()])


def pinned_like(plan: Plan, seed: str) -> Request:
    """Its request on another cluster, with some tensors pinned as the plan produces them."""
    rng = random.Random(seed)
    request = changed(plan.request)
    request.cluster.CopyFrom(random_cluster(plan.mesh, rng))
    for name in (name for node in request.graph.nodes for name in node.outputs):
        if name and rng.random() < 0.3:
            open_dims = [d for d in range(len(plan.mesh)) if rng.random() < 0.3]
            closed = tuple(1 if d in open_dims else 2 for d in range(len(plan.mesh)))
            dist_attr = encode_placement(plan.tensors[name].placement.without_unit_dims(closed))
            request.graph.pins.add(tensor=name, dist_attr=dist_attr, open_mesh_dims=open_dims)
    return request


def tangled_graph(rules: Mapping[str, Rule], seed: str) -> Request:
    """Tensors have several readers or none, weights are tied or frozen, and outputs pinned."""
    rng = random.Random(seed)
    g = Graph(rules, rng.choice(MESHES), rng)
    tangle = _Tangle(g, rng)
    for _ in range(rng.randint(3, 12)):
        tangle.grow()
    last = g.op("mean", tangle.pool[-1]) if rng.random() < 0.3 else tangle.pool[-1]
    g.train(last, *rng.sample(tangle.pool, rng.randint(0, 2)))
    for name in rng.choices(list(g.types), k=rng.randint(0, 2)):
        g.output(name)
        if rng.random() < 0.6:
            spec = placement_pb2.TensorSpec(**g.types[name]._asdict())
            place([spec], g.mesh, rng)
            g.request.graph.outputs[-1].dist_attr.CopyFrom(spec.dist_attr)
    if rng.random() < 0.3:
        g.request.training.optimizer_bytes_per_element = rng.choice((0, 0.3, 8))
    if rng.random() < 0.15:
        g.request.ClearField("training")
    return _finish(g, rng, lambda name: is_floating(g.types[name].dtype or "float32"))


def _add_stages(request: Request, segments: int, rng: random.Random) -> None:
    """They lie along a new last mesh dim, so that the pins keep their meaning."""
    stages = rng.randint(2, min(segments, 3))
    virtual = 2 if segments >= 2 * stages and rng.random() < 0.5 else 1
    pipeline = request.training.pipeline
    pipeline.mesh_dim, pipeline.virtual_stages = len(request.process_mesh.shape), virtual
    request.process_mesh.shape.append(stages)
    request.cluster.links.extend(random_cluster((stages,), rng).links)
    if virtual > 1:
        request.training.microbatches = stages
    if rng.random() < 0.5:
        ends = [0, *sorted(rng.sample(range(1, segments), stages * virtual - 1)), segments]
        pipeline.chunk_segments.extend(end - start for start, end in itertools.pairwise(ends))


def with_training_options(plan: Plan, seed: str) -> Request:
    """The request of a training plan, divided into layers and with a draw of each option."""
    rng, request = random.Random(seed), changed(plan.request)
    graph, training = request.graph, request.training
    request.cluster.memory_bytes = 0
    layer = 0
    for position, node in enumerate(graph.nodes):
        layer += position > 0 and rng.random() < 0.25
        node.scope = f"layer.{layer}"
        node.recompute = rng.choice((0, 0, 0, 0, node.ALWAYS, node.ALWAYS, node.NEVER))
    training.microbatches = rng.choice((0, 2, 2, 3))
    training.recompute, training.overlap = rng.random() < 0.5, rng.random() < 0.5
    training.master_dtype = rng.choice(("", "", "float64"))
    training.reduce_dtype = rng.choice(("", "", "bfloat16", "float64"))
    if rng.random() < 0.3:
        # The nodes still read float32, which the graph was drawn for.
        training.compute_dtype = "float32"
        for given in graph.inputs:
            if given.parameter:
                given.tensor.dtype = rng.choice(("bfloat16", "float64"))
    for given in graph.inputs:
        if not (given.parameter or "int" in given.tensor.dtype or given.tensor.dist_attr.partial):
            given.needs_gradient = rng.random() < 0.2
    differentiated = {
        plan.nodes[n.backward_of].names[0] for n in plan.nodes if n.target.is_gradient
    }
    named = [name for node in graph.nodes for name in node.outputs if name in differentiated]
    for name in rng.sample(named, min(len(named), rng.choice((0, 0, 1, 2)))):
        if name != training.loss:
            training.output_gradients.append(name)
            graph.outputs.add(name=name)
    if layer and rng.random() < 0.6:
        _add_stages(request, layer + 1, rng)
    return request
