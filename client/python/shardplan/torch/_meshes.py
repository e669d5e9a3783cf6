"""Between PyTorch's meshes and the server's."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardplan.placement import Mesh


def make_device_mesh(mesh: Mesh, device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, mesh.shape, mesh_dim_names=mesh.dim_names or None)
