"""Who may read from a server.

Every server has a token. Unless STREAMMIX_TOKEN gives one, it is the *user's token*, which lies in a file that only its
owner can read, and is used on loopback alone.
"""

import hmac
import ipaddress
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streammix.errors import ConfigError
from streammix.storage.folders import make_private_folder

_VISIBLE_ASCII = re.compile(r"[!-~]+")


class ServerToken(NamedTuple):
    token: str
    file: Path | None  # where it lies, if it is the user's token


def server_token(host: str) -> ServerToken:
    token = _given_token(None)
    if token:
        return ServerToken(token, None)
    if not is_loopback(host):
        raise ConfigError(
            f"Other machines can reach {host!r}, so it needs a token. Set STREAMMIX_TOKEN for the server and its "
            "clients (`openssl rand -hex 32` makes one), or serve on 127.0.0.1."
        )
    return ServerToken(user_token(), user_token_file())


def client_token(token: str | None, host: str) -> str | None:
    """What a client sends to `host`. The user's token never leaves this machine."""
    token = _given_token(token)
    if token is None and is_loopback(host):
        return user_token()
    return token


def is_authorized(header: str, token: str) -> bool:
    """In constant time. The word "Bearer" may come in any case."""
    given = header.encode(errors="replace")
    return hmac.compare_digest(given[:7].title() + given[7:], f"Bearer {token}".encode())


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address in ipaddress.ip_network("127.0.0.0/8") or address == ipaddress.ip_address("::1")


def user_token_file() -> Path:
    """Not among the caches, which users delete or move, nor among the settings, which they publish."""
    folder = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.local/state")
    return Path(folder, "streammix", "token")


def user_token() -> str:
    """It is made by the first server or client that needs it."""
    path = user_token_file()
    try:
        if not path.exists():
            _create_token_file(path)
        status = path.stat()
        token = path.read_text(errors="replace").strip()
    except OSError as error:
        raise ConfigError(
            f"The token cannot be kept in {path} ({error.strerror}). Set XDG_STATE_HOME to a folder of your own, or "
            "set STREAMMIX_TOKEN, for both the server and its clients."
        ) from None
    remedy = "Delete it, and a new one is made; or set STREAMMIX_TOKEN for the server and its clients."
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise ConfigError(f"The token in {path} must be yours alone, but other users have access to it. {remedy}")
    if not _VISIBLE_ASCII.fullmatch(token):
        raise ConfigError(f"{path} does not hold a token. {remedy}")
    return token


def _create_token_file(path: Path) -> None:
    """A link appears whole and replaces nothing, so processes that start together all get the first one's token."""
    make_private_folder(path.parent)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # with mode 0600
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _given_token(token: str | None) -> str | None:
    """`token`, or else STREAMMIX_TOKEN. None if that is empty."""
    if token is None:
        token = os.environ.get("STREAMMIX_TOKEN", "")
    if isinstance(token, str):
        token = token.strip()  # one that was read from a file often ends in a newline
        if not token:
            return None
        if _VISIBLE_ASCII.fullmatch(token):
            return token
    raise ConfigError("The token must be ASCII text without spaces. `openssl rand -hex 32` makes one.")
