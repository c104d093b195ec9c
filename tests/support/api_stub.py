"""A loopback stub of the OpenAI, Anthropic and Gemini APIs that records requests."""

import json
import sys
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import api_replies

API_KEY = "dummy-key-0123456789"


@dataclass
class HttpReply:
    """A raw HTTP response. A `body` that is not a string is sent as JSON."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


@dataclass
class RecordedRequest:
    path: str
    headers: Message
    body: dict

    @property
    def system(self):
        system = self.body.get("system") or self._get_content("system")
        return system if isinstance(system, str) else "\n".join(block["text"] for block in system)

    @property
    def prompt(self):
        return self._get_content("user")

    @property
    def text(self):
        """Every string in the request, a line each."""
        return "\n".join(_iter_strings(self.body))

    def _get_content(self, role):
        return "\n".join(
            text
            for message in self.body["messages"]
            if message["role"] == role
            for text in _iter_strings(message["content"])
        )


class ApiStub:
    """`reply` takes a `RecordedRequest` and returns text, a `ScriptedToolCall` or an `HttpReply`."""

    def __init__(self, reply=lambda request: "I do not know."):
        self.reply = reply
        self.requests = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def variables(self):
        urls = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url, "GOOGLE_GEMINI_BASE_URL": self.url}
        return urls | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), API_KEY)

    def set_environment(self, monkeypatch):
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        # A cancelled client closes the connection.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        render = api_replies.get_reply_renderer(self.path)
        if render is None:
            return self._send_reply(HttpReply(404))
        request = RecordedRequest(self.path, self.headers, json.loads(body))
        self.server.stub.requests.append(request)
        reply = self.server.stub.reply(request)
        if isinstance(reply, HttpReply):
            return self._send_reply(reply)
        rendered = render(reply, request.body)
        kind = "text/event-stream" if isinstance(rendered, str) else "application/json"
        return self._send_reply(HttpReply(200, rendered, {"Content-Type": kind}))

    def do_GET(self):
        self._send_reply(HttpReply(404))

    do_HEAD = do_GET

    def _send_reply(self, response):
        data = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        try:
            self.send_response(response.status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **response.headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)
        except ConnectionError:
            self.close_connection = True

    def log_message(self, *_):
        pass


def _iter_strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
