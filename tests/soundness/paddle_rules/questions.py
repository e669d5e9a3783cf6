"""Random calls of the rules that Paddle exposes, as the arguments that its methods take."""

import dataclasses
import random
from collections.abc import Iterator, Mapping
from typing import Any

from paddle.base import core

import shardplan.paddle as sp
from shardplan import Tensor
from shardplan.paddle._rule_forms import BACKWARD_IS_GRADIENT, FORMS, Form
from tests.soundness.paddle_rules.calling import RuleCall
from tests.soundness.simulator.answer import Placed, decode_placement
from tests.soundness.simulator.calls import Call, random_call
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Placement
from tests.soundness.simulator.ops import pointwise
from tests.soundness.simulator.partials import is_floating
from tests.soundness.simulator.requests import MESHES, base_request, place, random_base_request
from tests.soundness.simulator.rules import Rule, by_name

# What Paddle's rules are not told, and take for granted.
_CHANNELS_FIRST = ("NCHW", "NCDHW")
_NOT_TOLD_THE_LAYOUT = ("batch_norm", "conv2d", "group_norm")
_WITHOUT_BACKWARD = (
    *("add_n", "batch_norm", "group_norm", "linear_v2", "unique"),
    *("c_softmax_with_cross_entropy", "c_softmax_with_multi_label_cross_entropy"),
    *("fused_gemm_epilogue", "fused_linear_param_grad_add"),
)
# Paddle's rules that take only the first few of their op's inputs, outputs or attributes.
_INPUTS_TAKEN = {"dropout": 1, "fused_dropout_add": 2}
_OUTPUTS_TAKEN = {"dropout": 1}
_ATTRS_TAKEN = dict.fromkeys([*_NOT_TOLD_THE_LAYOUT, "fused_dropout_add"], 0)
_ATTRS_TAKEN["fused_gemm_epilogue"] = 2
# The ops that must get Paddle's answer wherever that is sound: these, and the pointwise ones.
_AS_PADDLES = ("amax", "amin", "matmul", "max", "min", "nonzero", "softmax", "transpose", "unique")
_POINTWISE_EXCEPTIONS = ("add_n", "assign", "scale", "swiglu", "where")


def exposed_methods(rules: Mapping[str, Rule]) -> list[tuple[str, str]]:
    """Each of Paddle's rules, with each method that it has."""
    names = [op for op in sorted(rules) if core.contains_spmd_rule(op)]
    backward = [(op, "infer_backward") for op in names if op not in _WITHOUT_BACKWARD]
    return sorted([(op, "infer_forward") for op in names] + backward)


@dataclasses.dataclass(frozen=True)
class Question:
    rule: str
    method: str
    call: Call
    mesh: tuple[int, ...]
    # As they are sent. Outputs are stated only to a method that takes them.
    inputs: list[Placed | None]
    outputs: list[Placed | None]
    attrs: dict[str, Any]

    @property
    def is_reverse(self) -> bool:
        return self.method == "infer_backward" and self.rule not in BACKWARD_IS_GRADIENT

    @property
    def hides_something(self) -> bool:
        """Whether the arguments leave out sizes, or attributes that matter."""
        sizes = [size for x in self.inputs + self.outputs if x for size in x.shape]
        return UNKNOWN_SIZE in sizes or self.rule in ("fused_dropout_add", "fused_gemm_epilogue")

    @property
    def expects_paddles_answer(self) -> bool:
        name = self.call.target.name.removesuffix("_grad")
        return name in _AS_PADDLES or (name in pointwise.OPS and name not in _POINTWISE_EXCEPTIONS)

    @property
    def leaders(self) -> list[Placed | None]:
        return self.outputs if self.is_reverse else self.inputs

    def rule_call(self) -> RuleCall:
        op = self.call.target.rule
        inputs, outputs = list(map(_plain, self.inputs)), list(map(_plain, self.outputs))
        operands = list(by_name(op.inputs, inputs).values())[: _INPUTS_TAKEN.get(op.op)]
        if outputs:
            operands += list(by_name(op.outputs, outputs).values())[: _OUTPUTS_TAKEN.get(op.op)]
        if op.op == "einsum_grad":
            operands.insert(1, operands[0])
        return RuleCall(self.rule, self.method, self.mesh, [*operands, *self.attrs.values()])


