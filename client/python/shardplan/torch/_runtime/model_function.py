"""One call of a planned model, which autograd sees as a single function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardplan.errors import FailedPreconditionError
from shardplan.torch._rewriting.results import result_name
from shardplan.torch._runtime.agreement import agree_on
from shardplan.torch._runtime.batch import Batch
from shardplan.torch._runtime.call import Call
from shardplan.torch._runtime.fusion.backends import untraced
from shardplan.torch._runtime.own_rows import OwnRows
from shardplan.torch._sharding import own_copy
from shardplan.torch._tracing.trace import LOSS, Seeds


class Outcome:
    """A call's results as its caller gets them, and the way back from their gradients.

    Only the backward pass shows which results get a gradient. If those are not the plan's seeds,
    the forward pass runs again under a plan that has them.
    """

    def __init__(
        self,
        label: str,
        call: Call,
        batch: Batch,
        differentiable: Seeds | None,
        replan: Callable[[Seeds], Call] | None,
    ) -> None:
        """`differentiable` is None if nothing was planned for training."""
        self._label, self._call, self._batch, self._replan = label, call, batch, replan
        self._differentiable, self._traced = differentiable, call.compiled.traced
        self.leaves = call.compiled.leaves
        self._updates: dict[str, torch.Tensor] = {}
        self._versions = [_version(x) for x in batch.tensors.values()]
        self._is_spent = False

    def forward(self, trains: bool) -> list[Any]:
        """One for each of the `leaves`. The loss and other scalars are plain tensors."""
        call = self._call
        shards = call.forward(trains)
        self._updates = {name: shards[output] for name, output in self._traced.updated.items()}
        with call.running():
            return [
                # A copy, so that `loss /= n` changes nothing that the backward pass reads.
                own_copy(shards[name])
                if self._is_scalar(name)
                else self._batch.result(index, call.compiled.outputs[name], shards[name])
                for name, index in self.leaves.items()
            ]

    def take_updates(self) -> dict[str, torch.Tensor]:
        """By buffer or argument, the shard of its new value."""
        updates, self._updates = self._updates, {}
        return updates

    def constant(self, results: Sequence[Any]) -> list[torch.Tensor]:
        """Those that depend on no parameter that is trained."""
        if self._differentiable is None:
            return []
        names = set(map(self._traced.output, self._differentiable))
        found = zip(self.leaves, results, strict=True)
        return [x for name, x in found if name not in names and torch.is_tensor(x)]

    def unchanging(
        self, state: Sequence[torch.Tensor], results: Sequence[Any]
    ) -> list[torch.Tensor]:
        """What the backward pass is yet to read."""
        step = self._call.step
        if self._call.compiled.is_stepwise:
            return []
        if step is None:
            return list(state)
        tensors = (x for x in results if torch.is_tensor(x) and x.ndim)
        read = [x for x in tensors if isinstance(x, DTensor) or step.holds(x)]
        return [*state, *step.held_inputs(), *read]

    def check_backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        seeds, compiled = self._seeds(gradients), self._call.compiled
        is_fixed = self._replan is None
        if self._differentiable is None or (is_fixed and compiled.training is None):
            raise FailedPreconditionError(
                "backward: this forward pass was planned without one; plan with training=True. "
                "With microbatches or stages, also call the model in train() mode, for a loss"
            )
        for seed in seeds if is_fixed else ():
            if seed != LOSS:
                raise FailedPreconditionError(
                    f"backward: got a gradient for {result_name(self._traced, seed)!r}, but with "
                    "microbatches or stages the call itself runs the backward passes, from the "
                    "loss. Compute the whole loss in a module that wraps the model, or plan "
                    "without them and accumulate gradients by hand"
                )
        if torch.is_grad_enabled():
            raise FailedPreconditionError("backward: got create_graph=True, which is not planned")
        if self._is_spent:
            raise FailedPreconditionError(
                "backward: called twice for one forward pass, but the plan frees its buffers as it "
                "goes, even with retain_graph=True"
            )

    def backward(
        self, gradients: Sequence[torch.Tensor | None], state: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        call, seeds = self._call, self._seeds(gradients)
        if not seeds:
            return {}
        self._is_spent = True
        planned = self._traced.seed_names if call.step else []
        if isinstance(self._batch, OwnRows) or (seeds, planned) != ((LOSS,), [self._traced.loss]):
            names = [result_name(self._traced, seed) for seed in seeds]
            agree_on(call.grid, f"the backward pass of {self._label} from {names}")
        if set(map(self._traced.output, seeds)) != set(planned):
            call = self._again(seeds)
        given: dict[str, torch.Tensor] = {}
        with call.running():
            for (name, index), gradient in zip(self.leaves.items(), gradients, strict=True):
                if gradient is not None:
                    output = call.compiled.traced.output(index) or ""
                    shard = (
                        self._batch.scalar_gradient(gradient)
                        if self._is_scalar(name)
                        else self._batch.gradient(index, call.compiled.outputs[output], gradient)
                    )
                    given[output] = given.pop(output) + shard if output in given else shard
                    del shard
        return call.backward(given, state)

    def _again(self, seeds: Seeds) -> Call:
        assert self._replan is not None
        for (field, tensor), version in zip(
            self._batch.tensors.items(), self._versions, strict=True
        ):
            if _version(tensor) != version:
                raise FailedPreconditionError(
                    f"{field}: was changed in place since the forward pass, which must run again "
                    "to give these gradients; change a clone instead"
                )
        self._call.step = None  # Its activations make room for the other plan's.
        call = self._replan(seeds)
        call.repeat(self._call)
        return call

    def _seeds(self, gradients: Sequence[torch.Tensor | None]) -> Seeds:
        given = zip(self.leaves.values(), gradients, strict=True)
        return tuple(index for index, gradient in given if gradient is not None)

    def _is_scalar(self, name: str) -> bool:
        return name == self._traced.loss or not self._call.compiled.outputs[name].shape


def run_as_function(outcome: Outcome, state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Gives the results by their names in the graph."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in state.values()):
        results = _Function.apply(outcome, state, *state.values())
    else:
        with torch.no_grad():
            results = outcome.forward(trains=False)
    return dict(zip(outcome.leaves, results, strict=True))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outcome: Outcome, state: Mapping[str, torch.Tensor], *tensors: torch.Tensor
    ) -> tuple[Any, ...]:
        results = outcome.forward(trains=True)
        ctx.outcome, ctx.state = outcome, state
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outcome.constant(results))
        ctx.save_for_backward(*outcome.unchanging(tensors, results))
        return tuple(results)

    @staticmethod
    @untraced  # A compiled function may call for the backward pass.
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        ctx.outcome.check_backward(gradients)
        _ = ctx.saved_tensors  # Raises if any was changed in place since the forward pass.
        found = ctx.outcome.backward(gradients, ctx.state)
        return None, None, *map(found.get, ctx.state)
