"""Turn a storage client's error, once it has proved lasting, into one that tells the user the cause and the remedy."""

from streammix.errors import StorageError
from streammix.storage import faults
from streammix.storage.faults import DeniedError, MissingError, NotFoundError, OutageError, PageError, RefusedError
from streammix.storage.files import is_local, show

_ARCHIVED = "is archived. Restore it to a storage class that can be read at once."
_BY_ERROR_CODE = {
    "InvalidObjectState": _ARCHIVED,
    "BlobArchived": _ARCHIVED,
    "RequestTimeTooSkewed": "was refused, because this machine's clock is too far from the server's. Set the clock.",
}
_LOCAL_KINDS: dict[type, type[StorageError]] = {PermissionError: DeniedError, NotADirectoryError: NotFoundError}


def error_for_user(url: str, error: BaseException, retry_seconds: float) -> StorageError:
    """It replaces `error`, whose text may hold a signed URL."""
    shown, cause = show(url), faults.describe(error)
    status, code = faults.status_of(error), faults.code_of(error)
    if status == 404 or isinstance(error, FileNotFoundError):
        missing = NotFoundError(f"{shown} was not found{' (404)' if status else ''}. Check the path or the pattern.")
        missing.is_of_bucket = code in ("NoSuchBucket", "ContainerNotFound")
        return missing
    if is_local(url):
        kind = _LOCAL_KINDS.get(type(error), StorageError)
        return kind(f"{shown} could not be used ({cause}). Check the path, its permissions and the disk.")
    if code in _BY_ERROR_CODE:
        return StorageError(f"{shown} {_BY_ERROR_CODE[code]}")
    if faults.is_bad_certificate(error):
        variable = "AWS_CA_BUNDLE" if url.startswith("s3") else "SSL_CERT_FILE"
        return StorageError(
            f"{shown} has a certificate that cannot be trusted ({cause}). Check the host's name. For an "
            f"authority of your own, set {variable} to its certificate's file before Python starts."
        )
    if faults.lacks_credentials(error):
        anonymous = '{"token": "anon"}' if url.startswith(("gs:", "gcs:")) else '{"anon": True}'
        return StorageError(
            f"{shown} needs credentials, which could not be had or renewed ({cause}). Log in again, or give "
            f"them in storage_options. A public bucket takes storage_options={anonymous}."
        )
    if status == 407 or any("Proxy" in name for name in faults.names_of(error)):
        return StorageError(
            f"{shown} could not be reached through the proxy ({cause}). Check http_proxy and https_proxy, "
            "as in http://user:password@host:port, or add the store's host to no_proxy."
        )
    if isinstance(error, PageError):
        return MissingError(f"{shown} gives a web page, not a file. Check the address, and whether it needs a login.")
    if faults.is_transient(error):
        kind = StorageError if status == 500 else OutageError  # some hosts answer every missing path with 500
        return kind(
            f"{shown} stayed unreachable for {retry_seconds:g} s ({cause}). Check the address and the service, "
            "or raise Limits(retry_seconds=..., stall_seconds=...)."
        )
    says_denied = str(error).startswith(("Forbidden", "530 "))  # gcsfs and ftplib tell it only in words
    if status in (401, 403) or isinstance(error, PermissionError) or says_denied:
        return DeniedError(
            f"{shown}: access was denied{f' ({status})' if status else ''}. Check the permissions and the credentials "
            "in storage_options, and whether a signed URL has expired."
        )
    kind = RefusedError if status else StorageError
    return kind(f"{shown} could not be used ({cause}). Check the address and storage_options.")
