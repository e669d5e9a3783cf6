"""Paddle's objects, as shardplan's and back."""

import paddle
import paddle.distributed as dist
import pytest
from paddle.base import core

import shardplan.paddle as sp
from shardplan import InvalidArgumentError, Mesh, Tensor

MESH = Mesh([2, 2, 3], ["dp", "tp", "pp"], range(11, -1, -1))
TENSORS = [
    Tensor([]),
    Tensor([], partial={"tp": "sum"}),
    Tensor([8, -1], ["tp", "dp"]),
    Tensor([8, 6], [None, ["pp", "dp"]], {"tp": "max"}),
    Tensor([8], [["dp", "pp", "tp"]]),
    Tensor([8], ["tp"], {"dp": "sum", "pp": "avg"}),
    *(Tensor([8], partial={"dp": k, "pp": k}) for k in ("min", "prod", "any", "all")),
]


def dist_attr(dims_mapping, dim_names=("x", "y")):
    attr = core.TensorDistAttr()
    attr.process_mesh = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=list(dim_names))
    attr.dims_mapping = dims_mapping
    return attr


def test_a_mesh_keeps_its_names_and_the_order_of_its_processes():
    theirs = dist.ProcessMesh([[4, 6], [5, 7]], dim_names=["dp", "tp"])
    assert sp.from_process_mesh(theirs) == Mesh([2, 2], ["dp", "tp"], [4, 6, 5, 7])
    assert sp.to_process_mesh(sp.from_process_mesh(theirs)) == theirs


def test_a_plain_mesh_gets_paddles_defaults():
    assert sp.to_process_mesh(Mesh([2, 2])) == dist.ProcessMesh([[0, 1], [2, 3]])


@pytest.mark.parametrize("tensor", TENSORS, ids=str)
def test_a_tensor_survives_each_form(tensor):
    assert sp.from_placements(tensor.shape, sp.to_placements(tensor, MESH), MESH) == tensor
    assert sp.from_dist_attr(tensor.shape, sp.to_dist_attr(tensor, MESH)) == tensor
    assert sp.from_spec(sp.to_spec(tensor, MESH)) == tensor


@pytest.mark.parametrize(
    ("reduce", "theirs", "printed"),
    [
        ("sum", dist.ReduceType.kRedSum, "SUM"),
        ("avg", dist.ReduceType.kRedAvg, "AVG"),
        ("max", dist.ReduceType.kRedMax, "MAX"),
        ("min", dist.ReduceType.kRedMin, "MIN"),
        ("prod", dist.ReduceType.kRedProd, "PRODUCT"),
        ("any", dist.ReduceType.kRedAny, "ANY"),
        ("all", dist.ReduceType.kRedAll, "ALL"),
    ],
)
def test_a_partial_keeps_its_kind(reduce, theirs, printed):
    tensor = Tensor([4], partial={"tp": reduce})
    assert sp.to_placements(tensor, MESH)[1].reduce_type() == theirs
    assert f"[Partial(dims:1, {printed}), ]" in str(sp.to_dist_attr(tensor, MESH))


def test_nested_cuts_mean_what_they_do_in_paddle():
    tensor = Tensor([12], [["pp", "dp"]])
    to_status = dist.auto_parallel.placement_type.placemetns_to_dist_status
    assert to_status(sp.to_placements(tensor, MESH), 1) == [[[2, 0]], {}]
    assert sp.to_dist_attr(tensor, MESH).multi_dims_mapping == [[2, 0]]


def test_placements_may_be_few_and_count_from_the_end():
    placements = [dist.Shard(-1), dist.Shard(1)]
    assert sp.from_placements([4, 8], placements, MESH) == Tensor([4, 8], [None, ["dp", "tp"]])


def test_a_dim_name_is_only_a_name():
    name = "dim_mappings: [[1] ], partial: [Partial(dims:1, MAX), ] split factor: 2"
    assert sp.from_dist_attr([4], dist_attr([0], [name, "y"])) == Tensor([4], [name])


@pytest.mark.parametrize("name", ["bfloat16", "float32", "float8_e4m3fn", "int64", "bool"])
def test_dtypes_go_by_name(name):
    assert sp.to_dtype(name) == getattr(paddle, name)
    assert sp.from_dtype(getattr(paddle, name)) == name


def test_a_legacy_dtype_is_read():
    assert sp.from_dtype(core.VarDesc.VarType.BF16) == "bfloat16"


def split_in_two():
    attr = dist_attr([0])
    attr._set_split_factor(0, 2)
    return attr


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: sp.from_dist_attr([4], split_in_two()), "dist_attr.split_factor: got 2"),
        (
            lambda: sp.from_placements([4], [dist.Shard(0, split_factor=2)], MESH),
            r"placements\[0\].split_factor: got 2",
        ),
        (lambda: sp.from_placements([4], [dist.Shard(1)], MESH), r"placements\[0\].dim: got 1"),
        (lambda: sp.from_placements([4], [dist.Replicate()] * 4, MESH), "expected 3 at most"),
        (lambda: sp.from_dist_attr([4, 4], dist_attr([0])), r"dims_mapping: got \[0\], expected 2"),
        (lambda: sp.from_dist_attr([4], dist_attr([2])), r"dist_attr.cuts\[0\]: got 2"),
        (lambda: sp.to_placements(Tensor([4, 4], ["dp", 0]), MESH), "each mesh dim once"),
        (lambda: sp.from_dtype(core.DataType.PSTRING), "expected a numeric paddle.dtype"),
        (lambda: sp.to_dtype("float"), "dtype: got 'float'"),
    ],
)
def test_what_cannot_be_stated_is_refused_by_name(convert, message):
    with pytest.raises(InvalidArgumentError, match=message):
        convert()
