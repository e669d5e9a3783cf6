"""`generate` on the model's own forward pass, with each weight gathered for the op that reads it.

Processes may have different prompts, and so want different weights, or stop at different times.
Each gather therefore starts with an exchange of what each one wants, and all take part in all
that is wanted, until none wants any more.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.errors import FailedPreconditionError
from shardplan.torch._runtime.agreement import agree_on, in_step
from shardplan.torch._runtime.forward import PlannedForward
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.stage_meshes import origin
from shardplan.torch._runtime.state import borrowed, state_refs

_generating = threading.Lock()


def generate(
    grid: Grid, param_dtype: torch.dtype | None, module: Any, own: Any, /, *args: Any, **kwargs: Any
) -> Any:
    refs = state_refs(module)
    tensors = {name: x for name, ref in refs.items() if isinstance(x := ref.get(), DTensor)}
    if not tensors:  # The `generate` of a module around this one has called it.
        return own(*args, **kwargs)
    if _generating.locked():
        raise FailedPreconditionError(
            "generate: was called while another parallelized model generates, but the ranks would "
            "not call it equally often; give an assistant model whole weights"
        )
    agree_on(grid, f"{type(module).__name__}.generate")
    kwargs.pop("synced_gpus", None)  # Its collectives would get between ours.

    def dtype_of(tensor: torch.Tensor) -> torch.dtype:
        return param_dtype if param_dtype and tensor.is_floating_point() else tensor.dtype

    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype_of(x)), (args, kwargs))
    lender, forward = _Lender(grid, list(tensors.values())), vars(module).get("forward")
    unplanned = forward.unplanned if isinstance(forward, PlannedForward) else contextlib.nullcontext
    # What a call leaves in the modules, as rotary scaling does, would differ between processes.
    with _generating, unplanned(), borrowed(module), torch.compiler.set_stance("force_eager"):
        weights = {}
        for index, (name, tensor) in enumerate(tensors.items()):
            if refs[name].is_parameter:
                fetch = functools.partial(lender.fetch, index)
                weights[name] = _Weight(tensor.shape, dtype_of(tensor), grid.device, fetch)
                refs[name].put(weights[name])
            else:
                refs[name].put(tensor.full_tensor().clone())
        with grid.together(), contextlib.closing(lender):
            result = own(*args, **kwargs)
            if written := [name for name, weight in weights.items() if weight._version]:
                raise FailedPreconditionError(
                    f"generate: the model writes to its parameter {written[0]!r}, which is lost "
                    "here; save the model, and generate from what from_pretrained loads"
                )
            return result


class _Lender:
    """Gathers the tensors that any process asks for."""

    def __init__(self, grid: Grid, tensors: Sequence[DTensor]) -> None:
        # Within an op, the DTensor of PyTorch 2.11 cannot gather what requires a gradient.
        self._tensors = [cast(DTensor, x.detach()) for x in tensors]
        self._grid = grid

    def fetch(self, index: int) -> torch.Tensor:
        tensor = self._tensors[index]
        if origin(tensor.device_mesh) is None and all(x.is_replicate() for x in tensor.placements):
            return tensor._local_tensor.clone()
        return self._round(index)[1][0]

    def close(self) -> None:
        """Serves the others until all are done."""
        while self._round(None)[0]:
            pass

    @torch.no_grad()
    def _round(self, own: int | None) -> tuple[bool, list[torch.Tensor]]:
        """Whether any process wanted a tensor, and the one that this process did."""
        grid, kept = self._grid, []
        asked = [0 if own is None else own + 1]
        with in_step(grid):
            rows = [asked] if grid.everyone.handle is None else grid.everyone.exchange(asked)
            wanted = sorted({number - 1 for (number,) in rows if number})
            for index in wanted:
                whole = self._tensors[index].full_tensor()
                kept += [whole] if index == own else []
        return bool(wanted), kept


class _Weight(torch.Tensor):
    """Has a parameter's shape, dtype and device, and fetches its values for each op."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True  # So that it counts as an nn.Parameter.
    _fetch: Callable[[], torch.Tensor]

    @staticmethod
    @torch.inference_mode(False)  # Or writes would not be counted.
    def __new__(
        cls: Any,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        fetch: Callable[[], torch.Tensor],
    ) -> "_Weight":
        weight: _Weight = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight._fetch = fetch
        return weight

    @property
    def data(self) -> torch.Tensor:
        """PyTorch's own would hide a write."""
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:
            torch.autograd.graph.increment_version(self)

    def _whole(self) -> torch.Tensor:
        return self._fetch().to(self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return func(*args, **kwargs)
