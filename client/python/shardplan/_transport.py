"""The gRPC channel, deadlines, retries, and failures as exceptions."""

import json
import random
import threading
import time
from typing import Any

import grpc
from google.protobuf import symbol_database
from google.protobuf.message import Message

from shardplan import _checks
from shardplan.errors import UnavailableError, error_from_status
from shardplan.tls import Tls, channel_credentials
from shardplan.v1 import service_pb2

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["ShardPlanner"]

_CHANNEL_OPTIONS = (
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    # The server bounds its replies, well above gRPC's default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # By default the pause between connection attempts grows to two minutes, and a launcher would
    # go on waiting long after its server had started.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A name is looked up again when a connection ends, but by default only every 30 s. A rollout
    # can replace every replica sooner.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Only pings show that a machine has vanished in the middle of a long call.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)

# A server that is stopping cancels the calls that it will not finish.
_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
# Ranks often seed `random` alike, and would then all retry at the same moments.
_JITTER = random.SystemRandom()

# No server reads more. It may hang up on the sender, who would then try again.
_MAX_REQUEST_BYTES = 68 << 20

# A timeout of centuries overflows gRPC's clock and expires at once.
_FOREVER_SECONDS = 1e9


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


class Connection:
    """A channel to every address of one target.

    Every call is stateless, so every call may be repeated. gRPC's own retry policy ends after five
    attempts, which is too few to outlast an overload.
    """

    def __init__(self, address: str, tls: Tls | None, connect_timeout_seconds: float) -> None:
        if not _checks.text("address", address):
            raise _checks.mismatch("address", address, '"host:port"')
        self.address = address
        self.advice = _advice(tls)
        self._connect_timeout_seconds = checked_timeout(
            connect_timeout_seconds, "connect_timeout_seconds"
        )
        self._channel = _open_channel(address, tls)
        self._methods = {
            method.name: self._channel.unary_unary(
                f"/{_SERVICE.full_name}/{method.name}",
                response_deserializer=_parser(method.output_type.full_name),
            )
            for method in _SERVICE.methods
        }
        self._has_reached_server = False
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def call(
        self, method: str, request: Message, deadline: Deadline, wait_for_ready: bool = False
    ) -> Any:
        """Returns the response of ShardPlanner's `method`."""
        # Maps are otherwise written in an order that differs between processes.
        payload = request.SerializeToString(deterministic=True)
        if len(payload) > _MAX_REQUEST_BYTES:
            raise error_from_status(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"request: got {len(payload)} bytes, but no server reads more than "
                f"{_MAX_REQUEST_BYTES}",
            )
        backoff_seconds = _FIRST_BACKOFF_SECONDS
        while True:
            try:
                response = self._methods[method](
                    payload, timeout=deadline.remaining_seconds(), wait_for_ready=wait_for_ready
                )
            except grpc.RpcError as failure:
                error = error_from_status(failure.code(), failure.details() or "")
            else:
                self._has_reached_server = True
                return response
            if error.code not in _RETRIED_CODES or self._closed.is_set():
                raise error
            if not self._has_reached_server and not self._reach_server(deadline):
                raise UnavailableError(f"{error.message}. {self.advice}")
            pause_seconds = _JITTER.uniform(0, backoff_seconds)
            if pause_seconds >= deadline.remaining_seconds() or self._closed.wait(pause_seconds):
                raise error
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _reach_server(self, deadline: Deadline) -> bool:
        """Waits for a connection. Any answer to a health check, even an error, shows one."""
        check = self._channel.unary_unary("/grpc.health.v1.Health/Check")
        seconds = min(self._connect_timeout_seconds, deadline.remaining_seconds())
        try:
            check(b"", timeout=seconds, wait_for_ready=True)
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return False
        self._has_reached_server = True
        return True


def _open_channel(address: str, tls: Tls | None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
    credentials = channel_credentials(_checks.instance("tls", tls, Tls))
    name = () if tls.server_name is None else (("grpc.default_authority", tls.server_name),)
    return grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS + name)


def _parser(message_name: str) -> Any:
    return symbol_database.Default().GetSymbol(message_name).FromString


def _advice(tls: Tls | None) -> str:
    """What to check when no connection is made. A refused handshake can look like a hang-up."""
    if tls is None:
        return "If the server is up and uses TLS, so must this client"
    return (
        "If the server is up, check that it uses TLS, that its certificate is trusted here and "
        "bears its name, and that it trusts this client's certificate if it asks for one"
    )
