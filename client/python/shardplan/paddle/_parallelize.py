"""Makes a Paddle layer follow its plan."""

import difflib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_from_local

from shardplan import _checks
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.paddle._convert import from_dtype, to_placements
from shardplan.paddle._kernels import seeded
from shardplan.paddle._mends import mend_loading, mend_norms, refuse_data_parallel, whole
from shardplan.paddle._planning import LayerPlan
from shardplan.paddle._program import Program, is_parameter, program_of
from shardplan.paddle._shards import Shards
from shardplan.paddle._state import refill
from shardplan.paddle._step import Schedule, Step
from shardplan.placement import Tensor

_MOST_SCHEDULES = 256
_INTEGERS_BY_BYTES = {1: "int8", 2: "int16"}


def parallelize(layer: paddle.nn.Layer, plan: LayerPlan, mesh: dist.ProcessMesh) -> paddle.nn.Layer:
    """Changes the layer in place, and returns it. Every process of the mesh must call this.

    The parameters become distributed tensors, and they and the buffers take the values of the
    mesh's first process. Every process then passes the whole batch, and gets whole results.
    """
    _checks.instance("layer", layer, paddle.nn.Layer)
    _checks.instance("plan", plan, LayerPlan)
    _checks.instance("mesh", mesh, dist.ProcessMesh)
    if tuple(mesh.shape) != plan.mesh.shape:
        raise _checks.mismatch("mesh.shape", mesh.shape, f"the plan's, {list(plan.mesh.shape)}")
    if dist.get_rank() not in mesh.process_ids or max(mesh.process_ids) >= dist.get_world_size():
        expected = (
            f"rank {dist.get_rank()} and others below the world's size, {dist.get_world_size()}"
        )
        raise _checks.mismatch("mesh.process_ids", mesh.process_ids, expected)
    if any(x.is_dist() for x in layer.parameters()):
        raise InvalidArgumentError("layer: has distributed parameters, expected plain ones")
    forward = _Forward(layer, plan, mesh)
    parameters = dict(layer.named_parameters())
    _check_parameters(parameters, forward.stored, {})
    forward.agree("plan", plan.fingerprint)
    with paddle.no_grad():
        for name, parameter in parameters.items():
            if not parameter._is_initialized():  # It was made under a LazyGuard.
                parameter.initialize()
            parameter.clear_gradient(set_to_zero=False)
            parameter.set_value(forward.shards.of_first(parameter))
            parameter._to_dist_(forward.placements[name], mesh)
            mend_loading(parameter)
        for buffer in layer.buffers():
            if buffer._is_initialized():
                buffer.set_value(forward.shards.of_first(buffer))
    mend_norms()
    refuse_data_parallel()
    layer.forward = forward
    return layer


class _Forward:
    """Traces every call, so that no change to the layer or to its arguments can go unseen."""

    def __init__(self, layer: paddle.nn.Layer, plan: LayerPlan, mesh: dist.ProcessMesh) -> None:
        self.shards = Shards(plan.mesh, mesh)
        self.stored = {x.name: x.tensor for x in plan.inputs if x.parameter}
        self.placements = {k: to_placements(x, plan.mesh) for k, x in self.stored.items()}
        self._layer, self._plan, self._mesh = layer, plan, mesh
        self._schedules = {plan.program_text: (plan.fingerprint, Schedule(plan, self.shards))}
        self.__wrapped__ = layer.forward

    def __reduce__(self) -> Any:
        raise InvalidArgumentError("layer: is parallelized, so copy or save its state_dict instead")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        seed = self.shards.of_all(paddle.randint(2**31 - 1, shape=[]).item())[0]
        # A failure on one rank must not leave the others waiting.
        try:
            program, fingerprint, schedule = self._prepare(args, kwargs, seed)
        except Exception:
            self.shards.of_all(-1)
            raise
        given = [x for name, x in program.inputs.items() if name not in self.stored]
        self.agree("call", fingerprint + program.arguments_text, given)
        gradients: dict[str, Any] = {}
        links = [
            _Link.apply(x, name, gradients)
            for name, x in program.inputs.items()
            if not x.stop_gradient
        ]
        link = paddle.add_n([paddle.zeros([]), *links])
        step = Step(schedule, program.nodes, seed)
        made = paddle.utils.flatten(_Call.apply(self, program, step, gradients, link))
        for result in made:
            if not result.stop_gradient:  # A PyLayer's second backward pass would crash Paddle.
                result.register_hook(lambda _: step.check_unfinished())
        results = dict(zip(program.outputs, made, strict=True))
        for name, output in program.writes.items():
            program.trace.tensors[name].set_value(results[output].detach())
        for (sublayer, name), tree in program.trace.assigned.items():
            setattr(sublayer, name, program.filled(tree, results))
        originals = program.trace.originals
        for holder, held in program.trace.changed:
            refill(
                holder,
                [
                    (key, originals[id(x)] if id(x) in originals else program.filled(x, results))
                    for key, x in held
                ],
            )
        return program.filled(program.trace.result, results)

    def agree(self, what: str, text: str, tensors: Iterable[paddle.Tensor] = ()) -> None:
        """A collective. Ranks that went on with other values would train a wrong model."""
        of_text, of_values = zlib.crc32(text.encode()) >> 1, 0
        for tensor in tensors:
            of_values = zlib.crc32(tensor.numpy().tobytes(), of_values)
        checksum = of_text << 32 | of_values
        checksums = dict(zip(self._mesh.process_ids, self.shards.of_all(checksum), strict=True))
        if failed := [rank for rank, x in checksums.items() if x < 0]:
            raise FailedPreconditionError(f"{what}: was refused on the ranks {failed}")
        if others := [rank for rank, x in checksums.items() if x != checksum]:
            if what == "call" and all(x >> 32 == of_text for x in checksums.values()):
                raise FailedPreconditionError(
                    f"call: differs from that of the ranks {others} in the values of its arguments "
                    "or buffers, expected the same whole batch on every rank. Use no "
                    "DistributedBatchSampler, and give numpy and Paddle the same seed on every "
                    "rank before a DataLoader shuffles"
                )
            raise FailedPreconditionError(
                f"{what}: differs from that of the ranks {others}, expected every rank to have the "
                "same layer in the same mode, the same whole batch and the same loss"
            )

    def _prepare(self, args: Any, kwargs: Any, seed: int) -> tuple[Program, str, Schedule]:
        plan, planner = self._plan, self._plan.planner
        training = plan.training and paddle.is_grad_enabled()
        with seeded(seed):
            program = program_of(
                self._layer, self.__wrapped__, args, kwargs, planner.rules, training
            )
        held = {k: x for k, x in program.inputs.items() if is_parameter(x) or x.is_dist()}
        _check_parameters(held, self.stored, self.placements)
        text = program.text
        if text not in self._schedules:
            if planner.client.closed:
                lines = difflib.unified_diff(plan.program_text.split("\n"), text.split("\n"), n=0)
                change = next((x for x in list(lines)[2:] if x[0] == "+"), "+fewer ops")[1:]
                raise FailedPreconditionError(
                    f"layer: is called as it was not planned, and the client is closed: {change}"
                )
            variant = planner.solve(program, plan.mesh, self.stored)
            if len(self._schedules) == _MOST_SCHEDULES:
                del self._schedules[list(self._schedules)[1]]
            self._schedules[text] = variant.fingerprint, Schedule(variant, self.shards)
        return program, *self._schedules[text]


