"""A traced model: the graph that the server plans, and a local kernel for each of its nodes."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import TreeSpec

from shardplan.graph import Graph
from shardplan.inference import CustomRule
from shardplan.placement import Tensor
from shardplan.torch._lowering.kernel import Kernel
from shardplan.torch._lowering.values import Node, Spec, Value, dtype_name
from shardplan.torch._tracing.assignments import Assignment
from shardplan.torch._tracing.autocast import autocast_state
from shardplan.torch._tracing.export import Export, export
from shardplan.torch._tracing.garbage import uncollected
from shardplan.torch._tracing.lower import Lowered, lower, simplify_export, trained_outputs
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.results import Fixed

Seeds = tuple[int, ...]
"""The results that a backward pass starts from, ascending: LOSS, or indices among the leaves."""

LOSS = -1


@dataclass(frozen=True)
class Microbatches:
    """How the runs of a graph on each microbatch add up to one call. Tensors go by name.

    Attributes:
        count: How many there are.
        cuts: For each input and output of which a microbatch has a part, the dim that is cut into
            equal parts. The first part is the first microbatch's.
        summed: The outputs that are the sum of the microbatches'. Any other that is not cut is the
            same in each. The gradients are those of the loss's sum.
        totals: In rounds. Each gives some inputs, by the output whose sum they are. Such an output
            needs no input of its own round or a later one, and has no gradient.
        varying: The nodes whose random numbers differ between microbatches, or whose kernels ask
            which microbatch they run on.
    """

    count: int = 1
    cuts: Mapping[str, int] = field(default_factory=dict)
    summed: frozenset[str] = frozenset()
    totals: Sequence[Mapping[str, str]] = ()
    varying: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Trace:
    """One mode of a model, training or evaluation, for inputs of fixed shapes.

    A parameter or buffer is the graph input of the same name. Tied ones go by their first name.

    Attributes:
        graph: Pinned only by checkpointing. Equal models and input shapes give equal graphs.
        kernels: One per node of the graph.
        specs: Of each of the graph's tensors.
        custom_rules: Those that the graph needs.
        custom_calls: Each call of an op that has one of the user's rules, with all its arguments.
        random_nodes: Those that may draw random numbers, though they owe no DISTINCT_SEEDS.
        arguments: The graph input for each tensor among the flattened `(args, kwargs)`, and
            None for each leaf that is not a tensor.
        constants: The values of graph inputs that are not arguments, parameters or buffers. One
            is on the meta device if it is a module's plain attribute that is there.
        updated: By buffer or argument, the graph output that is its value after the call.
        assignments: What a call leaves in attributes.
        reads: By class, the attributes that the call read.
        reads_grad_mode: Whether the model asked if gradients are enabled.
        results: For each leaf of what the model returns, a graph output's name or a `Fixed`.
        result_tree: How those leaves nest.
        loss: The graph output that is the scalar loss, if there is one.
        digest: Equal for traces that compute the same, whatever is frozen or checkpointed. It
            depends on the tracer, so it is never stored.
        stored_dtypes: The model's own, of the parameters that the graph reads in another. It is
            that of all trained parameters.
        shows_checkpoints: Whether the model took the call for a training one, and so checkpointed
            all that it would.
        microbatches: The graph is that of one.
        seeds: The kernels have the right gradients for a backward pass from these.
    """

    graph: Graph
    kernels: Sequence[Kernel]
    specs: Mapping[str, Spec]
    custom_rules: Sequence[CustomRule]
    custom_calls: Sequence[str]
    random_nodes: frozenset[int]
    arguments: Sequence[str | None]
    constants: Mapping[str, torch.Tensor]
    updated: Mapping[str, str]
    assignments: Sequence[Assignment]
    reads: dict[type, set[str]]
    reads_grad_mode: bool
    results: Sequence[str | Fixed]
    result_tree: TreeSpec
    loss: str | None
    digest: str
    stored_dtypes: Mapping[str, str] = field(default_factory=dict)
    shows_checkpoints: bool = False
    microbatches: Microbatches = field(default_factory=Microbatches)
    seeds: Seeds = ()

    def output(self, seed: int) -> str | None:
        """The graph output that a result is, unless it is no tensor or was not kept."""
        result = self.loss if seed == LOSS else self.results[seed]
        return result if isinstance(result, str) else None

    @property
    def seed_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self.output, self.seeds))))


class Capture:
    """One call of a model. Its trace depends on the results that a backward pass starts from.

    Attributes:
        state: The names of the parameters and buffers.
        trained: Those of the parameters that are not frozen.
        differentiable: The results that depend on those, and the loss if it does.
        result_shapes: By leaf, of the results that are no scalars.
        usual_seeds: The loss, or without one every result that can have a gradient.
        conditions: On the values of the arguments. It is no capture of a call that fails one.
        read_arguments: The positions of the tensors without whose values it could not be made.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: ImportOptions,
        training: bool | None,
        grad_enabled: bool,
    ) -> None:
        with _by_the_options_alone(), uncollected():
            self._export = exported = export(model, args, kwargs, options, training, grad_enabled)
            simplify_export(exported, options)
        self._name, self._options = type(model).__name__, options
        self._traces: dict[Seeds, Trace] = {}
        self.is_training = model.training if training is None else training
        self.reads, self.reads_grad_mode = exported.call.reads, exported.call.grad_mode.was_asked
        self._shows_checkpoints = self.is_training and (grad_enabled or not self.reads_grad_mode)
        self.conditions = exported.conditions
        self.read_arguments = frozenset(
            at for x in self.conditions if not x.is_check for at in x.recipe.arguments
        )
        self.state = frozenset(exported.inputs.keys() - set(exported.arguments))
        self.trained = frozenset(name for name, frozen in exported.parameters.items() if not frozen)
        leaves = ((LOSS, exported.loss), *enumerate(exported.results))
        self._positions = {index: at for index, at in leaves if isinstance(at, int)}
        flowing = trained_outputs(exported)
        self.differentiable = tuple(x for x, at in self._positions.items() if at in flowing)
        *_, output = exported.graph.nodes
        examples = {x: output.args[0][at].meta["val"] for x, at in self._positions.items()}
        self.result_shapes = {
            x: tuple(example.shape) for x, example in examples.items() if x != LOSS and example.ndim
        }
        self.usual_seeds = self.differentiable if exported.loss is None else (LOSS,)

    def trace(self, seeds: Seeds) -> Trace:
        """Without seeds, it need only have the right values."""
        if seeds not in self._traces:
            with _by_the_options_alone(), uncollected():
                lowered = lower(self._export, self._options, [self._positions[x] for x in seeds])
                self._traces[seeds] = self._trace(lowered, seeds)
        return self._traces[seeds]

    def has(self, seeds: Seeds) -> bool:
        return self._positions.keys() >= set(seeds)

    def _trace(self, lowered: Lowered, seeds: Seeds) -> Trace:
        exported, options = self._export, self._options
        names = {position: value.name for position, value in lowered.outputs.items()}
        rules = _custom_rules(lowered, options)
        results = [x for node in lowered.nodes for x in node.outputs if x is not None]
        stored = {x.name: dtype_name(exported.inputs[x.name].dtype) for x in lowered.narrowed}
        return Trace(
            graph=_graph(self._name, exported, lowered),
            kernels=[node.kernel for node in lowered.nodes],
            specs={x.name: x.spec for x in (*lowered.inputs, *lowered.constants, *results)},
            custom_rules=rules,
            custom_calls=[_call(x) for x in lowered.nodes if x.rule in options.custom_rules],
            random_nodes=frozenset(i for i, node in enumerate(lowered.nodes) if node.may_draw),
            arguments=exported.arguments,
            constants={value.name: tensor for value, tensor in lowered.constants.items()},
            updated={name: names[i] for name, i in exported.updated.items()},
            assignments=exported.call.assignments,
            reads=self.reads,
            reads_grad_mode=self.reads_grad_mode,
            results=[names[leaf] if isinstance(leaf, int) else leaf for leaf in exported.results],
            result_tree=exported.call.result_tree,
            loss=None if exported.loss is None else names[exported.loss],
            digest=_digest(exported, lowered, rules),
            shows_checkpoints=self._shows_checkpoints,
            stored_dtypes=stored,
            seeds=seeds,
        )


