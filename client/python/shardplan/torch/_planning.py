"""Has the server plan a PyTorch model."""

import inspect
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree as pytree

from shardplan import _checks
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.placement import Mesh, Tensor
from shardplan.plan import Plan
from shardplan.torch import _pins
from shardplan.torch._model_plan import ModelPlan, without_values
from shardplan.torch._tracing.lower import ImportOptions
from shardplan.torch._tracing.results import PLAIN_TYPES
from shardplan.torch._tracing.trace import Trace, trace

MeshLike = DeviceMesh | Mesh | Mapping[str, SupportsIndex] | Iterable[SupportsIndex] | int


def plan(
    client: Client,
    model: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: MeshLike,
    training: bool = False,
    cluster: ClusterLike | None = None,
    pins: _pins.Pins | None = None,
    custom_rules: Sequence[CustomRule] = (),
    replicate_unsupported: bool = False,
    optimizer_bytes_per_element: SupportsFloat | None = None,
    relative_gap: SupportsFloat | None = None,
    timeout_seconds: float | None = None,
) -> ModelPlan:
    """Places every tensor of `model(*args, **kwargs)`. Only shapes and dtypes are read.

    Args:
        client: The connection to the server.
        model: On any device, meta included. It is left as it was.
        args: The call's positional arguments.
        kwargs: Its keyword arguments.
        mesh: A DeviceMesh, a Mesh, a shape such as `(4, 8)`, or sizes by name.
        training: Whether to plan a whole training step. The model must then return a scalar loss,
            or something with a `.loss` or a "loss". Otherwise a call in `eval()` mode is planned.
        cluster: Prices the plan, and holds its memory budget.
        pins: Placements by parameter name or glob, as in `{"*.q_proj.weight": ["tp", None]}`.
        custom_rules: For operators, named as in "mylib.project" or "aten.histc.default".
        replicate_unsupported: Whether ops without a rule run whole on every process.
        optimizer_bytes_per_element: State per trained element; by default 12, as for Adam.
        relative_gap: How near to its lower bound the search may stop; by default 0.01.
        timeout_seconds: For each call of the server; by default the client's.

    Raises:
        UnsupportedOpsError: Lists every op that cannot be planned.
    """
    _checks.instance("model", model, torch.nn.Module)
    _checks.instance("training", training, bool)
    process_mesh = _mesh(mesh)
    options = ImportOptions(
        _checks.each(
            "custom_rules", custom_rules, lambda at, x: _checks.instance(at, x, CustomRule)
        ),
        _checks.instance("replicate_unsupported", replicate_unsupported, bool),
    )
    if optimizer_bytes_per_element is not None and not training:
        raise InvalidArgumentError("optimizer_bytes_per_element: needs training=True")
    positional, keywords = without_values(_call(model, args, kwargs))

    def solve(
        traced: Trace, pinned: Mapping[str, Tensor], budget_bytes: int = 0, **objective: Any
    ) -> Plan:
        request = traced.graph.request(
            process_mesh,
            cluster=cluster,
            relative_gap=relative_gap,
            custom_rules=traced.custom_rules,
            dtensor_compatible=True,
            **objective,
        )
        if budget_bytes:
            request.cluster.memory_bytes = budget_bytes
        _pins.pin_inputs(request.graph, pinned, process_mesh)
        solved = client.plan_graph(request, timeout_seconds=timeout_seconds)
        if not solved.response.HasField("summary"):
            raise FailedPreconditionError("the server is older than this client; upgrade it")
        return solved

    # Modules that were put in another mode than the model, as a frozen backbone is, stay so.
    mode = None if model.training == training else training
    traced = trace(model, positional, keywords, options, training=mode, grad_enabled=training)
    if training and traced.loss is None:
        raise InvalidArgumentError(
            "model: returned no loss, but training=True needs a scalar, or something with a .loss "
            'or a "loss". Hugging Face\'s models compute one if they are given labels'
        )
    inputs = traced.graph.request(process_mesh).graph.inputs
    primary = solve(
        traced,
        _pins.resolve({} if pins is None else pins, model, inputs, process_mesh),
        loss=traced.loss if training else None,
        optimizer_bytes_per_element=optimizer_bytes_per_element,
    )
    evaluated = traced
    if training or (mode is None and any(module.training for module in model.modules())):
        try:
            evaluated = trace(
                model, positional, keywords, options, training=False, grad_enabled=False
            )
        except InvalidArgumentError as error:  # As when only that mode filters its predictions.
            warnings.warn(f"eval() mode is not planned, and will not run. {error}", stacklevel=2)
    _check_rules_name_ops(options.custom_rules, (*traced.custom_rules, *evaluated.custom_rules))
    evaluation = None
    if evaluated.digest != traced.digest:
        stored = (name for name, _ in (*model.named_parameters(), *model.named_buffers()))
        # The optimizer's state stays while the model is evaluated.
        left_bytes = primary.memory_budget_bytes - primary.summary.memory.optimizer_state_bytes
        evaluation = solve(
            evaluated,
            {name: primary.tensor(name) for name in stored},
            budget_bytes=left_bytes if primary.memory_budget_bytes else 0,
        )
    return ModelPlan(
        **{field: getattr(primary, field) for field in Plan.__dataclass_fields__},
        args=positional,
        kwargs=keywords,
        training=training,
        custom_calls=tuple(sorted({*traced.custom_calls, *evaluated.custom_calls})),
        evaluation=evaluation,
        options=options,
    )