class _Link(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A zero that ties one input to `_Call`, and hands it the gradient that `_Call` has left.

    `_Call` cannot take the inputs itself. A PyLayer that is given one distributed tensor converts
    its other arguments in place, and one with two inputs fails if `paddle.grad` asks for only one.
    """

    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, name: str, gradients: dict[str, Any]) -> paddle.Tensor:
        ctx.name, ctx.gradients = name, gradients
        ctx.place = (x.process_mesh, x.placements) if x.is_dist() else None
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor) -> paddle.Tensor | None:
        shard = ctx.gradients.pop(ctx.name, None)
        if shard is None or ctx.place is None:
            return shard
        return dtensor_from_local(shard.contiguous(), *ctx.place)


class _Call(paddle.autograd.PyLayer):  # type: ignore[misc]
    """To the caller's autograd, the whole plan is one op."""

    @staticmethod
    def forward(
        ctx: Any, owner: _Forward, program: Program, step: Step, gradients: Any, _: paddle.Tensor
    ) -> Any:
        shards, ctx.watched = {}, {}
        for name, x in program.inputs.items():
            shard = shards[name] = (x._local_value() if x.is_dist() else x).detach()
            # The backward pass may read it. Copying the parameters would double their memory.
            if program.trained and x.is_dist() and name not in program.writes:
                ctx.watched[name] = shard, _sum_of_bits(shard)
            elif program.trained and name not in program.constants:
                shards[name] = shard.clone()
        results = step.forward(shards)
        ctx.owner, ctx.step, ctx.outputs, ctx.gradients = owner, step, program.outputs, gradients
        ctx.set_materialize_grads(False)
        if owner._plan.training:
            ctx.mark_non_differentiable(*(results[x] for x in results if x not in program.trained))
        return tuple(results[name] for name in program.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        owner, step = ctx.owner, ctx.step
        if not owner._plan.training:
            raise FailedPreconditionError("backward: needs a plan with training=True")
        gradients = tuple(map(whole, gradients))  # As when a loss also reads a parameter.
        refusal = "got create_graph=True, but a plan has no second derivatives"
        changed = [k for k, (x, before) in ctx.watched.items() if _sum_of_bits(x) != before]
        if changed:
            refusal = f"needs {changed[0]} as the forward pass read it, but it has changed since"
        if changed or paddle.is_grad_enabled():
            owner.shards.of_all(-1)
            raise FailedPreconditionError(f"backward: {refusal}")
        present = [x for x in gradients if x is not None]
        owner.agree("backward", repr([x is None for x in gradients]), present)
        ctx.gradients.update(step.backward(dict(zip(ctx.outputs, gradients, strict=True))))
        return paddle.zeros([])


def _sum_of_bits(shard: paddle.Tensor) -> paddle.Tensor:
    """Shows a change. Optimizers and `set_value` leave `inplace_version` as it was."""
    integers = _INTEGERS_BY_BYTES.get(shard.element_size(), "int32")
    return shard.flatten().contiguous().view(integers).sum(dtype="int64")


def _check_parameters(
    held: Mapping[str, paddle.Tensor], planned: Mapping[str, Tensor], placements: Mapping[str, Any]
) -> None:
    for name, tensor in held.items():
        if name not in planned:
            expected = "a plain tensor, or one of the plan's parameters"
            raise InvalidArgumentError(f"{name}: got a distributed or new one, expected {expected}")
        got = list(tensor.shape), from_dtype(tensor.dtype), tensor.placements
        wanted = list(planned[name].shape), planned[name].dtype, placements.get(name)
        if got != wanted:
            raise InvalidArgumentError(
                f"{name}: got the shape, dtype and placements {got}, expected the plan's, {wanted}"
            )
    if missing := planned.keys() - held.keys():
        raise InvalidArgumentError(f"layer: lacks the plan's parameters {sorted(missing)}")
