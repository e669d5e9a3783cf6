"""Device meshes for functions that run in a pool."""

import functools
import math

import torch
from torch.distributed.device_mesh import DeviceMesh


@functools.cache
def device_mesh(shape, ranks=None):
    """Every process of the pool must ask for the same ones, even if it is no part of them."""
    return DeviceMesh("cpu", torch.tensor(ranks or range(math.prod(shape))).view(shape))
