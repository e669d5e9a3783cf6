"""Custom rules for common ops of Paddle's that the server has no rule for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardplan.inference import CustomRule
from shardplan.placement import Tensor

# For each dim of each operand, the dim of the result with which it is cut. None keeps it whole.
_Dims = Sequence[Iterable[int | None]]
_Describer = Callable[[Mapping[str, Any], Sequence[int]], _Dims]


def _pointwise(_: Mapping[str, Any], ranks: Sequence[int]) -> _Dims:
    return [range(ranks[0] - rank, ranks[0]) for rank in ranks]


def _along_axis(arguments: Mapping[str, Any], ranks: Sequence[int]) -> _Dims:
    axes = arguments["axis"] if isinstance(arguments["axis"], list) else [arguments["axis"]]
    return [[None if d in axes or d - ranks[0] in axes else d for d in range(ranks[0])]]


def _channel(arguments: Mapping[str, Any], ranks: Sequence[int]) -> int:
    return 1 if arguments["data_format"].startswith("NC") else ranks[0] - 1


def _spatial(arguments: Mapping[str, Any], ranks: Sequence[int]) -> _Dims:
    return [[d if d in (0, _channel(arguments, ranks)) else None for d in range(ranks[0])]]


def _prelu(arguments: Mapping[str, Any], ranks: Sequence[int]) -> _Dims:
    if arguments["mode"] == "element" or ranks[1] != 1:
        return []
    return [range(ranks[0]), [None if arguments["mode"] == "all" else _channel(arguments, ranks)]]


def _nll_loss(_: Mapping[str, Any], ranks: Sequence[int]) -> _Dims:
    return [[0, None, 1, 2][: ranks[0]], range(ranks[1]), [None]][: len(ranks)]


_DESCRIBERS: dict[str, _Describer] = {
    **dict.fromkeys(("bce_loss", "huber_loss", "kldiv_loss", "log_loss"), _pointwise),
    **dict.fromkeys(("isfinite", "isinf", "isnan", "sequence_mask"), _pointwise),
    **dict.fromkeys(("flip", "repeat_interleave"), _along_axis),
    **dict.fromkeys(("nearest_interp", "linear_interp", "bilinear_interp"), _spatial),
    **dict.fromkeys(("bicubic_interp", "trilinear_interp", "pad3d"), _spatial),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), lambda *_: [[0, None, None, None]]),
    "index_sample": lambda *_: [[0, None], [0, 1]],
    "nll_loss": _nll_loss,
    "prelu": _prelu,
    "sigmoid_cross_entropy_with_logits": _pointwise,
}
# These run whole on every process, even without `replicate_unsupported`.
WHOLE_OPS = "accuracy", "broadcast_tensors", "set_value", "set_value_with_tensor"


def described_rule(
    name: str, op: str, arguments: Mapping[str, Any], operands: Sequence[Tensor], result: Tensor
) -> CustomRule | None:
    """The rule, called `name`, of one call of `op` and of its first result, if it has one."""
    reduces = arguments.get("reduction", "none") != "none" or arguments.get("normalize")
    if op not in _DESCRIBERS or reduces:
        return None
    described = _DESCRIBERS[op](arguments, [len(x.shape) for x in operands])
    if len(described) != len(operands):
        return None
    sizes = {f"d{d}": size for d, size in enumerate(result.shape)}
    outputs, inputs = " ".join(sizes), []
    for operand, dims in zip(operands, described, strict=True):
        factors = []
        for size, d in zip(operand.shape, dims, strict=True):
            # The server never cuts a factor that only one side of the signature has.
            factors.append(f"d{d}" if sizes.get(f"d{d}") == size else f"own{len(sizes)}")
            sizes[factors[-1]] = size
        inputs.append(" ".join(factors))
    return CustomRule(name, f"{', '.join(inputs)} -> {outputs}", sizes=sizes)
