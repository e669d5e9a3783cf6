"""Who is served under TLS, and which files are refused. The CLI stands for the C++ client too."""

import codecs
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardplan import Client, InvalidArgumentError, Tls, UnavailableError
from tests.server.serving.tools import (
    PATIENCE_SECONDS,
    address_of,
    calls_answered,
    cli,
    reserved_port,
)
from tests.support.certificates import SERVER_NAMES, make_identity, openssl
from tests.support.server_process import server_command, started_server


def cli_flags(settings):
    if settings is None:
        return []
    flags = [f"--tls_{name.removesuffix('_file')}={value}" for name, value in settings.items()]
    return flags or ["--tls"]


def ask_with_python(address, settings, patience_seconds=PATIENCE_SECONDS):
    tls = None if settings is None else Tls(**settings)
    with Client(address, tls=tls, connect_timeout_seconds=patience_seconds) as client:
        return client.server_info()


def assert_served(address, settings):
    assert ask_with_python(address, settings).limits
    for command in ("info", "health"):
        result = cli(address, command, *cli_flags(settings))
        assert (result.returncode, result.stderr) == (0, "")


def as_client(identity, certs):
    return {"ca_file": certs.ca.cert, "cert_file": identity.cert, "key_file": identity.key}


def test_tls_serves_whoever_trusts_the_server(certs):
    with started_server(*certs.server_flags(mutual=False)) as server:
        assert_served(server.address, {"ca_file": certs.ca.cert})


def test_mutual_tls_serves_a_trusted_client(certs):
    trusted = as_client(certs.client, certs)
    with started_server(*certs.server_flags(mutual=True)) as server:
        assert_served(server.address, trusted)
        listed = f"ipv4:{server.address},{server.address}"
        assert_served(listed, trusted | {"server_name": "shardplan.test"})


def test_everyone_else_is_refused_and_told_what_to_check(certs, stack):
    mutual = stack.enter_context(started_server(*certs.server_flags(mutual=True)))
    plain = stack.enter_context(started_server())
    trusted = as_client(certs.client, certs)
    cases = {
        "no certificate": (mutual, {"ca_file": certs.ca.cert}, "this client's certificate"),
        "a stranger's": (mutual, as_client(certs.stranger, certs), "this client's certificate"),
        "plaintext": (mutual, None, "uses TLS, so must this client"),
        "an untrusted server": (mutual, trusted | {"ca_file": certs.other_ca.cert}, "trusted here"),
        "another name": (mutual, trusted | {"server_name": "other.test"}, "bears its name"),
        "public authorities": (mutual, {}, "trusted here"),
        "no fallback to plaintext": (plain, trusted, "check that it uses TLS"),
    }

    def check(why):
        server, settings, advice = cases[why]
        with pytest.raises(UnavailableError, match=advice):
            ask_with_python(server.address, settings, patience_seconds=0.5)
        result = cli(server.address, "info", *cli_flags(settings))
        assert (result.returncode, result.stdout) == (1, ""), why
        assert advice in result.stderr, why
        assert len(result.stderr.splitlines()) == 1, why

    with ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(check, cases))
    assert calls_answered(mutual) == calls_answered(plain) == 0


def test_chains_and_bundles_saved_on_windows_work(certs, tmp_path):
    def joined(name, *files):
        parts = (codecs.BOM_UTF8 + file.read_bytes() + "# é\n\n".encode() for file in files)
        (tmp_path / name).write_bytes(b"".join(parts).replace(b"\n", b"\r\n"))
        return tmp_path / name

    middle = make_identity(tmp_path / "middle", certs.ca)
    leaf = make_identity(tmp_path / "leaf", middle, names=SERVER_NAMES)
    bundle = joined("bundle", certs.other_ca.cert, certs.ca.cert)
    chain, key = joined("chain", leaf.cert, middle.cert), joined("key", leaf.key)
    flags = (f"--tls_cert={chain}", f"--tls_key={key}", f"--tls_client_ca={bundle}")
    with started_server(*flags) as server:
        assert_served(server.address, {"ca_file": bundle, "cert_file": chain, "key_file": key})


