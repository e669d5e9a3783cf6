"""Trials of gradient ops, put together from their operands' names.

An input of `<op>_grad` is a forward input (`x`), a forward result (`out`) or a result's gradient
(`out_grad`); an output is a forward input's gradient (`x_grad`). The unsharded results always
come from autograd.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tests.soundness.simulator.layout import WrongAnswerError
from tests.soundness.simulator.op import Op, bind
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.rules import Attrs, Rule, by_name, each, flatten
from tests.soundness.simulator.shards import same_values
from tests.soundness.simulator.trial import (
    LocalKernel,
    TensorType,
    Trial,
    Value,
    output_values,
    positions_of,
    random_inputs,
    shapes_of,
    sole_process,
    to_torch,
)

_SUFFIX = "_grad"


def _stem(name: str) -> str:
    return name.removesuffix(_SUFFIX)


class _Roles:
    """What each operand of a gradient op is to the forward op."""

    def __init__(self, forward: Rule, gradient: Rule) -> None:
        self.inputs = [operand.name for operand in forward.inputs]
        self.results = [operand.name for operand in forward.outputs]
        others = [operand.name for operand in gradient.inputs if operand.name not in self.inputs]
        self.handed_results = [name for name in others if name in self.results]
        self.seeded_results = [_stem(name) for name in others if name not in self.results]
        self.differentiated = [_stem(operand.name) for operand in gradient.outputs]


def _as_leaves(roles: _Roles, inputs: dict[str, Any]) -> dict[str, Any]:
    for tensor in flatten(inputs[name] for name in roles.differentiated):
        if tensor is not None and tensor.is_floating_point():
            tensor.requires_grad_()
    return inputs


def _backward(
    roles: _Roles, inputs: Mapping[str, Any], results: Mapping[str, Any], given: Mapping[str, Any]
) -> list[torch.Tensor | None]:
    """The flat gradients; zeros for an input that no result depends on."""
    roots, seeds = [], []
    for name in roles.seeded_results:
        for root, seed in zip(
            flatten([results[name]]), flatten([given[name + _SUFFIX]]), strict=True
        ):
            if seed is None:
                continue
            if root.shape != seed.shape:
                raise WrongAnswerError(
                    f"{name}{_SUFFIX} has local shape {tuple(seed.shape)}, "
                    f"but the other operands imply {tuple(root.shape)}"
                )
            if root.requires_grad:
                roots.append(root)
                seeds.append(seed)
    leaves = flatten(inputs[name] for name in roles.differentiated)
    if roots:
        torch.autograd.backward(roots, seeds)
    return [
        each(lambda leaf: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, leaf)
        for leaf in leaves
    ]


def _forward_types(op: Op, roles: _Roles, given: Mapping[str, Any], attrs: Attrs) -> dict[str, Any]:
    """The forward inputs' types, including those that the gradient op is not handed."""
    seeds = [given[name + _SUFFIX] for name in roles.seeded_results]
    dtype = next(seed.dtype for seed in flatten(seeds) if seed)
    shapes = {name: each(lambda tensor: tensor.shape, entry) for name, entry in given.items()}
    recovered = op.gradient.recover(shapes, attrs) if op.gradient.recover else {}

    def type_of(name: str) -> Any:
        if name in given:
            return given[name]
        if name in recovered:
            return each(lambda shape: TensorType(shape, dtype), recovered[name])
        if name in op.gradient.like:
            return given[op.gradient.like[name]]
        if name not in roles.differentiated:
            return None
        pairs_up = len(seeds) == len(roles.differentiated)
        return seeds[roles.differentiated.index(name) if pairs_up else 0]

    return {name: type_of(name) for name in roles.inputs}


