"""Gets between a traced model and export, where a call is one ATen op that is still whole.

No public hook is there. A function mode sees Python's functions, and a dispatch mode sees only what
an op such as `linear` decomposes into.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode

Run = Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any]
Handler = Callable[[Run, OpOverload, Sequence[Any], Mapping[str, Any]], Any]


def recorder() -> ProxyTorchDispatchMode:
    """The mode that makes export's graph. It is off while a handler runs."""
    mode = get_proxy_mode()
    assert mode is not None
    return mode


@contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Gives `handler` each call, after a function that runs one and puts it in the graph."""
    mode = recorder()
    inner = mode.__torch_dispatch__

    def dispatch(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def record(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            return inner(op, types, tuple(args), dict(kwargs))

        return handler(record, op, args, kwargs or {})

    with mock.patch.object(mode, "__torch_dispatch__", dispatch):
        yield
