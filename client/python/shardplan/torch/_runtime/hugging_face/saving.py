"""`save_pretrained` for a model whose tensors are spread over processes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.agreement import agree_on, in_step
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face import adapters
from shardplan.torch._runtime.state import StateRef, borrowed, state_refs

_T = TypeVar("_T")


def save_pretrained(grid: Grid, module: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One process runs the module's own method on whole tensors. All return once it has written."""
    call = inspect.signature(own).bind(*args, **kwargs)
    options = call.arguments | call.kwargs
    state = options.get("state_dict")
    given = module.state_dict() if state is None else state
    if not any(isinstance(x, DTensor) for x in given.values()):
        return own(*args, **kwargs)  # The caller has gathered them, and may be alone.
    if options.get("distributed_checkpoint"):
        raise InvalidArgumentError(
            "distributed_checkpoint: is for models that transformers has cut; "
            "pass state_dict() to torch.distributed.checkpoint.save"
        )
    agree_on(grid, f"{type(module).__name__}.save_pretrained")
    grid.check_agreement("number of tensors in state_dict", state and len(state))
    willing = grid.collect(bool(options.get("is_main_process", True)))
    writes = dist.get_rank() == min((rank for rank in willing if willing[rank]), default=None)
    if state is not None:
        with in_step(grid):
            state = gathered_by(writes, state)
        if writes:
            _tie(state, state_refs(module))
        named = call.arguments if "state_dict" in call.arguments else call.arguments["kwargs"]
        named["state_dict"] = state
    write_whole(grid, module, writes, lambda: own(*call.args, **call.kwargs), state is None)


def write_whole(
    grid: Grid, model: nn.Module, writes: bool, write: Callable[[], object], gathers: bool = True
) -> None:
    """The process that writes does so while its model has whole tensors on the CPU."""
    refs = state_refs(model)
    with in_step(grid):
        wholes = gathered_by(writes, {x: refs[x].get() for x in _needed(model, refs) if gathers})
    with grid.together(), borrowed(model):
        if writes:
            for name, ref in refs.items():
                like = torch.empty(ref.get().shape, dtype=ref.get().dtype, device="meta")
                ref.put(ref.wrapped(wholes.get(name, like)))
            for module in model.modules():  # It would write only on rank 0, which a mesh may lack.
                vars(module)["should_save_on_this_rank"] = bool
            write()


@torch.no_grad()
def gathered_by(keeps: bool, tree: _T) -> _T:
    """With whole tensors on the CPU in place of its DTensors, if this process keeps them.

    All processes must call this. A device holds one whole tensor at a time.
    """

    def gather(tensor: DTensor) -> torch.Tensor | None:
        whole = tensor.full_tensor()
        return whole.cpu() if keeps else None

    result: _T = pytree.tree_map_only(DTensor, gather, tree)
    return result


def _tie(state: dict[str, torch.Tensor], refs: Mapping[str, StateRef]) -> None:
    """Each name of a tied weight was gathered apart, and would be written apart."""
    for ref in refs.values():
        names = [name for name in ref.saved_names if name in state]
        state.update({x: state[names[0]] for x in names[1:] if state[x].equal(state[names[0]])})


def _needed(module: Any, refs: Mapping[str, StateRef]) -> list[str]:
    """Beside its adapters, peft may save biases and embeddings, but no other frozen matrix."""
    configs = adapters.adapter_configs(module)
    if not (hasattr(type(module), "get_base_model") or vars(module).get("_hf_peft_config_loaded")):
        return list(refs)
    layers = [getattr(module, f"get_{x}_embeddings", lambda: None)() for x in ("input", "output")]
    embeddings = {id(x) for layer in layers if layer is not None for x in layer.parameters()}
    return [
        name
        for name, ref in refs.items()
        if ref.get().ndim < 2 or id(ref.get()) in embeddings or adapters.adapter_of(name, configs)
    ]
