"""How the server answers a request that it does not serve."""

import msgspec
from aiohttp import web

from streammix.service.protocol import Failure

_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def error_response(status: int, failure: Failure) -> web.Response:
    body = msgspec.json.encode(failure)
    return web.Response(status=status, headers=_REFUSAL_HEADERS.get(status), body=body, content_type="application/json")
