"""Makes one batch of the rows that each rank has, by their shapes alone."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.errors import InvalidArgumentError
from shardplan.torch._arguments import Arguments, Shape, first_difference
from shardplan.torch._lowering.kernel import Block
from shardplan.torch._sharding import shard_of

_MASK = "attention_mask"
_TOKENS = ("input_ids", "inputs_embeds")
# How Hugging Face's collators pad dim 1. None stands for the model's padding token.
_USUAL_PADDING = {
    **dict.fromkeys(("input_ids", "decoder_input_ids")),
    **dict.fromkeys(("labels", "shift_labels"), -100),
    **dict.fromkeys(("inputs_embeds", "decoder_inputs_embeds", "position_ids"), 0),
    **dict.fromkeys((_MASK, "decoder_attention_mask", "token_type_ids", "mm_token_type_ids"), 0),
}
# These go by image, of which a row may have any number.
_BY_IMAGE = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw")
_BY_VIDEO = ("pixel_values_videos", "video_grid_thw")


@dataclass(frozen=True)
class Offer:
    """What one rank tells the others of its call."""

    rank: int
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, torch.dtype]
    plain: Mapping[str, str]

    @property
    def rest(self) -> dict[str, str]:
        """What must be the same on every rank."""
        kinds = {x: f"a {len(self.shapes[x])}-dim tensor of {t}" for x, t in self.dtypes.items()}
        return {**self.plain, **kinds}

    @classmethod
    def of(cls, rank: int, call: Arguments) -> "Offer":
        for field, tensor in call.tensors.items():
            if isinstance(tensor, DTensor):
                raise InvalidArgumentError(
                    f"{field}: got a DTensor, but the plan is for a batch per rank; pass this "
                    "rank's rows as a plain tensor"
                )
        shapes = {field: tuple(x.shape) for field, x in call.tensors.items()}
        return cls(rank, shapes, {field: x.dtype for field, x in call.tensors.items()}, call.plain)


@dataclass(frozen=True)
class Joined:
    """The batch of all ranks. Lists follow the order of the offers.

    Attributes:
        own: This rank's call, with a mask added if padding needs one.
        whole: The outline of the call on all rows.
        counts: Of each rank's rows.
        blocks: For each argument that has rows, the block that each rank has of the whole.
        padding: The value that fills the rest, for each that has a rest.
    """

    own: Arguments
    whole: Arguments
    counts: Sequence[int]
    blocks: Mapping[str, Sequence[Block]]
    padding: Mapping[str, float]

    @property
    def shared(self) -> tuple[str, ...]:
        """The tensors that have no rows."""
        return tuple(field for field in self.own.tensors if field not in self.blocks)


def join(
    model: nn.Module,
    call: Arguments,
    offers: Sequence[Offer],
    pad: Mapping[str, float],
    shared: Collection[str],
) -> Joined:
    """Every rank that is given the same offers raises the same error.

    Args:
        shared: The tensors that are known to have no rows, even if they happen to have as many.
    """
    for field in (*_BY_IMAGE, *_BY_VIDEO):
        call, offers = _with_none_of(field, call, offers)
    first = offers[0]
    for offer in offers:
        if difference := first_difference(offer.rest, first.rest):
            field, got, expected = difference
            raise InvalidArgumentError(
                f"{field}: got {got} on rank {offer.rank}, but {expected} on rank {first.rank}"
            )
    shapes = {field: [x.shapes[field] for x in offers] for field in first.shapes}
    lead = _leading(first.shapes)
    counts = [shape[0] for shape in shapes[lead]]
    if 0 in counts:
        raise InvalidArgumentError(
            f"{lead}: has no rows on rank {offers[counts.index(0)].rank}, which has run out of "
            "data. Give every rank as many batches, as a DistributedSampler does"
        )
    if lead in _TOKENS and len({shape[1:2] for shape in shapes[lead]}) > 1:
        _check_paddable(call, lead)
        if _needs_mask(model, call, lead, pad):
            mask = call.tensors[lead].new_ones(call.tensors[lead].shape[:2], dtype=torch.int64)
            call = Arguments(call.signature, call.args, call.kwargs | {_MASK: mask})
            shapes[_MASK] = [shape[:2] for shape in shapes[lead]]

    blocks, padding = {}, {}
    for field, given in shapes.items():
        lengths = [shape[0] if shape else 0 for shape in given]
        has_rows = (lengths == counts and field not in shared) or field in (*_BY_IMAGE, *_BY_VIDEO)
        ragged = [dim for dim, sizes in enumerate(zip(*given, strict=True)) if len(set(sizes)) > 1]
        if has_rows and any(ragged):
            padding[field] = pad.get(field, _usual_padding(model, call, field, ragged))
        if padding.get(field, 0) is None or (ragged and not has_rows):
            other = next(x for x in offers if x.shapes[field][has_rows:] != given[0][has_rows:])
            advice = f"Pad it yourself, or plan with pad={{{field!r}: value}}"
            raise InvalidArgumentError(
                f"{field}: has shape {list(other.shapes[field])} on rank {other.rank}, but "
                f"{list(given[0])} on rank {first.rank}. "
                + (advice if has_rows else f"Only a tensor with the rows of {lead} may differ")
            )
        if has_rows:
            whole = (sum(lengths), *(max(x) for x in list(zip(*given, strict=True))[1:]))
            starts = zip(itertools.accumulate(lengths, initial=0), given, strict=False)
            blocks[field] = [Block((at,) + (0,) * len(x[1:]), x, whole) for at, x in starts]
    outline = call.outline({field: x[0].global_shape for field, x in blocks.items()})
    return Joined(call, outline, counts, blocks, padding)


def with_values(joined: Joined, tensors: Sequence[Mapping[str, torch.Tensor]]) -> Arguments:
    """The outline of the call on all rows, with the integers that are among each rank's tensors."""
    values = {}
    for field, blocks in joined.blocks.items():
        if all(field not in own or not own[field].is_meta for own in tensors):
            fill, dtype = joined.padding.get(field, 0), joined.whole.tensors[field].dtype
            whole = torch.full(blocks[0].global_shape, fill, dtype=dtype, device="cpu")
            for own, block in zip(tensors, blocks, strict=True):
                shard_of(whole, block).copy_(own.get(field, torch.ones(())))  # A mask was added.
            values[field] = whole
    return joined.whole.replacing(values)


