"""Has the server plan a PyTorch model."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree as pytree

from shardplan import _checks
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.pipeline import Pipeline
from shardplan.placement import Mesh, MeshDim
from shardplan.torch import _pins
from shardplan.torch._model_plan import ModelPlan, without_values
from shardplan.torch._planner import Planner, Question, Target
from shardplan.torch._precision import with_precision
from shardplan.torch._tracing.compiled import uncompiled
from shardplan.torch._tracing.lower import ImportOptions
from shardplan.torch._tracing.results import PLAIN_TYPES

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
    microbatches: SupportsIndex = 1,
    pipeline: MeshDim | Pipeline | None = None,
    keep: Sequence[str] = (),
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    recompute: bool = False,
    overlap: bool = False,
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
    model, process_mesh = uncompiled(model), _mesh(mesh)
    options = ImportOptions(
        _checks.each(
            "custom_rules", custom_rules, lambda at, x: _checks.instance(at, x, CustomRule)
        ),
        _checks.instance("replicate_unsupported", replicate_unsupported, bool),
    )
    if optimizer_bytes_per_element is not None and not training:
        raise InvalidArgumentError("optimizer_bytes_per_element: needs training=True")
    device_type = mesh.device_type if isinstance(mesh, DeviceMesh) else "cpu"
    positional, keywords = without_values(_call(model, args, kwargs))
    question = Question(
        args=positional,
        kwargs=keywords,
        options=with_precision(options, device_type, param_dtype),
        training=training,
        pins={} if pins is None else pins,
        microbatches=_checks.count("microbatches", microbatches),
        keep=_checks.each("keep", keep, _checks.text),
        recompute=_checks.instance("recompute", recompute, bool),
        overlap=_checks.instance("overlap", overlap, bool),
        reduce_dtype=reduce_dtype,
        optimizer_bytes_per_element=optimizer_bytes_per_element,
        relative_gap=relative_gap,
        timeout_seconds=timeout_seconds,
    )
    stages = pipeline if pipeline is None or isinstance(pipeline, Pipeline) else Pipeline(pipeline)
    planner = Planner(client, model, question)
    target = Target(process_mesh, cluster, stages)
    return planner.complete(target, planner.solve(target))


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
