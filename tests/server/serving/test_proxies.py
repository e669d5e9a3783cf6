"""The environment's HTTP proxy never carries loopback, and is named when it is in the way."""

import http.server
import threading

import pytest

from shardplan import Client, UnavailableError
from tests.server.serving.name_server import name_server
from tests.server.serving.tools import cli, host_and_port, reserved_port
from tests.support.server_process import started_server

# Only the proxy is ever asked for this name.
REMOTE = "planner.test:50051"


class _Refuse(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.asked.append(self.path)
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(monkeypatch):
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), _Refuse) as server:
        server.asked = []
        server.url = f"http://user:secret@127.0.0.1:{server.server_port}"
        monkeypatch.setenv("http_proxy", server.url)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def python_error(target):
    with Client(target, connect_timeout_seconds=0.5) as client:
        try:
            client.server_info()
        except UnavailableError as error:
            return error.message
    return ""


def cpp_error(target):
    return cli(target, "info").stderr


both_clients = pytest.mark.parametrize("error_of", [cpp_error, python_error])


@both_clients
@pytest.mark.parametrize(
    "target",
    [
        "127.0.0.1:{0}",
        "localhost:{0}",
        "0.0.0.0:{0}",
        "[::ffff:127.0.0.1]:{0}",
        "dns:///localhost:{0}",
        "ipv4:127.0.0.1:{0}",
        "ipv4:127.0.0.2:{0},127.0.0.1:{0}",
    ],
)
def test_loopback_goes_past_the_proxy(server_address, proxy, error_of, target):
    assert error_of(target.format(host_and_port(server_address)[1])) == ""
    assert proxy.asked == []


def test_the_images_health_check_goes_past_the_proxy(proxy):
    with started_server("--health_listen=127.0.0.1:0") as server:
        assert cli(server.health_address, "health", "--timeout=3s").stdout == "SERVING\n"


@both_clients
def test_a_proxy_in_the_way_is_named(proxy, monkeypatch, error_of):
    monkeypatch.setenv("https_proxy", proxy.url)
    error = error_of(REMOTE)
    assert "proxy in $https_proxy" in error
    assert "add planner.test to $no_proxy" in error
    assert "TLS" not in error
    assert "secret" not in error
    assert REMOTE in proxy.asked


@both_clients
def test_a_proxy_that_is_not_used_is_not_blamed(proxy, monkeypatch, error_of):
    monkeypatch.setenv("no_proxy", "example.org,.test")
    with name_server(["127.0.0.1"]) as dns, reserved_port() as port:
        error = error_of(f"dns://{dns}/planner.test:{port.getsockname()[1]}")
    assert "refused" in error
    assert "proxy" not in error
