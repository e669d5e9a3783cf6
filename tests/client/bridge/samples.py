"""PyTorch's own samples of its ops and modules, each as a module without arguments.

Importing PyTorch's test suite changes global settings, so pytest's process must not import this.
"""

import copy
import functools
import itertools
import random
import zlib

import torch
from torch import nn
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils import _pytree as pytree

# Random ops come wrapped in a reset of the seed, which is no part of them.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {op.full_name: op for op in common_methods_invocations.op_db}
MODULES = {module.name: module for module in common_modules.module_db}

_MOST_CANDIDATES = 400
_MOST_ELEMENTS = 20_000


class Sample(nn.Module):
    """One call. Its tensors are parameters if they need a gradient, and otherwise buffers.

    Attributes:
        callee: A module, or the name of an op.
        weights: What each floating-point result is multiplied by in the loss.
    """

    def __init__(self, label, callee, args, kwargs):
        super().__init__()
        self.label, self.callee = label, callee
        self.name = label.partition(" ")[0]
        self.leaves, self.tree = pytree.tree_flatten((args, kwargs))
        for i, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                self.leaves[i] = None
                tensor = leaf.detach().resolve_conj().resolve_neg().clone()
                tensor = tensor.contiguous() if tensor.layout == torch.strided else tensor
                if leaf.requires_grad:
                    self.register_parameter(f"x{i}", nn.Parameter(tensor))
                else:
                    self.register_buffer(f"x{i}", tensor)
        self.weights = nn.Module()

    def forward(self):
        leaves = [getattr(self, f"x{i}", leaf) for i, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        callee = OPS[self.callee].op if isinstance(self.callee, str) else self.callee
        return pytree.tree_leaves(callee(*args, **kwargs))

    def loss_terms(self, results):
        weights = self.weights.named_buffers()
        return [(_real(results[int(i)]) * weight).sum().double() for i, weight in weights]

    def tensors(self):
        return {k: x for k, x in self.state_dict(keep_vars=True).items() if "weights." not in k}

    def outcome(self, seed=0):
        """What one process gets, from a copy."""
        sample = copy.deepcopy(self)
        torch.default_generator.manual_seed(seed)
        results = sample()
        loss = sum(sample.loss_terms(results), torch.zeros((), requires_grad=True))
        loss.backward()
        return outcome_of(sample, results)

    def exact_outcome(self):
        """Computed in float64, and then rounded."""
        exact = copy.deepcopy(self).double().outcome()
        return {k: exact[k].to(x) if torch.is_tensor(x) else x for k, x in self.outcome().items()}

    def at_edges(self, scale):
        """A copy whose numbers are multiples of a half: ties, zeros, and many ops' boundaries."""
        sample = copy.deepcopy(self)
        for name, x in sample.tensors().items():
            if x.is_floating_point() and x.layout == torch.strided and "callee." not in name:
                largest = max(x.data.abs().nan_to_num(0, 0).flatten().tolist(), default=0) or 1
                x.data = (x.data / largest * scale * 8).round() / 2 + 0
        return sample


def _real(x):
    x = x.to_dense() if x.layout != torch.strided else x
    return x.real + 2 * x.imag if x.is_complex() else x


def outcome_of(sample, results, whole=lambda x: x):
    """The results, the gradients and the state afterwards, by name."""
    found = {f"result {i}": x for i, x in enumerate(results)}
    for name, x in sample.tensors().items():
        found[name] = x
        if x.requires_grad:
            found[f"gradient of {name}"] = torch.zeros_like(x) if x.grad is None else x.grad
    return {k: whole(x).detach() if torch.is_tensor(x) else x for k, x in found.items()}


def _traits(args, kwargs):
    """What may take an op another way: each argument's value, or a tensor's kind of shape."""
    return {
        (path, x.ndim, x.dtype, min(x.shape, default=2) if 1 in x.shape or 0 in x.shape else 2)
        if isinstance(x, torch.Tensor)
        else (path, x > 0 if isinstance(x, float) and x % 1 else repr(x))
        for path, x in pytree.tree_leaves_with_path((args, kwargs))
    }


def _spread(candidates, count, rng):
    """Takes next the call with the most traits that none before it had."""
    rest = [(i, call, _traits(*call[1:])) for i, call in enumerate(candidates)]
    rng.shuffle(rest)
    seen = set()
    for _ in range(min(count, len(rest))):
        # The first is one that can be cut, if any can.
        best = max(
            rest, key=lambda x: len(x[2] - seen) if seen else min(_sizes(x[1])[:1] or [0]) > 3
        )
        rest = [x for x in rest if x is not best]
        seen |= best[2] | {None}
        yield best[:2]


def _sizes(call):
    return [x.numel() for x in pytree.tree_leaves(call[1:]) if isinstance(x, torch.Tensor)]


def _op_calls(name, dtype):
    op = OPS[name]
    if dtype in op.supported_dtypes("cpu"):
        trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for x in op.sample_inputs_func(op, "cpu", dtype, trains):
            yield lambda: name, (x.input, *x.args), x.kwargs


def _module_calls(name, dtype):
    info = MODULES[name]

    def build(given, training):
        return info.module_cls(*given.args, **given.kwargs).to(dtype).train(training)

    if dtype.is_floating_point:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            for x in info.module_inputs_func(info, "cpu", dtype, True, training):
                given, call = x.constructor_input, x.forward_input
                settings = training, given.args, given.kwargs
                yield functools.partial(build, given, training), call.args, call.kwargs, settings


def samples_of(name, dtype, count):
    """Gives each label with its sample, or with None for one that PyTorch itself cannot run."""
    seed = zlib.crc32(f"{name} torch.{dtype}".encode())
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    calls = (_op_calls if name in OPS else _module_calls)(name, getattr(torch, dtype))
    calls = [(x[0], x[1:3], x[3:]) for x in itertools.islice(calls, _MOST_CANDIDATES)]
    calls = [x for x in calls if sum(_sizes(x)) <= _MOST_ELEMENTS]
    for i, (build, call, _) in _spread(calls, count, random.Random(seed)):
        torch.default_generator.manual_seed(seed + i)
        label = f"{name} {dtype} #{i}"
        yield label, _ready(Sample(label, build(), *call))


def _ready(sample):
    try:
        if isinstance(sample.callee, nn.modules.lazy.LazyModuleMixin):
            sample()
        for i, x in enumerate(copy.deepcopy(sample)()):
            if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()):
                weight = (torch.randint(1, 9, x.shape) / 4).to(_real(x).dtype)
                sample.weights.register_buffer(str(i), weight)
        sample.outcome()
    except Exception:
        return None
    return sample
