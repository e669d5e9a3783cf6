"""Where the arguments of Paddle's rules differ from the operands and attributes of their ops.

Any other rule takes its op's inputs, and then its attributes, in the order of the op table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardplan import _checks
from shardplan.inference import Query


@dataclass(frozen=True)
class Form:
    """How one of Paddle's rules is called.

    Attributes:
        op: The op that answers, if it is another one.
        attrs: The attributes that the rule takes, in order. "_" is one that bears on nothing.
        assumed: Values for those that it is not told, under which an answer holds for any value.
        spare_output: Whether it lists an absent output after those of the op.
        skipped_operand: The position of an operand that it takes, and the op does not have.
        unlisted_inputs: How many of the op's first inputs its answers leave out.
    """

    op: str | None = None
    attrs: str | None = None
    assumed: Mapping[str, object] = field(default_factory=dict)
    spare_output: bool = False
    skipped_operand: int | None = None
    unlisted_inputs: int = 0


FORMS = {
    # These are told no attributes and no dtype, so they cannot know whether their op is linear.
    **dict.fromkeys(["clip", "dropout", "mish", "scale"], Form("elementwise_unary")),
    **dict.fromkeys(["divide", "elementwise_div"], Form("elementwise_binary")),
    **dict.fromkeys(
        ["all", "amax", "amin", "any", "max", "min", "reduce_max"],
        Form(attrs="axis keepdim"),
    ),
    **dict.fromkeys(["reduce_sum", "sum"], Form(attrs="axis keepdim", assumed={"dtype": "int64"})),
    "c_softmax_with_cross_entropy": Form(attrs="ignore_index rank nranks"),
    "c_softmax_with_multi_label_cross_entropy": Form(
        attrs="ignore_index sum_multi_label_loss rank nranks"
    ),
    "conv2d": Form(assumed={"padding_algorithm": "SAME"}),
    "einsum_grad": Form(skipped_operand=1),
    "flash_attention": Form(
        attrs="dropout causal _ is_test rng_name", assumed={"return_softmax": True}
    ),
    "frobenius_norm": Form(attrs="axis keep_dim", assumed={"reduce_all": False}),
    "fused_gemm_epilogue": Form(assumed={"activation": "relu"}),
    "fused_rms_norm": Form(attrs="epsilon"),
    "group_norm": Form(assumed={"groups": 1}),
    "linear_v2": Form(spare_output=True),
    "moe_combine_grad": Form(spare_output=True),
    "pad_grad": Form(unlisted_inputs=1),
    "prod": Form(attrs="axis keepdim", assumed={"reduce_all": False}),
    "squared_l2_norm": Form(attrs="_ _"),
}

# The ops, by how their names start, for which Paddle's runtime meets each kind of obligation.
MET_FOR = {
    "distinct_seeds": ("",),
    "kernel_communicates": ("c_softmax_",),
    "local_shape": ("expand", "legacy_reshape", "reshape"),
    "mask_lookup": ("c_embedding", "embedding", "lookup_table"),
}

_CROSS_ENTROPY = ("cross_entropy_with_softmax", "softmax_with_cross_entropy")

# Paddle registers the gradient's rule as `infer_backward` of these.
BACKWARD_IS_GRADIENT = frozenset(
    """
    argsort bmm c_embedding conv2d_transpose conv3d cummax cummin depthwise_conv2d einsum expand_as
    expand_as_v2 gelu index_put index_select instance_norm label_smooth mean_all moe_combine
    moe_gate_dispatch pad put_along_axis roi_align roll strided_slice take_along_axis topk
    """.split()  # noqa: SIM905
)


def as_paddle_runs_it(query: Query) -> Query:
    """Makes up for what Paddle's rule works out from its arguments, and the server does not."""
    attrs: dict[str, Any] = dict(query.attrs or {})
    shapes = [x.shape for x in query.inputs if x]
    if query.op == "conv2d" and "groups" not in attrs and list(map(len, shapes)) == [4, 4]:
        # Of the attributes that it is not told, only the groups matter, and the shapes show them.
        channels = [shape[1] for shape in shapes]
        if min(channels) < 1:
            raise _checks.mismatch("input and filter", channels, "known numbers of channels")
        outputs = [x and replace(x, shape=(*x.shape[:2], -1, -1)) for x in query.outputs]
        groups = max(1, channels[0] // channels[1])
        return replace(query, attrs=attrs | {"groups": groups}, outputs=outputs)
    if query.op == "layer_norm" and shapes and isinstance(attrs.get("begin_norm_axis"), int):
        # Callers may give the statistics flat, and the result is then enough to go by.
        ranks = len(shapes[0]), len(shapes[0][: attrs["begin_norm_axis"]])
        outputs = [x if x and len(x.shape) in ranks else None for x in query.outputs]
        return replace(query, outputs=outputs)
    if (
        query.op in _CROSS_ENTROPY
        and not attrs.get("soft_label")
        and attrs.get("use_softmax", True)
        and attrs.get("axis", -1) in (-1, *(len(shape) - 1 for shape in shapes[:1]))
    ):
        # A static graph keeps the classes cut where this other kernel can take the op's place.
        kept = {name: attrs[name] for name in attrs.keys() & {"ignore_index"}}
        return replace(query, op="c_softmax_with_cross_entropy", attrs=kept)
    return query
