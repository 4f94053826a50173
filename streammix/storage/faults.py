"""Tell passing faults from lasting ones, across the client libraries of the back ends."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from streammix.errors import StorageError
from streammix.storage.files import File, is_local, printable, redact

# By class name, since most of these libraries are optional: builtins, aiohttp, botocore, httpx, azure and ftplib.
_PASSING = {
    *("ConnectionError", "TimeoutError"),
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),
    "TransportError",
    *("ServiceRequestError", "ServiceResponseError"),
    *("error_temp", "error_reply", "EOFError"),
}
# Classes and S3's codes that say that credentials could not be had or renewed.
_CREDENTIALS = {
    *("NoCredentialsError", "CredentialRetrievalError", "TokenRetrievalError", "MetadataRetrievalError"),
    *("ExpiredToken", "TokenRefreshRequired", "IDPCommunicationError"),
    *("RefreshError", "CredentialUnavailableError", "CredentialsError"),
    "PartialCredentialsError",  # the file is being rewritten
}
_SENT_AS_400 = {"RequestTimeout": 408, "Throttling": 429, "ThrottlingException": 429, "RequestLimitExceeded": 429}
_ARCHIVED = "is archived. Restore it to a storage class that can be read at once."
_CAUSES = {
    "InvalidObjectState": _ARCHIVED,
    "BlobArchived": _ARCHIVED,
    "RequestTimeTooSkewed": "was refused, because this machine's clock is too far from the server's. Set the clock.",
}


class MissingError(StorageError):
    """The file does not exist, or these credentials may not see it."""


class DeniedError(MissingError):
    """These credentials may not see it."""


class StatusError(Exception):
    """An HTTP answer that holds no file. `code` is the one in a store's page of error."""

    def __init__(self, status: int, headers: Mapping[str, str], code: str = "") -> None:
        super().__init__(f"status {status} {code}".strip())
        self.status, self.headers, self.error_code = status, headers, code


class PageError(Exception):
    """A web page came in place of the file."""


class CredentialsError(Exception):
    """Credentials that have been accepted were refused."""


def _chain(error: BaseException | None, contexts: bool = False) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (error.__context__ if contexts else None)


def kinds_of(error: BaseException) -> set[str]:
    """The names of its classes and of its causes', and the store's code for it."""
    return {kind.__name__ for link in _chain(error) for kind in type(link).__mro__} | {_code_of(error)}


def _code_of(error: BaseException) -> str:
    for link in _chain(error):
        if isinstance(response := getattr(link, "response", None), dict):
            return str(response.get("Error", {}).get("Code", ""))
        if code := getattr(link, "error_code", None):
            return str(getattr(code, "value", code))
    return ""


def status_of(error: BaseException) -> int | None:
    if status := _SENT_AS_400.get(_code_of(error)):
        return status
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            found = [getattr(holder, name, None) for holder in (link, response) for name in ("status", "status_code")]
            found.append(vars(link).get("code"))
        for status in found:
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _headers_of(error: BaseException) -> dict[str, str]:
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(link, "headers", None) or getattr(response, "headers", None)
        if headers:
            return {name.lower(): value for name, value in headers.items()}
    return {}


