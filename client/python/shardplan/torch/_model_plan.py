"""The plan of a PyTorch model, with all that it takes to trace and to plan that model again."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardplan.client import Client
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.placement import Mesh
from shardplan.plan import Plan
from shardplan.torch import _migration, _plan_file
from shardplan.torch._arguments import Arguments
from shardplan.torch._captures import Memo
from shardplan.torch._meshes import make_device_mesh
from shardplan.torch._rewriting.rewrite import Rewrite
from shardplan.torch._settings import Settings
from shardplan.torch._tracing.options import ImportOptions
from shardplan.torch._tracing.trace import LOSS, Capture, Seeds
from shardplan.torch._variant import Variant, pack, shapes_of
from shardplan.v1.graph_pb2 import PlanGraphResponse


@dataclass(eq=False)
class Origin:
    """What a plan has of the process that made it. No file or pickle holds any of it.

    Attributes:
        memos: Of the traces that `plan` made, for `parallelize` to take over.
        capture_evaluation: Traces a call of the model in `eval()` mode.
        plan_evaluation: Adds the variant for that mode, until it has been called.
    """

    client: Client | None = None
    memos: list[Memo] = dataclasses.field(default_factory=list)
    capture_evaluation: Callable[[Arguments, ImportOptions], Capture] | None = None
    plan_evaluation: Callable[["ModelPlan"], None] | None = None

    def __post_init__(self) -> None:
        _origins.add(self)


_origins: weakref.WeakSet[Origin] = weakref.WeakSet()


def origins_of(model: nn.Module) -> list[Origin]:
    """Those of the plans that keep it alive."""
    return [x for x in _origins if any(memo.model is model for memo in x.memos)]


@dataclass(frozen=True, repr=False, eq=False)
class ModelPlan(Plan):
    """A plan that `parallelize` can run. Its file holds no code and no weights.

    Attributes:
        args: The call that was planned, with a meta tensor in place of each tensor whose values
            decide no size and no branch.
        kwargs: Likewise.
        training: Whether this is a training step in `train()` mode, or else a forward pass in
            `eval()` mode.
        custom_calls: The calls that the custom rules were given for. None if that is not known.
        seeds: The results that the step's backward pass starts from.
        options: How the model was imported.
        stored_dtypes: Of the parameters that the plan reads in another dtype than the model's.
        rewrite: What makes the call's trace the graph that was planned, as that of a microbatch.
        variants: The plans for the other calls that have been met, on the same parameters.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    training: bool
    custom_calls: tuple[str, ...] | None
    seeds: Seeds
    options: ImportOptions
    stored_dtypes: Mapping[str, str]
    rewrite: Rewrite
    settings: Settings
    variants: list[Variant] = dataclasses.field(default_factory=list)
    origin: Origin = dataclasses.field(default_factory=Origin)

    @property
    def evaluation(self) -> Plan | None:
        """The call's forward pass in `eval()` mode, unless this plan serves for that too."""
        self.complete()
        shapes = shapes_of(self.args, self.kwargs)
        forward = (x for x in self.variants if x.shapes == shapes and not x.seeds)
        return next((variant.plan(self.mesh) for variant in forward), None)

    def complete(self) -> None:
        """Plans `eval()` mode, which is put off until the plan is about to lose its client."""
        pending, self.origin.plan_evaluation = self.origin.plan_evaluation, None
        if pending is not None:
            pending(self)

    def device_mesh(self, device_type: str | None = None) -> DeviceMesh:
        """Makes the plan's mesh of all the ranks. Each of them must call this.

        By default its devices are those that the process group serves: CPUs on gloo, or else GPUs.

        Raises:
            FailedPreconditionError: The world has another size than the mesh.
        """
        return make_device_mesh(self.mesh, device_type)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file for `load_plan`, with every variant that has been met so far.

        It is no collective. Readers see the old file or the new, never a part.
        """
        self.complete()
        _plan_file.write(path, _encode(self))

    def __getstate__(self) -> dict[str, Any]:
        self.complete()
        return super().__getstate__() | {"origin": Origin()}


def load_plan(path: str | os.PathLike[str]) -> ModelPlan:
    """Reads what `ModelPlan.save` wrote. It needs no server.

    Raises:
        InvalidArgumentError: The file is no plan, is of a later version, or has been changed.
    """
    version, content = _plan_file.read(path)
    try:
        return _decode(_migration.upgraded(content) if version == 1 else content)
    except (json_format.ParseError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{path}: is not a plan that can be read: {error!r}") from None


def _encode(plan: ModelPlan) -> dict[str, Any]:
    return {
        "mesh": dataclasses.asdict(plan.mesh),
        "memory_budget_bytes": _plan_file.encode_input("budget", plan.memory_budget_bytes),
        "args": _plan_file.encode_input("args", tuple(plan.args)),
        "kwargs": _plan_file.encode_input("kwargs", dict(plan.kwargs)),
        "training": plan.training,
        "seeds": plan.seeds,
        "options": dataclasses.asdict(plan.options),
        "settings": plan.settings.encode(),
        "custom_calls": plan.custom_calls,
        "stored_dtypes": dict(plan.stored_dtypes),
        "rewrite": plan.rewrite.encode(),
        "response": json_format.MessageToDict(plan.response, preserving_proto_field_name=True),
        "variants": [variant.encode() for variant in plan.variants],
    }


def _decode(content: dict[str, Any]) -> ModelPlan:
    options = content["options"]
    rules = tuple(CustomRule(**entry) for entry in options["custom_rules"])
    plan = ModelPlan(
        mesh=Mesh(**content["mesh"]),
        response=json_format.ParseDict(content["response"], PlanGraphResponse()),
        memory_budget_bytes=_plan_file.decode_input(content["memory_budget_bytes"]),
        args=_plan_file.decode_input(content["args"]),
        kwargs=_plan_file.decode_input(content["kwargs"]),
        training=content["training"],
        seeds=tuple(content.get("seeds", [LOSS] if content["training"] else [])),
        options=ImportOptions(**options | {"custom_rules": rules}),
        settings=Settings.decode(content.get("settings", {})),
        custom_calls=None if content["custom_calls"] is None else tuple(content["custom_calls"]),
        stored_dtypes=content.get("stored_dtypes", {}),
        rewrite=Rewrite.decode(content.get("rewrite", {})),
        variants=[Variant.decode(entry) for entry in content.get("variants", ())],
    )
    if content.get("evaluation"):  # The only variant that format 1 has.
        packed = pack(json_format.ParseDict(content["evaluation"], PlanGraphResponse()))
        shapes, budget = shapes_of(plan.args, plan.kwargs), plan.memory_budget_bytes
        rewrite = Rewrite.decode(content.get("evaluation_rewrite", {}))
        plan.variants.append(Variant(shapes, (), rewrite, plan.custom_calls, budget, packed))
    return plan
