"""The experts of a mixture, as transformers' modules for them hold their weights, in one node.

Their own code sorts all tokens by expert, which would keep the tokens whole. So while a model is
exported, those modules call one op instead.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from shardplan.torch._lowering import operators
from shardplan.torch._lowering.builder import Builder
from shardplan.torch._lowering.expert_kernel import Activation, run_experts
from shardplan.torch._lowering.expert_routes import Routes
from shardplan.torch._lowering.kernel import Local
from shardplan.torch._lowering.registry import CASTS_OWN_OPS, Patches, export_patches, lowers
from shardplan.torch._lowering.values import Spec, Value

# What transformers gives each module whose experts can run in more than one way.
_INTERFACE = ("_apply_gate", "has_gate", "has_bias", "is_transposed", "down_proj")
# A module that has any other runs its own code, since the op would leave that out.
_FEATURES = {"has_gate", "has_bias", "has_post_expert_norm"}

# An op takes no function, so it is given the activation's code, which finds it and its turns here.
_ACTIVATIONS: dict[str, tuple[Activation, int]] = {}
_CODE = "_shardplan_activation"  # The attribute that holds a module's, while it is exported.

_LIBRARY = torch.library.Library("shardplan", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "experts(Tensor x, Tensor up, Tensor down, Tensor expert_ids, Tensor weights, Tensor? up_bias,"
    " Tensor? down_bias, bool out_first, str activation) -> Tensor"
)
_EXPERTS = torch.ops.shardplan.experts.default
torch.library.register_fake(_EXPERTS, lambda x, *_: x.new_empty(x.shape), lib=_LIBRARY)


@export_patches
def _experts_as_one_op(model: torch.nn.Module) -> Patches:
    blocks = [m for m in model.modules() if all(hasattr(m, name) for name in _INTERFACE)]
    for block in blocks:
        features = {name for name, x in vars(block).items() if name.startswith("has_") and x}
        if features <= _FEATURES and (code := _register_activation(block)):
            yield mock.patch.object(block, _CODE, code, create=True)
    if blocks:
        # Only the choice among equivalent implementations changes, so a subclass still runs.
        choices = importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS
        choose = functools.partial(_choose, choices.get_interface)
        yield mock.patch.object(choices, "get_interface", choose)


def _choose(otherwise: Callable[..., Any], *preference: Any) -> Callable[..., Any]:
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        implementation = _call_op if hasattr(module, _CODE) else otherwise(*preference)
        return implementation(module, *args, **kwargs)

    return forward


def _register_activation(module: Any) -> str | None:
    """Its code, unless it has tensors or randomness of its own, for which the op has no place."""
    up = module.gate_up_proj if module.has_gate else module.up_proj
    activate: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    row = torch.zeros(1, up.shape[2 if module.is_transposed else 1], dtype=up.dtype, device="cpu")
    trace = make_fx(lambda row: activate(row), tracing_mode="fake", _allow_non_fake_inputs=True)
    traced = trace(row)
    if any(
        node.op == "get_attr" or operators.is_random(node.target) for node in traced.graph.nodes
    ):
        return None
    code: str = traced.code
    _ACTIVATIONS[code] = lambda rows: torch.vmap(traced)(rows[:, None])[:, 0], turns_of(traced)
    return code


def turns_of(activation: torch.fx.GraphModule) -> int:
    """In how many batches an expert must take its share, to stay within the plan's scratch space.

    That has room for six activated rows: the two that SwiGLU makes, and four for their gradients.
    """
    nodes = activation.graph.nodes
    made = [x.meta["val"] for x in nodes if not getattr(x.target, "is_view", True)]
    sizes: list[int] = [tensor.numel() for tensor in pytree.tree_leaves(made)] or [1]
    return math.ceil((sum(sizes) / sizes[-1] + 4) / 6)


def _call_op(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not getattr(module, "has_post_expert_norm", False):
        return _weighted_sum(module, hidden_states, top_k_index, top_k_weights)
    # The norm comes between an expert and the weighting, so each route goes as a token of its own.
    ids, (tokens, choices) = top_k_index.reshape(-1, 1), top_k_index.shape
    routes = hidden_states[:, None].expand(-1, choices, -1).flatten(0, 1)
    results = _weighted_sum(module, routes, ids, top_k_weights.new_ones(ids.shape))
    results = module._apply_post_expert_norm(results, ids[:, 0]).view(tokens, choices, -1)
    summed: Tensor = (results * top_k_weights[..., None]).sum(1)
    return summed.to(hidden_states.dtype)


def _weighted_sum(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, up_name), module.down_proj
    biases: list[Tensor | None] = [None, None]
    if module.has_bias:
        biases = [getattr(module, f"{up_name}_bias"), module.down_proj_bias]
    out_first, code = not module.is_transposed, getattr(module, _CODE)
    # Autocast does not know this op, but would cast the operands of the linear layers in it.
    if CASTS_OWN_OPS.get() and torch.is_autocast_enabled("cpu") and up.dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
        up, down = up.to(dtype), down.to(dtype)
        biases = [None if bias is None else bias.to(dtype) for bias in biases]
    x = hidden_states.to(up.dtype)
    y: Tensor = _EXPERTS(x, up, down, top_k_index, top_k_weights, *biases, out_first, code)
    return y.to(hidden_states.dtype)


@lowers(_EXPERTS)
def _experts(b: Builder, *arguments: Any) -> Value:
    *operands, out_first, activation = arguments
    x, up, _, expert_ids = operands[:4]

    def compute(
        local: Local, x: Tensor, up: Tensor, down: Tensor, ids: Tensor, *rest: Any
    ) -> Tensor:
        activate, turns = _ACTIVATIONS[activation]
        routes = Routes(ids, local.inputs[1], local.peers, turns)
        matrices = (up.mT, down.mT) if out_first else (up, down)
        return run_experts(activate, routes, x, *matrices, *rest)

    (tokens, choices), experts = expert_ids.shape, up.shape[0]
    share = math.ceil(choices * up.shape[1 if out_first else 2] / experts)
    saved = [Spec((experts, tokens, share), x.dtype)]
    return b.emit("moe_experts", operands, compute, {"transpose_weight": out_first}, saved=saved)
