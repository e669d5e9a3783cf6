"""Gives a parallelized model the methods of Hugging Face's that cannot work on shards."""

import functools

from torch import nn

from shardplan.torch._runtime.grid import Grid
from shardplan.torch._runtime.hugging_face.generation import generate
from shardplan.torch._runtime.hugging_face.saving import save_pretrained
from shardplan.torch._tracing.options import ImportOptions, dtype_named


def install_methods(grid: Grid, model: nn.Module, options: ImportOptions) -> None:
    """On each module whose class has them. `deepcopy` binds a partial to the module's copy."""
    methods = {
        "generate": functools.partial(generate, grid, dtype_named(options.param_dtype)),
        "save_pretrained": functools.partial(save_pretrained, grid),
    }
    for module in model.modules():
        for name, method in methods.items():
            if hasattr(type(module), name):
                own = getattr(module, name)
                bound = functools.partial(method, module, own)
                vars(module)[name] = functools.update_wrapper(bound, own, updated=())
