"""gRPC sends every connection through the environment's HTTP proxy, even one to this machine."""

import os
import re

# Keep these alike with those in client/cpp/proxy.cc.
_TARGET = re.compile(r"(?:dns:(?://[^/]*)?|ipv[46]:)?/*(.*?)(?::\w+)?", re.DOTALL)
_LOCAL_HOST = re.compile(
    r"(.*\.)?localhost\.?|0\.0\.0\.0|(\[::ffff:)?127(\.\d+){3}\]?|\[[0:]*1?\]", re.IGNORECASE
)


def _host(target: str) -> str:
    parts = _TARGET.fullmatch(target)
    assert parts is not None
    return parts[1]


def is_direct(target: str) -> bool:
    """Whether no proxy could reach `target`: this machine, or a list of addresses."""
    is_socket = target.startswith(("unix:", "unix-abstract:"))
    return is_socket or "," in target or _LOCAL_HOST.fullmatch(_host(target)) is not None


def advice(target: str) -> str | None:
    """What to check if a proxy carries connections to `target`. Its address may hold a password."""
    chosen = next((v for v in ("grpc_proxy", "https_proxy", "http_proxy") if v in os.environ), "")
    if is_direct(target) or not os.environ.get(chosen, "").startswith("http://"):
        return None
    exempting = "no_grpc_proxy" if "no_grpc_proxy" in os.environ else "no_proxy"
    host = _host(target).strip("[]").lower()
    exempt = os.environ.get(exempting, "").lower().replace(",", " ").split()
    if host.endswith(tuple(exempt)):
        return None
    return (
        f"The proxy in ${chosen} carries this connection; to avoid it, add {host} to ${exempting}"
    )
