"""Loopback servers whose answers a test writes, in threads of the test's process.

with Scripted(lambda asked: asked.send_file(data)) as server:
    Shards(f"{server.url}/0.tar")
"""

import json
import re
import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from streammix import Shards
from tests.support.shards import tar_bytes

KEYS = [f"{number:03}" for number in range(60)]
SHARD = tar_bytes([(f"{key}.txt", key.encode() * 1000) for key in KEYS])


def keys(urls, **options):
    return [sample["__key__"] for sample in Shards(urls, **{"shuffle": False} | options)]


class Asked(BaseHTTPRequestHandler):
    """One request. `name` is its decoded path, and headers are given with underscores."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        parts = urlsplit(self.path)
        self.name, self.query = unquote(parts.path), {key: value[0] for key, value in parse_qs(parts.query).items()}
        self.server.log.append(self.path)
        self.server.answer(self)

    do_HEAD = do_CONNECT = do_POST = do_GET

    def log_message(self, *_):
        pass

    def send_head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        if self.headers.get("Connection") == "close":
            self.send_header("Connection", "close")
        self.end_headers()

    def send(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_head(status, Content_Length=len(body), **headers)
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def wanted(self, size):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups()
        return int(first), min(int(last) + 1, size)

    def send_file(self, data=SHARD, reshape=lambda start, stop: (start, stop), **headers):
        """`reshape` gives the range to send for the one that was asked for."""
        if "Range" not in self.headers:
            return self.send(200, data, **headers)
        start, stop = reshape(*self.wanted(len(data)))
        return self.send(206, data[start:stop], Content_Range=f"bytes {start}-{stop - 1}/{len(data)}", **headers)

    def send_shard(self, data=SHARD, **options):
        return self.send_file(data, **options) if self.name.endswith(".tar") else self.send(404)

    def trickle(self, data=SHARD):
        """A hundred bytes a second, until the server closes."""
        start, stop = self.wanted(len(data)) if "Range" in self.headers else (0, len(data))
        ranged = {"Content_Range": f"bytes {start}-{stop - 1}/{len(data)}"} if "Range" in self.headers else {}
        self.send_head(206 if ranged else 200, Content_Length=stop - start, **ranged)
        for at in range(start, stop, 5):
            self.wfile.write(data[at : min(stop, at + 5)])
            if self.server.closed.wait(0.05):
                break
        return True

    def stall(self):
        return self.server.closed.wait()


class Scripted(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Asked)
        self.answer, self.log, self.closed = answer, [], threading.Event()
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


def times(count, fault, when=lambda asked: True):
    """A hook that answers the first `count` requests for which `when` holds."""
    left = iter(range(count))
    return lambda asked: when(asked) and next(left, None) is not None and fault(asked)


def is_read(asked):
    return asked.headers.get("Range", "bytes=0-0") != "bytes=0-0"


def as_proxy(port, login=None):
    """Passes each request on to this port of loopback, whichever host it names."""

    def answer(asked):
        if asked.headers.get("Proxy-Authorization") != login:
            return asked.send(407)
        asked.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as origin:
            if asked.command == "CONNECT":
                asked.send_head(200)
            else:
                headers = "".join(f"{name}: {value}\r\n" for name, value in asked.headers.items())
                head = f"{asked.command} /{asked.path.split('/', 3)[3]} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n"
                origin.sendall(head.encode() + asked.rfile.read(int(asked.headers.get("Content-Length", 0))))
            with suppress(OSError):
                while data := (ready := select.select([origin, asked.connection], [], [])[0][0]).recv(1 << 16):
                    (asked.connection if ready is origin else origin).sendall(data)

    return answer


class S3(Scripted):
    """Holds s3://bucket/data/0.tar. A request for which `hook` is true has been answered by it."""

    def __init__(self, hook=lambda asked: False, tls=None):
        super().__init__(lambda asked: hook(asked) or self._answer(asked), tls)
        self.options = {"endpoint_url": self.url, "key": "dummy", "secret": "dummy"}

    @staticmethod
    def _answer(asked):
        if "list-type" not in asked.query:
            return asked.send_shard(ETag='"1"')
        entry = f'<Contents><Key>data/0.tar</Key><Size>{len(SHARD)}</Size><ETag>"1"</ETag></Contents>'
        return asked.send(200, f"<Result>{entry * (asked.query.get('prefix') == 'data/')}</Result>".encode())


class Gcs(Scripted):
    """Holds gs://bucket/data/0.tar."""

    def __init__(self, hook=lambda asked: False, data=SHARD):
        super().__init__(lambda asked: hook(asked) or self._answer(asked, data))
        self.options = {"endpoint_url": self.url, "token": "anon", "project": "dummy"}

    @staticmethod
    def _answer(asked, data):
        entry = {"name": "data/0.tar", "bucket": "bucket", "size": str(len(data)), "generation": "1"}
        if asked.name.endswith("/o"):
            found = [entry] * "data/0.tar".startswith(asked.query.get("prefix", ""))
            return asked.send(200, {"kind": "storage#objects", "items": found})
        if asked.name.startswith("/download"):
            return asked.send_file(data, X_Goog_Generation=1)
        return asked.send(200, entry) if asked.name.endswith("/data/0.tar") else asked.send(404)
