"""Finds the kernel for an op's name, and makes calls: random ones, or those that requests state."""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import json_format

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.custom_rules import custom_op, draw_custom_rule
from tests.soundness.simulator.draw import Draw
from tests.soundness.simulator.gradients import gradient_trial
from tests.soundness.simulator.layout import UNKNOWN_SIZE, Shape
from tests.soundness.simulator.op import Op
from tests.soundness.simulator.ops import OPS
from tests.soundness.simulator.partials import is_floating
from tests.soundness.simulator.rules import Attrs, Rule, by_name, each, flatten
from tests.soundness.simulator.shape_only import SHAPE_ONLY, without_values
from tests.soundness.simulator.trial import TensorType, Trial, forward_trial

# The names under which random custom rules are tried.
CUSTOM_OPS = ("custom", "custom_grad")


class NoKernelError(LookupError):
    """The simulator cannot execute an op."""


class Target(NamedTuple):
    """An op name, resolved."""

    rule: Rule
    op: Op
    # The rule of the op that has the kernel: behind an alias, and forward for a gradient.
    kernel_rule: Rule
    is_gradient: bool

    def complete(self, attrs: Attrs) -> Attrs:
        return self.kernel_rule.with_defaults(self.rule.with_defaults(attrs))

    @property
    def name(self) -> str:
        """The op's name, or that of the op behind an alias."""
        return self.kernel_rule.op + "_grad" * self.is_gradient

    def are_shape_only(self, inputs: Sequence[Any]) -> list[bool]:
        """For each flat input, whether it is present but its values are not read."""
        names = SHAPE_ONLY.get(self.name, ())
        groups = by_name(self.rule.inputs, inputs).items()
        flags = [n in names and t is not None for n, entry in groups for t in flatten([entry])]
        return flags[: len(inputs)]

    def trial(self, inputs: Sequence[TensorType | None], attrs: Attrs, seed: int) -> Trial:
        attrs = self.complete(attrs)
        if self.is_gradient:
            trial = gradient_trial(self.op, self.kernel_rule, self.rule, inputs, attrs, seed)
        else:
            trial = forward_trial(self.op, self.rule, inputs, attrs, seed)
        kernel = without_values(trial.kernel, self.are_shape_only(trial.inputs))
        return dataclasses.replace(trial, kernel=kernel)


@dataclasses.dataclass(frozen=True)
class Call:
    """All of a request but its mesh and placements, with the trial that checks its answers."""

    target: Target
    inputs: list[TensorType | None]
    attrs: Attrs
    custom_rules: list[inference_pb2.CustomRule]
    trial: Trial


def resolve(
    name: str, rules: Mapping[str, Rule], custom_rules: Sequence[inference_pb2.CustomRule] = ()
) -> Target:
    for custom in custom_rules:
        if name in (custom.op, custom.op + "_grad"):
            op, forward, gradient = custom_op(custom)
            is_gradient = name != custom.op
            return Target(gradient if is_gradient else forward, op, forward, is_gradient)
    if name in rules:
        original = rules[name].alias_of or name
        forward_name = original.removesuffix("_grad")
        if forward_name in OPS and forward_name in rules:
            return Target(rules[name], OPS[forward_name], rules[forward_name], original not in OPS)
    raise NoKernelError(f"the simulator has no kernel for {name}")


def trial_for_request(
    request: inference_pb2.InferSpmdRequest, rules: Mapping[str, Rule], seed: int
) -> Trial:
    """An unknown size is given a value that any cut divides."""
    divisible = 2 * math.prod(request.process_mesh.shape)

    def true_shape(spec: Any) -> Shape:
        return tuple(divisible if size == UNKNOWN_SIZE else size for size in spec.shape)

    inputs = [None if s.absent else TensorType(true_shape(s), s.dtype) for s in request.inputs]
    attrs = json_format.MessageToDict(request.attrs)
    attrs["output_shapes"] = [true_shape(spec) for spec in request.outputs]
    return resolve(request.op, rules, request.custom_rules).trial(inputs, attrs, seed)


def _draw_dtype(d: Draw, op: Op) -> str:
    if not d.is_gradient:
        return d.choice(op.dtypes)
    return d.choice([dtype for dtype in op.dtypes if is_floating(dtype or "float32")])


def _typed(d: Draw, target: Target, shapes: list[Any]) -> list[TensorType | None]:
    types = []
    for operand, entry in zip(target.kernel_rule.inputs, shapes, strict=True):
        own_dtypes = target.op.values_of(operand.name).dtypes
        dtype = d.choice(own_dtypes) if own_dtypes else d.dtype
        if not isinstance(entry, TensorType):
            entry = each(lambda shape, dtype=dtype: TensorType(shape, dtype), entry)
        types.append(entry)
    return flatten(types)


def _gradient_inputs(
    d: Draw, target: Target, forward_inputs: list[TensorType | None], attrs: Attrs
) -> list[TensorType | None]:
    """Runs the forward op to learn what its gradient is handed."""
    forward = target.kernel_rule
    trial = forward_trial(target.op, forward, forward_inputs, target.complete(attrs), seed=0)
    results = [value and TensorType(value.shape, value.dtype) for value in trial.outputs]
    named_results = by_name(forward.outputs, results)
    known = by_name(forward.inputs, forward_inputs)
    known |= {name + "_grad": entry for name, entry in named_results.items()}
    for operand in target.rule.inputs:
        if operand.name not in known:
            is_withheld = operand.is_optional and d.flag(0.3)
            known[operand.name] = None if is_withheld else named_results[operand.name]
    return flatten(known[operand.name] for operand in target.rule.inputs)


def _as_sent(d: Draw, rule: Rule, attrs: Attrs) -> Attrs:
    """The attributes that the rule takes, in either spelling, and some defaults left out."""
    sent = {}
    for attr in rule.attrs:
        value = attrs.get(attr.name, attrs.get(attr.alias))
        if value is not None and not (value == attr.default and d.flag()):
            sent[d.choice(attr.spellings())] = value
    return sent


def random_call(name: str, rules: Mapping[str, Rule], seed: str) -> Call:
    """A valid call of a built-in op, or of one of CUSTOM_OPS. The seed settles all of it."""
    custom_rules = []
    if name in CUSTOM_OPS:
        d = Draw(seed, Rule(name, (), ()))
        custom, shapes = draw_custom_rule(d, CUSTOM_OPS[0])
        custom_rules, attrs = [custom], {}
        target = resolve(name, rules, custom_rules)
        d.dtype = _draw_dtype(d, target.op)
    else:
        target = resolve(name, rules)
        if target.rule.second_form and random.Random(seed + "/form").random() < 0.5:
            target = target._replace(rule=target.rule.second_form._replace(op=name))
        d = Draw(seed, target.rule)
        d.dtype = _draw_dtype(d, target.op)
        shapes, attrs = target.op.draw(d)

    inputs = _typed(d, target, shapes)
    if target.is_gradient:
        inputs = _gradient_inputs(d, target, inputs, attrs)
    sent = _as_sent(d, target.rule, attrs)
    given = sent | {"output_shapes": attrs.get("output_shapes")}
    trial = target.trial(inputs, given, d.getrandbits(32))
    # Flat operands can be told apart without a trailing one only where none is a list.
    if not any(operand.is_list for operand in target.rule.inputs):
        while inputs[-1] is None and d.flag():
            inputs.pop()
    return Call(target, inputs, sent, custom_rules, trial)
