"""`get_spmd_rule` beside Paddle's own rules, with Paddle's objects in and out."""

import itertools
import random

import paddle
import paddle.distributed as dist
import pytest
from paddle.base import core

import shardplan.paddle as sp
from shardplan import InvalidArgumentError, Mesh, NotFoundError, Tensor

MESH = Mesh([2, 2], ["x", "y"], [3, 2, 1, 0])
ABSENT = core.DistTensorSpec()
ACTIVATIONS = """
    celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logit logsigmoid mish relu relu6
    selu sigmoid silu softplus softshrink softsign stanh swish tanh tanh_shrink thresholded_relu
"""
BINARY = (
    "add divide elementwise_pow fmax fmin heaviside maximum minimum multiply remainder subtract"
)


def spec(shape, cuts=None, partial=()):
    return sp.to_spec(Tensor(shape, cuts, partial), MESH)


def every_spec(shape, most_cuts=2):
    """Each way to cut the dims that are not of size 1, each of them once."""
    for cuts in itertools.product(*([None, "x", "y"] if n > 1 else [None] for n in shape)):
        used = [dim for dim in cuts if dim]
        if len(set(used)) == len(used) <= most_cuts:
            yield spec(shape, cuts)


def shown(result):
    """A result's placements, nested as they are."""
    if isinstance(result, list | tuple):
        return list(map(shown, result))
    assert type(result) is core.TensorDistAttr
    if not result.process_mesh:
        return None
    assert sp.from_process_mesh(result.process_mesh) == MESH
    tensor = sp.from_dist_attr([-1] * len(result.multi_dims_mapping), result)
    partial = "".join(f" {kind}({dim})" for dim, kind in tensor.partial)
    return f"[{','.join(''.join(dims) or '-' for dims in tensor.cuts)}]{partial}"


def assert_as_paddle(client, op, method, *args):
    ours = getattr(sp.get_spmd_rule(client, op), method)(*args)
    assert shown(ours) == shown(getattr(core.get_phi_spmd_rule(op), method)(*args)), args


@pytest.mark.parametrize("op", ACTIVATIONS.split())
def test_activations_are_paddles(client, op):
    for x in every_spec([4, 1, 8]):
        assert_as_paddle(client, op, "infer_forward", x)
        assert_as_paddle(client, op, "infer_backward", spec([4, 1, 8]), x)


def test_gelu_and_its_gradient_are_paddles(client):
    for x in every_spec([4, 1, 8]):
        assert_as_paddle(client, "gelu", "infer_forward", x, True)
        assert_as_paddle(client, "gelu", "infer_backward", x, x, True)


@pytest.mark.parametrize("op", BINARY.split())
@pytest.mark.parametrize("shapes", [([4, 1, 8], [4, 6, 8]), ([4, 6, 1], [1, 8]), ([4, 6, 8], [1])])
def test_broadcasts_are_paddles(client, op, shapes):
    x, y = map(spec, shapes)
    for cut in every_spec(shapes[0]):
        assert_as_paddle(client, op, "infer_forward", cut, y)
    for cut in every_spec(shapes[1]):
        assert_as_paddle(client, op, "infer_forward", x, cut)
    for out in every_spec([4, 6, 8]):
        assert_as_paddle(client, op, "infer_backward", x, y, out)


def test_a_broadcast_operands_gradient_is_a_partial_sum(client):
    """Paddle registers no rule under such a name, but any op of the server can be asked."""
    rule = sp.get_spmd_rule(client, "multiply_grad")
    result = rule.infer_forward(spec([4, 1]), spec([4, 8]), spec([4, 8], ["x", "y"]), -1)
    assert shown(result) == [["[x,-]", "[x,y]", "[x,y]"], ["[x,-] sum(y)", "[x,y]"]]


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=2)))
def test_matmul_is_paddles(client, flags):
    x, y = spec([2, 4, 4]), spec([4, 4])
    for cut in every_spec([2, 4, 4]):
        assert_as_paddle(client, "matmul", "infer_forward", cut, y, *flags)
        assert_as_paddle(client, "matmul", "infer_backward", x, y, cut, *flags)
    for cut in every_spec([4, 4]):
        assert_as_paddle(client, "matmul", "infer_forward", x, cut, *flags)


