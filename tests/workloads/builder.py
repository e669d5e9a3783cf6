"""Collects a graph from the layers that the models share."""

import math
from collections.abc import Sequence
from typing import Any

from tests.workloads.pins import pinned

Json = dict[str, Any]


class Builder:
    """Collects a graph. Methods return the name of the tensor that they add."""

    def __init__(
        self, mesh: Sequence[int], layers: int, tiny: bool, pins: str, batch: int | None
    ) -> None:
        self.layers, self.tiny = layers, tiny
        self._mesh, self._pins = mesh, pins
        self.batch = batch or mesh[0] * max(1, math.prod(mesh[1:]) // 2)
        self.inputs: list[Json] = []
        self.nodes: list[Json] = []
        self.scope = ""  # Of the nodes that are added next.
        self.weight_dtype = "bfloat16"

    def input(
        self,
        name: str,
        shape: list[int],
        cuts: str = "",
        dtype: str = "bfloat16",
        parameter: bool = False,
    ) -> str:
        """`cuts` says how Megatron cuts it; see `pinned`."""
        tensor: Json = {"shape": shape, "dtype": dtype}
        dist_attr = pinned(self._pins, self._mesh, shape, cuts, parameter)
        if dist_attr is not None:
            tensor["dist_attr"] = dist_attr
        self.inputs.append({"name": name, "tensor": tensor, "parameter": parameter})
        return name

    def weight(self, name: str, shape: list[int], cuts: str = "") -> str:
        return self.input(name, shape, cuts, self.weight_dtype, parameter=True)

    def node(self, op: str, inputs: list[str], results: list[str], **attrs: Any) -> list[str]:
        outputs = [result and f"{op}_{len(self.nodes)}.{result}" for result in results]
        self.nodes.append(
            {"op": op, "inputs": inputs, "outputs": outputs, "attrs": attrs, "scope": self.scope}
        )
        return outputs

    def op(self, op: str, *inputs: str, **attrs: Any) -> str:
        return self.node(op, list(inputs), ["out"], **attrs)[0]

    def matmul(self, x: str, y: str, transpose_y: bool = False) -> str:
        return self.op("matmul", x, y, transpose_x=False, transpose_y=transpose_y)

    def linear(self, name: str, x: str, shape: list[int], cuts: str, bias: bool = False) -> str:
        y = self.matmul(x, self.weight(f"{name}.weight", shape, cuts))
        return self.op("add", y, self.weight(f"{name}.bias", shape[1:], cuts[1:])) if bias else y

    def embed(self, ids: str, table: str) -> str:
        return self.op("embedding", ids, table, padding_idx=-1, sparse=False)

    def rms_norm(self, name: str, x: str, hidden: int) -> str:
        return self.node(
            "rms_norm", [x, self.weight(f"{name}.scale", [hidden])], ["out", "invvar"], epsilon=1e-5
        )[0]

    def layer_norm(self, name: str, x: str, hidden: int) -> str:
        inputs = [x, self.weight(f"{name}.scale", [hidden]), self.weight(f"{name}.bias", [hidden])]
        return self.node(
            "layer_norm", inputs, ["out", "mean", "variance"], epsilon=1e-5, begin_norm_axis=2
        )[0]

    def attention(
        self,
        name: str,
        x: str,
        source: str,
        hidden: int,
        heads: int,
        kv_heads: int,
        causal: bool,
        angles: Sequence[str] = (),
    ) -> str:
        """Fused attention with queries from `x`, keys and values from `source`.

        `angles` are the cosines and sines of a rotary embedding.
        """
        width = hidden // heads
        qkv = [
            self.op(
                "reshape",
                self.linear(f"{name}.{part}", t, [hidden, n * width], ".m"),
                shape=[0, 0, n, width],
            )
            for part, t, n in (("q", x, heads), ("k", source, kv_heads), ("v", source, kv_heads))
        ]
        if angles:
            qkv[:2] = [self.op("rotary_embedding", t, *angles) for t in qkv[:2]]
        y = self.node(
            "flash_attn",
            [*qkv, "", ""],
            ["out", "", "softmax_lse", ""],
            dropout=0.0,
            causal=causal,
            return_softmax=False,
            is_test=False,
        )[0]
        return self.linear(
            f"{name}.o", self.op("reshape", y, shape=[0, 0, hidden]), [hidden, hidden], "m."
        )

    def gelu_mlp(self, name: str, x: str, hidden: int, ffn: int, bias: bool) -> str:
        y = self.op(
            "gelu", self.linear(f"{name}.up", x, [hidden, ffn], ".m", bias), approximate=True
        )
        return self.linear(f"{name}.down", y, [ffn, hidden], "m.", bias)

    def mean_loss(self, x: str) -> None:
        self.op("mean", x, axis=[], keepdim=False)
        self.nodes[-1]["outputs"] = ["loss"]

    def cross_entropy_loss(self, logits: str, leading: list[int]) -> None:
        self.scope = "loss"
        labels = self.input("labels", [*leading, 1], "d", "int64")
        self.mean_loss(
            self.node(
                "cross_entropy_with_softmax",
                [logits, labels],
                ["softmax", "loss"],
                soft_label=False,
                use_softmax=True,
                numeric_stable_mode=True,
                ignore_index=-100,
                axis=-1,
            )[1]
        )