def _check_rules_name_ops(given: Sequence[CustomRule], used: Sequence[CustomRule]) -> None:
    """A rule that this model has no use for is fine, but not a misspelled one."""
    for index, rule in enumerate(given):
        path = rule.op.removesuffix("_grad").replace("::", ".")
        try:
            is_operator = callable(operator.attrgetter(path)(torch.ops)) and "." in path
        except AttributeError:
            is_operator = False
        if not is_operator and rule not in used:
            expected = 'an operator, as in "mylib.project", or an autograd function of the model'
            raise _checks.mismatch(f"custom_rules[{index}].op", rule.op, expected)


def _call(
    model: torch.nn.Module, args: object, kwargs: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(positional, tuple | list):
        raise _checks.mismatch("args", args, "a tuple of the model's positional arguments")
    if not isinstance(kwargs, Mapping | None):
        raise _checks.mismatch("kwargs", kwargs, "a mapping of the model's keyword arguments")
    try:
        inspect.signature(model.forward).bind(*positional, **kwargs or {})
    except TypeError as error:
        raise InvalidArgumentError(
            f"args and kwargs: do not fit the model's forward: {error}"
        ) from None
    call = tuple(positional), dict(kwargs or {})
    for leaf in pytree.tree_leaves(call):
        # Its data would be taken for constants, and every later batch be ignored.
        if not (isinstance(leaf, (torch.Tensor, torch.device, *PLAIN_TYPES)) or _is_code(leaf)):
            raise InvalidArgumentError(
                f"args and kwargs: got a {type(leaf).__name__}, expected tensors and plain values, "
                "in tuples, lists, dicts, or types registered as by torch.export.register_dataclass"
            )
    return call


def _is_code(leaf: object) -> bool:
    return isinstance(leaf, torch.nn.Module) or inspect.isroutine(leaf)


def _mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, DeviceMesh):
        # Without its ranks, so that each replica of a submesh gets the same plan.
        return Mesh(mesh.shape, mesh.mesh_dim_names or ())
    if isinstance(mesh, Mapping):
        return Mesh(_checks.each("mesh", mesh.values(), _checks.integer), list(mesh))
    return Mesh(_checks.each("mesh", [mesh] if isinstance(mesh, int) else mesh, _checks.integer))
