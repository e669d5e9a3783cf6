"""The plan of a PyTorch model, with all that it takes to trace that model again."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from google.protobuf import json_format
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.placement import Mesh
from shardplan.plan import Plan
from shardplan.torch import _migration, _plan_file
from shardplan.torch._meshes import make_device_mesh
from shardplan.torch._rewriting.rewrite import Rewrite
from shardplan.torch._tracing.options import ImportOptions
from shardplan.v1.graph_pb2 import PlanGraphResponse


@dataclass(frozen=True, repr=False, eq=False)
class ModelPlan(Plan):
    """A plan that `parallelize` can run. It holds no code and no weights.

    Attributes:
        args: The call that was planned, with a meta tensor in place of each tensor.
        kwargs: Likewise.
        training: Whether this is a training step in `train()` mode, or else a forward pass in
            `eval()` mode.
        custom_calls: The calls that the custom rules were given for. None if that is not known.
        evaluation: A training plan's forward pass in `eval()` mode, if that graph differs,
            or if it gives results that a training call does not keep.
        options: How the model was imported.
        stored_dtypes: Of the parameters that the plan reads in another dtype than the model's.
        rewrite: What makes the call's trace the graph that was planned, as that of a microbatch.
        evaluation_rewrite: Likewise for `evaluation`.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    training: bool
    custom_calls: tuple[str, ...] | None
    evaluation: Plan | None = None
    options: ImportOptions = dataclasses.field(default_factory=ImportOptions)
    stored_dtypes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    rewrite: Rewrite = dataclasses.field(default_factory=Rewrite)
    evaluation_rewrite: Rewrite = dataclasses.field(default_factory=Rewrite)

    def device_mesh(self, device_type: str | None = None) -> DeviceMesh:
        """Makes the plan's mesh of all the ranks. Each of them must call this.

        By default its devices are those that the process group serves: CPUs on gloo, or else GPUs.

        Raises:
            FailedPreconditionError: The world has another size than the mesh.
        """
        return make_device_mesh(self.mesh, device_type)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file for `load_plan`. Readers see the old file or the new, never a part."""
        _plan_file.write(path, _encode(self))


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


def without_values(inputs: Any) -> Any:
    """A model's arguments with a new meta tensor for each tensor, even for one given twice."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), inputs
    )


def _encode(plan: ModelPlan) -> dict[str, Any]:
    def response(of: Plan) -> dict[str, Any]:
        return json_format.MessageToDict(of.response, preserving_proto_field_name=True)

    return {
        "mesh": dataclasses.asdict(plan.mesh),
        "memory_budget_bytes": _plan_file.encode_input("budget", plan.memory_budget_bytes),
        "args": _plan_file.encode_input("args", tuple(plan.args)),
        "kwargs": _plan_file.encode_input("kwargs", dict(plan.kwargs)),
        "training": plan.training,
        "options": dataclasses.asdict(plan.options),
        "custom_calls": plan.custom_calls,
        "stored_dtypes": dict(plan.stored_dtypes),
        "rewrite": plan.rewrite.encode(),
        "evaluation_rewrite": plan.evaluation_rewrite.encode(),
        "response": response(plan),
        "evaluation": None if plan.evaluation is None else response(plan.evaluation),
    }


def _decode(content: dict[str, Any]) -> ModelPlan:
    def placed(key: str) -> dict[str, Any]:
        return {
            "mesh": Mesh(**content["mesh"]),
            "response": json_format.ParseDict(content[key], PlanGraphResponse()),
            "memory_budget_bytes": _plan_file.decode_input(content["memory_budget_bytes"]),
        }

    options = content["options"]
    rules = tuple(CustomRule(**entry) for entry in options["custom_rules"])
    return ModelPlan(
        **placed("response"),
        args=_plan_file.decode_input(content["args"]),
        kwargs=_plan_file.decode_input(content["kwargs"]),
        training=content["training"],
        evaluation=None if content["evaluation"] is None else Plan(**placed("evaluation")),
        options=ImportOptions(**options | {"custom_rules": rules}),
        custom_calls=None if content["custom_calls"] is None else tuple(content["custom_calls"]),
        stored_dtypes=content.get("stored_dtypes", {}),
        rewrite=Rewrite.decode(content.get("rewrite", {})),
        evaluation_rewrite=Rewrite.decode(content.get("evaluation_rewrite", {})),
    )
