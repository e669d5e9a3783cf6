"""The gRPC channel, deadlines, retries, and failures as exceptions."""

import functools
import json
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf import symbol_database
from google.protobuf.message import Message

from shardplan import _checks, _fork, _private_server, _proxy
from shardplan.errors import ShardplanError, UnavailableError, error_from_status
from shardplan.tls import Tls, channel_credentials
from shardplan.v1 import service_pb2

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["ShardPlanner"]

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 50051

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
    # Only pings show that a server has frozen or vanished in the middle of a long call. Later
    # versions of gRPC take their patience from the second of these timeouts.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise channels share their connections, and a forked child would take its parent's.
    ("grpc.use_local_subchannel_pool", 1),
)

# A server that is stopping cancels the calls that it will not finish.
_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
# How gRPC reports a call that the server reset because its buffers were full. Its code is
# RESOURCE_EXHAUSTED, but it says nothing of the request.
_BUFFERS_FULL = "RST_STREAM with error code 11"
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

    def __init__(
        self,
        address: str | None,
        tls: Tls | None,
        connect_timeout_seconds: float,
        reconnect_timeout_seconds: float,
    ) -> None:
        self._may_start_server = address is None and tls is None
        self._server: _private_server.PrivateServer | None = None
        if address is None:
            address = f"{_DEFAULT_HOST}:{_DEFAULT_PORT}"
        if not _checks.text("address", address):
            raise _checks.mismatch("address", address, '"host:port"')
        self.address = address
        self.advice = _advice(address, tls)
        self._connect_timeout_seconds = checked_timeout(
            connect_timeout_seconds, "connect_timeout_seconds"
        )
        self._reconnect_timeout_seconds = checked_timeout(
            reconnect_timeout_seconds, "reconnect_timeout_seconds"
        )
        self._open_channel = _channel_opener(address, tls)
        self._channel = _fork.own(self._open_channel)
        self._has_reached_server = False
        self._closed = threading.Event()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        with _fork.LOCK:
            if not _fork.is_own(self._channel):
                self._closed = threading.Event()  # A thread of the parent may have held its lock.
            self._closed.set()
        if _fork.is_own(self._channel):
            self._channel.close()
        if self._server is not None:
            self._server.close()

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
            send = self._own_channel().unary_unary(
                f"/{_SERVICE.full_name}/{method}", response_deserializer=_parser(method)
            )
            try:
                response = send(
                    payload, timeout=deadline.remaining_seconds(), wait_for_ready=wait_for_ready
                )
            except grpc.RpcError as failure:
                error = error_from_status(failure.code(), failure.details() or "")
            else:
                self._has_reached_server = True
                return response
            if not _is_retried(error) or self._closed.is_set():
                raise error
            if self._server is not None:
                self._server.raise_if_ended()
            if not wait_for_ready:
                self._wait_for_server(deadline, error)
            pause_seconds = _JITTER.uniform(0, backoff_seconds)
            if pause_seconds >= deadline.remaining_seconds() or self._closed.wait(pause_seconds):
                raise error
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _own_channel(self) -> grpc.Channel:
        with _fork.LOCK:
            if self._closed.is_set():
                raise ValueError("the client is closed")
            if not _fork.is_own(self._channel):
                self._channel = _fork.own(self._open_channel)
            if self._lacks_server():
                self._start_server()
            return self._channel

    def _lacks_server(self) -> bool:
        """A client that has reached the default port stays with it, and waits out a restart."""
        if self._server is not None:
            return not self._server.is_running()
        return (
            self._may_start_server
            and not self._has_reached_server
            and not _private_server.is_listening(_DEFAULT_HOST, _DEFAULT_PORT)
        )

    def _start_server(self) -> None:
        if (program := _private_server.find_program()) is None:
            self.advice = "There is no shardplan-server to start, in this package or in PATH"
            return
        self._server = _private_server.PrivateServer(program)
        self.address = self._server.address
        self._open_channel = _channel_opener(self.address, None)
        self._channel = _fork.own(self._open_channel)
        logging.getLogger("shardplan").info("started a private server at %s", self.address)

    def _wait_for_server(self, deadline: Deadline, error: ShardplanError) -> None:
        """Raises unless there is a connection. Any answer to a health check shows one."""
        is_lost = self._has_reached_server
        patience = self._reconnect_timeout_seconds if is_lost else self._connect_timeout_seconds
        seconds = min(patience, deadline.remaining_seconds())
        check = self._own_channel().unary_unary("/grpc.health.v1.Health/Check")
        try:
            check(b"", timeout=seconds, wait_for_ready=True)
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                if not is_lost:
                    raise UnavailableError(f"{error.message}. {self.advice}") from None
                if seconds < patience:
                    raise error from None
                raise UnavailableError(
                    f"{error.message}. The server at {self.address} stopped answering, "
                    f"and was not back within {patience:g} s"
                ) from None
        self._has_reached_server = True


def _is_retried(error: ShardplanError) -> bool:
    if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return _BUFFERS_FULL in error.message
    return error.code in _RETRIED_CODES


def _channel_opener(address: str, tls: Tls | None) -> Callable[[], grpc.Channel]:
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not _proxy.is_direct(address)))]
    if tls is None:
        return lambda: grpc.insecure_channel(address, options)
    credentials = channel_credentials(_checks.instance("tls", tls, Tls))
    if tls.server_name is not None:
        options.append(("grpc.default_authority", tls.server_name))
    return lambda: grpc.secure_channel(address, credentials, options)


@functools.cache
def _parser(method: str) -> Any:
    response = _SERVICE.methods_by_name[method].output_type
    return symbol_database.Default().GetSymbol(response.full_name).FromString


def _advice(address: str, tls: Tls | None) -> str:
    """What to check when no connection is made. A refused handshake can look like a hang-up."""
    proxy = _proxy.advice(address)
    if tls is None:
        return proxy or "If the server is up and uses TLS, so must this client"
    return (f"{proxy}. " if proxy else "") + (
        "If the server is up, check that it uses TLS, that its certificate is trusted here and "
        "bears its name, and that it trusts this client's certificate if it asks for one"
    )
