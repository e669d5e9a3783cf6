"""The value types, without a server."""

import dataclasses
import pickle
from typing import get_args

import numpy as np
import pytest

from shardplan import CustomRule, InvalidArgumentError, Mesh, ObligationKind, Reduce, Tensor
from shardplan.v1 import inference_pb2, placement_pb2

MESH = Mesh.named(dp=2, tp=4)

SAME_VALUES = {
    "named mesh": (MESH, Mesh([2, 4], ["dp", "tp"])),
    "ids from a range": (Mesh([2], process_ids=range(4, 6)), Mesh((2,), process_ids=(4, 5))),
    "no cuts means whole": (Tensor([4, 6]), Tensor([4, 6], [None, None])),
    "-1 means whole": (Tensor([4, 6], [0, -1]), Tensor([4, 6], [0, ()])),
    "one cut or a list of one": (Tensor([4], ["dp"]), Tensor([4], [["dp"]])),
    "unknown size": (Tensor([None, 6]), Tensor([-1, 6])),
    "numpy integers": (Tensor(np.array([4, 6]), np.array([1, -1])), Tensor([4, 6], [1, None])),
    "order of partials": (
        Tensor([], partial={"tp": "sum", "dp": "avg"}),
        Tensor([], partial={"dp": "avg", "tp": "sum"}),
    ),
    "order of sizes": (
        CustomRule("f", "(a b) -> a b", sizes={"a": 2, "b": 3}),
        CustomRule("f", "(a b) -> a b", sizes={"b": 3, "a": 2}),
    ),
}


@pytest.mark.parametrize(("one", "other"), SAME_VALUES.values(), ids=SAME_VALUES)
def test_spellings_of_one_value_are_equal(one, other):
    assert one == other
    assert hash(one) == hash(other)


def test_order_of_cuts_matters():
    assert Tensor([8], [("dp", "tp")]) != Tensor([8], [("tp", "dp")])


@pytest.mark.parametrize(
    "value",
    [
        Mesh([2, 2], ["a", "b"], [3, 2, 1, 0]),
        Tensor([8, None], [("dp", 1), None], {"pp": "max"}, "int64"),
        CustomRule("f", "(a b) -> a", sizes={"a": 2}, whole=["a"], summed=["b"]),
    ],
)
def test_values_are_frozen_and_can_be_copied(value):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, ())
    assert dataclasses.replace(value) == value
    assert pickle.loads(pickle.dumps(value)) == value


def test_tensor_keeps_nothing_of_the_callers():
    shape, cuts, partial = [4], [["dp"]], {"tp": "sum"}
    tensor = Tensor(shape, cuts, partial)
    shape[0] = 5
    cuts[0].clear()
    partial.clear()
    assert tensor == Tensor([4], ["dp"], {"tp": "sum"})


def test_on_spells_mesh_dims_as_answers_do():
    by_index = Tensor([4, 6], [0, None], {1: "sum"}, "float16")
    assert by_index.on(MESH) == Tensor([4, 6], ["dp", None], {"tp": "sum"}, "float16")
    assert by_index.on(Mesh([2, 4])) == by_index


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mesh(8), "shape: got 8, expected a sequence"),
        (lambda: Mesh({2, 4}), "shape: got {2, 4}, expected a sequence"),
        (lambda: Mesh([2, 2], "dp"), "dim_names: got 'dp', expected a sequence"),
        (lambda: Mesh([2], ["\ud800"]), "dim_names[0]: got '\\ud800', expected a string of valid"),
        (lambda: Tensor([4, 2.0]), "shape[1]: got 2.0, expected a 64-bit integer"),
        (lambda: Tensor([True]), "shape[0]: got True, expected a 64-bit integer"),
        (lambda: Tensor([2**63]), f"shape[0]: got {2**63}, expected a 64-bit integer"),
        (lambda: Tensor([10**5000]), "shape[0]: got a huge integer"),
        (lambda: Tensor([4, 6], ["dp"]), "cuts: got ['dp'], expected 2 entries"),
        (lambda: Tensor([4, 6], "dp"), "cuts: got 'dp', expected a sequence"),
        (lambda: Tensor([4], [("dp", None)]), "cuts[0][1]: got None"),
        (lambda: Tensor([4], partial=["tp"]), "partial: got ['tp'], expected a mapping"),
        (lambda: Tensor([4], partial={"tp": "add"}), "partial['tp']: got 'add', expected one of"),
        (lambda: Tensor([4], partial=[(0, "sum"), (0, "avg")]), "partial: got 0 twice"),
        (lambda: Tensor([4], dtype=np.dtype("int8")), "dtype: got dtype('int8'), expected a str"),
        (lambda: Tensor([4], ["pp"]).on(MESH), "cuts[0]: got 'pp', expected a mesh dim"),
        (lambda: CustomRule("f", "a -> a", whole="ab"), "whole: got 'ab', expected a sequence"),
        (lambda: CustomRule("f", "a -> a", sizes={"a": 1.5}), "sizes['a']: got 1.5"),
    ],
)
def test_bad_value_names_its_field(make, message):
    with pytest.raises(InvalidArgumentError) as raised:
        make()
    assert raised.value.message.startswith(message)


@pytest.mark.parametrize(
    ("literal", "enum"),
    [
        (Reduce, placement_pb2.TensorDistAttr.Partial.Reduce),
        (ObligationKind, inference_pb2.Obligation.Kind),
    ],
)
def test_literals_match_the_schema(literal, enum):
    assert list(get_args(literal)) == [name.lower() for name, number in enum.items() if number]
