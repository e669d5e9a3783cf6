"""Ops that read or write at indices. Indices repeat, and on one thread the last write wins."""

import torch
from torch import Tensor
from torch.nn import functional

from tests.soundness.simulator.draw import Draw, resized
from tests.soundness.simulator.layout import Shape
from tests.soundness.simulator.op import Drawn, Op
from tests.soundness.simulator.process import Process
from tests.soundness.simulator.values import ANY_DTYPE, NUMBERS, indices

_PUT_REDUCTIONS = {
    "add": "sum",
    "mul": "prod",
    "multiply": "prod",
    "mean": "mean",
    "amax": "amax",
    "amin": "amin",
}


def _gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    out = x.index_select(axis, index)
    return out.squeeze(axis) if index.ndim == 0 else out


def _draw_index_select(d: Draw, scalar_index: float = 0) -> Drawn:
    shape = d.shape(1, elements=120)
    return [shape, () if d.flag(scalar_index) else (d.size(8),)], {"axis": d.axis(len(shape))}


def _draw_gather_nd(d: Draw) -> Drawn:
    shape = d.shape(1, elements=120)
    return [shape, (*d.shape(0, 2, elements=16), d.randint(1, len(shape)))], {}


def _expect_shape(name: str, tensor: Tensor, shape: Shape) -> None:
    """For operands that PyTorch would broadcast or trim, but Paddle would not."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(shape)}")


def _scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    _expect_shape("updates", updates, index.shape[:-1] + x.shape[index.shape[-1] :])
    return x.index_put(index.unbind(-1), updates, accumulate=True)


def _draw_scatter_nd_add(d: Draw) -> Drawn:
    (shape, index), _ = _draw_gather_nd(d)
    return [shape, index, index[:-1] + shape[index[-1] :]], {}


def _scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool) -> Tensor:
    if overwrite:
        return x.index_copy(0, index, updates)
    return x.index_fill(0, index, 0).index_add(0, index, updates)


def _draw_scatter(d: Draw) -> Drawn:
    shape, rows = d.shape(d.pick(1, 2), elements=120), d.size(6)
    return [shape, (rows,), (rows, *shape[1:])], {"overwrite": d.flag()}


def _draw_index_put(d: Draw) -> Drawn:
    shape, points = d.shape(d.pick(1, 2), elements=120), d.shape(1, 2, elements=8)
    count = d.randint(1, max(1, len(shape) - d.flag(0.7)))
    index_shapes = [points] + [d.broadcastable(points) or (1,) for _ in range(count - 1)]
    d.shuffle(index_shapes)
    return [shape, index_shapes, d.broadcastable(points + shape[count:])], {"accumulate": d.flag()}


def _draw_index(d: Draw) -> Drawn:
    shape, points = d.shape(d.pick(1, 2), elements=120), d.shape(0, 2, elements=8)
    axis = d.randrange(len(shape))
    index_shapes = [d.broadcastable(points) for _ in range(d.randint(1, len(shape) - axis))]
    return [shape, index_shapes], {"axis": d.spelled(axis, len(shape))}


def _draw_take_along_axis(d: Draw) -> Drawn:
    shape = d.shape(d.pick(1, 2), elements=120)
    axis = d.axis(len(shape))
    index = tuple(d.size(size) if d.flag(0.2) else size for size in shape)
    return [shape, resized(index, axis, d.size(6)) if d.flag() else index], {"axis": axis}


def _put_along_axis(
    arr: Tensor, index: Tensor, values: Tensor, *, axis: int, reduce: str, include_self: bool
) -> Tensor:
    _expect_shape("values", values, index.shape)
    if reduce == "assign":
        return arr.scatter(axis, index, values)
    reduction = _PUT_REDUCTIONS[reduce]
    return arr.scatter_reduce(axis, index, values, reduction, include_self=include_self)


def _draw_put_along_axis(d: Draw) -> Drawn:
    (shape, index), attrs = _draw_take_along_axis(d)
    reduce = d.pick("assign", "assign", "add", *_PUT_REDUCTIONS)
    return [shape, index, index], attrs | {"reduce": reduce, "include_self": d.flag(0.7)}


def _masked_lookup(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    rows = ids - first_id
    zero_row = len(weight)
    rows = torch.where((rows >= 0) & (rows < zero_row), rows, zero_row)
    return torch.cat([weight, weight.new_zeros(1, weight.shape[1])])[rows]


def _embedding(ids: Tensor, weight: Tensor, *, process: Process, padding_idx: int) -> Tensor:
    offset = process.lookup_offset("weight", 0)
    out = weight[ids] if offset is None else _masked_lookup(ids, weight, offset)
    return out * (ids != padding_idx)[..., None]


def _draw_embedding(d: Draw) -> Drawn:
    vocabulary = d.size()
    attrs = {"padding_idx": d.pick(-1, d.randrange(vocabulary)), "sparse": d.flag(0.2)}
    return [d.shape(0, 3, elements=48), (vocabulary, d.size(6))], attrs


def _c_embedding(weight: Tensor, ids: Tensor, *, process: Process, start_index: int) -> Tensor:
    return _masked_lookup(ids, weight, start_index + (process.lookup_offset("weight", 0) or 0))


def _draw_c_embedding(d: Draw) -> Drawn:
    (ids, weight), _ = _draw_embedding(d)
    start = d.pick(0, 0, 3)
    return [weight, ids], {"start_index": start, "vocab_size": d.pick(-1, start + weight[0] + 2)}


_ALONG_X_AXIS = {"index": indices(lambda c: c.shapes["x"][c.attrs.get("axis", 0)])}
_ALONG_ARR_AXIS = {"indices": indices(lambda c: c.shapes["arr"][c.attrs["axis"]])}
_INTO_LEADING_DIMS = {"index": indices(lambda c: c.shapes["x"][: c.shapes["index"][-1]])}

OPS = {
    "c_embedding": Op(
        _c_embedding,
        _draw_c_embedding,
        {"x": indices(lambda c: c.attrs["start_index"] + c.shapes["weight"][0] + 2)},
    ),
    "embedding": Op(_embedding, _draw_embedding, {"x": indices(lambda c: c.shapes["weight"][0])}),
    "gather": Op(_gather, lambda d: _draw_index_select(d, 0.2), _ALONG_X_AXIS, ANY_DTYPE),
    "gather_nd": Op(
        lambda x, index: x[index.unbind(-1)],
        _draw_gather_nd,
        _INTO_LEADING_DIMS,
        ANY_DTYPE,
        must_know=lambda _: {"index": -1},
    ),
    "index": Op(
        lambda x, index, *, axis: x[(*[slice(None)] * (axis % x.ndim), *index)].clone(),
        _draw_index,
        {"indices": indices(lambda c: c.shapes["x"][c.attrs["axis"] + c.item])},
        ANY_DTYPE,
    ),
    "index_put": Op(
        lambda x, index, value, *, accumulate: x.index_put(index, value, accumulate),
        _draw_index_put,
        {"indices": indices(lambda c: c.shapes["x"][c.item])},
        NUMBERS,
    ),
    "index_select": Op(_gather, _draw_index_select, _ALONG_X_AXIS, ANY_DTYPE),
    "one_hot": Op(
        lambda x, *, num_classes: functional.one_hot(x, num_classes).double(),
        lambda d: ([d.shape(0, 3, elements=60)], {"num_classes": d.size(8)}),
        indices(lambda c: c.attrs["num_classes"]),
        output_dtypes={"out": "float32"},
    ),
    "put_along_axis": Op(_put_along_axis, _draw_put_along_axis, _ALONG_ARR_AXIS),
    "scatter": Op(_scatter, _draw_scatter, _ALONG_X_AXIS, NUMBERS),
    "scatter_nd_add": Op(
        _scatter_nd_add,
        _draw_scatter_nd_add,
        _INTO_LEADING_DIMS,
        NUMBERS,
        must_know=lambda _: {"index": -1},
    ),
    "take_along_axis": Op(
        lambda arr, index, *, axis: arr.gather(axis, index),
        _draw_take_along_axis,
        _ALONG_ARR_AXIS,
        NUMBERS,
    ),
}
