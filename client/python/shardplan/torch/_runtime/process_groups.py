"""Process groups that only their members know of."""

import datetime
import hashlib
import weakref
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

_shortened: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def ranks_along(mesh: DeviceMesh, dims: Sequence[int]) -> list[int]:
    """Those that differ from this process only along these dims, in the mesh's order."""
    place = enumerate(mesh.get_coordinate() or ())
    return mesh.mesh[tuple(slice(None) if d in dims else at for d, at in place)].flatten().tolist()


def members_only(
    ranks: Sequence[int], like: dist.ProcessGroup, purpose: str = ""
) -> dist.ProcessGroup:
    """A group of these ranks in this order, with the backend and the timeout of `like`.

    One that has a `purpose` is shared with no other.

    `new_group` cannot make one. It names a group after how many each process has made, so members
    with different pasts never meet, and its count would leave them out of step with the other
    ranks. And if the world is bound to a device, it splits the world, which takes every rank.
    """
    world, backend = c10d._get_default_group(), dist.get_backend(like)
    if not purpose and list(ranks) == list(range(world.size())) and backend == dist.get_backend():
        return world
    name = hashlib.sha256(f"shardplan {backend} {list(ranks)}{purpose}".encode()).hexdigest()[:40]
    for group, known in c10d._world.pg_names.items():
        if known == name:
            return group
    device, world.bound_device_id = world.bound_device_id, None
    try:
        made, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            list(ranks),
            backend,
            c10d._get_default_store(),
            c10d.GroupName(name),
            timeout=min(_timeout(world), _timeout(like)),
            device_id=device,
            group_desc="shardplan",
        )
    finally:
        world.bound_device_id = device
    assert isinstance(made, dist.ProcessGroup)
    c10d._world.pg_group_ranks[made] = {rank: index for index, rank in enumerate(ranks)}
    return made


def limit_timeouts(mesh: DeviceMesh) -> None:
    """A mesh's groups have PyTorch's default timeout, even if the world was given a shorter one."""
    longest = _timeout(c10d._get_default_group())
    set_timeout = getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout
    for group in mesh.get_all_groups():
        if _timeout(group) > longest:
            set_timeout(longest, group)
            _shortened.add(group)


def punctual(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The group or its double. Gloo's sends and receives keep the timeout it was made with."""
    if group in _shortened and "gloo" in dist.get_backend_config(group):
        return members_only(dist.get_process_group_ranks(group), like=group)
    return group


def _timeout(group: dist.ProcessGroup) -> datetime.timedelta:
    backend = group._get_backend(group._device_types[0])
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return getattr(getattr(backend, "options", None), "_timeout", dist.default_pg_timeout)
