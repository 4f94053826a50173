"""One fsspec filesystem for each process, protocol and set of options."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from streammix.errors import ConfigError
from streammix.internals.clients import forget_event_loop, options_in
from streammix.storage.proxies import Proxies
from streammix.storage.sessions import new_session, session_options

_FAMILIES = {"s3a": "s3", "gs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure", "https": "http"}
_PACKAGES = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs", "hf": "huggingface_hub"}
_READING_AHEAD = {"block_size", "blocksize", "cache_options", "cache_type", "fill_cache"}
_FSSPEC_OWN = {"batch_size", "listings_expiry_time", "max_paths", "skip_instance_cache", "use_listings_cache"}

# Entries inherited through fork are never dropped: collecting one in the child closes the parent's connections.
_OPEN: dict[tuple[int, str], Any] = {}

os.register_at_fork(after_in_child=forget_event_loop)


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def family_of(url: str) -> str:
    """One name for the protocols that one client speaks."""
    return _FAMILIES.get(protocol := protocol_of(url), protocol)


def filesystem(url: str, options: Mapping[str, Any], stall_seconds: float, proxies: Proxies) -> Any:
    kind = _class_of(url)
    options = options_in(kind, url) | dict(options)
    key = os.getpid(), repr((protocol_of(url), options, stall_seconds, proxies))
    return _OPEN.get(key) or _OPEN.setdefault(key, _build(kind, family_of(url), options, stall_seconds, proxies))


def another(fs: Any) -> Any:
    """Like `fs`, with a connection of its own."""
    return type(fs)(*fs.storage_args, **fs.storage_options | {"skip_instance_cache": True})


def forget(fs: Any) -> None:
    for key in [key for key, known in list(_OPEN.items()) if known is fs]:
        _OPEN.pop(key, None)


def idle_options(url: str, options: Mapping[str, Any]) -> set[str]:
    """The options that have no effect on reading `url`. The clients that are left out here refuse unknown ones."""
    if protocol_of(url) == "file":
        return set(options)
    idle = {name for name in options if name.removeprefix("default_") in _READING_AHEAD}
    if family_of(url) in ("gcs", "azure", "hf"):
        known = {name for kind in _class_of(url).__mro__ for name in inspect.signature(kind.__init__).parameters}
        # adlfs hands the rest to Azure's default credential, whose options begin or end like these.
        passed_on = {name for name in options if name.startswith("exclude_") or name.endswith(("_id", "authority"))}
        idle |= options.keys() - known - _FSSPEC_OWN - (passed_on if family_of(url) == "azure" else set())
    return idle


def _class_of(url: str) -> Any:
    import fsspec

    protocol, family = protocol_of(url), family_of(url)
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise ConfigError(f"{protocol}:// needs a package that is not installed. {_remedy(family) or error}") from None
    except ValueError:
        if remedy := _remedy(family):  # abfss is known only once adlfs has announced it
            raise ConfigError(f"{protocol}:// needs a package that is not installed. {remedy}") from None
        raise ConfigError(f"{protocol!r} is not a protocol that fsspec knows. Check the URL's spelling.") from None
    if kind.__module__.startswith("gcsfs."):  # its default class opens a gRPC channel, which does not survive a fork
        return next(base for base in kind.__mro__ if base.__module__ == "gcsfs.core")
    return kind


def _remedy(family: str) -> str | None:
    package = _PACKAGES.get(family)
    return package and f"Run `pip install {package}`, which is what the extra streammix[{family}] holds."


def _build(kind: Any, family: str, options: dict[str, Any], stall_seconds: float, proxies: Proxies) -> Any:
    if family == "s3":
        # Inner retries would multiply ours and overrun the time budget.
        ours = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
        ours |= {"connect_timeout": stall_seconds, "read_timeout": stall_seconds}
        options["config_kwargs"] = ours | (options.get("config_kwargs") or {})
    elif family == "http" and "get_client" not in options:
        options["get_client"] = new_session
        options["client_kwargs"] = session_options(options.get("client_kwargs") or {}, stall_seconds, proxies)
    elif family == "gcs":
        options["session_kwargs"] = session_options(options.get("session_kwargs") or {}, stall_seconds, proxies)
    fs = kind(**{"skip_instance_cache": True, "use_listings_cache": family == "hf"} | options)
    if family == "s3":
        fs.retries = 1
    return fs
