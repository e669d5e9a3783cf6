"""Traces a PlanGraphRequest as a JAX program, with its inputs' pins as shardings.

It knows the ops of llama, gpt and moe, as those use them, and needs every input to be pinned.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, nn
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Json = dict[str, Any]


def _matmul(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    x_dims, y_dims = ("km" if transpose_x else "mk"), ("nk" if transpose_y else "kn")
    return jnp.einsum(f"...{x_dims},...{y_dims}->...mn", x, y)


def _rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
    mean_square = jnp.mean(jnp.square(x), axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + epsilon) * scale


def _layer_norm(x: Array, scale: Array, bias: Array, epsilon: float, **_: Any) -> Array:
    return _rms_norm(x - jnp.mean(x, axis=-1, keepdims=True), scale, epsilon) + bias


def _cross_entropy(logits: Array, labels: Array, **_: Any) -> tuple[Array, Array]:
    # A mask, as indexing would make XLA gather the vocabulary.
    mask = nn.one_hot(labels.squeeze(-1), logits.shape[-1], dtype=logits.dtype)
    log_probabilities = nn.log_softmax(logits)
    return jnp.exp(log_probabilities), -jnp.sum(log_probabilities * mask, -1, keepdims=True)


def _reshape(x: Array, shape: list[int]) -> Array:
    return jnp.reshape(x, [x.shape[dim] if size == 0 else size for dim, size in enumerate(shape)])


def _slice(x: Array, axes: list[int], starts: list[int], ends: list[int], **_: Any) -> Array:
    ranges = dict(zip(axes, map(slice, starts, ends), strict=True))
    return x[tuple(ranges.get(dim, slice(None)) for dim in range(x.ndim))]


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis, keepdim: reduce(x, axis=tuple(axis) or None, keepdims=keepdim)


# Each takes the operands that are present, and the attributes by name.
_OPS: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "cast": lambda x, dtype: x.astype(jax.dtypes.canonicalize_dtype(dtype)),
    "clip": jnp.clip,
    "cross_entropy_with_softmax": _cross_entropy,
    "cumsum": lambda x, axis, exclusive, **_: jnp.cumsum(x, axis) - (x if exclusive else 0),
    "einsum": lambda *operands, equation: jnp.einsum(equation, *operands),
    "embedding": lambda ids, table, **_: table[ids],
    "flash_attn": lambda *qkv, causal, **_: nn.dot_product_attention(*qkv, is_causal=causal),
    "gelu": nn.gelu,
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "mean": _reduction(jnp.mean),
    "multiply": jnp.multiply,
    "one_hot": nn.one_hot,
    "relu": nn.relu,
    "reshape": _reshape,
    "rms_norm": _rms_norm,
    "scale": lambda x, scale, bias, **_: x * scale + bias,
    "slice": _slice,
    "softmax": nn.softmax,
    "split_with_num": lambda x, num, axis: jnp.split(x, num, axis),
    "sum": _reduction(jnp.sum),
    "swiglu": lambda gate, up: nn.silu(gate) * up,
    "topk": lambda x, k, **_: jax.lax.top_k(x, k),
    "transpose": lambda x, perm: jnp.transpose(x, perm),
    "unsqueeze": jnp.expand_dims,
}


def lowered_step(request: Json) -> jax.stages.Lowered:
    """The loss, and in training each gradient, placed like its parameter."""
    graph, shape = request["graph"], request["process_mesh"]["shape"]
    devices = np.reshape(jax.devices()[: math.prod(shape)], shape)
    mesh = Mesh(devices, [f"dim{index}" for index in range(len(shape))])
    weights, data = (
        {i["name"]: _argument(i["tensor"], mesh) for i in graph["inputs"] if i["parameter"] == kind}
        for kind in (True, False)
    )

    def loss(weights: dict[str, Array], data: dict[str, Array]) -> Array:
        tensors = weights | data
        for node in graph["nodes"]:
            operands = [tensors[name] for name in node["inputs"] if name]
            results = _OPS[node["op"]](*operands, **node["attrs"])
            results = results if isinstance(results, tuple | list) else [results]
            # Results that no model reads are not computed.
            tensors.update(zip(node["outputs"], results, strict=False))
        return tensors["loss"]

    whole = NamedSharding(mesh, PartitionSpec())
    if "training" not in request:
        return jax.jit(loss, out_shardings=whole).lower(weights, data)
    gradients = {name: weight.sharding for name, weight in weights.items()}
    return jax.jit(jax.value_and_grad(loss), out_shardings=(whole, gradients)).lower(weights, data)


def _argument(tensor: Json, mesh: Mesh) -> jax.ShapeDtypeStruct:
    mapping = tensor["dist_attr"]["dims_mapping"]
    cuts = PartitionSpec(*(None if dim == -1 else mesh.axis_names[dim] for dim in mapping))
    dtype = jax.dtypes.canonicalize_dtype(tensor["dtype"])
    return jax.ShapeDtypeStruct(tensor["shape"], dtype, sharding=NamedSharding(mesh, cuts))