def count_rows(call: Arguments) -> int:
    shapes = {field: tuple(tensor.shape) for field, tensor in call.tensors.items()}
    return shapes[_leading(shapes)][0]


def _with_none_of(
    field: str, call: Arguments, offers: Sequence[Offer]
) -> tuple[Arguments, Sequence[Offer]]:
    """A rank whose rows are all text gets an empty tensor where the others have images."""
    other = next((offer for offer in offers if field in offer.shapes), None)
    if other is None:
        return call, offers
    shape, dtype = (0, *other.shapes[field][1:]), other.dtypes[field]
    if field not in call.tensors:
        empty = torch.empty(shape, dtype=dtype, device="cpu")
        call = Arguments(call.signature, call.args, call.kwargs | {field: empty})
    if field in call.kwargs:  # Last on every rank, so that all trace the same.
        others = {name: x for name, x in call.kwargs.items() if name != field}
        call = Arguments(call.signature, call.args, others | {field: call.kwargs[field]})
    return call, [
        replace(
            x,
            shapes={**x.shapes, field: x.shapes.get(field, shape)},
            dtypes={field: dtype, **x.dtypes},
        )
        for x in offers
    ]


def _leading(shapes: Mapping[str, Shape]) -> str:
    """The argument whose first dim counts the rows."""
    for field in (*_TOKENS, *shapes):
        if shapes.get(field):
            return field
    raise InvalidArgumentError(
        'args and kwargs: have no tensor with rows, as batch="per_rank" needs'
    )


def _usual_padding(model: nn.Module, call: Arguments, field: str, ragged: Sequence[int]) -> Any:
    """None if there is no convention."""
    if field not in _USUAL_PADDING or max(ragged) > 1:
        return None
    if field.endswith("labels") and call.tensors[field].is_floating_point():
        return None
    if _USUAL_PADDING[field] is not None:
        return _USUAL_PADDING[field]
    tokens = (getattr(config, "pad_token_id", None) for config in _configs(model))
    return next((token for token in tokens if isinstance(token, int) and token >= 0), 0)


def _check_paddable(call: Arguments, lead: str) -> None:
    if "logits_to_keep" in call.tensors or call.leaves.get("logits_to_keep"):
        raise InvalidArgumentError(
            f"logits_to_keep: counts from the end of {lead}, whose length differs between the "
            "ranks; pad it to one length yourself"
        )


def _needs_mask(model: nn.Module, call: Arguments, lead: str, pad: Mapping[str, float]) -> bool:
    """Without one, a row could see the padding that is added to it."""
    if _MASK in call.tensors:
        return False
    configs = _configs(model)
    generates = any(hasattr(type(module), "generate") for module in model.modules())
    is_causal = generates and not any(getattr(x, "is_encoder_decoder", False) for x in configs)
    if is_causal and "position_ids" in call.tensors:
        return False  # These may mark packed sequences, which a mask would join.
    parameters = call.signature.parameters
    is_open = bool(configs) and any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if _MASK in parameters or is_open:
        return True
    if not (is_causal or lead in pad):
        raise InvalidArgumentError(
            f"{lead}: differs in length between the ranks, but the model takes no {_MASK} that "
            f"would hide the padding. If it ignores padding anyway, plan with "
            f"pad={{{lead!r}: value}}"
        )
    return False


def _configs(model: nn.Module) -> list[Any]:
    """Those of the Hugging Face models in it."""
    configs = (vars(module).get("config") for module in model.modules())
    return [config for config in configs if hasattr(config, "model_type")]
