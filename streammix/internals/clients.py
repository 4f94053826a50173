"""The private names of Python and of the storage clients that we use."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any


def before_threads_are_joined(callback: Callable[[], None]) -> None:
    """At exit. `atexit` comes only after the threads of every pool have ended."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def forget_event_loop() -> None:
    """In a forked child, which has fsspec's loop but not its thread. Up to 2025.3.0, fsspec would wait on it."""
    asyn = sys.modules.get("fsspec.asyn")
    if asyn is not None:
        asyn.reset_lock()


def wrap_requests(session: Any, wrapper: Callable[..., Any]) -> None:
    """An aiohttp session then calls `wrapper(make_request, method, url, **options)` for each step of a redirect."""
    if hasattr(session, "_request_class"):  # a user's `get_client` may give any object
        session._request_class = partial(wrapper, session._request_class)


def options_in(kind: Any, url: str) -> dict[str, Any]:
    """What a URL tells a filesystem of this class, such as its host or account."""
    return dict(kind._get_kwargs_from_urls(url))


def path_in(fs: Any, url: str) -> str:
    return str(fs._strip_protocol(url))


async def info(fs: Any, url: str) -> Any:
    return await fs._info(url)


async def entries(fs: Any, url: str) -> Any:
    return await fs._ls(url, detail=True)


async def read_range(fs: Any, url: str, start: int, stop: int) -> Any:
    return await fs._cat_file(url, start=start, end=stop)


async def get_s3_object(fs: Any, **arguments: Any) -> Any:
    """`cat_file` hides the ETag, and a second request for it would double the request rate."""
    return await fs._call_s3("get_object", **arguments, **fs.req_kw)


async def gcs_object_info(fs: Any, url: str) -> Any:
    """`info` would also list the folder."""
    return await fs._get_object(url)


async def gcs_request(fs: Any) -> tuple[Any, dict[str, Any]]:
    """gcsfs's session, and the options that authorise and bill a request on it."""
    return await fs._set_session(), {"headers": fs._get_headers(None), "params": fs._get_params({})}
