"""Has the server plan a PyTorch model."""

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardplan import _checks, _encode
from shardplan._mesh_search import MeshSearch, Target, as_mesh, check_choice
from shardplan.client import Client
from shardplan.cost import ClusterLike
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.pipeline import Pipeline
from shardplan.placement import Mesh, MeshDim, checked_mesh_dim
from shardplan.plan import Plan
from shardplan.torch import _pins, _rows
from shardplan.torch._arguments import Arguments
from shardplan.torch._captures import capture, mode_for
from shardplan.torch._devices import with_defaults
from shardplan.torch._hub_kernels import switch_off_hub_kernels
from shardplan.torch._meshes import gather_over
from shardplan.torch._model_plan import ModelPlan, Origin
from shardplan.torch._planner import Planner
from shardplan.torch._precision import float_name, with_master_weights, with_precision
from shardplan.torch._replanning import plan_evaluation
from shardplan.torch._rewriting.results import check_names
from shardplan.torch._settings import Settings
from shardplan.torch._tracing.autocast import autocast_dtype
from shardplan.torch._tracing.compiled import uncompiled
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import LOSS, Capture, Seeds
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
    batch: Literal["whole", "per_rank"] = "whole",
    pad: Mapping[str, float] | None = None,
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
    """Places every tensor of `model(*args, **kwargs)`. It computes no activations.

    Call it under the autocast that the model will run under. It is no collective: every rank may
    call it and get the same plan, or one may call it and save the plan for the others. Only with
    `batch="per_rank"` and a DeviceMesh must all ranks call it, each with its own rows.

    Args:
        client: The connection to the server. While it is open, it plans other calls too.
        model: On any device, meta included. It is left as it was, but without hub kernels.
        args: The call's positional arguments.
        kwargs: Its keyword arguments.
        mesh: A DeviceMesh, a Mesh, a shape such as `(4, 8)`, or sizes by name. Without one, the
            quickest of a few for the cluster's hardware is chosen. Its dims are "dp" and "tp",
            with that of `pipeline` first, or maybe "mp" between. `ModelPlan.device_mesh` makes it.
        training: Whether to plan a whole training step, from the model's scalar loss, `.loss` or
            "loss", or else from all its results. Otherwise a call in `eval()` mode is planned.
        batch: Whether each rank passes the whole batch, or its own rows of it.
        pad: By argument, the value that pads it to the longest rank's. Hugging Face's usual
            arguments need none.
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
        process_mesh = as_mesh(mesh)
    if process_mesh is not None and stages is not None:
        process_mesh.dim_index(stages.mesh_dim, "pipeline")
    settings = Settings(
        cluster=machines,
        per_rank=_is_per_rank(batch, pad),
        pad=dict(_checks.entries("pad", pad or {}, _checks.text, _number)),
        recompute=_checks.instance("recompute", recompute, bool),
        overlap=_checks.instance("overlap", overlap, bool),
        reduce_dtype=float_name("reduce_dtype", reduce_dtype),
        optimizer_bytes_per_element=_real(
            "optimizer_bytes_per_element", optimizer_bytes_per_element
        ),
        relative_gap=_real("relative_gap", relative_gap),
        timeout_seconds=_real("timeout_seconds", timeout_seconds),
    )
    if settings.per_rank:
        ranks = math.prod(process_mesh.shape) if process_mesh else machines.hardware.devices
        joined = _of_all_ranks(model, args, kwargs, settings.pad, mesh, ranks)
        call, settings = joined.whole, dataclasses.replace(settings, shared=joined.shared)
    else:
        call = _call(model, args, kwargs).outline()
    options = with_precision(options, device_type, param_dtype)
    options = with_master_weights(options, model) if training else options

    switch_off_hub_kernels(model)
    origin, kept = Origin(client), _checks.each("keep", keep, _checks.text)
    captured = capture(model, call, options, mode_for(model, training), training, origin.memos)
    is_mixed = not model.training and any(module.training for module in model.modules())
    is_in_parts = count > 1 or stages is not None
    traced = captured.trace(_seeds(captured, is_in_parts) if training else ())
    check_names(kept, traced)

    evaluated = origin.capture_evaluation = functools.partial(
        capture, model, training=False, grad_enabled=False, memos=origin.memos
    )

    if unused := _unused_rule(options.custom_rules, traced.custom_rules):
        used = evaluated(call, options).trace(()).custom_rules if training else ()
        if unused := _unused_rule(options.custom_rules, (*traced.custom_rules, *used)):
            expected = 'an operator, as in "mylib.project", or an autograd function of the model'
            index = options.custom_rules.index(unused)
            raise _checks.mismatch(f"custom_rules[{index}].op", unused.op, expected)
    rows = _rows.count_rows(call) if settings.per_rank else None
    planner = Planner(client, settings, traced, count, kept if is_in_parts else None, rows)
    solve = functools.partial(planner.solve, pins={} if pins is None else pins, model=model)
    if process_mesh is None:
        rows = next((len(x) for x in call.tensors.values() if x.ndim), count)
        _, solved = MeshSearch(solve, machines, stages).run(rows // count, pinned=bool(pins))
    else:
        solved = solve(Target(process_mesh, machines, stages))

    pinned = tuple(name for name in traced.arguments if name and name in (pins or {}))
    read = captured.read_arguments
    planned = call.keeping_values([call.fields[position] for position in read])
    result = ModelPlan(
        **{field: getattr(solved, field) for field in Plan.__dataclass_fields__},
        args=planned.args,
        kwargs=planned.kwargs,
        training=training,
        custom_calls=tuple(sorted(set(traced.custom_calls))),
        seeds=traced.seeds,
        options=options,
        stored_dtypes=planner.traced.stored_dtypes,
        rewrite=planner.rewrite,
        settings=dataclasses.replace(settings, pinned_arguments=pinned, reads_values=bool(read)),
        origin=origin,
    )
    if training or is_mixed:
        origin.plan_evaluation = functools.partial(plan_evaluation, call=call)
        client._call_before_closing(result.complete)
    return result


def _seeds(captured: Capture, is_in_parts: bool) -> Seeds:
    seeds = captured.usual_seeds
    if not seeds or (is_in_parts and seeds != (LOSS,)):
        need = "microbatches and pipelines need" if seeds else "training=True needs"
        raise InvalidArgumentError(
            f"model: returned no loss, but {need} a scalar, or something with a .loss or a "
            '"loss". Hugging Face\'s models compute one if they are given labels. '
            + (
                "Compute the loss inside a module that wraps the model, or plan without those"
                if seeds
                else "None of its results depends on a parameter that is trained"
            )
        )
    return seeds


def _unused_rule(given: Sequence[CustomRule], used: Sequence[CustomRule]) -> CustomRule | None:
    """A rule that this model has no use for is fine, but not a misspelled one."""
    for rule in given:
        path = rule.op.removesuffix("_grad").replace("::", ".")
        try:
            is_operator = callable(operator.attrgetter(path)(torch.ops)) and "." in path
        except AttributeError:
            is_operator = False
        if not is_operator and rule not in used:
            return rule
    return None


def _is_per_rank(batch: object, pad: object) -> bool:
    if _checks.one_of("batch", batch, ("whole", "per_rank")) == "whole" and pad:
        raise InvalidArgumentError('pad: needs batch="per_rank"')
    return batch == "per_rank"


def _number(field: str, value: Any) -> float:
    return value if type(value) in (bool, int) else _checks.real(field, value)


def _real(field: str, value: SupportsFloat | None) -> float | None:
    return None if value is None else _checks.real(field, value)


def _of_all_ranks(
    model: torch.nn.Module,
    args: object,
    kwargs: object,
    pad: Mapping[str, float],
    mesh: object,
    ranks: int,
) -> _rows.Joined:
    """Only a DeviceMesh has ranks to ask, and else all are alike."""
    failure, offers = None, []
    try:
        call = _call(model, args, kwargs)
        for field in pad.keys() - call.leaves.keys():
            raise _checks.mismatch("pad", field, f"one of the arguments: {list(call.tensors)}")
        offer = _rows.Offer.of(dist.get_rank() if dist.is_initialized() else 0, call)
        offers = [(offer, call.outline().keeping_values(call.integers).tensors)]
    except InvalidArgumentError as error:
        failure = error
    if isinstance(mesh, DeviceMesh):
        offers = gather_over(mesh, offers)
    if failure:
        raise failure
    if isinstance(mesh, DeviceMesh) and len(offers) < ranks:
        raise FailedPreconditionError("args and kwargs: were refused on another rank")
    stated, tensors = zip(*offers * (ranks // len(offers)), strict=True)
    joined = _rows.join(model, call, stated, pad, shared=())
    return dataclasses.replace(joined, whole=_rows.with_values(joined, tensors))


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


def _call(model: torch.nn.Module, args: object, kwargs: object) -> Arguments:
    positional = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(positional, tuple | list):
        raise _checks.mismatch("args", args, "a tuple of the model's positional arguments")
    if not isinstance(kwargs, Mapping | None):
        raise _checks.mismatch("kwargs", kwargs, "a mapping of the model's keyword arguments")
    return Arguments(inspect.signature(model.forward), positional, kwargs or {})
