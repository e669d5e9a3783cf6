"""Gives a model's parameters and buffers their values, as DTensors."""

import functools
from collections.abc import Collection, Mapping

import torch
from torch import nn

from shardplan.errors import InvalidArgumentError
from shardplan.torch._runtime.checkpoint import Source, listed, read_shards
from shardplan.torch._runtime.dtensors import as_dtensor
from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face import adapters
from shardplan.torch._runtime.initialize import Init, Initializer, own_inits, shard_from_first
from shardplan.torch._runtime.optimizers import note_replaced
from shardplan.torch._runtime.state import StateRef, on_meta
from shardplan.torch._sharding import Sharding


def distribute(
    grid: Grid,
    model: nn.Module,
    refs: Mapping[str, StateRef],
    shardings: Mapping[str, Sharding],
    checkpoint: Source | None,
    checkpoint_key: str | None,
    init: Init | None,
) -> None:
    """Each comes from the checkpoint, or else from the lowest rank's model, or else from `init`.

    If this fails, the model is as it was.
    """
    real, *_ = grid.collect([name for name in refs if not refs[name].get().is_meta]).values()
    shards: dict[str, torch.Tensor] = {}
    if checkpoint is not None:
        given = grid, model, refs, shardings, checkpoint, checkpoint_key
        shards = read_shards(*given, real=set(real), has_init=init is not None)
    last_resort: dict[str, torch.Tensor] = {}
    if init is not None and len(real) == len(refs):
        # After `to_empty`, whatever that memory held would be trained.
        if checkpoint is None:
            raise InvalidArgumentError(
                "init: fills only tensors on the meta device, and none is there"
            )
        last_resort, real = {x: refs[x].get() for x in real if not refs[x].saved_names}, []
    for name in real:
        if name not in shards:
            shards[name] = shard_from_first(grid, shardings[name], refs[name].get())

    def fill(function: Init, names: Collection[str]) -> None:
        initializer = Initializer(grid, refs, shardings, [x for x in names if x not in shards])
        model.apply(lambda module: initializer.run(function, module))
        shards.update(initializer.shards)

    configs = adapters.adapter_configs(model)
    added = {name for name in refs if adapters.is_added(name, configs)}
    with on_meta(refs):
        if init is not None:
            # Hugging Face's own would draw LoRA's second matrix, which must start at zero.
            is_models_own = getattr(init, "__name__", "") == "_init_weights"
            fill(init, refs.keys() - added if is_models_own else refs.keys())
        fill(functools.partial(adapters.start_lora, configs), added)
        # No checkpoint has these, but a model usually knows how to work them out.
        derived = [name for name in refs if name not in shards and not refs[name].saved_names]
        initializer = Initializer(grid, refs, shardings, derived)
        for module, own_init in own_inits(model):
            initializer.run(own_init, module)
        shards |= initializer.shards
    for name, value in last_resort.items():
        if name not in shards:
            shards[name] = shard_from_first(grid, shardings[name], value)

    if unset := [name for name in refs if name not in shards]:
        names = listed(unset)
        way_out = "pass init= or checkpoint=" if checkpoint is None else "pass init= as well"
        raise InvalidArgumentError(
            f"model: has no values for {names}; {way_out}"
            if init is None
            else f"init: left all or part of {names} unset"
        )
    for name, ref in refs.items():
        distributed = ref.wrapped(as_dtensor(grid, shardings[name], shards[name]))
        if ref.is_parameter:
            vars(distributed).update(vars(ref.get()))  # Users mark some, as for weight decay.
            note_replaced(name, ref.get())
        ref.put(distributed)
