"""Servers on loopback, in a thread or in a process, and the mix that most tests serve."""

import asyncio
import io
import json
import socket
import socketserver
import subprocess
import sys
import tarfile
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from streammix import Loader, Mix, RemoteMix, Shards
from streammix.mix import lane_factory_of
from streammix.service.access import user_token
from streammix.service.capacity import Caps
from streammix.service.server import Server
from tests.support.runs import take

COUNTS = {"a": 5, "b": 3}


def make_mix(folder, counts=COUNTS, stage=lambda source: source, **options):
    """Of a counted source and an uncounted one, each of several windows."""
    sources = {"a": stage(Shards(folder / "a")), "b": stage(Shards(folder / "b", index=False))}
    return Mix(sources, counts, **{"steps_per_epoch": 10, "buffer": 400_000, "collate_fn": list} | options)


@contextmanager
def serving(mix, *, token="", port=0, lanes=16, streams=16, memory=10**9, tag="", **caps):
    """Yields the URL."""
    server = Server(lane_factory_of(mix), Caps(lanes, streams, memory, **caps), token or user_token(), tag=tag)
    context = server.listening("127.0.0.1", port)
    loop = asyncio.new_event_loop()
    url = loop.run_until_complete(context.__aenter__())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serve_command(*words, port=0, **popen):
    """Yields the process and its URL."""
    command = [sys.executable, "-m", "streammix", "serve", *map(str, words), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            yield process, url
        finally:
            process.kill()


@contextmanager
def relay(url, answer=lambda data, sent: data, request=lambda data: data):
    """Yields a URL that leads to `url`. `answer` gets each chunk that comes back, and how many bytes came before it."""

    def forward(source, target, change):
        sent = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(change(data, sent))
                sent += len(data)
        for end in source, target:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port_of(url))) as behind:
                asking = self.request, behind, lambda data, _: request(data)
                threading.Thread(target=forward, args=asking, daemon=True).start()
                forward(behind, self.request, answer)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@contextmanager
def nobody():
    """Yields a URL at which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def remote(url, **options):
    return RemoteMix(url, **{"collate_fn": list} | options)


def batches_of(mix, steps, **options):
    with Loader(mix, **options) as loader:
        return take(loader, steps)


def port_of(url):
    return int(url.rpartition(":")[2])


@contextmanager
def opened(url, path, body=None, **headers):
    headers = {"Authorization": f"Bearer {user_token()}"} | headers
    with closing(HTTPConnection("127.0.0.1", port_of(url), timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as response:
            yield response


def ask(url, path, body=None, **headers):
    """The status, and the body or a refusal's message."""
    with opened(url, path, body, **headers) as response:
        data = response.read()
        is_refusal = response.status != 200 and "json" in response.headers["Content-Type"]
        return response.status, json.loads(data)["message"] if is_refusal else data


def members(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return [(one.name, archive.extractfile(one).read()) for one in archive if one.name != "__wait__"]


def cursors_in(tar):
    return [data for name, data in members(tar) if name.startswith("__cursor__/")]


def metric(url, name, **headers):
    lines = ask(url, "/metrics", **headers)[1].decode().splitlines()
    return next(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"streammix_{name} "))
