"""Tensors without values, at a fraction of the usual cost for calls that repeat."""

from collections.abc import Hashable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

_CPU, _META = torch.device("cpu"), torch.device("meta")
_DEVICE_OF = torch.ops.prim.device.default
_PLAIN = frozenset(
    {
        bool,
        int,
        float,
        str,
        type(None),
        torch.dtype,
        torch.device,
        torch.layout,
        torch.memory_format,
    }
)


class _Unusual(Exception):
    """A call or a result is more than sizes, strides and dtypes."""


class _Layout(NamedTuple):
    """Of one result. A view has an offset in its first operand's memory."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    offset: int | None


_MOST_KNOWN = 1 << 13
_known: dict[Hashable, tuple[type, list[_Layout]]] = {}


def fake_mode() -> FakeTensorMode:
    """It is of PyTorch's own class, by which higher-order ops find their rules."""
    mode: FakeTensorMode = FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
    )
    mode.cache_enabled = False
    vars(mode)["__torch_dispatch__"] = MethodType(_Cache(mode).dispatch, mode)
    return mode


class _Cache:
    """Works out an ATen op's results once for operands that are alike, as those of layers are.

    It replaces PyTorch's own cache, which takes several times as long to answer.
    """

    def __init__(self, mode: FakeTensorMode) -> None:
        self._dispatch = mode.__torch_dispatch__
        with _disable_current_modes():
            self._attributes = vars(FakeTensor(mode, torch.empty(0, device=_META), _CPU))

    def dispatch(
        self, mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op is _DEVICE_OF and isinstance(args[0], FakeTensor):
            return _META if mode.in_kernel_invocation else args[0].fake_device
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            try:
                key = _key(op, args, kwargs)
            except _Unusual:
                key = None
            if known := _known.get(key):
                kind, layouts = known
                made = [self._make(layout, args) for layout in layouts]
                return made[0] if kind is FakeTensor else kind(made)
        result: Any = self._dispatch(op, types, args, kwargs)
        if key is not None and _depends_on_layouts_alone(op):
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            results = result if type(result) in (list, tuple) else [result]
            try:
                _known[key] = type(result), [_layout(x, op, args) for x in results]
            except _Unusual:
                return result
        return result

    def _make(self, layout: _Layout, args: Sequence[Any]) -> FakeTensor:
        shape, strides, dtype, offset = layout
        if offset is None:
            meta = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        else:
            meta = torch.empty(0, dtype=dtype, device=_META)
            meta.set_(args[0].untyped_storage(), offset, shape, strides)
        # As FakeTensor's constructor does, which spends most of its time on other cases.
        fake: FakeTensor = torch.Tensor._make_subclass(
            FakeTensor, meta, dispatch_device=True, device_for_backend_keys=_CPU
        )
        vars(fake).update(self._attributes)
        return fake


def _depends_on_layouts_alone(op: OpOverload) -> bool:
    return op.namespace == "aten" and not op._schema.is_mutable


def _key(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    if torch.is_inference_mode_enabled():  # A view made there is of its base's kind.
        raise _Unusual
    return id(op), torch.get_default_dtype(), _described(args), *kwargs, _described(kwargs.values())


def _described(arguments: Any) -> Hashable:
    described: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind in _PLAIN:
            described += kind, x  # 1, 1.0 and True are equal, but promote differently.
        elif kind is list:
            described.append(_described(x))
        elif _is_plain(x):
            described += x.dtype, x.shape, x.stride(), x.storage_offset()
        else:
            raise _Unusual
    return tuple(described)


def _is_plain(x: Any) -> bool:
    return (
        type(x) is FakeTensor
        and x.constant is None
        and x.fake_device == _CPU
        and x.layout is torch.strided
        and not (x._has_symbolic_sizes_strides or x.is_conj() or x.is_neg() or x._is_zerotensor())
    )


def _layout(result: Any, op: OpOverload, args: Sequence[Any]) -> _Layout:
    if not _is_plain(result) or any(result is x for x in args):
        raise _Unusual
    storage = result.untyped_storage()
    if args and torch.is_tensor(args[0]) and storage is args[0].untyped_storage():
        return _Layout(result.shape, result.stride(), result.dtype, result.storage_offset())
    if op.is_view or result.storage_offset() or storage.nbytes() != result.nbytes:
        raise _Unusual
    return _Layout(result.shape, result.stride(), result.dtype, None)
