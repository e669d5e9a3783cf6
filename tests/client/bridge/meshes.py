"""Device meshes for functions that run in a pool."""

import functools
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def device_type():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


@functools.cache
def device_mesh(shape, ranks=None):
    """Every process of the pool must ask for the same ones, even if it is no part of them."""
    return DeviceMesh(device_type(), torch.tensor(ranks or range(math.prod(shape))).view(shape))