@pytest.fixture(scope="module")
def bad_files(certs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad_files")
    cert, key = certs.server.cert.read_bytes(), certs.server.key.read_bytes()
    contents = {
        "empty": b"",
        "a_key": key,
        "a_cert": cert,
        "utf16": cert.decode().encode("utf-16"),
        "der": openssl("x509", "-outform", "DER", stdin=cert),
        "second_cut_short": cert + cert[:200],
        "key_cut_short": key[:100],
        "encrypted": openssl("pkey", "-aes128", "-passout", "pass:secret", stdin=key),
        "other_key": certs.client.key.read_bytes(),
        "other_algorithm": openssl("genpkey", "-algorithm", "ed25519"),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return {name: folder / name for name in (*contents, "missing")} | {
        "folder": folder,
        "endless": "/dev/zero",
        "blank": "",
        "unset": None,
    }


def refusal_at_start(*flags):
    command = server_command(*flags)
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


@pytest.mark.parametrize(
    ("role", "file", "cause"),
    [
        *((role, "missing", "cannot be read: No such file") for role in ("ca", "cert", "key")),
        *((role, "blank", "is not a file's name") for role in ("ca", "cert", "key")),
        *((role, "empty", "is empty") for role in ("ca", "cert", "key")),
        ("ca", "folder", "cannot be read: Is a directory"),
        ("ca", "endless", "is longer than 4194304 bytes"),
        ("ca", "a_key", "holds no PEM certificate"),
        ("ca", "second_cut_short", "holds a malformed certificate"),
        ("cert", "utf16", "is binary (DER or UTF-16?)"),
        ("cert", "der", "is binary (DER or UTF-16?)"),
        ("key", "a_cert", "holds no well-formed PEM private key"),
        ("key", "key_cut_short", "holds no well-formed PEM private key"),
        ("key", "encrypted", "is encrypted"),
        ("key", "other_key", "does not match the first certificate"),
        ("key", "other_algorithm", "does not match the first certificate"),
        ("cert", "unset", " too"),
        ("key", "unset", " too"),
    ],
)
def test_bad_file_is_named_by_the_server_and_the_clients(certs, bad_files, role, file, cause):
    path = bad_files[file]
    settings = as_client(certs.server, certs) | {f"{role}_file": path}
    settings = {name: value for name, value in settings.items() if value is not None}

    def expected(setting):
        return f"needs {setting}{cause}" if path is None else f"{setting}: '{path}' {cause}"

    def for_server(flag):
        return flag.replace("--tls_ca", "--tls_client_ca")

    flags, flag = cli_flags(settings), f"--tls_{role}"
    assert expected(for_server(flag)) in refusal_at_start(*map(for_server, flags))
    with reserved_port() as port:
        result = cli(address_of(port), "info", *flags)
        with pytest.raises(InvalidArgumentError) as raised:
            Client(address_of(port), tls=Tls(**settings))
    assert result.returncode == 1
    assert expected(flag) in result.stderr
    assert expected(f"tls.{role}_file") in raised.value.message


def test_server_refuses_what_could_never_serve(certs, tmp_path):
    old = make_identity(tmp_path / "old", certs.ca, names=SERVER_NAMES, days=-1)
    assert "has expired" in refusal_at_start(f"--tls_cert={old.cert}", f"--tls_key={old.key}")
    assert "needs --tls_cert and --tls_key" in refusal_at_start(f"--tls_client_ca={certs.ca.cert}")
    assert "--tls_cert: ''" in refusal_at_start("--tls_cert=", "--tls_key=", "--tls_client_ca=")
    assert "--health_listen: got ''" in refusal_at_start("--health_listen=")
