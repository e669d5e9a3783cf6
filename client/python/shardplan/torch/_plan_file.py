"""A model's plan as a JSON file. Reading one runs and imports nothing that it names."""

import dataclasses
import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from google.protobuf import json_format

from shardplan import _checks
from shardplan.errors import InvalidArgumentError
from shardplan.inference import CustomRule
from shardplan.placement import Mesh
from shardplan.plan import Plan
from shardplan.torch._model_plan import ImportOptions, ModelPlan
from shardplan.v1.graph_pb2 import PlanGraphResponse

_FORMAT = "shardplan.torch plan"
_VERSION = 1

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def save_plan(plan: ModelPlan, path: str | os.PathLike[str]) -> None:
    content = _encode_model_plan(plan)
    document = {"format": _FORMAT, "version": _VERSION, "sha256": _digest(content), "plan": content}
    target = Path(path)
    # Every rank may save to one path at once, so each writes a draft of its own.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(json.dumps(document) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load_plan(path: str | os.PathLike[str]) -> ModelPlan:
    """Reads what `ModelPlan.save` wrote. It needs no server.

    Raises:
        InvalidArgumentError: The file is no plan, is of another version, or has been changed.
    """
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: is not JSON, or is cut short: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InvalidArgumentError(f"{path}: is JSON, but not a file that ModelPlan.save wrote")
    if document.get("version") != _VERSION:
        raise _checks.mismatch(f"{path}: version", document.get("version"), str(_VERSION))
    if document.get("sha256") != _digest(document.get("plan")):
        raise InvalidArgumentError(
            f"{path}: the plan does not match its checksum, so it was edited or damaged; "
            "plan the model again"
        )
    try:
        return _decode_model_plan(document["plan"])
    except (json_format.ParseError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{path}: is not a plan that can be read: {error!r}") from None


def _digest(content: object) -> str:
    """Of the values, so that indentation, line ends and the order of keys do not count."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _encode_model_plan(plan: ModelPlan) -> dict[str, Any]:
    def response(of: Plan) -> dict[str, Any]:
        return json_format.MessageToDict(of.response, preserving_proto_field_name=True)

    return {
        "mesh": dataclasses.asdict(plan.mesh),
        "memory_budget_bytes": plan.memory_budget_bytes,
        "args": _encode_input("args", tuple(plan.args)),
        "kwargs": _encode_input("kwargs", dict(plan.kwargs)),
        "training": plan.training,
        "options": dataclasses.asdict(plan.options),
        "digests": plan.digests,
        "response": response(plan),
        "evaluation": None if plan.evaluation is None else response(plan.evaluation),
    }


def _decode_model_plan(content: dict[str, Any]) -> ModelPlan:
    def placed(key: str) -> dict[str, Any]:
        return {
            "mesh": Mesh(**content["mesh"]),
            "response": json_format.ParseDict(content[key], PlanGraphResponse()),
            "memory_budget_bytes": content["memory_budget_bytes"],
        }

    options = content["options"]
    rules = tuple(CustomRule(**entry) for entry in options["custom_rules"])
    return ModelPlan(
        **placed("response"),
        args=_decode_input(content["args"]),
        kwargs=_decode_input(content["kwargs"]),
        training=content["training"],
        evaluation=None if content["evaluation"] is None else Plan(**placed("evaluation")),
        options=ImportOptions(**options | {"custom_rules": rules}),
        digests=tuple(content["digests"]),
    )


def _encode_input(field: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {"tensor": {"shape": list(value.shape), "dtype": str(value.dtype)}}
    kind = type(value)  # A subclass would come back as its base.
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return {"float": repr(value)}  # JSON has no infinity.
    if kind in (tuple, list):
        return {kind.__name__: [_encode_input(f"{field}[{i}]", v) for i, v in enumerate(value)]}
    if kind is dict:
        pairs = [
            [_encode_input(f"a key of {field}", key), _encode_input(f"{field}[{key!r}]", item)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    raise InvalidArgumentError(
        f"{field}: got a {kind.__name__}, but a plan file holds only tensors, numbers, strings and "
        "None, in tuples, lists and dicts"
    )


def _decode_input(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case {"tensor": {"shape": shape, "dtype": dtype}}:
            return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(map(_decode_input, items))
        case {"list": items}:
            return list(map(_decode_input, items))
        case {"dict": pairs}:
            return {_decode_input(key): _decode_input(item) for key, item in pairs}
    raise _checks.mismatch("an argument", value, "a tensor, number, string or container")
