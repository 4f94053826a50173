"""Read from a response's headers how long the server asks us to wait."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

_LEAST_TIMESTAMP = 1e9  # a larger number of seconds is a Unix time, not a duration


def seconds_to_wait(status: int, headers: Mapping[str, str]) -> float:
    """0 if the headers, whose names are in lower case, ask for no pause."""
    now = _parse_date(headers.get("date", "")) or time.time()
    retry_after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        return float(retry_after)
    if retry_after:
        return max(0, _parse_date(retry_after) - now)
    reset = _quota_reset(status, headers)
    if reset > _LEAST_TIMESTAMP:
        return max(0, reset - now)
    return reset


def _quota_reset(status: int, headers: Mapping[str, str]) -> float:
    """`RateLimit` comes with every response, so only a quota that is used up counts, as in `"api";r=0;t=55`."""
    limit = headers.get("ratelimit", "")
    resets = re.findall(r"\br=0\s*;\s*t=([0-9]+)", limit) + re.findall(r"\bt=([0-9]+)\s*;\s*r=0\b", limit)
    if status == 429 and not resets:  # the spellings of earlier drafts of the standard
        resets = re.findall(r"\b(?:t|reset)=([0-9]+)", limit)[:1]
        resets += re.findall(r"^[0-9]+", headers.get("ratelimit-reset") or headers.get("x-ratelimit-reset", ""))
    return max(map(float, resets), default=0)


def _parse_date(header: str) -> float:
    """0 if it is no date."""
    try:
        date = parsedate_tz(header)
        return mktime_tz(date) if date else 0
    except (ValueError, OverflowError):
        return 0
