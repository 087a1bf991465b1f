"""A scripted HTTP server on loopback, which also acts as a proxy."""

import contextlib
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer(ThreadingHTTPServer):
    """Handles each request with the next function of `script`, and repeats the last one."""

    def __init__(self, ssl_context=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if ssl_context:
            self.socket = ssl_context.wrap_socket(self.socket, server_side=True)
        self.scheme = "https" if ssl_context else "http"
        self.url = f"{self.scheme}://127.0.0.1:{self.server_port}"
        self.script, self.requests = [respond_with(200)], []
        self.stop_event = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def __exit__(self, *_):
        self.stop_event.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def run_script(self):
        script = self.server.script
        self.server.requests.append((self.requestline, self.headers, self.client_address))
        (script.pop(0) if len(script) > 1 else script[0])(self)

    do_CONNECT = do_DELETE = do_GET = do_POST = run_script


def respond_with(status, body=b"{}"):
    def respond(handler):
        handler.wfile.write(
            b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n" % (status, len(body)) + body
        )

    return respond


def trickle_after(prefix):
    def trickle(handler):
        handler.wfile.write(prefix)
        while not handler.server.stop_event.wait(0.01):
            handler.wfile.write(b"a")

    return trickle


def tunnel_to(server):
    """Return a handler of CONNECT that relays bytes to and from `server` until one closes."""

    def relay_bytes(handler):
        handler.close_connection = True
        with socket.create_connection(server.server_address) as upstream:
            handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {handler.connection: upstream, upstream: handler.connection}
            while True:
                source = select.select(peers, [], [])[0][0]
                if not (chunk := source.recv(1 << 16)):
                    return
                peers[source].sendall(chunk)

    return relay_bytes


def freeze(handler):
    handler.server.stop_event.wait()
    handler.close_connection = True


def drop_connection(handler):
    handler.close_connection = True
    handler.connection.shutdown(socket.SHUT_RDWR)