def is_passing_status(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _is_bad_certificate(error: BaseException) -> bool:
    kinds = {kind.__name__ for link in _chain(error, contexts=True) for kind in type(link).__mro__}
    return "SSLCertVerificationError" in kinds


def is_passing(error: BaseException) -> bool:
    if _is_bad_certificate(error):
        return False
    status, kinds = status_of(error), kinds_of(error)
    if status is None or "HttpProcessingError" in kinds:  # aiohttp reports a garbled answer as a 400
        return bool(kinds & _PASSING)
    return is_passing_status(status)


def is_doubtful(error: BaseException) -> bool:
    """Whether it is likely a mistake in the set-up at first, but likely to pass where the same request has worked."""
    return isinstance(error, PageError) or _lacks_credentials(error)


def _lacks_credentials(error: BaseException) -> bool:
    kinds = kinds_of(error)
    # With a status, Azure's is the store's refusal of the credentials, and without one a failure to get them.
    return bool(kinds & _CREDENTIALS) or ("ClientAuthenticationError" in kinds and not status_of(error))


def pause_asked(error: BaseException) -> float:
    """The seconds that the server asks for before the next request, or 0."""
    status = status_of(error)
    if not status or not (is_passing_status(status) or status == 403):
        return 0
    headers = _headers_of(error)
    now = _time_in(headers.get("date", "")) or time.time()
    if after := headers.get("retry-after", "").strip():
        return max(0, float(after) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after) else _time_in(after) - now)
    # RateLimit comes with every answer, so only a quota that is used up counts. Its drafts spell it in three ways.
    limit = headers.get("ratelimit", "")
    resets = [*re.findall(r"\br=0\s*;\s*t=([0-9]+)", limit), *re.findall(r"\bt=([0-9]+)\s*;\s*r=0\b", limit)]
    if status == 429 and not resets:
        resets = re.findall(r"\b(?:t|reset)=([0-9]+)", limit)[:1]
        resets += re.findall(r"^[0-9]+", headers.get("ratelimit-reset") or headers.get("x-ratelimit-reset", ""))
    reset = max(map(float, resets), default=0)
    return max(0, reset - now) if reset > 1e9 else reset  # some give the time of day


def _time_in(header: str) -> float:
    with suppress(ValueError, OverflowError):
        return mktime_tz(date) if (date := parsedate_tz(header)) else 0
    return 0


def describe(error: BaseException) -> str:
    return printable(redact(f"{type(error).__name__}: {error}"))


def lasting(url: str, error: BaseException, seconds: float) -> StorageError:
    """The error for the user. It replaces `error`, whose text may hold a signed URL."""
    shown, status, kinds = printable(redact(url)), status_of(error), kinds_of(error)
    if status == 404 or isinstance(error, FileNotFoundError):
        return MissingError(f"{shown} was not found{' (404)' if status else ''}. Check the path or the pattern.")
    if is_local(url):
        kind = DeniedError if isinstance(error, PermissionError) else StorageError
        return kind(f"{shown} could not be used ({describe(error)}). Check the path, its permissions and the disk.")
    if cause := _CAUSES.get(_code_of(error)):
        return StorageError(f"{shown} {cause}")
    if _is_bad_certificate(error):
        variable = "AWS_CA_BUNDLE" if url.startswith("s3") else "SSL_CERT_FILE"
        return StorageError(
            f"{shown} has a certificate that cannot be trusted ({describe(error)}). Check the host's name. For an "
            f"authority of your own, set {variable} to its certificate's file before Python starts."
        )
    if _lacks_credentials(error):
        anonymous = '{"token": "anon"}' if url.startswith("g") else '{"anon": True}'
        return StorageError(
            f"{shown} needs credentials, which could not be had or renewed ({describe(error)}). Log in again, or give "
            f"them in storage_options. A public bucket takes storage_options={anonymous}."
        )
    if status == 407 or any("Proxy" in kind for kind in kinds):
        return StorageError(
            f"{shown} could not be reached through the proxy ({describe(error)}). Check http_proxy and https_proxy, "
            "as in http://user:password@host:port, or add the store's host to no_proxy."
        )
    if isinstance(error, PageError):
        return MissingError(f"{shown} gives a web page, not a file. Check the address, and whether it needs a login.")
    if is_passing(error):
        return StorageError(
            f"{shown} stayed unreachable for {seconds:g} s ({describe(error)}). Check the address and the service, "
            "or raise Limits(retry_seconds=..., stall_seconds=...)."
        )
    if status in (401, 403) or isinstance(error, PermissionError) or str(error).startswith(("Forbidden", "530 ")):
        return DeniedError(
            f"{shown}: access was denied{f' ({status})' if status else ''}. Check the permissions and the credentials "
            "in storage_options, and whether a signed URL has expired."
        )
    return StorageError(f"{shown} could not be used ({describe(error)}). Check the address and storage_options.")


def changed(file: File) -> StorageError:
    return StorageError(
        f"{printable(file.shown)} changed while it was in use. Put the original back and resume from the last state, "
        "or start afresh on the new shards."
    )
