"""Sends any number of requests, in batches that fit the server's limits."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from shardplan.errors import ResourceExhaustedError, ShardplanError, error_from_status
from shardplan.v1.inference_pb2 import (
    BatchInferSpmdRequest,
    BatchInferSpmdResponse,
    InferSpmdRequest,
    InferSpmdResponse,
)

_Send = Callable[[BatchInferSpmdRequest], BatchInferSpmdResponse]
_Outcome = InferSpmdResponse | ShardplanError

# An item's tag and length take at most this much.
_FRAMING_BYTES = 6


def send_in_batches(
    requests: Iterable[InferSpmdRequest], limits: Mapping[str, int], send: _Send
) -> Iterator[_Outcome]:
    """Yields each request's response or error, in order. Raises if a call fails as a whole."""
    for batch in _split(requests, limits):
        yield from _send_or_halve(batch, send)


def _split(
    requests: Iterable[InferSpmdRequest], limits: Mapping[str, int]
) -> Iterator[list[InferSpmdRequest]]:
    max_items = limits["max_batch_items"]
    max_bytes = limits["max_batch_infer_spmd_request_bytes"]
    batch: list[InferSpmdRequest] = []
    batch_bytes = 0
    for request in requests:
        item_bytes = request.ByteSize() + _FRAMING_BYTES
        if batch and (len(batch) == max_items or batch_bytes + item_bytes > max_bytes):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(request)
        batch_bytes += item_bytes
    if batch:
        yield batch


def _send_or_halve(batch: list[InferSpmdRequest], send: _Send) -> list[_Outcome]:
    try:
        response = send(BatchInferSpmdRequest(requests=batch))
    except ResourceExhaustedError as error:
        # A batch's work, memory and reply cannot be known ahead, but all shrink with it.
        if len(batch) == 1:
            return [error]
    else:
        return [_outcome(result) for result in response.results]
    middle = len(batch) // 2
    return _send_or_halve(batch[:middle], send) + _send_or_halve(batch[middle:], send)


def _outcome(result: BatchInferSpmdResponse.Result) -> _Outcome:
    if result.HasField("response"):
        return result.response
    return error_from_status(result.error.code, result.error.message)
