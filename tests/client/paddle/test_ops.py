"""The server takes each op as the installed Paddle declares and builds it.

The calls come from the simulator's generators. Paddle builds each one, with its gradient, and the
server must accept what Paddle's program then holds and infer the same results.
"""

import functools
import itertools
import math

import pytest

from shardplan import InvalidArgumentError, Mesh, Tensor
from shardplan.v1.graph_pb2 import PlanGraphRequest
from tests.client.paddle import built_ops
from tests.client.paddle.built_ops import BuiltOp, declarations
from tests.soundness.simulator.calls import random_call
from tests.soundness.simulator.rules import by_name, each, flatten
from tests.soundness.simulator.server import connect
from tests.soundness.simulator.trial import TensorType

CALLS_PER_OP = 4
# Paddle refuses some calls that we serve, such as those with negative axes.
MOST_DRAWS = 90

# A CPU build of Paddle declares these, but cannot build them.
NOT_BUILT = """
    fast_ln fast_rms_norm flash_attn flashmask_attention fused_dropout_add
    fused_linear_param_grad_add fused_rms_norm_ext fused_rotary_position_embedding legacy_reshape
    moe_combine moe_combine_auto moe_gate_dispatch moe_gate_dispatch_auto rms_norm
""".split()  # noqa: SIM905
# Paddle's legacy ops of these names are other ops, or order their operands differently.
OTHER_LEGACY_OPS = {"batch_norm", "expand", "fill", "matmul", "reshape", "sum", "transpose"}
# The differences that docs/reference/op-notes.md lists. The first two are by op and result.
OTHER_SHAPES = {("batch_norm", "reserve_space"), ("coalesce_tensor_", "fused_output")}
OTHER_DTYPES = {
    *itertools.product(["max_pool2d_with_index", "max_pool3d_with_index"], ["mask"]),
    *itertools.product(["all", "any"], ["out"]),
    *itertools.product(["unique"], ["out", "inverse"]),
}
OTHER_GRADIENTS = {"einsum_grad", "split_with_num_grad"}
SCRATCH = {"inner_cache", "xshape", "InnerCache", "XShape"}


@pytest.fixture(scope="module")
def rules(server_address):
    with connect(server_address) as server:
        return server.rules


def calls(op, rules):
    """Inputs by operand, in dtypes for which a CPU has kernels, and all attributes."""
    for number in range(MOST_DRAWS):
        call = random_call(op, rules, f"{op} {number}")
        inputs = [
            each(functools.partial(on_cpu, call.target.op.values_of(name).dtypes), entry)
            for name, entry in by_name(rules[op].inputs, call.inputs).items()
        ]
        attrs = rules[op].with_defaults(call.attrs) | {"in_dtype": "undefined"}
        # These calls are as Paddle's own layers make them, or avoid a listed difference.
        if op == "masked_fill":
            inputs[2] = inputs[0]._replace(shape=())
        if op == "atan2":
            inputs[1] = inputs[0]
        if op == "expand_as_v2" and inputs[1]:
            attrs["target_shape"] = list(inputs[1].shape)
        if op == "coalesce_tensor_":
            attrs["dtype"] = inputs[0][0].dtype
        if op == "unique":
            attrs["is_sorted"] = True
        if op in ("argmax", "argmin") and not inputs[0].shape:
            attrs["keepdims"] = False
        if op == "conv3d_transpose":
            attrs["data_format"] = attrs["data_format"].replace("D", "")
        if op == "strided_slice":
            attrs["axes"] = [axis % len(inputs[0].shape) for axis in attrs["axes"]]
            attrs["infer_flags"] = [1] * len(attrs["axes"])
        # Paddle's einsum gives a size of its own making to a dim of size 1.
        if not (op == "einsum" and any(1 in x.shape for x in inputs[0])):
            yield inputs, attrs


def on_cpu(own_dtypes, tensor):
    """Also narrows float64, for which Paddle's statistics and optimizers differ from ours."""
    if tensor.dtype in ("", "float16", "bfloat16", "float64"):
        return tensor._replace(dtype="int64" if "int64" in own_dtypes else "float32")
    return tensor


def accepted(build, op, rules):
    """What Paddle makes of the first few calls that it accepts."""

    def attempts():
        for inputs, attrs in calls(op, rules):
            try:
                yield build(op, inputs, attrs)
            except (ValueError, TypeError, RuntimeError):
                continue

    return list(itertools.islice(attempts(), CALLS_PER_OP))


def differences(client, built: BuiltOp):
    inputs = [t and Tensor(t.shape, dtype=t.dtype) for t in flatten(built.inputs.values())]
    try:
        answer = client.infer(built.name, Mesh([2]), inputs, built.attrs)
    except InvalidArgumentError as error:
        return [f"{error}, for {built}"]
    results = [
        (name, tensor)
        for name, entry in built.outputs.items()
        for tensor in flatten([entry])
        if name not in SCRATCH
    ]
    if len(results) != len(answer.outputs):
        return [f"{len(answer.outputs)} results, for {built}"]
    return [
        f"{name} is {ours}, for {built}"
        for (name, paddles), ours in zip(results, answer.outputs, strict=True)
        if not agrees((built.name, name), ours, paddles)
    ]


