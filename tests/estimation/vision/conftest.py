"""A loopback stand-in for Anthropic's API, whose replies are built from the SDK's own types."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from anthropic import types


class Api(ThreadingHTTPServer):
    key = "test-key-that-must-stay-secret"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.lock, self.released = [], threading.Lock(), threading.Event()
        self.script = []
        """Responses, or functions of the request that give one. The last is repeated."""

    def handle_error(self, request, client_address):
        pass  # clients are meant to hang up

    @staticmethod
    def says(text, stop_reason="end_turn", category=None):
        message = types.Message(
            id="msg_1",
            type="message",
            role="assistant",
            model="claude-opus-5-6",
            content=[
                types.ThinkingBlock(type="thinking", thinking="{hm}", signature="s"),
                types.TextBlock(type="text", text=text),
            ],
            stop_reason=stop_reason,
            stop_details=category and types.RefusalStopDetails(type="refusal", category=category),
            usage=types.Usage(input_tokens=1000, output_tokens=50),
        )
        return 200, {}, message.model_dump_json()

    def answers(self, x=0.0, y=4.0, sigma_x=0.5, sigma_y=1.5):
        values = {"x_cm": x, "y_cm": y, "sigma_x_cm": sigma_x, "sigma_y_cm": sigma_y}
        return self.says(json.dumps({"explanation": "A weight sits on the bar.", **values}))

    @staticmethod
    def fails(status, kind, message="No.", **headers):
        error = types.ErrorResponse.model_validate({"type": "error", "error": {"type": kind, "message": message}})
        return status, {name.replace("_", "-"): value for name, value in headers.items()}, error.model_dump_json()

    def hangs(self, _):
        self.released.wait()
        return self.answers()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        api, request = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with api.lock:
            response = api.script[min(len(api.requests), len(api.script) - 1)]
            api.requests.append(request)
        status, headers, body = response(request) if callable(response) else response
        if not status:
            return  # the connection drops
        self.send_response(status)
        kind = "text/html" if body.startswith("<") else "application/json"
        for name, value in {"content-type": kind, "content-length": len(body.encode()), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def api(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    with Api() as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", server.key)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("phys2real.estimation.vision.claude.FIRST_WAIT", 0.01)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HOME

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", HF_HOME)  # downloaded models stay where they are
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
