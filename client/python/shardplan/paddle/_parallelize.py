"""Makes a Paddle layer follow its plan."""

import difflib
from collections.abc import Mapping
from typing import Any

import paddle
import paddle.distributed as dist

from shardplan import _checks
from shardplan.errors import FailedPreconditionError, InvalidArgumentError
from shardplan.paddle._agreement import agree, refuse
from shardplan.paddle._autograd import run_as_one_op
from shardplan.paddle._convert import from_dtype, to_placements
from shardplan.paddle._kernels import seeded
from shardplan.paddle._mends import mend_loading, mend_process
from shardplan.paddle._planning import LayerPlan
from shardplan.paddle._program import Program, is_parameter, program_of
from shardplan.paddle._shards import Shards
from shardplan.paddle._state import refill
from shardplan.paddle._step import Schedule, Step
from shardplan.placement import Tensor

_MOST_SCHEDULES = 256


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
    agree(forward.shards, "plan", plan.fingerprint)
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
    mend_process()
    layer.forward = forward
    return layer


class _Forward:
    """Traces every call, so that no change to the layer or to its arguments can go unseen."""

    def __init__(self, layer: paddle.nn.Layer, plan: LayerPlan, mesh: dist.ProcessMesh) -> None:
        self.shards = Shards(plan.mesh, mesh)
        self.stored = {x.name: x.tensor for x in plan.inputs if x.parameter}
        self.placements = {k: to_placements(x, plan.mesh) for k, x in self.stored.items()}
        self._layer, self._plan = layer, plan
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
            refuse(self.shards)
            raise
        given = [x for name, x in program.inputs.items() if name not in self.stored]
        agree(self.shards, "call", fingerprint + program.arguments_text, given)
        step = Step(schedule, program.nodes, seed)
        results = run_as_one_op(program, step, self._plan.training, self.shards)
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
