"""HTTP servers on loopback for tests: a configurable mock, and Needle's own server."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from anyio.from_thread import start_blocking_portal

from needle.server import AccessConfig, serve

TOKEN = "test-token"


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: object
    client_port: int


def make_reply(body=b"", status=200, **headers):
    """Return a mock response, with underscores in the names of `headers` sent as hyphens.

    `body` is bytes, text, a JSON value, or an iterator of bytes that is sent without a length.
    """
    if isinstance(body, dict | list):
        body, headers = json.dumps(body), {"content_type": "application/json", **headers}
    return status, headers, body.encode() if isinstance(body, str) else body


def make_html_reply(title, body):
    html = f"<title>{title}</title><nav><a href=/>Home</a></nav><p>{body}</p><script>x</script>"
    return make_reply(html, content_type="text/html")


class MockHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = RecordedRequest(
            self.path, headers, content and json.loads(content), self.client_address[1]
        )
        self.server.requests.append(request)
        route = self.server.routes.get(urlsplit(self.path).path, make_reply(status=404))
        status, headers, body = route(request) if callable(route) else route
        has_length = isinstance(body, bytes)
        self.send_response(status)
        if has_length:
            self.send_header("content-length", len(body))
        else:
            self.send_header("connection", "close")
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        with suppress(OSError):
            self.end_headers()
            for chunk in [body] if has_length else body:
                self.wfile.write(chunk)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock_server():
    """Yield a mock server whose `requests` lists the requests that it has received.

    `routes` maps each path to a mock response, or to a function of the request that returns one.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.routes, server.requests = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def serve_in_thread(agent, backend="asyncio", host="127.0.0.1", **access_options):
    """Run Needle's server for `agent` in a background thread, and yield its URL."""
    with start_blocking_portal(backend) as portal:
        task, url = portal.start_task(
            partial(serve, agent, host, 0, AccessConfig(token=TOKEN, **access_options))
        )
        try:
            yield url
        finally:
            task.cancel()
