"""aiohttp sessions that use the environment's proxies, keep a redirect as it is spelled, and show their progress."""

import re
import string
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from streammix.storage.faults import StatusError, is_transient_status
from streammix.storage.hedging import report_progress
from streammix.storage.proxies import Proxies, proxy_for

_UNSENDABLE = re.compile(r"[^!-~]")


def session_options(given: Mapping[str, Any], stall_seconds: float, proxies: Proxies) -> dict[str, Any]:
    """The arguments of `aiohttp.ClientSession`: ours, overridden by those that the user has `given`."""
    import aiohttp

    return {
        "timeout": aiohttp.ClientTimeout(sock_connect=stall_seconds, sock_read=stall_seconds),
        "requote_redirect_url": False,
        "raise_for_status": _raise_if_transient,
        # aiohttp's trust_env would take two trips to a thread for each request, and add passwords from ~/.netrc.
        "request_class": partial(_make_request, {} if "trust_env" in given else proxies),
        **given,
    }


async def new_session(**options: Any) -> Any:
    import aiohttp

    # Our threads bound the requests. aiohttp's own bound would wait for ever on answers that are read piecemeal.
    options["connector"] = options.get("connector") or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**options)


def watch_body(response: Any) -> None:
    """From now on, the bytes of this response count as its request's progress."""
    report_progress(lambda: getattr(response.content, "total_bytes", 0))


async def _raise_if_transient(response: Any) -> None:
    """Raise a transient fault as an error that gcsfs does not know, or gcsfs would retry it and drop its headers."""
    if is_transient_status(response.status):
        response.release()
        raise StatusError(response.status, response.headers)
    watch_body(response)


def _make_request(proxies: Proxies, method: str, url: Any, **options: Any) -> Any:
    """Called for each step of a redirect, which may lead to a host with another proxy, or none."""
    import aiohttp
    import yarl

    if _UNSENDABLE.search(url.raw_path_qs):
        url = yarl.URL(quote(str(url), safe=string.punctuation, errors="surrogateescape"), encoded=True)
    if proxies and not options.get("proxy"):
        proxy = proxy_for(str(url), proxies)
        if proxy:
            options["proxy"] = yarl.URL(proxy)
    return aiohttp.ClientRequest(method, url, **options)