def _plain(tensor: Placed | None) -> Tensor | None:
    if tensor is None:
        return None
    cuts, partial = tensor.placement
    return Tensor(tensor.shape, cuts, [(mesh_dim, kind.lower()) for mesh_dim, kind in partial])


def random_questions(
    rule: str, method: str, rules: Mapping[str, Rule], seed: str, count: int
) -> Iterator[Question]:
    """Questions about one random call."""
    is_gradient = method == "infer_backward" and rule in BACKWARD_IS_GRADIENT
    is_reverse = method == "infer_backward" and not is_gradient
    while not _can_be_stated(call := random_call(rule + "_grad" * is_gradient, rules, seed)):
        seed += "+"
    rng = random.Random(call.trial.seed)
    attrs = _positional_attrs(call, rules)
    for mesh in rng.choices(MESHES, k=count):
        request = base_request(call, mesh)
        if rule != "conv2d":  # Its groups are told by its sizes.
            request = random_base_request(call, mesh, rng)
        place(request.outputs if is_reverse else request.inputs, mesh, rng)
        if not is_reverse and not call.target.op.reads_output_shapes:
            del request.outputs[:]
        # Partials do not lead backwards, and mean nothing where the simulator reads no values.
        unread = call.target.are_shape_only(call.trial.inputs)
        for position, operand in enumerate(call.target.rule.inputs):
            unread[position] |= "seed" in operand.name
        if all(0 in x.shape for x in call.trial.outputs if x):
            unread = [True] * len(unread)
        inputs = [_tensor(spec, not x) for spec, x in zip(request.inputs, unread, strict=False)]
        inputs += [None] * (len(call.trial.inputs) - len(inputs))
        outputs = [_tensor(spec, False) for spec in request.outputs]
        yield Question(rule, method, call, mesh, inputs, outputs, attrs)


def _can_be_stated(call: Call) -> bool:
    """Paddle's rules are told no dtypes, and some of them no layout or legacy broadcasting."""
    attrs = call.target.complete(call.attrs)
    if [operand.name for operand in call.target.rule.inputs] == ["x", "y"]:
        return attrs.get("axis", -1) == -1
    if call.target.name in _NOT_TOLD_THE_LAYOUT:
        return attrs["data_format"] in _CHANNELS_FIRST
    is_mean = attrs.get("reduce_type") == core.ReduceType.kRedAvg.value
    return not is_mean or is_floating(call.trial.inputs[0].dtype)


def _tensor(spec: Any, may_be_partial: bool) -> Placed | None:
    if spec.absent:
        return None
    cuts, partial = decode_placement(spec)
    if spec.dtype == "bool":
        # A spec has no dtype, so only these two kinds say that a partial tensor is bool.
        partial = tuple((d, "ALL" if k in ("MIN", "PROD", "ALL") else "ANY") for d, k in partial)
    return Placed(tuple(spec.shape), spec.dtype, Placement(cuts, partial * may_be_partial))


def _positional_attrs(call: Call, rules: Mapping[str, Rule]) -> dict[str, Any]:
    op = call.target.rule
    form = FORMS.get(op.op, Form())
    types = {attr.name: attr.type for attr in rules[form.op or op.op].attrs}
    values = call.target.complete(call.attrs)
    if values.get("reduce_all") and "reduce_all" not in (form.attrs or types):
        values["axis"] = []
    if op.op == "squared_l2_norm":
        return {"axis": [], "keepdim": False}
    if op.op == "flash_attention":
        return {name: values[name] for name in ("dropout", "causal", "return_softmax", "is_test")}
    if "pad_value" in values:
        values["pad_value"] = int(values["pad_value"])  # Paddle's rule takes no other number.
    names = list(types)[: _ATTRS_TAKEN.get(op.op)] if form.attrs is None else form.attrs.split()
    return {
        name: _dtype(values[name]) if types[name] == "dtype" else values[name] for name in names
    }


def _dtype(name: str) -> core.DataType:
    return core.DataType.UNDEFINED if name == "undefined" else sp.to_dtype(name)
