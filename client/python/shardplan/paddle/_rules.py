"""A stand-in for Paddle's SPMD rules, which asks the server."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from paddle.base import core

from shardplan import _checks
from shardplan.catalog import Operand, Rule
from shardplan.client import Client
from shardplan.errors import InvalidArgumentError, NotFoundError
from shardplan.inference import Answer, Query
from shardplan.paddle import _convert
from shardplan.paddle._preferences import UNARY, as_paddle_prefers
from shardplan.paddle._rule_forms import (
    BACKWARD_IS_GRADIENT,
    FORMS,
    MET_FOR,
    Form,
    as_paddle_runs_it,
)
from shardplan.placement import Mesh, MeshDim, Tensor

DistAttrs = list[core.TensorDistAttr | list[core.TensorDistAttr]]
"""A TensorDistAttr for each operand, or a list of them for a list. An absent one is empty."""

_T = TypeVar("_T")

# Paddle's callers look a rule up anew for every op.
_CATALOGS: weakref.WeakKeyDictionary[Client, dict[str, Rule]] = weakref.WeakKeyDictionary()


def get_spmd_rule(client: Client, op: str) -> "SpmdRule":
    """Stands in for `paddle.base.core.get_phi_spmd_rule(op)`, and knows every op of the server."""
    if client not in _CATALOGS:
        _CATALOGS[client] = client.list_rules()
    if _checks.text("op", op) not in _CATALOGS[client]:
        raise NotFoundError(f"op: got {op!r}, expected one of those in client.list_rules()")
    return SpmdRule(client, op, _CATALOGS[client])


class SpmdRule:
    """One op's rule. Its methods take and return what those of Paddle's own rule do.

    The arguments are a DistTensorSpec for each operand, or a list of them for a list, and then
    the attributes. An empty `DistTensorSpec()` is an absent operand.
    """

    def __init__(self, client: Client, op: str, catalog: dict[str, Rule]) -> None:
        self._client, self._op, self._catalog = client, op, catalog

    def infer_forward(self, *args: Any) -> tuple[DistAttrs, DistAttrs]:
        """The placements of the inputs and of the outputs, following those of the inputs."""
        return self._infer(self._op, args, reverse=False)

    def infer_backward(self, *args: Any) -> tuple[DistAttrs, DistAttrs]:
        """The same, following the outputs, which come after the inputs in `args`.

        Where Paddle's method is the rule of the op's gradient, so is this one.
        """
        # Paddle's own caller of expand_as passes the result, though its rule is the gradient's.
        has_result = self._op.startswith("expand_as") and sum(map(_is_operand, args)) == 3
        if self._op in BACKWARD_IS_GRADIENT and not has_result:
            return self._infer(self._op + "_grad", args, reverse=False)
        return self._infer(self._op, args, reverse=True)

    def _infer(self, op: str, args: Sequence[Any], reverse: bool) -> tuple[DistAttrs, DistAttrs]:
        form = FORMS.get(op, Form())
        rule = self._catalog[form.op or op]
        mesh, operands = _read_operands(args)
        specs = [x if isinstance(x, list) else [x] for x in args if _is_operand(x)]
        attrs = _read_attrs(args, rule, form, ignores_more=op in UNARY)
        if form.skipped_operand is not None:
            for listed in operands, specs:
                del listed[form.skipped_operand : form.skipped_operand + 1]
        # Such a rule serves any op, by taking a list of inputs and a list of outputs.
        is_listed = [(x.name, x.is_list) for x in rule.outputs] == [("outputs", True)]
        first_output = len(operands) - len(rule.outputs) * (reverse or is_listed)
        if reverse and first_output < 1:
            names = ", ".join(x.name for x in (*rule.inputs, *rule.outputs))
            raise _checks.mismatch("args", len(operands), f"specs of inputs and outputs: {names}")
        inputs, outputs = _flat(operands[:first_output]), _flat(operands[first_output:])
        if not is_listed:
            # Callers are careless about the shapes of outputs that they do not cut.
            outputs = [x if x and any(x.cuts) else None for x in outputs]
        elif not reverse:
            outputs = [x and Tensor(x.shape, dtype=x.dtype) for x in outputs]
        query = Query(rule.op, mesh, inputs, attrs, outputs=outputs, reverse=reverse)
        answer = self._ask(as_paddle_prefers(op, as_paddle_runs_it(query)))
        given = _dist_attrs(answer.inputs, mesh, _flat(specs))[form.unlisted_inputs :]
        sources = _flat(specs[first_output:]) if reverse else specs[0][:1] * len(answer.outputs)
        results = _dist_attrs([*answer.outputs, *[None] * form.spare_output], mesh, sources)
        return (
            given if is_listed else _grouped(rule.inputs, given),
            _grouped(rule.outputs, results) if op.endswith("_grad") else results,
        )

    def _ask(self, query: Query) -> Answer:
        """Leaves out the cuts that need more of Paddle's runtime than its own answers do."""
        while True:
            answer = self._client.infer(**vars(query))
            unmet = _unmet_mesh_dims(query, answer)
            if not unmet:
                return answer
            query = dataclasses.replace(
                query, inputs=_uncut(query.inputs, unmet), outputs=_uncut(query.outputs, unmet)
            )


