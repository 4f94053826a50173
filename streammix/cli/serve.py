"""streammix serve: the mixer as a service."""

import logging
import os
import sys
import threading
from typing import Annotated

import typer

from streammix.cli.arguments import MixWords, StorageOptions, open_mix, read_mix, storage_options_of
from streammix.cli.python_mix import python_mix
from streammix.settings import byte_size

_SECONDS_TO_END = 10


def serve(
    mix: MixWords,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs STREAMMIX_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8642,
    workers: Annotated[int, typer.Option(min=1, max=1024, help="Processes that run the lanes.")] = 1,
    tag: Annotated[str, typer.Option(help="Goes into the mix's id, for what the server cannot see into.")] = "",
    max_streams: Annotated[int, typer.Option(min=1, help="Open at once. A trainer opens one for each lane.")] = 64,
    max_memory: Annotated[str, typer.Option(metavar="SIZE", help="For the buffers of all open streams.")] = "4GB",
    max_lanes: Annotated[int, typer.Option(min=1, max=1 << 20, help="Of one run, over all replicas.")] = 1024,
    storage_option: StorageOptions = None,
) -> None:
    """Serve a mix over HTTP, to RemoteMix or any tar reader. Prints its URL once it is ready."""
    from streammix.service.access import server_token

    memory = byte_size("--max-memory", max_memory)
    token, token_file = server_token(host)  # before the slow part
    options = storage_options_of(storage_option)
    served = python_mix(mix, options)
    if served is None:
        served = open_mix(read_mix(mix, options))

    from streammix.mix import lane_factory_of
    from streammix.service.capacity import Caps
    from streammix.service.server import Server

    logging.basicConfig(format="%(asctime)s %(message)s")
    server = Server(lane_factory_of(served), Caps(max_lanes, max_streams, memory), token, workers, tag)

    def announce(url: str) -> None:
        if token_file:
            print(f"Clients need the token in {token_file}. Your own RemoteMix finds it there.", file=sys.stderr)
        text = f"Serving mix {server.mix_id}, with room for {server.capacity} stream(s), at"
        print(text, file=sys.stderr, flush=True)
        print(url, flush=True)

    server.run(host, port, announce)
    # Python waits for its threads, and one may be stuck in a user's stage.
    deadline = threading.Timer(_SECONDS_TO_END, os._exit, [0])
    deadline.daemon = True
    deadline.start()