def _local_autograd(
    op: Op, rule: Rule, roles: _Roles, inputs: Mapping[str, Any], attrs: Attrs
) -> LocalKernel:
    """Reruns the forward kernel on a process's shards, and differentiates that.

    A real kernel would read the forward results that it is handed, so those must be the very ones
    that the rerun yields. An input that is not handed over is cut like its gradient.
    """
    run = bind(op.kernel, attrs)

    def block_of(process: Process, name: str, value: Value, item: int = 0) -> torch.Tensor:
        return torch.from_numpy(value.array[(*process.stated_block(name, item), ...)])

    def withheld(process: Process, name: str) -> Any:
        entry = inputs[name]
        if isinstance(entry, list):
            return [block_of(process, name, value, item) for item, value in enumerate(entry)]
        return entry and block_of(process, name, entry)

    def kernel(process: Process, shards: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        given = by_name(rule.inputs, shards)
        local = {n: given[n] if n in given else withheld(process, n) for n in roles.inputs}
        results = dict(
            zip(roles.results, run(process, _as_leaves(roles, local).values()), strict=True)
        )
        for name in roles.handed_results:
            handed, rerun = given[name], results[name]
            if handed is not None and not (
                handed.shape == rerun.shape and same_values(handed.numpy(), rerun.detach().numpy())
            ):
                raise WrongAnswerError(f"the shard of {name} does not belong to the other operands")
        return _backward(roles, local, results, given)

    return kernel


def differentiated(rule: Rule, inputs: Mapping[str, Any]) -> list[Any]:
    """The forward input of which each of a gradient op's flat outputs is the gradient."""
    return flatten(inputs[_stem(operand.name)] for operand in rule.outputs)


def gradient_kernel(
    op: Op,
    forward: Rule,
    rule: Rule,
    inputs: Mapping[str, Any],
    given: Mapping[str, Any],
    attrs: Attrs,
) -> tuple[dict[str, int], LocalKernel]:
    """The positions and the kernel of a call with the `given` operands, after forward `inputs`."""
    roles = _Roles(forward, rule)
    # The forward kernel asks about forward names: each stands for the operand placed like it.
    own = positions_of(given)
    first_output = len(flatten(given.values()))
    positions = positions_of({name: inputs[name] for name in roles.differentiated}, first_output)
    positions |= {name + _SUFFIX: first for name, first in positions.items()}
    positions |= {name: own[other] for name, other in op.gradient.like.items()}
    positions |= {name: own[name + _SUFFIX] for name in roles.seeded_results} | own

    inputs = {name: entry if name in positions else None for name, entry in inputs.items()}
    seeds = {name: given[name + _SUFFIX] for name in roles.seeded_results}
    attrs = attrs | {"input_shapes": shapes_of(inputs), "output_shapes": shapes_of(seeds)}
    if op.gradient.kernel is None:
        return positions, _local_autograd(op, rule, roles, inputs, attrs)
    run = bind(op.gradient.kernel, attrs)

    def kernel(process: Process, shards: list[Any]) -> list[Any]:
        return flatten(run(process, by_name(rule.inputs, shards).values()))

    return positions, kernel


def gradient_trial(
    op: Op, forward: Rule, rule: Rule, types: Sequence[TensorType | None], attrs: Attrs, seed: int
) -> Trial:
    rng = np.random.default_rng(seed)
    roles = _Roles(forward, rule)
    given_types = by_name(rule.inputs, types)
    inputs = random_inputs(op, _forward_types(op, roles, given_types, attrs), attrs, rng)
    seed_types = {name + _SUFFIX: given_types[name + _SUFFIX] for name in roles.seeded_results}
    seeds = {
        name: each(lambda t: Value(rng.uniform(-2, 2, t.shape), t.dtype or "float32"), entry)
        for name, entry in seed_types.items()
    }

    leaves = _as_leaves(roles, {name: each(to_torch, entry) for name, entry in inputs.items()})
    shapes = {"input_shapes": shapes_of(inputs), "output_shapes": shapes_of(seeds)}
    run = bind(op.gradient.forward or op.kernel, attrs | shapes)
    results = run(sole_process(inputs, seed), leaves.values())
    gradients = _backward(
        roles,
        leaves,
        dict(zip(roles.results, results, strict=True)),
        {name: each(to_torch, entry) for name, entry in seeds.items()},
    )

    result_values = output_values(op, forward.outputs, results, inputs, attrs)
    handed = {
        name: Value(result_values[name].array, given_types[name].dtype or "float32")
        for name in roles.handed_results
        if given_types[name]
    }
    known = handed | inputs | seeds
    given = {name: known.get(name) for name in given_types}
    outputs = [
        like and Value(gradient.numpy(), like.dtype)
        for like, gradient in zip(differentiated(rule, inputs), gradients, strict=True)
    ]
    positions, kernel = gradient_kernel(op, forward, rule, inputs, given, attrs)
    return Trial(flatten(given.values()), outputs, positions, kernel, seed)
