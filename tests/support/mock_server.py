"""A chat API on loopback, whose answers a test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789/abcdefghij"


def completion(content="some code", finish_reason="stop", usage=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {"model": "remote-2026", "choices": [choice], "usage": usage}


def failure(status, message):
    return status, {"error": {"message": message}}


class MockServer(ThreadingHTTPServer):
    """`answer` takes the last message's text, and returns a status, a body and perhaps headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer = lambda text: completion()
        self.received = []  # the bodies
        self.keys = set()

    @property
    def samples(self):
        """The bodies that were not the client's own short request."""
        return [body for body in self.received if body["messages"][-1]["content"] != "Say OK."]

    def handle_error(self, request, client_address):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append(body)
        self.server.keys.add(self.headers["Authorization"])
        is_known = self.path == "/v1/chat/completions"
        status, reply, *headers = (
            self.server.answer(body["messages"][-1]["content"]) if is_known else (404, "")
        )
        data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(data)), ("retry-after-ms", 1), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()