def _is_operand(arg: Any) -> bool:
    return isinstance(arg[0] if isinstance(arg, list) and arg else arg, core.DistTensorSpec)


def _read_operands(args: Sequence[Any]) -> tuple[Mesh, list[list[Tensor | None]]]:
    """The mesh that they are all on, and each operand's tensors."""
    meshes: dict[Mesh, str] = {}

    def read(field: str, spec: Any) -> Tensor | None:
        if _checks.instance(field, spec, core.DistTensorSpec).process_mesh().empty():
            if any(spec.shape):
                raise _checks.mismatch(f"{field}.process_mesh", None, "the mesh that it is on")
            return None
        meshes.setdefault(_convert.from_process_mesh(spec.process_mesh()), field)
        tensor = _convert.from_spec(spec, "", field)
        is_bool = any(reduce in ("any", "all") for _, reduce in tensor.partial)
        return dataclasses.replace(tensor, dtype="bool") if is_bool else tensor

    operands = [
        list(_checks.each(f"args[{i}]", arg, read))
        if isinstance(arg, list)
        else [read(f"args[{i}]", arg)]
        for i, arg in enumerate(args)
        if _is_operand(arg)
    ]
    if not meshes:
        raise _checks.mismatch("args", args, "a DistTensorSpec that has a process mesh")
    (mesh, first), *others = meshes.items()
    for other, field in others:
        raise InvalidArgumentError(
            f"{field}.process_mesh: got {other}, expected that of {first}, {mesh}, "
            "because shardplan places an op's operands on one mesh"
        )
    return mesh, operands


def _read_attrs(
    args: Sequence[Any], rule: Rule, form: Form, ignores_more: bool
) -> dict[str, object]:
    names = [attr.name for attr in rule.attrs] if form.attrs is None else form.attrs.split()
    given = [(f"args[{i}]", arg) for i, arg in enumerate(args) if not _is_operand(arg)]
    if len(given) > len(names) and not ignores_more:
        takes = f"only these attributes: {', '.join(names)}" if names else "no attributes"
        raise _checks.mismatch(*given[len(names)], f"nothing more, as the rule takes {takes}")
    attrs = dict(form.assumed)
    for name, (field, value) in zip(names, given, strict=False):
        if isinstance(value, core.DataType | core.VarDesc.VarType):
            is_set = value != core.DataType.UNDEFINED
            value = _convert.from_dtype(value, field) if is_set else "undefined"
        attrs[name] = value
    attrs.pop("_", None)
    return attrs


def _unmet_mesh_dims(query: Query, answer: Answer) -> set[MeshDim]:
    unmet: set[MeshDim] = set()
    if query.op != "squeeze":
        for owed in answer.obligations:
            if not query.op.startswith(MET_FOR.get(owed.kind, ())):
                unmet.update(owed.mesh_dims)
    elif x := answer.inputs[0]:
        # Without its local shape, it errs only by dropping a dim of which a process holds one row.
        axes: Any = (query.attrs or {}).get("axis") or range(len(x.shape))
        for size, cuts in ((x.shape[axis], x.cuts[axis]) for axis in axes if x.shape):
            if size < 0 or 1 in _shard_sizes(size, cuts, query.mesh):
                unmet.update(cuts[-1:])
    return unmet


def _shard_sizes(size: int, cuts: Iterable[MeshDim], mesh: Mesh) -> set[int]:
    sizes = {size}
    for dim in cuts:
        chunks = {n: -(-n // mesh.shape[mesh.dim_index(dim)]) for n in sizes if n}
        sizes = {rows for n, chunk in chunks.items() for rows in (chunk, n % chunk)}
    return sizes


def _uncut(tensors: Iterable[Tensor | None], mesh_dims: set[MeshDim]) -> list[Tensor | None]:
    return [
        tensor
        and dataclasses.replace(
            tensor, cuts=tuple(tuple(d for d in cuts if d not in mesh_dims) for cuts in tensor.cuts)
        )
        for tensor in tensors
    ]


def _flat(operands: list[list[_T]]) -> list[_T]:
    return [tensor for tensors in operands for tensor in tensors]


def _dist_attrs(tensors: Iterable[Tensor | None], mesh: Mesh, sources: list[Any]) -> DistAttrs:
    """Each has the `batch_dim` of its source, which bears on no placement."""
    made = [_convert.to_dist_attr(x, mesh) if x else core.TensorDistAttr() for x in tensors]
    for dist_attr, spec in zip(made, sources, strict=False):
        if dist_attr.process_mesh:
            dist_attr.batch_dim = _convert.batch_dim_of(spec)
    return made


def _grouped(operands: Sequence[Operand], flat: DistAttrs) -> DistAttrs:
    """An op has at most one list among its inputs, and one among its outputs."""
    for first, operand in enumerate(operands):
        if operand.is_list:
            end = len(flat) - len(operands) + first + 1
            return [*flat[:first], flat[first:end], *flat[end:]]
    return flat
