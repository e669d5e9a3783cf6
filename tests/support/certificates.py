"""Certificates for TLS tests, made by openssl when the test runs."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

SERVER_NAMES = "DNS:localhost,DNS:shardplan.test,IP:127.0.0.1"


@dataclass(frozen=True)
class Identity:
    """A certificate and its key, as PEM files."""

    cert: Path
    key: Path


def make_identity(
    stem: Path, issuer: Identity | None = None, *, names: str | None = None, days: int = 2
) -> Identity:
    """Writes STEM.crt and STEM.key. Without `names` it is an authority, by default its own."""
    made = Identity(stem.with_suffix(".crt"), stem.with_suffix(".key"))
    request = openssl(
        *("req", "-new", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-keyout", made.key, "-subj", f"/CN={stem.name}", "-addext"),
        f"subjectAltName={names}" if names else "basicConstraints=critical,CA:TRUE",
    )
    signer = ("-CA", issuer.cert, "-CAkey", issuer.key) if issuer else ("-key", made.key)
    made.cert.write_bytes(
        openssl("x509", "-req", "-copy_extensions=copy", f"-days={days}", *signer, stdin=request)
    )
    return made


def openssl(*arguments: str | Path, stdin: bytes = b"") -> bytes:
    command = ["openssl", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout


class Certificates:
    """An authority with a server and a client, and a client of another authority."""

    def __init__(self, folder: Path) -> None:
        self.ca = make_identity(folder / "ca")
        self.server = make_identity(folder / "server", self.ca, names=SERVER_NAMES)
        self.client = make_identity(folder / "client", self.ca, names="DNS:rank")
        self.other_ca = make_identity(folder / "other_ca")
        self.stranger = make_identity(folder / "stranger", self.other_ca, names="DNS:rank")

    def server_flags(self, *, mutual: bool) -> list[str]:
        flags = [f"--tls_cert={self.server.cert}", f"--tls_key={self.server.key}"]
        return [*flags, f"--tls_client_ca={self.ca.cert}"] if mutual else flags
