"""Keep a user's headers, login and cookies from following a redirect to another origin.

aiohttp drops `Authorization` and `Cookie` there. It still sends any other header, such as `X-Api-Key`, and it sends a
session's own login and cookies to every host.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from streammix.internals.clients import wrap_requests

_HEADERS_FOR_ANY_HOST = ("range", "accept-encoding")

_first_url: ContextVar[Any] = ContextVar("first_url", default=None)


@contextmanager
def secrets_only_for(url: Any) -> Iterator[None]:
    """Within this, a guarded session sends what the user gave it only to the origin of `url`."""
    import yarl

    token = _first_url.set(yarl.URL(url))
    try:
        yield
    finally:
        _first_url.reset(token)


async def guarded_session(make_session: Callable[..., Awaitable[Any]], **options: Any) -> Any:
    session = await make_session(**options)
    login = getattr(session, "auth", None)
    # A cookie that a server sets has a domain, and goes only there.
    given_cookies = {cookie.key for cookie in getattr(session, "cookie_jar", ()) if not cookie["domain"]}

    def guard(make_request: Callable[..., Any], method: str, url: Any, **request: Any) -> Any:
        if _has_left_origin(url):
            headers, cookies = request["headers"].items(), request["cookies"].items()
            request["headers"] = {name: value for name, value in headers if name.lower() in _HEADERS_FOR_ANY_HOST}
            request["cookies"] = {name: cookie for name, cookie in cookies if name not in given_cookies}
            if request.get("auth") is login:
                request["auth"] = None
        return make_request(method, url, **request)

    wrap_requests(session, guard)
    return session


def _has_left_origin(url: Any) -> bool:
    first = _first_url.get()
    if first is None:
        return False
    before, now = (first.scheme, first.port), (url.scheme, url.port)
    is_upgrade_to_tls = (before, now) == (("http", 80), ("https", 443))
    return url.host != first.host or (before != now and not is_upgrade_to_tls)
