"""Has the server plan a PyTorch model."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, SupportsIndex

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan import _checks, _encode
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.pipeline import Pipeline
from shardplan.placement import Mesh, MeshDim, checked_mesh_dim
from shardplan.torch import _pins
from shardplan.torch._devices import with_defaults
from shardplan.torch._mesh_search import MeshSearch, check_choice
from shardplan.torch._model_plan import ModelPlan, without_values
from shardplan.torch._planner import Planner, Question, Target
from shardplan.torch._precision import with_precision
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.compiled import uncompiled
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.results import PLAIN_TYPES
from shardplan.v1.cost_pb2 import Cluster as ClusterMessage

MeshLike = DeviceMesh | Mesh | Mapping[str, SupportsIndex] | Iterable[SupportsIndex] | int


def plan(
    client: Client,
    model: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: MeshLike | None = None,
    training: bool = False,
    cluster: ClusterLike | None = None,
    pins: _pins.Pins | None = None,
    microbatches: SupportsIndex = 1,
    pipeline: MeshDim | Pipeline | None = None,
    keep: Sequence[str] = (),
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    recompute: bool = True,
    overlap: bool = True,
    custom_rules: Sequence[CustomRule] = (),
    replicate_unsupported: bool = False,
    optimizer_bytes_per_element: SupportsFloat | None = None,
    relative_gap: SupportsFloat | None = None,
    timeout_seconds: float | None = None,
) -> ModelPlan:
    """Places every tensor of `model(*args, **kwargs)`. Only shapes and dtypes are read.

    Call it under the autocast that the model will run under. It is no collective: every rank may
    call it and get the same plan, or one may call it and save the plan for the others.

    Args:
        client: The connection to the server.
        model: On any device, meta included. It is left as it was.
        args: The call's positional arguments.
        kwargs: Its keyword arguments.
        mesh: A DeviceMesh, a Mesh, a shape such as `(4, 8)`, or sizes by name. Without one, the
            quickest of a few for the cluster's hardware is chosen. Its dims are "dp" and "tp",
            with that of `pipeline` first, or maybe "mp" between. `ModelPlan.device_mesh` makes it.
        training: Whether to plan a whole training step. The model must then return a scalar loss,
            or something with a `.loss` or a "loss". Otherwise a call in `eval()` mode is planned.
        cluster: Prices the plan, and holds its memory budget. What it leaves out comes from the
            devices of a DeviceMesh. `measure` gives one for any real mesh.
        pins: Placements by parameter name or glob, as in `{"*.q_proj.weight": ["tp", None]}`.
        microbatches: Into how many equal parts a training call's batch is split.
        pipeline: The mesh dim of the stages, or a Pipeline. Without a mesh, it is a name for that
            dim, and the number of stages is chosen too.
        keep: The large results, such as "logits", that a call with microbatches or stages keeps.
        param_dtype: In which parameters are gathered and read, as in FSDP2.
        reduce_dtype: In which their gradients are summed, as in FSDP2.
        recompute: Whether a training step may compute activations again to meet the budget.
        overlap: Whether a training step moves weights and their gradients while kernels run.
        custom_rules: For operators, named as in "mylib.project" or "aten.histc.default".
        replicate_unsupported: Whether ops without a rule run whole on every process.
        optimizer_bytes_per_element: State per trained element; by default, what Adam holds.
        relative_gap: How near to its lower bound the search may stop; by default 0.01.
        timeout_seconds: For each call of the server; by default the client's.

    Raises:
        UnsupportedOpsError: Lists every op that cannot be planned.
        FailedPreconditionError: No plan fits the budget. It says the least memory reached.
    """
    _checks.instance("model", model, torch.nn.Module)
    _checks.instance("training", training, bool)
    model = uncompiled(model)
    if "forward" in vars(model) and any(isinstance(x, DTensor) for x in model.parameters()):
        raise InvalidArgumentError(
            "model: is parallelized already; build it anew, on the meta device, and plan that"
        )
    options = ImportOptions(
        _checks.each(
            "custom_rules", custom_rules, lambda at, x: _checks.instance(at, x, CustomRule)
        ),
        _checks.instance("replicate_unsupported", replicate_unsupported, bool),
    )
    count, stages = _checks.count("microbatches", microbatches), _pipeline(pipeline)
    for field, is_given in {
        "microbatches": count > 1,
        "pipeline": stages is not None,
        "reduce_dtype": reduce_dtype is not None,
        "optimizer_bytes_per_element": optimizer_bytes_per_element is not None,
    }.items():
        if is_given and not training:
            raise InvalidArgumentError(f"{field}: needs training=True")
    machines = _encode.cluster(cluster) or ClusterMessage()
    device_type = _device_type(mesh, machines)
    process_mesh = None
    if mesh is None:
        check_choice(machines, stages)
    elif isinstance(mesh, DeviceMesh):
        process_mesh, machines = with_defaults(mesh, machines)
    else:
        process_mesh = _mesh(mesh)
    if process_mesh is not None and stages is not None:
        process_mesh.dim_index(stages.mesh_dim, "pipeline")
    positional, keywords = without_values(_call(model, args, kwargs))
    question = Question(
        args=positional,
        kwargs=keywords,
        options=with_precision(options, device_type, param_dtype),
        training=training,
        pins={} if pins is None else pins,
        microbatches=count,
        keep=_checks.each("keep", keep, _checks.text),
        recompute=_checks.instance("recompute", recompute, bool),
        overlap=_checks.instance("overlap", overlap, bool),
        reduce_dtype=reduce_dtype,
        optimizer_bytes_per_element=optimizer_bytes_per_element,
        relative_gap=relative_gap,
        timeout_seconds=timeout_seconds,
    )
    planner = Planner(client, model, question)
    if process_mesh is None:
        leaves = pytree.tree_leaves((positional, keywords))
        rows = next((len(x) for x in leaves if isinstance(x, torch.Tensor) and x.ndim), count)
        search = MeshSearch(planner, machines, stages)
        return planner.complete(*search.run(rows // count, pinned=bool(pins)))
    target = Target(process_mesh, machines, stages)
    return planner.complete(target, planner.solve(target))


def _pipeline(value: object) -> Pipeline | None:
    if value is None or isinstance(value, Pipeline):
        return value
    return Pipeline(checked_mesh_dim("pipeline", value))


def _device_type(mesh: object, cluster: ClusterMessage) -> str:
    """Whose autocast rules apply. A shape has no devices, so the caller's autocast says first."""
    if isinstance(mesh, DeviceMesh):
        return mesh.device_type
    # Without a GPU, CUDA's autocast disables itself, and shows only by a dtype that is not its own.
    if torch.is_autocast_enabled("cuda") or autocast_dtype("cuda") is torch.bfloat16:
        return "cuda"
    is_for_gpus = cluster.HasField("hardware") and not torch.is_autocast_enabled("cpu")
    return "cuda" if is_for_gpus else "cpu"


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
    if isinstance(mesh, Mapping):
        return Mesh(_checks.each("mesh", mesh.values(), _checks.integer), list(mesh))
    return Mesh(_checks.each("mesh", [mesh] if isinstance(mesh, int) else mesh, _checks.integer))
