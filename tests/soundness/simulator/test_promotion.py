"""Results of operands whose dtypes differ have the dtype that PyTorch gives them."""

import itertools

import pytest
import torch
from torch.nn import functional

from shardplan import Client, Mesh, Query, Tensor

DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
FLOATS = ("float16", "bfloat16", "float32", "float64")
WITH_SCALARS = [([2], [2]), ([2], []), ([], [2]), ([], [])]
VECTORS, MATRICES = [([2], [2])], [([2, 2], [2, 2])]


@pytest.fixture(scope="module")
def client(server_address):
    with Client(server_address) as client:
        yield client


def wrong_dtypes(client, op, kernel, shapes, dtypes, attrs=None, output=0):
    calls = [
        [Tensor(shape, dtype=dtype) for shape, dtype in zip(each, chosen, strict=True)]
        for each in shapes
        for chosen in itertools.product(dtypes, repeat=len(each))
    ]
    answers = client.infer_batch(Query(op, Mesh([2]), inputs, attrs) for inputs in calls)
    wrong = []
    for inputs, answer in zip(calls, answers, strict=True):
        result = kernel(*(torch.ones(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs))
        expected = str(result.dtype).removeprefix("torch.")
        if answer.outputs[output].dtype != expected:
            wrong.append((inputs, answer.outputs[output].dtype, expected))
    return wrong


def test_every_pair_of_dtypes(client):
    def promoted(x, y):
        # PyTorch's 32-bit complex types have no name here, so complex64 stands for them.
        dtype = torch.result_type(x, y)
        is_narrow = dtype.is_complex and dtype.itemsize == 4
        return torch.empty(0, dtype=torch.complex64 if is_narrow else dtype)

    assert wrong_dtypes(client, "multiply", promoted, WITH_SCALARS, DTYPES) == []


def test_sums_of_integers_widen(client):
    assert wrong_dtypes(client, "sum", torch.sum, [([2],)], DTYPES) == []


CASES = {
    "add": (torch.add, WITH_SCALARS),
    "add_n": (lambda x, y, z: x + y + z, [([2], [2], [2])]),
    "atan2": (torch.atan2, WITH_SCALARS),
    "concat": (lambda *x: torch.cat(x), VECTORS),
    "divide": (torch.div, WITH_SCALARS),
    "elementwise": (torch.addcmul, [([], [2], [2]), ([], [], [2])]),
    "elementwise_pow": (torch.pow, WITH_SCALARS),
    "fused_dropout_add": (lambda x, y: functional.dropout(x) + y, VECTORS),
    "label_smooth": (torch.add, [([2, 2], [1, 2])]),
    "masked_fill": (lambda x, mask: x.masked_fill(mask.bool(), 0), VECTORS),
    "maximum": (torch.maximum, WITH_SCALARS),
    "rotary_embedding": (lambda x, cos, sin: x * cos + x * sin, [([2], [2], [2])]),
    "stack": (lambda *x: torch.stack(x), [*VECTORS, ([], [])]),
    "swiglu": (lambda x, y: functional.silu(x) * y, VECTORS),
    "where": (lambda c, x, y: torch.where(c.bool(), x, y), [([2], *s) for s in WITH_SCALARS]),
    # PyTorch refuses these unless they agree. They are sums of products.
    "bmm": (torch.mul, [([2, 2, 2], [2, 2, 2])]),
    "conv2d": (torch.mul, [([2, 2, 2, 2], [2, 2, 2, 2])]),
    "linear_v2": (lambda x, y, bias: x * y, [([2, 2], [2, 2], [2])]),
    "matmul": (torch.mul, MATRICES),
}


@pytest.mark.parametrize("op", CASES)
def test_every_family(client, op):
    assert wrong_dtypes(client, op, *CASES[op], FLOATS) == []


def test_einsum(client):
    def outer(x, y):
        return torch.einsum("i,j->ij", x, y)

    assert wrong_dtypes(client, "einsum", outer, VECTORS, FLOATS, {"equation": "i,j->ij"}) == []


def test_loss_against_probabilities(client):
    op, kernel = "cross_entropy_with_softmax", functional.cross_entropy
    assert wrong_dtypes(client, op, kernel, MATRICES, FLOATS, {"soft_label": True}, 1) == []
