"""Joins one call of a plan to the caller's autograd."""

from typing import Any

import paddle
from paddle.distributed.auto_parallel.api import dtensor_from_local

from shardplan.errors import FailedPreconditionError
from shardplan.paddle._agreement import agree, refuse
from shardplan.paddle._mends import whole
from shardplan.paddle._program import Program
from shardplan.paddle._shards import Shards
from shardplan.paddle._step import Step

_INTEGERS_BY_BYTES = {1: "int8", 2: "int16"}


def run_as_one_op(
    program: Program, step: Step, training: bool, peers: Shards
) -> dict[str, paddle.Tensor]:
    """The program's outputs, by name. Their gradients start the step's backward pass."""
    gradients: dict[str, Any] = {}
    links = [
        _Link.apply(x, name, gradients) for name, x in program.inputs.items() if not x.stop_gradient
    ]
    link = paddle.add_n([paddle.zeros([]), *links])
    made = paddle.utils.flatten(_Call.apply(program, step, training, peers, gradients, link))
    for result in made:
        if not result.stop_gradient:  # A PyLayer's second backward pass would crash Paddle.
            result.register_hook(lambda _: step.check_unfinished())
    return dict(zip(program.outputs, made, strict=True))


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
        ctx: Any,
        program: Program,
        step: Step,
        training: bool,
        peers: Shards,
        gradients: Any,
        _: paddle.Tensor,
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
        ctx.step, ctx.outputs, ctx.gradients = step, program.outputs, gradients
        ctx.training, ctx.peers = training, peers
        ctx.set_materialize_grads(False)
        if training:
            ctx.mark_non_differentiable(*(results[x] for x in results if x not in program.trained))
        return tuple(results[name] for name in program.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if not ctx.training:
            raise FailedPreconditionError("backward: needs a plan with training=True")
        gradients = tuple(map(whole, gradients))  # As when a loss also reads a parameter.
        refusal = "got create_graph=True, but a plan has no second derivatives"
        changed = [k for k, (x, before) in ctx.watched.items() if _sum_of_bits(x) != before]
        if changed:
            refusal = f"needs {changed[0]} as the forward pass read it, but it has changed since"
        if changed or paddle.is_grad_enabled():
            refuse(ctx.peers)
            raise FailedPreconditionError(f"backward: {refusal}")
        present = [x for x in gradients if x is not None]
        agree(ctx.peers, "backward", repr([x is None for x in gradients]), present)
        ctx.gradients.update(ctx.step.backward(dict(zip(ctx.outputs, gradients, strict=True))))
        return paddle.zeros([])


def _sum_of_bits(shard: paddle.Tensor) -> paddle.Tensor:
    """Shows a change. Optimizers and `set_value` leave `inplace_version` as it was."""
    integers = _INTEGERS_BY_BYTES.get(shard.element_size(), "int32")
    return shard.flatten().contiguous().view(integers).sum(dtype="int64")