def test_matmul_settles_conflicts_as_paddles_does(client):
    rng = random.Random(0)

    def operand(shape, mesh):
        cuts = [[] for _ in shape]
        for dim in rng.sample(range(3), rng.randint(1, 3)):
            rng.choice(cuts).append(dim)
        return sp.to_spec(Tensor(shape, cuts), mesh)

    def cuts_of(rule, *args):
        return [x.multi_dims_mapping for side in rule.infer_forward(*args) for x in side]

    compared = 0
    for _ in range(1000):
        mesh = Mesh(rng.choices([2, 2, 3, 4], k=3))
        *batch, m, k, n = rng.choices([2, 6, 8, 16, 48], k=rng.randint(3, 5))
        flags = [rng.random() < 0.3 for _ in "xy"]
        x, y = (
            operand(batch[rng.random() < 0.3 :] + matrix[:: -1 if flag else 1], mesh)
            for matrix, flag in zip(([m, k], [k, n]), flags, strict=True)
        )
        try:
            paddles = cuts_of(core.get_phi_spmd_rule("matmul"), x, y, *flags)
        except ValueError:  # It fails on some operands of different ranks.
            continue
        assert cuts_of(sp.get_spmd_rule(client, "matmul"), x, y, *flags) == paddles, (x, y, flags)
        compared += 1
    assert compared > 800


SUM_X, SUM_Y = {"x": "sum"}, {"y": "sum"}


@pytest.mark.parametrize(
    ("op", "method", "args"),
    [
        ("relu", "infer_forward", [spec([6, 3], [["x", "y"], None])]),
        ("relu", "infer_forward", [spec([-1, 4], ["x", "y"])]),
        ("relu", "infer_backward", [spec([3, 4]), spec([3, 4], ["x", "y"])]),
        ("add", "infer_forward", [spec([4], partial=SUM_X), spec([4], partial=SUM_X)]),
        ("add", "infer_forward", [spec([4], ["x"]), spec([8, 4], ["x", None])]),
        ("add", "infer_forward", [spec([1, 4], ["x", None]), spec([8, 4], [None, "x"])]),
        ("add", "infer_backward", [spec([8]), spec([1]), spec([8], [["y", "x"]])]),
        ("multiply", "infer_forward", [spec([4], partial=SUM_X), spec([2, 4], partial=SUM_Y)]),
        ("multiply", "infer_forward", [spec([4], partial=SUM_X), spec([2, 4])]),
        ("multiply", "infer_forward", [spec([4], partial=SUM_X | SUM_Y), spec([4], ["y"])]),
        ("multiply", "infer_forward", [spec([4], partial=SUM_X), spec([1], ["x"])]),
        ("min", "infer_forward", [spec([4, 1], [None, "x"], {"y": "min"}), [0], True]),
        ("min", "infer_backward", [spec([4, 1]), spec([1], ["x"]), [-2], False]),
        ("gelu", "infer_backward", [spec([1, 4]), spec([1, 4], ["x", None], SUM_Y), True]),
        ("matmul", "infer_forward", [spec([4, 4], partial=SUM_X), spec([4, 4]), False, False]),
    ],
)
def test_what_paddle_keeps_and_gives_up_is_followed(client, op, method, args):
    assert_as_paddle(client, op, method, *args)


@pytest.mark.parametrize("attrs", [[], [[]], [[0]], [(-2,)]])
def test_an_empty_shard_has_no_minimum(client, attrs):
    inputs, _ = sp.get_spmd_rule(client, "min").infer_forward(spec([1, 4], ["x", None]), *attrs)
    assert shown(inputs) == ["[-,-]"]


