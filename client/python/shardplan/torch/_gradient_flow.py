"""Makes explicit what decides a model's gradients, but is lost when it is exported."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardplan.errors import InvalidArgumentError

_DATA = vars(torch._C.TensorBase)["data"]
_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"]
_DETACHING = (torch.Tensor.detach, torch.detach)


def backward_hook_error() -> InvalidArgumentError:
    return InvalidArgumentError(
        "model: has a backward hook on a module or an activation, which a planned model would "
        "never call. Remove it, or use a torch.autograd.Function"
    )


class ExplicitDetach(TorchFunctionMode):
    """Detaches the operands of each op that runs under `no_grad`, and reads `.data` so too.

    Attributes:
        wants_gradients: The grad mode as the model set it. Autograd turns the real one off by
            itself while a function's `forward` runs.
    """

    def __init__(self, frozen: Sequence[torch.Tensor]) -> None:
        """The `frozen` parameters are traced like the others, but the model sees them frozen."""
        super().__init__()
        self._frozen = {id(parameter) for parameter in frozen}
        self.wants_gradients = True
        self._detached: dict[int, torch.UntypedStorage] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._set_grad_enabled:
            self.wants_gradients = args[0]
        if func == _REQUIRES_GRAD.__get__ and id(args[0]) in self._frozen:
            return False
        if func in _DETACHING or func == _DATA.__get__:
            return self._detach(*args, **kwargs)
        if func == _DATA.__set__:
            raise InvalidArgumentError("model: assigns a tensor's .data, which cannot be traced")
        if func is torch.Tensor.register_hook:
            raise backward_hook_error()
        if torch.is_grad_enabled() and not self._detached:
            return func(*args, **kwargs)
        if func.__name__ == "__get__" and not isinstance(value := func(*args), torch.Tensor):
            return value

        leaves, tree = pytree.tree_flatten((args, kwargs))
        given = leaves if torch.is_grad_enabled() else [self._if_trained(x) for x in leaves]
        versions = [(x, x._version) for x in given if self._is_detached(x)]
        args, kwargs = pytree.tree_unflatten(given, tree)
        result = func(*args, **kwargs)
        if any(x._version != version for x, version in versions):
            raise InvalidArgumentError(
                f"model: calls {func.__name__} to change a parameter, or a tensor computed from "
                "one, in place where autograd does not see it. Change a clone instead"
            )
        # As with `x.float()` of floats, which is still `x` and keeps its gradient.
        return next((old for old, new in zip(leaves, given, strict=True) if new is result), result)

    def _if_trained(self, leaf: Any) -> Any:
        return self._detach(leaf) if isinstance(leaf, torch.Tensor) and leaf.requires_grad else leaf

    def _detach(self, input: torch.Tensor) -> torch.Tensor:
        if input.requires_grad:
            storage = input.untyped_storage()
            self._detached[id(storage)] = storage
        return input.detach()

    def _is_detached(self, leaf: Any) -> bool:
        return (
            isinstance(leaf, torch.Tensor)
            and not leaf.requires_grad
            and id(leaf.untyped_storage()) in self._detached
        )
