"""`natpn serve`, from its flags to its end."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from natpn_head.cli import main
from natpn_head.serving.options import Options
from natpn_head.serving.server import reserve, warn_if_exposed

# The command, with a `predict` that waits for a line on standard input.
HELD = """
import sys
from natpn_head.cli import main
from natpn_head.predictor import Predictor

def held(self, *inputs, predict=Predictor.predict, **options):
    print("held", flush=True)
    sys.stdin.readline()
    return predict(self, *inputs, **options)

Predictor.predict = held
main()
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def failure(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["serve", *map(str, arguments)])
    assert stop.value.code
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_finishes_what_was_accepted(head, rows, connect, tmp_path):
    head.save_pretrained(tmp_path)
    command = [sys.executable, "-c", HELD, "serve", tmp_path, "--port", "0", "--max-body", "1"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"NATPN_SERVE_TOKEN": "sesame"}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as server:
        try:
            line = server.stderr.readline()
            assert line.startswith("Serving on http://127.0.0.1:")
            client = connect(line.split()[-1])
            assert client.ask(rows[:1]).status_code == 401
            client.headers["Authorization"] = "Bearer sesame"
            assert client.post("/predict", content=b" " * (2**20 + 1)).status_code == 413
            asked = [client.ask_later(rows[:1])]
            assert server.stdout.readline() == "held\n"
            asked += [client.ask_later([row]) for row in rows[1:9]]
            client.wait_for("waiting_inputs", 8)
            server.send_signal(signal.SIGTERM)
            deadline = time.monotonic() + 60
            while is_listening(client.base_url.port):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            assert not any(each.done() for each in asked)
            complaints = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert [each.result().json()[0]["value"] for each in asked] == [0, 1, 2] * 3
    assert (server.returncode, complaints) == (0, "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_ends_a_server_whose_clients_and_model_have_stalled(head, rows, tmp_path):
    head.save_pretrained(tmp_path)
    flags = ["--port", "0", "--stop-timeout", "0.5", "--keep-alive", "1"]
    command = [sys.executable, "-c", HELD, "serve", tmp_path, *flags]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as server, ExitStack() as stack:
        stack.callback(server.kill)
        address = ("127.0.0.1", int(server.stderr.readline().rpartition(":")[2]))
        idle, uploading, waiting = (
            stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(3)
        )
        idle.sendall(b"HEAD /health HTTP/1.1\r\nHost: here\r\n\r\n")
        assert idle.makefile("rb").read().startswith(b"HTTP/1.1 200")  # until the server closes it
        body = json.dumps({"inputs": rows[:1]})
        request = f"POST /predict HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        uploading.sendall(request[:-1])
        waiting.sendall(request)
        assert server.stdout.readline() == "held\n"
        server.terminate()
        assert server.wait(60) == 0
        assert "unfinished after 0.5 s" in server.stderr.read()


def test_a_port_is_taken_before_the_model_is_loaded():
    with reserve("127.0.0.1", 0) as first, pytest.raises(OSError, match="another --port"):
        reserve(*first.getsockname())


def test_a_mistake_gets_one_line(head, capsys, monkeypatch, tmp_path):
    assert "no folder" in failure([tmp_path / "none", "--port", 0], capsys)
    head.save_pretrained(tmp_path)
    assert "has none" in failure([tmp_path, "--port", 0, "--backend", "onnx"], capsys)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in failure([tmp_path, "--port", taken.getsockname()[1]], capsys)
    monkeypatch.setenv("NATPN_SERVE_TOKEN", "")
    assert "token is empty" in failure([tmp_path, "--port", 0], capsys)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "[serve] extra" in failure([tmp_path, "--port", 0, "--token", "sesame"], capsys)


@pytest.mark.filterwarnings("error")
def test_other_machines_without_a_token_get_a_warning():
    warn_if_exposed("::1", Options())
    warn_if_exposed("0.0.0.0", Options(token="sesame"))
    with pytest.warns(UserWarning, match="Set --token"):
        warn_if_exposed("0.0.0.0", Options())


def test_the_command_line_starts_without_the_extras():
    code = "import json, sys, natpn_head.cli; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"fastapi", "uvicorn", "prometheus_client", "ray", "torch"} & set(loaded)
