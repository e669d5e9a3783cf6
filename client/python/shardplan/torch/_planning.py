"""Has the server plan a PyTorch model."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardplan import _checks
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.placement import Mesh, Tensor
from shardplan.plan import Plan
from shardplan.torch import _pins
from shardplan.torch._model_plan import ImportOptions, ModelPlan, without_values
from shardplan.torch._program import Program
from shardplan.torch._trace import trace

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
    args, kwargs = without_values(_call(args, kwargs))

    def solve(program: Program, placed: Mapping[str, Tensor], **objective: Any) -> Plan:
        graph = copy.deepcopy(program.graph)
        for name, tensor in placed.items():
            graph.pin(name, tensor.cuts)
        request = graph.request(
            process_mesh,
            cluster=cluster,
            relative_gap=relative_gap,
            custom_rules=program.custom_rules,
            **objective,
        )
        return client.plan_graph(request, timeout_seconds=timeout_seconds)

    program = trace(model, args, kwargs, options, training=training)
    if training and program.loss is None:
        raise InvalidArgumentError(
            "model: returned no loss, but training=True needs a scalar, or something with a .loss "
            'or a "loss". Hugging Face\'s models compute one if they are given labels'
        )
    inputs = program.graph.request(process_mesh).graph.inputs
    primary = solve(
        program,
        _pins.resolve({} if pins is None else pins, model, inputs, process_mesh),
        loss=program.loss if training else None,
        optimizer_bytes_per_element=optimizer_bytes_per_element,
    )
    evaluated = trace(model, args, kwargs, options, training=False) if training else program
    evaluation = None
    if evaluated.digest != program.digest:
        stored = (name for name, _ in (*model.named_parameters(), *model.named_buffers()))
        evaluation = solve(evaluated, {name: primary.tensor(name) for name in stored})
    return ModelPlan(
        **{field: getattr(primary, field) for field in Plan.__dataclass_fields__},
        args=tuple(args),
        kwargs=kwargs,
        training=training,
        digests=(program.digest, evaluated.digest),
        evaluation=evaluation,
        options=options,
    )


def _call(args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(positional, tuple | list):
        raise _checks.mismatch("args", args, "a tuple of the model's positional arguments")
    if not isinstance(kwargs, Mapping | None):
        raise _checks.mismatch("kwargs", kwargs, "a mapping of the model's keyword arguments")
    return tuple(positional), dict(kwargs or {})


def _mesh(mesh: Any) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    if isinstance(mesh, DeviceMesh):
        # Without its ranks, so that each replica of a submesh gets the same plan.
        return Mesh(mesh.shape, mesh.mesh_dim_names or ())
    if isinstance(mesh, Mapping):
        return Mesh(_checks.each("mesh", mesh.values(), _checks.integer), list(mesh))
    return Mesh(_checks.each("mesh", [mesh] if isinstance(mesh, int) else mesh, _checks.integer))
