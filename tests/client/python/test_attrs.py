"""What attribute values become on the wire, and what defaults come back as."""

import json
import math
import sys

import numpy as np
import pytest
import torch
from google.protobuf import json_format, struct_pb2

from shardplan import Attr, InvalidArgumentError, Mesh, Tensor

SENT = {
    "bool": (True, True),
    "int": (1, 1.0),
    "string": ("same", "same"),
    "None is the server's to judge": (None, None),
    "tuple": ((1, -2), [1.0, -2.0]),
    "empty tuple": ((), []),
    "range": (range(2), [0.0, 1.0]),
    "numpy bool": (np.bool_(True), True),
    "numpy int": (np.int32(3), 3.0),
    "numpy float": (np.float32(0.5), 0.5),
    "numpy array": (np.array([2, 3]), [2.0, 3.0]),
    "numpy array of no dims": (np.array(2), 2.0),
    "torch size": (torch.Size([2, 3]), [2.0, 3.0]),
    "torch scalar": (torch.tensor(0.25), 0.25),
    "torch vector of one": (torch.tensor([7]), [7.0]),
    "infinity": (math.inf, "inf"),
    "numpy's negative infinity": (-np.float32("inf"), "-inf"),
    "not a number": (math.nan, "nan"),
    "large but exact": (2**60, 2.0**60),
    "to the end": ([sys.maxsize, -sys.maxsize], [2.0**63, -(2.0**63)]),
    "past int64": (10**30, 1e30),
    "past every double": (-(10**400), -sys.float_info.max),
}


def infer(client, attrs):
    return client.infer("op", Mesh([2]), [Tensor([4])], attrs)


@pytest.mark.parametrize(("given", "want"), SENT.values(), ids=SENT)
def test_value_is_sent_as(mock, mock_client, given, want):
    infer(mock_client, {"a": given})
    assert mock.requests[0].attrs.fields["a"] == json_format.Parse(
        json.dumps(want), struct_pb2.Value()
    )


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"shape": [2, 2**53 + 1]}, f"attrs['shape'][1]: got {2**53 + 1}, expected an integer"),
        ({"axes": [[0], [1]]}, "attrs['axes'][0]: got [0], expected a bool, number or string"),
        ({"axes": np.zeros((1, 1), int)}, "attrs['axes'][0]: got array([0])"),
        ({"axes": [None]}, "attrs['axes'][0]: got None"),
        ({"axes": {0, 1}}, "attrs['axes']: got {0, 1}"),
        ({"mode": b"same"}, "attrs['mode']: got b'same'"),
        ({"value": 1j}, "attrs['value']: got 1j"),
        ({"dtype": torch.float16}, "attrs['dtype']: got torch.float16"),
        ({0: 1}, "a key of attrs: got 0, expected a string"),
        ([1, 2], "attrs: got [1, 2], expected a mapping"),
    ],
)
def test_value_that_cannot_be_sent_is_refused(mock, mock_client, attrs, message):
    with pytest.raises(InvalidArgumentError) as raised:
        infer(mock_client, attrs)
    assert raised.value.message.startswith(message)
    assert mock.requests == []


@pytest.mark.parametrize(
    ("attr_type", "sent", "want"),
    [
        ("bool", {"bool_value": False}, False),
        ("int", {"number_value": -1}, -1),
        ("int", {"number_value": 2.0**63}, 2**63 - 1),
        ("float", {"number_value": 2}, 2.0),
        ("float", {"string_value": "-inf"}, -math.inf),
        ("str", {"string_value": "inf"}, "inf"),
        ("int[]", {"list_value": {"values": [{"number_value": 1}]}}, (1,)),
        ("int[]", {"list_value": {"values": []}}, ()),
    ],
)
def test_default_comes_back_in_its_own_type(mock, mock_client, attr_type, sent, want):
    mock.rules = [{"op": "op", "attrs": [{"name": "a", "type": attr_type, "default_value": sent}]}]
    (attr,) = mock_client.list_rules()["op"].attrs
    assert attr == Attr("a", attr_type, is_required=False, default=want, alias=None)
    assert repr(attr.default) == repr(want)


def test_server_reads_infinity_and_an_open_end(client):
    mesh, x = Mesh([2]), Tensor([4, 6], [0, None])
    assert client.infer("clip", mesh, [x], {"min": -math.inf, "max": math.inf}).outputs == (x,)
    to_the_end = {"axes": (1,), "starts": np.array([2]), "ends": [sys.maxsize]}
    assert client.infer("slice", mesh, [x], to_the_end).outputs == (Tensor([4, 4], [0, None]),)
