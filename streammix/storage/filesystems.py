"""One fsspec filesystem for each process, protocol and set of options."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from streammix.errors import ConfigError
from streammix.internals.clients import forget_event_loop, options_in
from streammix.storage.credentials import credentials_version
from streammix.storage.proxies import Proxies
from streammix.storage.redirects import guarded_session
from streammix.storage.sessions import new_session, session_options

_FAMILIES = {"s3a": "s3", "gs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure", "https": "http"}
_PACKAGES = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs", "hf": "huggingface_hub"}


class _Client(NamedTuple):
    fs: Any
    credentials: str  # their version, just before `fs` was made


# By process and options. Those inherited through fork are never dropped: when the child collects one, that closes the
# parent's connections.
_clients: dict[tuple[int, str], _Client] = {}

os.register_at_fork(after_in_child=forget_event_loop)


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def family_of(url: str) -> str:
    """One name for the protocols that one client speaks."""
    protocol = protocol_of(url)
    return _FAMILIES.get(protocol, protocol)


def filesystem(
    url: str, options: Mapping[str, Any], stall_seconds: float, proxies: Proxies, check_credentials: bool = False
) -> Any:
    """This process's filesystem for the URL.

    Args:
        check_credentials: make a new one if the credentials have been replaced since it was made.
    """
    kind, family = filesystem_class(url), family_of(url)
    options = options_in(kind, url) | dict(options)
    key = os.getpid(), repr((protocol_of(url), options, stall_seconds, proxies))
    client = _clients.get(key)
    if client and not check_credentials:
        return client.fs
    credentials = credentials_version(family, options)
    if client and client.credentials == credentials:
        return client.fs
    if client:
        forget(client.fs)
    fs = _build(kind, family, options, stall_seconds, proxies)
    return _clients.setdefault(key, _Client(fs, credentials)).fs


def with_own_connection(fs: Any) -> Any:
    """A new filesystem with the options of `fs`."""
    return type(fs)(*fs.storage_args, **fs.storage_options | {"skip_instance_cache": True})


def forget(fs: Any) -> None:
    """The next request makes a new filesystem in its place."""
    for key, client in list(_clients.items()):
        if client.fs is fs:
            _clients.pop(key, None)


def filesystem_class(url: str) -> Any:
    import fsspec

    protocol, family = protocol_of(url), family_of(url)
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        if family in _PACKAGES:  # a ValueError too, since fsspec knows abfss only once adlfs has announced it
            remedy = f"Run `pip install {_PACKAGES[family]}`, which is what the extra streammix[{family}] holds."
        elif isinstance(error, ImportError):
            remedy = str(error)
        else:
            raise ConfigError(f"{protocol!r} is not a protocol that fsspec knows. Check the URL's spelling.") from None
        raise ConfigError(f"{protocol}:// needs a package that is not installed. {remedy}") from None
    if kind.__module__.startswith("gcsfs."):  # its default class opens a gRPC channel, which does not survive a fork
        return next(base for base in kind.__mro__ if base.__module__ == "gcsfs.core")
    return kind


def _build(kind: Any, family: str, options: dict[str, Any], stall_seconds: float, proxies: Proxies) -> Any:
    if family == "s3":
        defaults = {
            "max_pool_connections": 64,
            "retries": {"total_max_attempts": 1},  # inner retries would multiply ours and overrun the time budget
            "connect_timeout": stall_seconds,
            "read_timeout": stall_seconds,
        }
        options["config_kwargs"] = defaults | (options.get("config_kwargs") or {})
    elif family == "http":
        if "get_client" not in options:
            options["client_kwargs"] = session_options(options.get("client_kwargs") or {}, stall_seconds, proxies)
        options["get_client"] = partial(guarded_session, options.get("get_client", new_session))
    elif family == "gcs":
        options["session_kwargs"] = session_options(options.get("session_kwargs") or {}, stall_seconds, proxies)
    fs = kind(**{"skip_instance_cache": True, "use_listings_cache": family == "hf"} | options)
    if family == "s3":
        fs.retries = 1
    return fs
