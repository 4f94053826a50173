"""streammix serve: the mixer as a service."""

import importlib
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streammix.cli.common.arguments import StorageOptions, open_mix, storage_options_of
from streammix.errors import ConfigError, StreamMixError
from streammix.settings import byte_size

if TYPE_CHECKING:
    from streammix.mix import Mix

_SECONDS_TO_END = 10


def serve(
    mix: Annotated[
        list[str],
        typer.Argument(metavar="MIX", help="A mix file, URLS:COUNT for each source, or module:name of a Mix."),
    ],
    host: Annotated[str, typer.Option(help="Any but a loopback address needs STREAMMIX_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8642,
    max_streams: Annotated[int, typer.Option(min=1, help="Open at once. A trainer opens one for each lane.")] = 64,
    max_memory: Annotated[str, typer.Option(metavar="SIZE", help="For the buffers of all open streams.")] = "4GB",
    max_lanes: Annotated[int, typer.Option(min=1, max=1 << 20, help="Of one run, over all replicas.")] = 1024,
    storage_option: StorageOptions = None,
) -> None:
    """Serve a mix over HTTP, to RemoteMix or any tar reader. Prints its URL once it is ready."""
    from streammix.service.access import bearer, check_host

    authorization, memory = bearer(None), byte_size("--max-memory", max_memory)
    check_host(host, authorization)  # before the slow part
    served = _open(mix, storage_options_of(storage_option))

    from streammix.mix import supply_of
    from streammix.service.server import Caps, Server

    logging.basicConfig(format="%(asctime)s %(message)s")
    server = Server(supply_of(served), Caps(max_lanes, max_streams, memory), authorization)

    def announce(url: str) -> None:
        print(f"Serving mix {server.identity}, with room for {server.room} stream(s), at", file=sys.stderr, flush=True)
        print(url, flush=True)

    server.run(host, port, announce)
    # Python waits for its threads, and one may be stuck in a user's stage.
    deadline = threading.Timer(_SECONDS_TO_END, os._exit, [0])
    deadline.daemon = True
    deadline.start()


def _open(words: list[str], storage_options: Mapping[str, Any]) -> "Mix":
    named = re.fullmatch(r"(.+):((?!\d)\w+)", words[0]) if len(words) == 1 else None
    if not named or not (named[1].endswith(".py") or all(map(str.isidentifier, named[1].split(".")))):
        return open_mix(words, storage_options=storage_options)
    if storage_options:
        raise ConfigError("--storage-option cannot reach a Mix that is built in Python. Pass it to Shards there.")
    folder, module = os.path.split(named[1].removesuffix(".py"))
    sys.path.insert(0, os.path.abspath(folder))
    try:
        found = vars(importlib.import_module(module))
    except StreamMixError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module {named[1]!r}. Give module:name or file.py:name, or URLS:COUNT with a whole number."
            ) from None
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" in {place.filename}, line {place.lineno}"
        raise ConfigError(f"Importing {module} failed{where}: {type(error).__name__}: {error}") from None

    from streammix.mix import Mix

    if not isinstance(mix := found.get(named[2]), Mix):
        what = f"is a {type(mix).__name__}" if named[2] in found else "does not exist"
        mixes = [name for name, value in found.items() if isinstance(value, Mix)]
        raise ConfigError(f"{words[0]} must be a Mix, but {what}. The module's mixes are {mixes}.")
    return mix
