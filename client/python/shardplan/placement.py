"""Meshes, and tensors placed on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex, get_args

from shardplan import _checks

MeshDim = str | int
"""A mesh dim, by name or by index."""

Reduce = Literal["sum", "avg", "max", "min", "prod", "any", "all"]
"""How the values of a partial tensor combine."""

# The keys are mesh dims. Mapping is invariant in them, so MeshDim would refuse a dict[str, Reduce].
Partials = Mapping[Any, Reduce] | Sequence[tuple[MeshDim, Reduce]]
"""The pending reduction along each mesh dim that has one."""

Cuts = Iterable[MeshDim | Iterable[MeshDim] | None]
"""Per tensor dim: the mesh dim that cuts it, several of them, or None."""


@dataclass(frozen=True, init=False)
class Mesh:
    """Processes arranged in a grid. Their ids are row-major, and 0..n-1 if none are given."""

    shape: tuple[int, ...]
    dim_names: tuple[str, ...]
    process_ids: tuple[int, ...]

    def __init__(
        self,
        shape: Iterable[SupportsIndex],
        dim_names: Iterable[str] = (),
        process_ids: Iterable[SupportsIndex] = (),
    ) -> None:
        vars(self).update(
            shape=_checks.each("shape", shape, _checks.integer),
            dim_names=_checks.each("dim_names", dim_names, _checks.text),
            process_ids=_checks.each("process_ids", process_ids, _checks.integer),
        )

    @classmethod
    def named(cls, /, **sizes: SupportsIndex) -> "Mesh":
        """The mesh with these dims, outermost first: `Mesh.named(dp=2, tp=4)`."""
        return cls(list(sizes.values()), list(sizes))

    def dim_index(self, dim: MeshDim, field: str = "dim") -> int:
        """The position of a mesh dim. If there is no such dim, the error names `field`."""
        if isinstance(dim, str):
            if dim in self.dim_names:
                return self.dim_names.index(dim)
        elif dim in range(len(self.shape)):
            return dim
        names = f" or one of the names {list(self.dim_names)}" if self.dim_names else ""
        raise _checks.mismatch(field, dim, f"a mesh dim: an index below {len(self.shape)}{names}")

    def dim_label(self, index: int) -> MeshDim:
        """How answers spell a mesh dim: by name if the mesh has names, or else by index."""
        return self.dim_names[index] if self.dim_names else index


@dataclass(frozen=True, init=False)
class Tensor:
    """A tensor's global shape, placement and element type.

    Args:
        shape: Global sizes. None or -1 is a size not known until run time, and is kept as -1.
        cuts: Per tensor dim: the mesh dim that cuts it, several of them (outermost first), or
            None or -1 if it is whole. Kept as a tuple of mesh dims per tensor dim.
        partial: The pending reduction along each mesh dim that has one, as in `{"tp": "sum"}`.
            Kept as sorted pairs.
        dtype: As in "bfloat16" or "int64".
    """

    shape: tuple[int, ...]
    cuts: tuple[tuple[MeshDim, ...], ...]
    partial: tuple[tuple[MeshDim, Reduce], ...]
    dtype: str

    def __init__(
        self,
        shape: Iterable[SupportsIndex | None],
        cuts: Cuts | None = None,
        partial: Partials = (),
        dtype: str = "float32",
    ) -> None:
        sizes = _checks.each("shape", shape, _size)
        dim_cuts = ((),) * len(sizes) if cuts is None else _checks.each("cuts", cuts, _dim_cuts)
        if len(dim_cuts) != len(sizes):
            raise _checks.mismatch("cuts", cuts, f"{len(sizes)} entries, one per tensor dim")
        vars(self).update(
            shape=sizes,
            cuts=dim_cuts,
            partial=_checks.entries("partial", partial, checked_mesh_dim, _reduce),
            dtype=_checks.text("dtype", dtype),
        )

    def on(self, mesh: Mesh) -> "Tensor":
        """This tensor with its mesh dims spelled as in answers, so that the two compare."""

        def label(field: str, dim: MeshDim) -> MeshDim:
            return mesh.dim_label(mesh.dim_index(dim, field))

        return Tensor(
            self.shape,
            [[label(f"cuts[{i}]", dim) for dim in dims] for i, dims in enumerate(self.cuts)],
            [(label("partial", dim), reduce) for dim, reduce in self.partial],
            self.dtype,
        )


def _size(field: str, size: object) -> int:
    return -1 if size is None else _checks.integer(field, size)


def checked_mesh_dim(field: str, dim: object) -> MeshDim:
    return _checks.text(field, dim) if isinstance(dim, str) else _checks.integer(field, dim, 32)


def _dim_cuts(field: str, cuts: object) -> tuple[MeshDim, ...]:
    if _checks.is_sequence(cuts):
        return _checks.each(field, cuts, checked_mesh_dim)
    dim = -1 if cuts is None else checked_mesh_dim(field, cuts)
    return () if dim == -1 else (dim,)


def _reduce(field: str, reduce: object) -> str:
    return _checks.one_of(field, reduce, get_args(Reduce))