@pytest.mark.parametrize(
    ("op", "attr", "out_shape"),
    [("softmax", -1, [4, 6, 8]), ("softmax", 1, [4, 6, 8]), ("transpose", [2, 0, 1], [8, 4, 6])],
)
def test_softmax_and_transpose_are_paddles(client, op, attr, out_shape):
    for x in every_spec([4, 6, 8]):
        assert_as_paddle(client, op, "infer_forward", x, attr)
    for out in every_spec(out_shape):
        assert_as_paddle(client, op, "infer_backward", spec([4, 6, 8]), out, attr)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("axis", [[], [0]])
def test_unique_is_paddles(client, flags, axis):
    for x in every_spec([4, 8]):
        assert_as_paddle(client, "unique", "infer_forward", x, *flags, axis, paddle.int64)


def test_nonzero_is_paddles(client):
    for x in every_spec([4, 8], most_cuts=1):
        assert_as_paddle(client, "nonzero", "infer_forward", x)
    for out in every_spec([6, 2], most_cuts=1):
        assert_as_paddle(client, "nonzero", "infer_backward", spec([4, 8]), out)


@pytest.mark.parametrize("keepdim", [False, True])
def test_min_is_paddles_unless_that_would_add_minima(client, keepdim):
    for cuts in ([None, None, None], ["x", None, "y"], ["y", None, None]):
        assert_as_paddle(client, "min", "infer_forward", spec([4, 6, 8], cuts), [1], keepdim)
    arguments = spec([4, 8], ["x", "y"]), [1], False
    assert shown(core.get_phi_spmd_rule("min").infer_forward(*arguments))[1] == ["[x] sum(y)"]
    assert shown(sp.get_spmd_rule(client, "min").infer_forward(*arguments))[1] == ["[x] min(y)"]


@pytest.mark.parametrize(
    ("why", "op", "args", "want"),
    [
        (
            "the bias of scale is not told",
            "scale",
            [spec([4], partial={"x": "sum"})],
            [["[-]"], ["[-]"]],
        ),
        (
            "Paddle's kernel counts only its own classes",
            "label_smooth",
            [spec([4, 8], ["x", "y"]), ABSENT, 0.1],
            [["[x,-]", None], ["[x,-]"]],
        ),
        (
            "Paddle has no kernel that would combine the classes",
            "linear_cross_entropy",
            [spec([4, 6], ["x", None]), spec([8, 6], ["y", None]), spec([4, 1])],
            [["[x,-]", "[-,-]", "[x,-]"], ["[x,-]", "[x,-]"]],
        ),
        (
            "a shard of one row would be squeezed",
            "squeeze",
            [spec([2, 1, 8], ["x", None, "y"]), []],
            [["[-,-,y]"], ["[-,y]"]],
        ),
        (
            "the shapes show groups",
            "conv2d",
            [spec([4, 8, 2, 2], ["x", None, None, None]), spec([8, 2, 3, 3], ["y", -1, -1, -1])],
            [["[x,-,-,-]", "[-,-,-,-]"], ["[x,-,-,-]"]],
        ),
        (
            "a static graph has a kernel for cut classes",
            "softmax_with_cross_entropy",
            [spec([4, 8], ["x", "y"]), spec([4, 1]), False, True, True, -100, -1],
            [["[x,y]", "[x,-]"], ["[x,y]", "[x,-]"]],
        ),
        (
            "a list stays a list",
            "concat",
            [[spec([4, 8], ["x", "y"]), spec([4, 8])], 1],
            [[["[x,-]", "[x,-]"]], ["[x,-]"]],
        ),
        (
            "attributes have their defaults",
            "matmul",
            [spec([4, 8], [None, "x"]), spec([8, 4])],
            [["[-,x]", "[x,-]"], ["[-,-] sum(x)"]],
        ),
    ],
)
def test_answer(client, why, op, args, want):
    assert shown(sp.get_spmd_rule(client, op).infer_forward(*args)) == want, why


