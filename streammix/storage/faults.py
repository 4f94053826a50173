"""Tell transient faults, which are worth a retry, from lasting ones.

Each storage client raises its own classes, and most clients are optional. So errors are told by the names of their
classes, by their HTTP status, and by the store's error code, such as S3's `ExpiredToken`.
"""

from collections.abc import Iterator, Mapping

from streammix.errors import StorageError
from streammix.storage.files import File, printable, redact, show
from streammix.storage.rate_limits import seconds_to_wait

_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError"),  # Python
    *("ClientConnectionError", "ClientPayloadError", "HttpProcessingError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    "TransportError",  # httpx
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
    *("error_temp", "error_reply", "EOFError"),  # ftplib
}
# Classes and S3's codes that say that credentials could not be had or renewed.
_NO_CREDENTIALS = {
    *("NoCredentialsError", "CredentialRetrievalError", "TokenRetrievalError", "MetadataRetrievalError"),
    *("ExpiredToken", "TokenRefreshRequired", "IDPCommunicationError"),
    *("RefreshError", "CredentialUnavailableError", "CredentialsError"),
    "PartialCredentialsError",  # the file is being rewritten
}
# S3 sends these codes with status 400. Here is the status that they mean.
_MEANT_STATUS = {"RequestTimeout": 408, "Throttling": 429, "ThrottlingException": 429, "RequestLimitExceeded": 429}


class MissingError(StorageError):
    """The file does not exist, or these credentials may not see it."""


class NotFoundError(MissingError):
    """The store has said that there is no such file."""

    is_of_bucket = False  # it has said that there is no such bucket either


class RefusedError(StorageError):
    """The server has answered with an error status that has no class of its own."""


class OutageError(StorageError):
    """The store has not answered in time, so nothing is known of the file."""


class DeniedError(MissingError):
    """These credentials may not see it."""


class StatusError(Exception):
    """An HTTP response with an error status. `code` is the store's error code, if the body gives one."""

    def __init__(self, status: int, headers: Mapping[str, str], code: str = "") -> None:
        super().__init__(f"status {status} {code}".strip())
        self.status, self.headers, self.error_code = status, headers, code


class PageError(Exception):
    """A web page came in place of the file."""


class CredentialsError(Exception):
    """Credentials that were accepted before have been refused."""


def changed_error(file: File) -> StorageError:
    return StorageError(
        f"{show(file.url)} changed while it was in use. Put the original back and resume from the last state, "
        "or start afresh on the new shards."
    )


def describe(error: BaseException) -> str:
    """Its class and text, without the secrets of any URL in it."""
    return printable(redact(f"{type(error).__name__}: {error}"))


def is_transient(error: BaseException) -> bool:
    if is_bad_certificate(error):
        return False
    status, names = status_of(error), names_of(error)
    if status is None or "HttpProcessingError" in names:  # aiohttp reports a garbled response as a 400
        return bool(names & _TRANSIENT_CLASSES)
    return is_transient_status(status)


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def may_be_a_mistake(error: BaseException) -> bool:
    """At the start this is likely a mistake in the set-up. Where the same request has worked, it is likely to pass."""
    return isinstance(error, PageError) or lacks_credentials(error)


def lacks_credentials(error: BaseException) -> bool:
    names = names_of(error)
    if names & _NO_CREDENTIALS:
        return True
    # Azure has one class for two things. With a status, the store refused the credentials; without, there were none.
    return "ClientAuthenticationError" in names and not status_of(error)


def is_bad_certificate(error: BaseException) -> bool:
    link: BaseException | None = error
    while link is not None:
        if "SSLCertVerificationError" in _class_names(link):
            return True
        link = link.__cause__ or link.__context__
    return False


def pause_asked(error: BaseException) -> float:
    """The seconds that the server asks us to wait before the next request, or 0."""
    status = status_of(error)
    if status and (is_transient_status(status) or status == 403):
        return seconds_to_wait(status, _headers_of(error))
    return 0


def names_of(error: BaseException) -> set[str]:
    """The names of its classes and of its causes' classes, and the store's error code."""
    return {name for link in _with_causes(error) for name in _class_names(link)} | {code_of(error)}


def code_of(error: BaseException) -> str:
    """The store's error code, or an empty string."""
    for link in _with_causes(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            return str(response.get("Error", {}).get("Code", ""))
        code = getattr(link, "error_code", None)
        if code:
            return str(getattr(code, "value", code))  # Azure's is an enum
    return ""


def status_of(error: BaseException) -> int | None:
    """The HTTP error status behind it, if there is one."""
    code = code_of(error)
    if code in _MEANT_STATUS:
        return _MEANT_STATUS[code]
    for link in _with_causes(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            candidates = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            candidates = [getattr(one, name, None) for one in (link, response) for name in ("status", "status_code")]
            candidates.append(vars(link).get("code"))
        for status in candidates:
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _headers_of(error: BaseException) -> dict[str, str]:
    for link in _with_causes(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(link, "headers", None) or getattr(response, "headers", None)
        if headers:
            return {name.lower(): value for name, value in headers.items()}
    return {}


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _class_names(error: BaseException) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]
