"""Turns autocast into explicit casts, by the rules of the device that a model is planned for.

Stand-ins are on the CPU, so that every machine traces alike. For each op that the device's autocast
lists, its kernel is called on probes that claim to be on the device, and the call that comes out is
made on the stand-ins. So no list of ops is kept here, and the device need not be present.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.amp import autocast_mode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.registry import CASTS_OWN_OPS
from shardplan.torch._tracing.recorder import Recorder, Run

aten = torch.ops.aten

_Call = tuple[OpOverload, Sequence[Any], Mapping[str, Any]]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """What autocast computes in now, if it is on, or would be on a machine with such a device."""
    if not torch.amp.is_autocast_available(device_type):
        return None
    dtype = torch.get_autocast_dtype(device_type)
    if torch.is_autocast_enabled(device_type):
        return dtype
    if device_type != "cuda" or not _lacks_gpu():
        return None
    # There `torch.autocast("cuda")` disables itself. It still counts as open, and sets its dtype.
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    is_named = dtype != _default_dtype("cuda") or not torch.is_autocast_enabled("cpu")
    return dtype if depth and is_named else None


def _lacks_gpu() -> bool:
    return bool(torch.cuda.amp.common.amp_definitely_not_available())  # type: ignore[no-untyped-call]


def _default_dtype(device_type: str) -> torch.dtype:
    return torch.bfloat16 if device_type == "cpu" else torch.float16


@contextmanager
def autocast_state(states: Mapping[str, torch.dtype | None]) -> Iterator[None]:
    """By type of device, None for off. Unlike `torch.autocast`, it asks nothing of the machine."""
    kinds = filter(torch.amp.is_autocast_available, states)
    before = {x: (torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in kinds}
    try:
        for kind in before:
            _set_state(kind, states[kind] is not None, states[kind] or _default_dtype(kind))
        yield
    finally:
        for kind, state in before.items():
            _set_state(kind, *state)


def _set_state(device_type: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(device_type, enabled)
    torch.set_autocast_dtype(device_type, dtype)


class Autocast:
    """A model that says `x.device.type` means the planned device, so "cpu" shares its state."""

    def __init__(self, device_type: str, dtype: torch.dtype | None) -> None:
        """`dtype` is that of the autocast around the call."""
        self._device_type, self._dtype = device_type, dtype
        self._key = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
        self._rehearsed: set[torch.dtype] | None = None
        self._held_back = _HeldBack()

    @contextmanager
    def applying(self, recorder: Recorder) -> Iterator[None]:
        """Goes around the model's call."""
        device_type, cast = self._device_type, autocast_mode._cast
        self._recorder, self._thread = recorder, threading.get_ident()
        self._lacks_gpu = device_type == "cuda" and _lacks_gpu()
        self._made: set[torch.autocast] = set()
        with ExitStack() as stack:

            def patch(owner: object, name: str, replacement: object) -> None:
                stack.enter_context(mock.patch.object(owner, name, replacement))

            stack.enter_context(autocast_state({"cpu": self._dtype, device_type: self._dtype}))
            if device_type != "cpu":
                torch.set_autocast_dtype("cpu", torch.get_autocast_dtype(device_type))
            if device_type == "cuda":
                patch(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
                patch(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
            for name in ("__init__", "__enter__", "__exit__"):
                patch(torch.autocast, name, self._followed(name))
            # For `custom_fwd`, which looks at where a tensor is.
            patch(
                autocast_mode,
                "_cast",
                lambda x, kind, dtype: cast(x, "cpu" if kind == device_type else kind, dtype),
            )
            stack.callback(CASTS_OWN_OPS.reset, CASTS_OWN_OPS.set(True))
            stack.enter_context(recorder.intercepting(self._handle))
            stack.enter_context(self._held_back)
            yield

    def _followed(self, name: str) -> Callable[..., Any]:
        """A method of `torch.autocast` that sets the state of both devices."""
        method = getattr(torch.autocast, name)

        def followed(block: torch.autocast, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return method(block, *args, **kwargs)
            result = method(block, *args, **kwargs)
            if name == "__init__":
                self._made.add(block)
            elif (kind := block.device) in (shared := ("cpu", self._device_type)):
                enabled = torch.is_autocast_enabled(kind)
                if name == "__enter__" and not enabled:
                    enabled = self._has_disabled_itself(block)
                for other in shared:
                    _set_state(other, enabled, torch.get_autocast_dtype(kind))
            return result

        return followed

    def _has_disabled_itself(self, block: torch.autocast) -> bool:
        """One that was made before the trace, as a decorator is. Only its dtype gives a hint."""
        if not self._lacks_gpu or block.device != "cuda" or block in self._made:
            return False
        is_meant = bool(block.fast_dtype != _default_dtype("cuda"))
        warnings.warn(
            "model: uses a torch.autocast that was made before the call, and on a machine without "
            f"a GPU that is always disabled. The plan takes it as enabled={is_meant}. To be sure, "
            "make it in a `with` statement within the call",
            stacklevel=3,
        )
        return is_meant

    def _handle(
        self, record: Run, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        plainly = record if self._rehearsed is None else _run
        if not (self._held_back.is_on and isinstance(op, OpOverload)):
            return plainly(op, args, kwargs)

        def cast(x: torch.Tensor, dtype: torch.dtype) -> Any:
            return x if x.dtype == dtype else plainly(aten._to_copy.default, [x], {"dtype": dtype})

        if op.namespace == "prim":  # They only ask about a tensor.
            return plainly(op, args, kwargs)
        if _has_kernel(op, self._key):
            probed = pytree.tree_map_only(torch.Tensor, self._probe, (args, kwargs))
            with autocast_state({self._device_type: torch.get_autocast_dtype(self._device_type)}):
                other, *given = _after_autocast(op, *probed)
            given = pytree.tree_map_only(_Probe, lambda x: cast(x.source, x.dtype), given)
            result = plainly(other, *given)
            dtypes = _float_dtypes(result)
            if self._rehearsed is not None and dtypes != _float_dtypes((args, kwargs)):
                self._rehearsed |= dtypes
            return result
        if not _may_hide_casts(op) or not _float_dtypes((args, kwargs)):
            return plainly(op, args, kwargs)
        if self._rehearsed is not None:
            return self._decomposed(op, args, kwargs)

        # Autocast also applies to the ops that this one is made of, as to the bmm of an einsum.
        changed = self._rehearsed = set()
        try:
            with torch.no_grad():
                copies = pytree.tree_map_only(_is_eligible, torch.empty_like, (args, kwargs))
                results = _float_dtypes(self._decomposed(op, *copies))
        finally:
            self._rehearsed = None
        if not changed:
            return plainly(op, args, kwargs)
        if len(changed) > 1 or results != changed:
            return self._decomposed(op, args, kwargs)
        # It stays whole, since it can then be cut in more ways.
        given = pytree.tree_map_only(_is_eligible, lambda x: cast(x, *changed), (args, kwargs))
        return plainly(op, *given)

    def _decomposed(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Some decompositions would pick a kernel that only this machine's CPU has.
        portable = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None)
        with portable, self._recorder:
            # What runs without a trace. Python's stand-ins for it may call other ops.
            if self._rehearsed is not None and _has_kernel(op, _COMPOSITE.name):
                return op._op_dk(_COMPOSITE, *args, **kwargs)
            return op.decompose(*args, **kwargs)

    def _probe(self, tensor: torch.Tensor) -> Any:
        return _Probe(tensor, tensor.dtype, torch.device(self._device_type, 0))


class _HeldBack(TorchFunctionMode):
    """The model sees autocast on, but its ops must reach the recorder without the CPU's casts."""

    is_on = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs or {})
        self.is_on = True
        try:
            with torch._C._DisableAutocast():
                return func(*args, **kwargs or {})
        finally:
            self.is_on = False


def _run(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op(*args, **kwargs)


def _has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)  # type: ignore[no-untyped-call]


def _may_hide_casts(op: OpOverload) -> bool:
    computes = any("Tensor" in str(x.type) for x in op._schema.returns) and not op.is_view
    return computes and operators.is_composite(op) and not op._schema.is_mutable


def _is_eligible(leaf: object) -> bool:
    return torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.dtype != torch.float64


def _float_dtypes(tree: object) -> set[torch.dtype]:
    return {x.dtype for x in pytree.tree_leaves(tree) if _is_eligible(x)}


class _Reached(Exception):
    """Holds the call that autocast's kernel makes in the end."""


class _Probe(torch.Tensor):
    """`source`, as if it were cast and on another device. Any op but a cast raises `_Reached`."""

    source: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: torch.Tensor, dtype: torch.dtype, device: Any) -> Any:
        with torch.inference_mode():  # Or autograd would decompose the op first.
            probe = torch.Tensor._make_wrapper_subclass(
                cls, source.shape, dtype=dtype, device=device
            )
        probe.source = source
        return probe

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.to.dtype:
            return _Probe(args[0].source, args[1], args[0].device)
        raise _Reached(op, args, kwargs or {})


def _after_autocast(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Call:
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisablePythonDispatcher(),
        torch.inference_mode(),
    ):
        try:
            op(*args, **kwargs)
        except _Reached as reached:
            return reached.args
    return op, args, kwargs  # It has no tensor.