def test_backward_takes_what_paddles_own_callers_pass(client):
    def inputs(op, *args):
        return shown(sp.get_spmd_rule(client, op).infer_backward(*args))[0]

    rows, flat = spec([4, 6, 8], ["x", None, None]), spec([24], ["x"])
    assert inputs("expand_as", spec([4, 1, 8]), spec([4, 6, 8]), rows, [4, 6, 8])[0] == "[x,-,-]"
    nothing = core.DistTensorSpec([0], core.TensorDistAttr())
    arguments = spec([4, 6, 8]), nothing, nothing, rows, flat, flat, 1.0, 2
    assert inputs("layer_norm", *arguments) == ["[x,-,-]", None, None]


def test_attention_places_a_softmax_that_is_not_returned(client):
    q = spec([2, 8, 4, 16], ["x", None, "y", None])
    arguments = q, q, q, ABSENT, ABSENT, 0.0, True, False, False
    assert_as_paddle(client, "flash_attention", "infer_forward", *arguments)


@pytest.mark.parametrize(("op", "attrs"), [("mish", [20.0]), ("scale", [2.0, 1.0, True])])
def test_attributes_that_bear_on_nothing_are_taken(client, op, attrs):
    assert_as_paddle(client, op, "infer_forward", spec([4, 8], ["x", None]), *attrs)


def test_batch_dims_are_passed_on(client):
    attr = sp.to_dist_attr(Tensor([4, 4], ["x", None]), MESH)
    attr.batch_dim = 1
    x, y = core.DistTensorSpec([4, 4], attr), spec([4, 4])
    for method, args in ("infer_forward", [x, y]), ("infer_backward", [y, y, x]):
        rules = sp.get_spmd_rule(client, "add"), core.get_phi_spmd_rule("add")
        ours, paddles = (getattr(rule, method)(*args) for rule in rules)
        assert ours == paddles
        assert ours[1][0].batch_dim == 1


def test_backward_asks_for_the_outputs(client):
    with pytest.raises(InvalidArgumentError, match=r"args: got 1, .* inputs and outputs: x, out"):
        sp.get_spmd_rule(client, "relu").infer_backward(spec([4]))


def elsewhere():
    return sp.to_spec(Tensor([4]), sp.from_process_mesh(dist.ProcessMesh([4, 5])))


def with_split_factor():
    attr = sp.to_dist_attr(Tensor([4], ["x"]), MESH)
    attr._set_split_factor(0, 2)
    return core.DistTensorSpec([4], attr)


def cut_twice():
    attr = sp.to_dist_attr(Tensor([4, 4]), MESH)
    attr.dims_mapping = [0, 0]
    return core.DistTensorSpec([4, 4], attr)


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("add", [spec([4]), cut_twice()], r"args\[1\]: got \[0, 0\], .* each mesh dim once"),
        ("matmul", [spec([4, 8], ["x", "y"]), spec([])], r"inputs\[1\]"),
        ("add", [spec([4]), elsewhere()], r"args\[1\].process_mesh: got .* that of args\[0\]"),
        ("concat", [[spec([4]), with_split_factor()], 0], r"args\[0\]\[1\].split_factor: got 2"),
        ("relu", [core.DistTensorSpec([4], core.TensorDistAttr())], r"args\[0\].process_mesh"),
        ("softmax", [spec([4]), 0, True], r"args\[2\]: got True, .* only these attributes: axis"),
        ("softmax", [spec([4]), 3], "attrs.axis: got axis 3"),
        ("relu", [], "expected a DistTensorSpec"),
    ],
)
def test_what_cannot_be_stated_is_refused_by_name(client, op, args, message):
    with pytest.raises(InvalidArgumentError, match=message):
        sp.get_spmd_rule(client, op).infer_forward(*args)


def test_an_unknown_op_is_not_found(client):
    with pytest.raises(NotFoundError, match="'rulu'"):
        sp.get_spmd_rule(client, "rulu")
