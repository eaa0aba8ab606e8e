"""A webhook receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import eventually


class Receiver:
    def __init__(self):
        self.received = []  # the bodies that it accepted
        self.requests = []  # (path, headers, body) of every attempt
        self.refusal = None  # (status, headers) to answer with instead
        self.answer = None  # a function of the path and the body, which gives what to answer with HTTP 200
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                answer = receiver.answer and json.dumps(receiver.answer(self.path, body)).encode()
                status, headers = receiver.refusal or (200 if answer else 204, {})
                if status == 204:
                    receiver.received.append(body)
                receiver.requests.append((self.path, self.headers, body))
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer or b"")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook/s3cret"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def firing(self, count):
        """The first `count` notifications that something fires, once they have come."""
        eventually(lambda: sum(note["status"] == "firing" for note in self.received) >= count)
        return [note for note in self.received if note["status"] == "firing"][:count]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
