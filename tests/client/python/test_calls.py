"""Each RPC, against the real server."""

import pickle

import grpc
import numpy as np
import pytest

import shardplan
from shardplan import (
    Answer,
    Attr,
    CustomRule,
    InvalidArgumentError,
    Mesh,
    NotFoundError,
    Obligation,
    Operand,
    ResourceExhaustedError,
    Shard,
    Tensor,
)

MESH = Mesh.named(dp=2, tp=4)


def test_matmul_in_three_lines(client):
    x, w = Tensor([64, 32], ["dp", "tp"]), Tensor([32, 16], ["tp", None])
    assert client.infer("matmul", MESH, [x, w]) == Answer(
        inputs=(x, w), outputs=(Tensor([64, 16], ["dp", None], {"tp": "sum"}),), obligations=()
    )


PASSED_THROUGH = {
    "indices on an unnamed mesh": (Mesh([2, 4]), Tensor([8, 8], [1, 0])),
    "several cuts on a dim": (MESH, Tensor([8, 8], [("tp", "dp"), None])),
    "mixed partials": (MESH, Tensor([8], partial={"dp": "avg", "tp": "sum"})),
    "unknown size": (MESH, Tensor([None, 8], ["dp", None])),
    "scalar": (MESH, Tensor([])),
    "dtype": (MESH, Tensor([8], ["tp"], dtype="bfloat16")),
    "size that no double holds": (MESH, Tensor([2**53 + 1], ["dp"])),
    "listed process ids": (Mesh([2], process_ids=[7, 3]), Tensor([8], [0])),
}


@pytest.mark.parametrize(("mesh", "x"), PASSED_THROUGH.values(), ids=PASSED_THROUGH)
def test_placement_survives_the_round_trip(client, mesh, x):
    assert client.infer("scale", mesh, [x], {"scale": 2}) == Answer((x,), (x,), ())


def test_answer_names_the_mesh_dims_that_were_given_by_index(client):
    x = Tensor([8, 8], [0, "tp"])
    assert client.infer("relu", MESH, [x]).inputs == (Tensor([8, 8], ["dp", "tp"]),)


def test_attribute_changes_the_answer(client):
    answer = client.infer("softmax", MESH, [Tensor([8, 8], ["dp", "tp"])], {"axis": 0})
    assert answer.inputs == (Tensor([8, 8], [None, "tp"]),)


def test_absent_operand_is_none(client):
    x, bias = Tensor([8, 16], ["dp", None]), Tensor([16])
    assert client.infer("layer_norm", MESH, [x, None, bias]).inputs == (x, None, bias)


def test_obligation_names_its_mesh_dims(client):
    ids, table = Tensor([8], dtype="int64"), Tensor([100, 16], ["tp", None])
    answer = client.infer("embedding", MESH, [ids, table])
    assert answer.obligations == (Obligation("mask_lookup", ("tp",)),)


def test_reverse_follows_the_outputs(client):
    inputs, out = [Tensor([64, 32]), Tensor([32, 16])], Tensor([64, 16], ["dp", "tp"])
    answer = client.infer("matmul", MESH, inputs, outputs=[out], reverse=True)
    assert answer.inputs == (Tensor([64, 32], ["dp", None]), Tensor([32, 16], [None, "tp"]))


def test_custom_rule_is_sent_whole(client):
    rule = CustomRule("heads", "b k, k (h d) -> b h d", sizes={"h": 4}, whole=["b"], summed=["k"])
    inputs = [Tensor([8, 32], ["dp", "tp"]), Tensor([32, 24], ["tp", None])]
    answer = client.infer("heads", MESH, inputs, custom_rules=[rule])
    assert answer.outputs == (Tensor([8, 4, 6], partial={"tp": "sum"}),)


def test_shards_and_groups_of_one_process(client):
    layout = client.locate_shards(MESH, Tensor([10, 6], ["tp", "dp"]), process_ids=[7])
    assert layout.shards == (Shard(process_id=7, offset=(9, 3), shape=(1, 3)),)
    assert layout.groups == (((3, 7),), ((4, 5, 6, 7),))


def test_slices_cover_the_tensor_once(client):
    covered = np.zeros((10, 3))
    for shard in client.locate_shards(MESH, Tensor([10, None], [("dp", "tp"), None])).shards:
        covered[shard.slices] += 1
    assert (covered == 1).all()


def test_rules_list_operands_and_attributes(client):
    rules = client.list_rules()
    assert rules["concat"].inputs == (Operand("x", is_optional=False, is_list=True),)
    assert rules["layer_norm"].inputs[1] == Operand("scale", is_optional=True, is_list=False)
    assert rules["softmax"].attrs == (Attr("axis", "int", False, default=-1, alias=None),)
    assert rules["transpose"].attrs[0].is_required
    assert {rule.alias_of for rule in rules.values()} <= {None, *rules}


def test_server_info(client):
    info = client.server_info()
    assert info.version == shardplan.__version__
    assert info.limits["max_batch_items"] > 0


@pytest.mark.parametrize(
    ("op", "x", "error_type", "code", "words"),
    [
        ("sofmax", Tensor([8]), NotFoundError, "NOT_FOUND", "softmax"),
        ("relu", Tensor([8, 8], [0, 0]), InvalidArgumentError, "INVALID_ARGUMENT", "inputs[0]"),
        ("x" * (5 << 20), Tensor([8]), ResourceExhaustedError, "RESOURCE_EXHAUSTED", "max_infer"),
    ],
    ids=["unknown op", "mesh dim used twice", "too many bytes"],
)
def test_error_carries_the_servers_message(client, op, x, error_type, code, words):
    with pytest.raises(error_type) as raised:
        client.infer(op, MESH, [x])
    for error in raised.value, pickle.loads(pickle.dumps(raised.value)):
        assert type(error) is error_type
        assert error.code is grpc.StatusCode[code]
        assert words in error.message
        assert str(error) == error.message


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (
            lambda client: client.infer("add", MESH, [Tensor([8]), Tensor([8], ["pp"])]),
            "inputs[1].cuts[0]: got 'pp', expected a mesh dim: "
            "an index below 2 or one of the names ['dp', 'tp']",
        ),
        (
            lambda client: client.locate_shards(Mesh([2]), Tensor([8], partial={1: "sum"})),
            "tensor.partial: got 1, expected a mesh dim: an index below 1",
        ),
        (
            lambda client: client.infer("relu", (2, 4), [Tensor([8])]),
            "mesh: got (2, 4), expected a Mesh",
        ),
        (
            lambda client: client.infer("relu", MESH, [[8]]),
            "inputs[0]: got [8], expected a Tensor",
        ),
    ],
)
def test_request_that_cannot_be_sent_names_its_field(client, ask, message):
    with pytest.raises(InvalidArgumentError) as raised:
        ask(client)
    assert raised.value.message == message


@pytest.mark.parametrize("placed", [Tensor([8], ["dp"]), Tensor([8], partial={"dp": "sum"})])
def test_placed_output_needs_reverse(client, placed):
    for method in (client.infer, client.list_strategies):
        with pytest.raises(InvalidArgumentError, match=r"^outputs\[0\]: .* reverse=True"):
            method("relu", Mesh.named(dp=2), [Tensor([8])], outputs=[placed])
