"""Which proxy the environment names for a URL."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from urllib import request
from urllib.parse import urlsplit

from streammix.errors import ConfigError
from streammix.storage.files import show

Proxies = Mapping[str, str]  # by scheme, and "no" for the exempt hosts


def proxies_in_environment() -> Proxies:
    """Empty unless a proxy is named. Asking takes as long as a tenth of a request, so callers keep the answer."""
    found = request.getproxies_environment()
    named = {scheme: found[scheme] for scheme in ("http", "https") if scheme in found}
    if not named:
        return {}
    return named | {"no": found.get("no", "")}


def proxy_for(url: str, proxies: Proxies) -> str | None:
    parts = urlsplit(url)
    proxy = proxies.get(parts.scheme)
    if not proxy or _is_exempt(parts.hostname or "", parts.port, proxies):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise ConfigError(
            f"{parts.scheme}_proxy is {show(proxy)}, which is not an HTTP proxy. Name one, or add "
            f"{parts.hostname} to no_proxy."
        )
    return proxy


def _is_exempt(host: str, port: int | None, proxies: Proxies) -> bool:
    for name in proxies["no"].split(","):
        with suppress(ValueError):  # as curl does, no_proxy may hold a network such as 10.0.0.0/8
            if ipaddress.ip_address(host) in ipaddress.ip_network(name.strip(), strict=False):
                return True
    address = f"{host}:{port}" if port else host
    return bool(request.proxy_bypass_environment(address, proxies))  # type: ignore[attr-defined]
