"""An answer must have the contract's form before it is worth executing."""

import pytest

from shardplan.v1 import inference_pb2
from tests.soundness.simulator.answer import decode_answer
from tests.soundness.simulator.layout import WrongAnswerError

MESH = (2, 2)


def output(dtype="float32", **dist_attr):
    return {"outputs": [{"shape": [4], "dtype": dtype, "dist_attr": dist_attr}]}


def pending(*kinds):
    return [{"mesh_dim": mesh_dim, "reduce": kind} for mesh_dim, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        (output(dims_mapping=[0, -1]), "rank"),
        (output(dims_mapping=[2]), "out of range"),
        (output(dims_mapping=[0], partial=pending("SUM")), "repeat"),
        (output(dims_mapping=[-1], partial=pending("SUM", "MAX")), "mixed"),
        (output("int32", dims_mapping=[-1], partial=pending("AVG")), "cannot be partial"),
        (output(multi_dims_mapping=[{"mesh_dims": [0]}]), "form"),
        (output(dims_mapping=[-1], partial=pending("SUM", "SUM")[::-1]), "form"),
        ({"outputs": [{"absent": True, "shape": [4]}]}, "absent"),
        ({"obligations": [{"kind": "DISTINCT_SEEDS"}] * 2}, "repeated"),
        ({"obligations": [{"kind": "LOCAL_SHAPE", "mesh_dims": [1, 0]}]}, "ascending"),
        ({"obligations": [{"kind": "LOCAL_SHAPE"}]}, "no mesh dim"),
    ],
)
def test_rejects(fields, fault):
    with pytest.raises(WrongAnswerError, match=fault):
        decode_answer(inference_pb2.InferSpmdResponse(**fields), MESH)