def agrees(result, ours, paddles):
    if paddles is None or result in OTHER_SHAPES:
        return True
    # Paddle also states the results that the call does not ask for.
    if ours is None:
        return result[0] == "unique" or 0 in paddles.shape
    is_typed = paddles.dtype and result not in OTHER_DTYPES
    return tuple(ours.shape) == paddles.shape and not (is_typed and ours.dtype != paddles.dtype)


def test_attributes_have_paddles_names_and_defaults(rules):
    faults = []
    for op in rules.keys() & declarations().keys() - OTHER_GRADIENTS:
        ours = {name: attr for attr in rules[op].attrs for name in attr.spellings()}
        for name, default in declarations()[op].attrs.items():
            if name not in ours:
                faults.append(f"{op} lacks {name}")
            elif default and name != "place":
                want = built_ops.default_value(default)
                if ours[name].default != pytest.approx(want):
                    faults.append(f"{op}.{name} is {ours[name].default} by default, not {want}")
    assert not faults, "\n".join(sorted(faults))


def test_ops_that_cannot_be_built_have_paddles_operands(rules):
    for op in NOT_BUILT:
        for name in {op, f"{op}_grad"} & declarations().keys():
            assert [x.name for x in rules[name].inputs] == declarations()[name].inputs, name


def test_in_place_names_are_served(client, rules):
    twins = [op for op in declarations() if op.endswith("_") and op[:-1] in rules]
    assert len(twins) > 100
    for op in twins:
        with pytest.raises(InvalidArgumentError, match=f"got 0 tensors, but {op[:-1]} takes"):
            client.infer(op, Mesh([2]), [])


def test_static_programs_are_served(client, rules):
    faults, unbuilt = [], set()
    for op in sorted(rules.keys() & declarations().keys()):
        if op.endswith("_grad"):
            continue
        programs = [] if op in NOT_BUILT else accepted(built_ops.build, op, rules)
        unbuilt |= set() if programs else {op}
        held = [built for built in flatten(programs) if built.name not in OTHER_GRADIENTS]
        faults += [x for built in held for x in differences(client, built)][:2]
    assert not faults, "\n".join(faults)
    assert unbuilt == set(NOT_BUILT)


def test_legacy_programs_are_served(client, rules):
    faults = []
    for op in sorted(rules.keys() & built_ops.legacy_protos().keys() - OTHER_LEGACY_OPS):
        if op.endswith("_grad") or op in NOT_BUILT:
            continue
        programs = accepted(built_ops.build_legacy, op, rules)
        assert programs, f"Paddle refused every call of {op}"
        faults += [x for built in programs for x in differences(client, built)][:2]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(("value", "dtype"), [(True, "bool"), (math.nan, "float32")])
def test_a_fill_value_is_any_scalar(client, value, dtype):
    answer = client.infer("full_like", Mesh([2]), [Tensor([4])], {"value": value, "dtype": dtype})
    assert answer.outputs[0].dtype == dtype


def test_a_note_that_would_change_the_result_is_refused(client):
    mesh, x = Mesh([2]), Tensor([4, 4], dtype="bfloat16")
    assert client.infer("matmul", mesh, [x, x], {"force_fp32_output": False}).outputs == (x,)
    with pytest.raises(InvalidArgumentError, match="force_fp32_output"):
        client.infer("matmul", mesh, [x, x], {"force_fp32_output": True})

    def plan(stops):
        weight = {"name": "w", "parameter": True, "tensor": {"shape": [4]}}
        node = {"op": "sum", "inputs": ["w"], "outputs": ["loss"], "attrs": {}}
        graph = {"inputs": [weight], "nodes": [node], "outputs": [{"name": "loss"}]}
        request = PlanGraphRequest(process_mesh={"shape": [2]}, graph=graph)
        request.training.loss = "loss"
        request.graph.nodes[0].attrs["stop_gradient"] = [stops]
        return client.plan_graph(request)

    assert plan(False).nodes[-1].op == "sum_grad"
    with pytest.raises(InvalidArgumentError, match="stop_gradient: got true"):
        plan(True)


def test_a_difference_is_noticed(client):
    x, wrong_shape, wrong_dtype = (
        TensorType(shape, dtype) for shape, dtype in [((4,), "int32"), ((5,), ""), ((4,), "bool")]
    )
    assert not differences(client, BuiltOp("abs", {"x": x}, {}, {"out": x}))
    assert differences(client, BuiltOp("abs", {"x": x}, {}, {"out": wrong_shape}))
    assert differences(client, BuiltOp("abs", {"x": x}, {}, {"out": wrong_dtype}))
    assert differences(client, BuiltOp("abs", {"x": x}, {"new": 1}, {"out": x}))
