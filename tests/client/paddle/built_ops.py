"""Has the installed Paddle build an op and its gradient, and reads them back as requests."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from tests.soundness.simulator.rules import each, flatten
from tests.soundness.simulator.trial import TensorType

_OP_HEADER = Path(paddle.sysconfig.get_include()) / "paddle/fluid/pir/dialect/operator/ir/pd_op.h"
# What a program notes about every op, and no kernel reads.
_BOOKKEEPING = {"op_callstack", "stop_gradient", "struct_name", "op_role", "chunk_id"}


class Declaration(NamedTuple):
    inputs: list[str]
    # In Paddle's order, each with its default as C++ spells it, or "".
    attrs: dict[str, str]


class BuiltOp(NamedTuple):
    """One op of a program. Its operands are by name, and None where they are absent."""

    name: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    outputs: dict[str, Any]


@functools.cache
def declarations() -> dict[str, Declaration]:
    """Every op of Paddle's static programs, from the first of its class's Build functions."""
    build = r'return "pd_op\.(\w+)";.*?OperationArgument &argument,? ?([^\n]*)\);'
    parameter = r"(?:const )?(\S+) (\w+)(?:=(\{.*?\}|[^,]+))?(?:, |$)"
    declared = {}
    for op, text in re.findall(build, _OP_HEADER.read_text(), re.DOTALL):
        parameters = re.findall(parameter, text)
        declared[op] = Declaration(
            [name.removesuffix("_") for kind, name, _ in parameters if kind == "pir::Value"],
            {name: default for kind, name, default in parameters if kind != "pir::Value"},
        )
    # The class of this one is written by hand, in another header.
    return declared | {"expand": Declaration(["x"], {"shape": "{}"})}


def default_value(text: str) -> Any:
    """A default of a Declaration, as a request would state it."""
    if text.startswith("phi::DataType::"):
        return text.rpartition(":")[2].lower()
    if text[0] in "-0123456789":
        return float(text.removesuffix("f"))
    return json.loads(text.replace("{", "[").replace("}", "]"))


def _argument(name: str, value: Any) -> Any:
    if name == "place":
        return paddle.CPUPlace()
    return getattr(core.DataType, value.upper()) if name == "dtype" else value


def _plain(value: Any) -> Any:
    if isinstance(value, core.DataType):
        return value.name.lower()
    return str(value) if isinstance(value, core.Place) else value


def _constant(value: Any) -> Any:
    """A program holds some attributes as the results of constant ops."""
    source = value.get_defining_op()
    held = source.attrs()["value"]
    return bool(held) if value.dtype == core.DataType.BOOL else held


def _types(value: Any) -> Any:
    def of(tensor: Any) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.dtype.name.lower())

    if not value.initialized():
        return None
    vector = value.type().as_vec_type()
    return [of(tensor) for tensor in vector.as_list()] if vector else of(value)


def _read(op: Any) -> BuiltOp:
    name = op.name().removeprefix("pd_op.")
    attrs = {key: _plain(value) for key, value in op.attrs().items() if key not in _BOOKKEEPING}
    declared = declarations().get(name)
    inputs = {}
    for operand, value in zip(op.get_input_names(), op.operands_source(), strict=True):
        if declared and operand in declared.attrs:
            attrs[operand] = _constant(value)
        else:
            inputs[operand] = _types(value)
    outputs = dict(zip(op.get_output_names(), map(_types, op.results()), strict=True))
    return BuiltOp(name, inputs, attrs, outputs)


def _members(value: Any, is_result: bool) -> list[Any]:
    """The tensors that an operand or a result stands for."""
    if not isinstance(_types(value), list):
        return [value]
    if is_result:
        return value.first_use().owner().results() if value.all_used_ops() else []
    return value.get_defining_op().operands_source()


def _differentiate(op: Any) -> None:
    inputs = [_members(value, is_result=False) for value in op.operands_source()]
    outputs = [_members(value, is_result=True) for value in op.results()]
    # Any tensor of a result's type will do as its gradient.
    stops = [[_types(value) is None for value in group] for group in inputs]
    core.call_vjp(op, inputs, outputs, outputs, stops)


def build(op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> list[BuiltOp]:
    """The op, and its gradient if Paddle has an op for that.

    Each input is a TensorType, a list of them or None. Paddle raises if it refuses the call.
    """
    program = paddle.static.Program()
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program):
        names = iter(range(len(flatten(inputs))))

        def declare(tensor: TensorType) -> Any:
            return paddle.static.data(f"x{next(names)}", tensor.shape, tensor.dtype or "float32")

        operands = [each(declare, entry) for entry in inputs]
        values = [_argument(name, attrs[name]) for name in declarations()[op].attrs]
        if op in ("argmax", "argmin"):
            # Their bindings say "flatten" by giving no axis.
            axis, keepdims, flattens, dtype = values
            values = [None if flattens else axis, keepdims, dtype]
        getattr(core.pir.ops, op)(*operands, *values)
        forward = [x for x in program.global_block().ops if x.name() == f"pd_op.{op}"][-1]
        if f"{op}_grad" in declarations():
            _differentiate(forward)
        gradients = [x for x in program.global_block().ops if x.name() == f"pd_op.{op}_grad"]
        return [_read(built) for built in (forward, *gradients)]


def legacy_protos() -> Mapping[str, Any]:
    return paddle.base.framework.OpProtoHolder.instance().op_proto_map


def build_legacy(op: str, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> BuiltOp:
    """The op of a legacy program, with each of its attributes. It infers no dtypes.

    Unlike `build`, this needs no kernel, so it also builds the ops that only a GPU runs.
    """
    proto, program = legacy_protos()[op], core.ProgramDesc()
    block = program.block(0)
    built = block.append_op()
    built.set_type(op)

    def declare(name: str, tensor: TensorType | None = None) -> str:
        variable = block.var(name.encode())
        variable.set_type(core.VarDesc.VarType.DENSE_TENSOR)
        variable.set_shape(tensor.shape if tensor else [])
        variable.set_dtype(_var_type(tensor.dtype if tensor else ""))
        return name

    for slot, entry in itertools.zip_longest(proto.inputs, inputs):
        tensors = flatten([entry or []])
        built.set_input(slot.name, [declare(f"{slot.name}{i}", t) for i, t in enumerate(tensors)])
    count = 1
    if op == "split":
        count = attrs["num"] or len(attrs["sections"])
    elif op == "unbind":
        count = inputs[0].shape[attrs["axis"]]
    for slot in proto.outputs:
        built.set_output(slot.name, [declare(f"{slot.name}:{i}") for i in range(count)])
    for attr in proto.attrs:
        if (value := attrs.get(attr.name)) is not None:
            is_dtype = attr.name.endswith("dtype")
            built._set_attr(attr.name, int(_var_type(value)) if is_dtype else value)
    built.check_attrs()
    built.infer_shape(block)
    outputs = {
        slot: [TensorType(tuple(block.find_var(x.encode()).shape())) for x in built.output(slot)]
        for slot in (output.name for output in proto.outputs)
    }
    named = {slot.name: entry for slot, entry in zip(proto.inputs, inputs, strict=False)}
    return BuiltOp(op, named, {name: built.attr(name) for name in built.attr_names()}, outputs)


def _var_type(dtype: str) -> Any:
    if dtype == "undefined":
        return -1
    return paddle.base.framework.convert_to_proto_type(dtype or "float32")
