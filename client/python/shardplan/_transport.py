"""The gRPC channel, deadlines, and failures as exceptions."""

import json
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from shardplan import _checks
from shardplan.errors import error_from_status

# Every call is stateless, so every call may be retried. gRPC allows no more than five attempts.
_SERVICE_CONFIG = {
    "methodConfig": [
        {
            "name": [{"service": "shardplan.v1.ShardPlanner"}],
            "retryPolicy": {
                "maxAttempts": 5,
                "initialBackoff": "0.1s",
                "maxBackoff": "1s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": ["UNAVAILABLE"],
            },
        }
    ]
}

_CHANNEL_OPTIONS = (
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    # gRPC silently stops retrying a request larger than this, by default 256 KiB. It is a ceiling,
    # not an allocation.
    ("grpc.per_rpc_retry_buffer_size", 2**30),
    # The server bounds its replies, well above gRPC's default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # By default the pause between connection attempts grows to two minutes, and a launcher would
    # go on waiting long after its server had started.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
)

# A timeout of centuries overflows gRPC's clock and expires at once.
_FOREVER_SECONDS = 1e9


def open_channel(address: str) -> grpc.Channel:
    if not _checks.text("address", address):
        raise _checks.mismatch("address", address, '"host:port"')
    return grpc.insecure_channel(address, options=_CHANNEL_OPTIONS)


def checked_timeout(seconds: float, field: str = "timeout_seconds") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise _checks.mismatch(field, seconds, "a positive number")
    return min(seconds, _FOREVER_SECONDS)


class Deadline:
    """A moment by which one or more calls must have ended."""

    def __init__(self, timeout_seconds: float) -> None:
        self._end = time.monotonic() + checked_timeout(timeout_seconds)

    def remaining_seconds(self) -> float:
        return max(self._end - time.monotonic(), 0.0)


def call(method: Any, request: Message, deadline: Deadline, wait_for_ready: bool = False) -> Any:
    """Calls one of the stub's methods."""
    try:
        return method(request, timeout=deadline.remaining_seconds(), wait_for_ready=wait_for_ready)
    except grpc.RpcError as error:
        raise error_from_status(error.code(), error.details() or "") from None
