"""The private server: when it starts, who can reach it, and that it ends with its owner."""

import contextlib
import os
import re
import select
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.server.serving.tools import PATIENCE_SECONDS, wait_until
from tests.support.own_network import own_network
from tests.support.server_process import REPOSITORY_ROOT, server_path

CLI = server_path().with_name("shardplan")
DEFAULT = "127.0.0.1:50051"
NOTE = f"shardplan: no server is on {DEFAULT}, so this command uses a private one\n"
MLP = (REPOSITORY_ROOT / "examples/mlp.json").read_text()

# Like a REPL, it outlives Ctrl-C. It answers each line with one.
PYTHON = """
import os, signal, sys, threading, time
from shardplan import Client, ShardplanError, Tls

def ask(client):
    assert client.server_info().version
    return "answered"

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        sys.exit()  # Unlike os._exit, this runs finalizers.
    return os.waitpid(child, 0)[1]

def kill_during_call(server):
    caller = threading.main_thread().ident
    while not sys._current_frames()[caller].f_globals["__name__"].startswith("grpc."):
        time.sleep(0.01)
    os.kill(server, signal.SIGKILL)

signal.signal(signal.SIGINT, lambda *_: None)
client = Client()
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except ShardplanError as error:
        print(type(error).__name__, error, flush=True)
"""


class Machine:
    """Starts programs in a network, a TMPDIR and a PATH of their own."""

    def __init__(self, stack):
        self._stack = stack
        try:
            self._enter = stack.enter_context(own_network())
        except PermissionError as error:
            pytest.skip(str(error))
        # Pytest's own folders have long paths, and would keep other users out by themselves.
        self.tmp = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.tmp.chmod(0o1777)
        self.env = {
            "TMPDIR": str(self.tmp),
            "PATH": str(server_path().parent),
            "PYTHONPATH": str(REPOSITORY_ROOT / "client/python"),
            "http_proxy": "http://127.0.0.1:1",
        }

    def start(self, *command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*self._enter, *command],
            env=self.env,
            text=True,
            umask=0,
            start_new_session=True,
            **pipes,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *command):
        return finish(self.start(*command))

    def python(self):
        return self.start(sys.executable, "-W", "error::ResourceWarning", "-c", PYTHON)

    def default_server(self):
        server = self.start(server_path())
        assert f"listening on {DEFAULT}" in server.stdout.readline()
        return server

    def files(self):
        return sorted(self.tmp.rglob("*"))


def finish(process, stdin=""):
    out, err = process.communicate(stdin, PATIENCE_SECONDS)
    return process.returncode, out, err


def say(python, line):
    print(line, file=python.stdin, flush=True)
    return python.stdout.readline().strip()


def servers_of(owner):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes().endswith(b"\0--private_to=%d\0" % owner.pid):
                found.append(int(path.parent.name))
    return found


@pytest.fixture
def machine():
    with contextlib.ExitStack() as stack:
        yield Machine(stack)


@pytest.fixture
def python(machine):
    """It has called its private server."""
    python = machine.python()
    assert say(python, "ask(client)") == "answered"
    assert len(servers_of(python)) == 1
    return python


@pytest.fixture
def command(machine):
    """It has started its private server, and waits for its request."""
    command = machine.start(CLI, "plan", "-")
    assert select.select([command.stderr], [], [], PATIENCE_SECONDS)[0]
    assert command.stderr.readline() == NOTE
    assert len(servers_of(command)) == 1
    return command


def test_command_answers_as_any_server_does_and_leaves_nothing(machine, command):
    private = finish(command, MLP)
    assert (servers_of(command), machine.files()) == ([], [])
    machine.default_server()
    assert private == finish(machine.start(CLI, "plan", "-"), MLP) == (0, private[1], "")
    assert "Training step" in private[1]


@pytest.mark.parametrize(
    "words", [["health"], ["info"], ["rules", f"--server={DEFAULT}"], ["rules", "--tls"]], ids=str
)
def test_command_starts_none(machine, words):
    status, out, err = machine.run(CLI, *words, "--timeout=100ms")
    assert (status, out) == (1, "")
    assert err.startswith(f"shardplan: no answer from --server={DEFAULT}: ")


def test_client_with_an_address_or_tls_starts_none(machine):
    python = machine.python()
    for setting in repr(DEFAULT), "tls=Tls()":
        answer = say(python, f"ask(Client({setting}, connect_timeout_seconds=0.1))")
        assert answer.startswith("UnavailableError")


def test_client_prefers_the_default_port_and_stays_with_it(machine):
    python = machine.python()
    say(python, "(client := Client(reconnect_timeout_seconds=0.1))")
    server = machine.default_server()
    assert say(python, "ask(client)") == "answered"
    server.kill()
    server.wait()
    assert f"The server at {DEFAULT} stopped answering" in say(python, "ask(client)")


def test_without_the_program_both_wait_for_the_default_port(machine, tmp_path):
    machine.env["PATH"] = str(tmp_path)
    _, _, err = machine.run(shutil.copy(CLI, tmp_path), "rules", "--timeout=100ms")
    assert f"no answer from --server={DEFAULT}, and no shardplan-server to start" in err

    python = machine.python()
    answer = say(python, "ask(Client(connect_timeout_seconds=0.1))")
    assert "There is no shardplan-server to start" in answer
    print("client.wait_until_ready()", file=python.stdin, flush=True)
    machine.default_server()
    assert python.stdout.readline().startswith("ServerInfo(")


