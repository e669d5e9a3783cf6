"""Lets a model run without weights, and leaves it as it was."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardplan.errors import InvalidArgumentError
from shardplan.torch._lowering.values import Spec, is_inexact

_CAST_OF = "_shardplan_cast_of"


def stand_in(
    tensor: torch.Tensor, mode: FakeTensorMode, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A tensor without values. It claims to be on the CPU, so that every device traces alike.

    On the meta device, literals such as `torch.tensor(0.0, device=x.device)` would lose their
    values.
    """
    if tensor.layout != torch.strided:
        raise InvalidArgumentError(
            f"model: has or is given a {tensor.layout} tensor; make it dense"
        )
    with mode:
        fake = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(fake, tensor.requires_grad)
        return fake


@contextmanager
def without_weights(
    model: torch.nn.Module, mode: FakeTensorMode, param_dtype: torch.dtype | None
) -> Iterator[None]:
    """Swaps each parameter and buffer for a stand-in, and afterwards restores every attribute."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    # Hooks and caches are added to these in place, and a closure may hold one too.
    containers = [
        (value, copy.copy(value))
        for _, attributes in saved
        for value in attributes.values()
        if type(value) in (dict, OrderedDict, defaultdict, list, set)
    ]
    stand_ins = {id(x): stand_in(x, mode) for x in model.buffers()} | {
        id(x): stand_in(x, mode, param_dtype if x.is_floating_point() else None)
        for x in model.parameters()
    }
    try:
        for module, attributes in saved:
            for name, value in attributes.items():
                if name in ("_parameters", "_buffers"):
                    vars(module)[name] = {key: stand_ins.get(id(x)) for key, x in value.items()}
                elif isinstance(value, torch.Tensor):
                    known = stand_ins.get(id(value))
                    vars(module)[name] = _constant(value, mode) if known is None else known
        _turn_caches_off(model)
        with mock.patch.object(torch.nn.Module, "_apply", _casting(model, saved)):
            yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _casting(
    model: torch.nn.Module, saved: Sequence[tuple[torch.nn.Module, Mapping[str, Any]]]
) -> Callable[..., Any]:
    """What `module.to(...)` and its kin do in a traced call, in which no parameter may change.

    A cast to the dtype that a parameter is stored in changes nothing for good. It only undoes
    `param_dtype` for the rest of the call.
    """
    stored = {module: own["_parameters"] | own["_buffers"] for module, own in saved}
    paths = {module: path for path, module in model.named_modules()}
    usual = torch.nn.Module._apply

    def apply(root: torch.nn.Module, convert: Callable[..., Any], recurse: bool = True) -> Any:
        if root not in stored:
            return usual(root, convert, recurse)  # type: ignore[no-untyped-call]
        for module in root.modules() if recurse else [root]:
            for name, old in (module._parameters | module._buffers).items():
                if old is None or (new := convert(old)).dtype == old.dtype:
                    continue
                if new.dtype != (dtype := stored[module][name].dtype):
                    path = f"{paths[module]}.{name}".removeprefix(".")
                    raise InvalidArgumentError(
                        f"model: casts {path} from {dtype} to {new.dtype} when it is called, but a "
                        "plan keeps its dtype. Cast it before planning, or call the model first"
                    )
                vars(new)[_CAST_OF] = old
                module._parameters[name] = new
        return root

    return apply


def _constant(attribute: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    """A copy, so that no op in place can reach the model's own."""
    if attribute.is_meta:
        return stand_in(attribute, mode)
    # An unread one that requires a gradient is what makes a reentrant checkpoint give any.
    return attribute.detach().to("cpu", copy=True).requires_grad_(attribute.requires_grad)


def _turn_caches_off(model: torch.nn.Module) -> None:
    """Hugging Face's models return a cache of keys and values by default, which is no tensor."""
    copies: dict[int, object] = {}
    for module in model.modules():
        config = vars(module).get("config")
        if getattr(config, "use_cache", None) is True:
            uncached = copies.setdefault(id(config), copy.copy(config))
            vars(uncached)["use_cache"] = False
            vars(module)["config"] = uncached


def unfreeze(model: torch.nn.Module) -> frozenset[str]:
    """Makes the graph the same whatever is frozen, and returns the names of what was."""
    frozen = frozenset(name for name, x in model.named_parameters() if not x.requires_grad)
    for parameter in model.parameters():
        parameter.requires_grad_(is_inexact(parameter.dtype))
    return frozen


def bindings(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Every name of a parameter or buffer."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict((*parameters, *model.named_buffers(remove_duplicate=False)))


def first_names(model: torch.nn.Module) -> dict[str, str]:
    """From every name of a parameter or buffer to its first, which is the one that it goes by."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(x), name) for name, x in bindings(model).items()}


def undo_rebinding(
    model: torch.nn.Module, before: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Returns what a call assigned to buffers, as by `self.count = self.count + 1`."""
    for module in model.modules():
        for name, x in module._parameters.items():
            module._parameters[name] = getattr(x, _CAST_OF, x)
    rebound = {name: x for name, x in bindings(model).items() if x is not before.get(name)}
    for name, new in rebound.items():
        path, _, attribute = name.rpartition(".")
        buffers = model.get_submodule(path)._buffers
        if attribute not in buffers or name not in before or Spec.of(before[name]) != Spec.of(new):
            raise InvalidArgumentError(
                f"model: assigns {name} when it is called, but only a buffer that exists may "
                "change, and not in shape or dtype. If that fills a cache, call the model first"
            )
        buffers[attribute] = before[name]
    return rebound
