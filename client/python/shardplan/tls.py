"""TLS settings. Their files are checked first, because gRPC would only fail to connect."""

import os
import ssl
from dataclasses import dataclass
from typing import NoReturn

import grpc

from shardplan import _checks
from shardplan.errors import InvalidArgumentError

_Path = str | os.PathLike[str]

# Twenty times a system's whole bundle of authorities.
_MAX_FILE_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How a client secures its connections. Files are PEM, and are read when the client is made.

    Attributes:
        ca_file: The authorities that vouch for the server. None for gRPC's default, public ones.
        cert_file: For mutual TLS, the client's certificate chain.
        key_file: Its key, unencrypted.
        server_name: The name that the server's certificate must bear. None for the address's host.
    """

    ca_file: _Path | None = None
    cert_file: _Path | None = None
    key_file: _Path | None = None
    server_name: str | None = None


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    if tls.server_name is not None and not _checks.text("tls.server_name", tls.server_name):
        raise _checks.mismatch("tls.server_name", tls.server_name, "a host name")
    chain = key = None
    if tls.cert_file is not None and tls.key_file is not None:
        chain = _read_certificates("tls.cert_file", tls.cert_file)
        key = _read("tls.key_file", tls.key_file)
        _check_key(tls.cert_file, tls.key_file)
    elif tls.cert_file is not None:
        _refuse("tls.cert_file", tls.cert_file, "needs tls.key_file too")
    elif tls.key_file is not None:
        _refuse("tls.key_file", tls.key_file, "needs tls.cert_file too")
    authorities = None if tls.ca_file is None else _read_certificates("tls.ca_file", tls.ca_file)
    return grpc.ssl_channel_credentials(authorities, key, chain)


def _refuse(field: str, path: _Path, cause: str) -> NoReturn:
    raise InvalidArgumentError(f"{field}: '{path}' {cause}") from None


def _read(field: str, path: _Path) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise _checks.mismatch(field, path, "a path")
    if path == "":
        _refuse(field, path, "is not a file's name")
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        _refuse(field, path, f"cannot be read: {error.strerror}")
    if not data:
        _refuse(field, path, "is empty")
    if len(data) > _MAX_FILE_BYTES:
        _refuse(field, path, f"is longer than {_MAX_FILE_BYTES} bytes")
    if b"\0" in data:
        _refuse(field, path, "is binary (DER or UTF-16?), but must be PEM text")
    # PEM is ASCII. The rest is in comments, or is a byte order mark that would hide a certificate.
    return data.decode("ascii", "ignore").encode()


def _read_certificates(field: str, path: _Path) -> bytes:
    pem = _read(field, path)
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        _refuse(field, path, "holds no PEM certificate")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except ssl.SSLError:
        _refuse(field, path, "holds a malformed certificate")
    return pem


def _check_key(cert_file: _Path, key_file: _Path) -> None:
    def decline_passphrase() -> NoReturn:
        _refuse("tls.key_file", key_file, "is encrypted, but the key must have no passphrase")

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_cert_chain(cert_file, key_file, decline_passphrase)
    except ssl.SSLError as error:
        # The second is for a key of another algorithm.
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            _refuse(
                "tls.key_file", key_file, "does not match the first certificate in tls.cert_file"
            )
        if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
            _refuse("tls.cert_file", cert_file, f"is not fit for TLS: {error.reason}")
        _refuse("tls.key_file", key_file, "holds no well-formed PEM private key")