def test_failure_to_start_is_explained(machine, tmp_path):
    machine.env["PATH"] = str(tmp_path)
    broken = tmp_path / "shardplan-server"
    broken.write_text("#!/bin/sh\necho 'a library is missing' >&2\nexit 3\n")
    broken.chmod(0o755)
    status, _, err = machine.run(shutil.copy(CLI, tmp_path), "rules")
    assert status == 1
    assert "cannot start a private server: a library is missing" in err
    assert say(machine.python(), "ask(client)") == (
        "UnavailableError cannot start a private server: "
        f"{broken} exited with status 3. a library is missing"
    )


def test_listens_only_in_a_folder_of_its_owner(machine, command):
    folder, socket = machine.files()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    network = Path(f"/proc/{servers_of(command)[0]}/net")
    for table in network.glob("[tu][cd]p*"):
        assert table.read_text().splitlines()[1:] == []
    assert set(re.findall(r" ([/@]\S*)$", (network / "unix").read_text(), re.M)) == {str(socket)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_connect(machine, command):
    folder, path = machine.files()
    connect = f"import os, socket as s; os.setuid(65534); s.socket(s.AF_UNIX).connect('{path}')"
    assert "PermissionError" in machine.run(sys.executable, "-c", connect)[2]
    folder.chmod(0o755)  # Shows that nothing else kept that user out.
    assert machine.run(sys.executable, "-c", connect) == (0, "", "")


@pytest.mark.parametrize("owner", ["command", "python"])
def test_ends_with_an_owner_that_is_killed(machine, request, owner):
    owner = request.getfixturevalue(owner)
    os.killpg(owner.pid, signal.SIGKILL)
    wait_until(lambda: not servers_of(owner))
    assert machine.files() == []


@pytest.mark.parametrize("line", ["client.close()", "(client := None)"])
def test_ends_with_its_client(machine, python, line):
    assert say(python, line) == "None"
    assert (servers_of(python), machine.files()) == ([], [])


def test_outlives_ctrl_c_and_the_thread_that_started_it_but_not_its_process(machine):
    python = machine.python()
    say(python, "(t := threading.Thread(target=ask, args=[client])).start(), t.join()")
    (server,) = servers_of(python)
    os.killpg(python.pid, signal.SIGINT)
    assert os.getpgid(server) != python.pid
    assert say(python, "ask(client)") == "answered"
    assert servers_of(python) == [server]
    assert finish(python) == (0, "", "")
    assert (servers_of(python), machine.files()) == ([], [])


def test_forked_child_has_its_own_and_leaves_its_parents_alone(machine, python):
    before = servers_of(python), machine.files()
    count = "(ask(client), print(len(os.listdir(os.environ['TMPDIR'])), end=' '))"
    assert say(python, f"in_child(lambda: {count})") == "2 0"
    assert say(python, "in_child(client.close), in_child(int), ask(client)") == "(0, 0, 'answered')"
    assert (servers_of(python), machine.files()) == before
    assert "Warning" not in finish(python)[2]


def test_client_reports_a_killed_server_and_replaces_it(machine, python):
    (server,) = servers_of(python)
    os.kill(server, signal.SIGSTOP)
    threads = Path(f"/proc/{server}/task")
    wait_until(lambda: all("T (stopped)" in x.read_text() for x in threads.glob("*/status")))
    kill = f"threading.Thread(target=kill_during_call, args=[{server}]).start()"
    assert "the private server was killed by signal 9" in say(python, f"{kill}, ask(client)")
    assert say(python, "ask(client)") == "answered"
    say(python, "client.close()")
    assert (servers_of(python), machine.files()) == ([], [])


def test_command_reports_a_killed_server(machine, command):
    os.kill(servers_of(command)[0], signal.SIGKILL)
    status, _, err = finish(command, MLP)
    assert (status, machine.files()) == (1, [])
    assert "the private server was killed by signal 9" in err


@pytest.mark.parametrize("name", ["x" * 100, "a b?c%20", None], ids=["long", "odd", "missing"])
def test_works_where_tmpdir_cannot_hold_a_socket(machine, name):
    machine.env["TMPDIR"] = str(machine.tmp / (name or "missing"))
    if name:
        (machine.tmp / name).mkdir()
    status, out, err = machine.run(CLI, "rules", "relu")
    assert (status, err) == (0, NOTE)
    assert "relu" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--private_to="], "--private_to: got '', but the parent process is"),
        (["--private_to={other}"], "but the parent process is {parent}"),
        (["--private_to={parent}", "--listen=127.0.0.1:0"], "--listen: has no use with"),
    ],
)
def test_server_refuses(machine, flags, message):
    ids = {"parent": os.getpid(), "other": os.getppid()}
    status, _, err = machine.run(server_path(), *(flag.format(**ids) for flag in flags))
    assert status == 1
    assert message.format(**ids) in err