@contextlib.contextmanager
def _by_the_options_alone() -> Iterator[None]:
    """Whatever the caller has switched on, only the options say how the model is called."""
    is_on_cpu = torch.get_default_device().type == "cpu"  # Choosing a device slows every call.
    on_cpu = contextlib.nullcontext() if is_on_cpu else torch.device("cpu")
    with on_cpu, autocast_state({"cpu": None, "cuda": None}):
        yield


def _names(values: Sequence[Value | None]) -> list[str | None]:
    return [None if value is None else value.name for value in values]


def _call(node: Node) -> str:
    origin = next(x.origin for x in node.outputs if x is not None)
    return f"{origin} on {[list(x.shape) for x in node.inputs if x is not None]}"


def _graph(name: str, exported: Export, lowered: Lowered) -> Graph:
    graph = Graph(name)
    for value in (*lowered.inputs, *lowered.constants):
        graph.input(
            value.name,
            value.shape,
            dtype=dtype_name(value.dtype),
            parameter=value.name in exported.parameters,
            frozen=exported.parameters.get(value.name, False),
        )
    for node in lowered.nodes:
        # A custom rule does not know its results' dtypes.
        stated = [
            None if x is None else Tensor(x.shape, dtype=dtype_name(x.dtype)) for x in node.outputs
        ]
        graph.node(
            node.op,
            _names(node.inputs),
            _names(node.outputs),
            node.attrs,
            output_specs=stated if node.rule else (),
            scope=node.scope,
            recompute=node.recompute,
        )
    # The caller gets these whole.
    whole = [exported.loss, *(exported.updated.get(name or "") for name in exported.arguments)]
    gathered = {lowered.outputs[position] for position in whole if position is not None}
    for value in dict.fromkeys(lowered.outputs.values()):
        graph.output(value.name, cuts=[None] * value.ndim if value in gathered else None)
    return graph


def _custom_rules(lowered: Lowered, options: ImportOptions) -> list[CustomRule]:
    rules = list(dict.fromkeys(node.rule for node in lowered.nodes if node.rule))
    gradient_ops = {f"{rule.op}_grad" for rule in rules} - {rule.op for rule in rules}
    return rules + [rule for rule in options.custom_rules if rule.op in gradient_ops]


def _digest(exported: Export, lowered: Lowered, rules: Sequence[CustomRule]) -> str:
    results = [x for node in lowered.nodes for x in node.outputs if x is not None]
    description = [
        [(x.name, x.spec, x.origin) for x in (*lowered.inputs, *lowered.constants, *results)],
        [(node.op, _names(node.inputs), _names(node.outputs)) for node in lowered.nodes],
        [(position, value.name) for position, value in lowered.outputs.items()],
        (list(exported.parameters), exported.updated, exported.loss, rules),
    ]
    return hashlib.sha256(repr(description).encode()).hexdigest()
