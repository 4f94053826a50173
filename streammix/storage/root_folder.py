"""The folder under which rows name their files. Data chooses a file in it, and never a host or another folder."""

import os
import posixpath
import re
from urllib.parse import quote, unquote

from streammix.errors import ConfigError, StorageError
from streammix.internals.clients import path_in
from streammix.storage.faults import DeniedError, MissingError, NotFoundError, RefusedError
from streammix.storage.files import is_http, is_local, redact, show
from streammix.storage.filesystems import filesystem_class
from streammix.storage.listing import normal_url
from streammix.storage.store import Store

_LONGEST_NAME = 1024  # bytes of a path, as in S3
_LONGEST_PART = 255
_UNSENDABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_CHOOSES_A_VERSION = re.compile(r"\?(versionid|generation)=", re.IGNORECASE)
_SEGMENT_OPTIONS = re.compile(r";[^/]*")  # some servers take "..;x" for ".."


class RootFolder:
    """`root` is a path or a URL. The query of an HTTP root, such as a signature, is sent with each file."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        if not isinstance(root, str | os.PathLike) or not os.fspath(root):
            raise ConfigError(f"root must be the folder that the paths start at, as a path or URL, but is {root!r}.")
        url = normal_url(root)
        self._query = ""
        if is_http(url) and "?" in url:
            url, _, query = url.partition("?")
            self._query = f"?{query}"
        if not is_local(url) and not url.partition("://")[2].strip("/"):
            raise ConfigError(f"root must name a bucket or a host, which the data may not choose, but is {url!r}.")
        self._prefix = url.rstrip("/") + "/"
        self._spellings = [self._prefix, redact(self._prefix)]
        if is_local(url):  # a manifest may have been written with the links resolved
            self._spellings.append(os.path.realpath(url).rstrip("/") + "/")
        self._had_a_page = False

    def __repr__(self) -> str:
        return show(self._prefix)

    @property
    def url(self) -> str:
        return self._prefix + self._query

    def url_of(self, path: str) -> str:
        """The URL of the file that a row names. Raises ValueError if the text leads anywhere else.

        A path is relative, or begins with the root. It is taken as it is spelled, so `*` and `%20` are part of a name.
        """
        name = posixpath.normpath(self._without_root(path))
        if _leads_outside(name) or _CHOOSES_A_VERSION.search(name):
            raise ValueError(
                f"its path {redact(path)!r:.200} leads outside root, which is {self}; give fetch a root that holds it"
            )
        if name == "." or _UNSENDABLE.search(name) or _is_too_long(name):
            raise ValueError(f"its path {redact(path)!r:.200} cannot be the name of a file")
        if is_http(self._prefix):
            return self._prefix + quote(name) + self._query
        url = self._prefix + name
        if _client_cuts_short(url, name):
            raise ValueError(f"its path {path!r:.200} has a ? or #, which the client of {self} cannot ask for")
        return url

    def check(self, store: Store) -> bool:
        """Raise a `StorageError` if the folder is missing. False where the store does not tell."""
        if is_http(self._prefix):
            return self._has_a_page(store)
        try:
            file = store.stat(self._prefix[:-1] or "/")
        except DeniedError:  # reading may be allowed where listing is not
            if is_local(self._prefix):
                raise
            return False
        except MissingError:
            raise self._missing_error() from None
        if file is not None:
            raise ConfigError(f"fetch's root must be a folder, but {show(file.url)} is a file.")
        if is_local(self._prefix) and _is_empty(self._prefix):
            raise StorageError(f"fetch's root, {self}, is empty. Check the path, and whether its disk is mounted.")
        return True

    def _has_a_page(self, store: Store) -> bool:
        """Most web servers have none for a folder, so only a page that has gone tells that the folder is missing."""
        try:
            store.stat(self.url)
        except NotFoundError as error:
            if error.is_of_bucket or self._had_a_page:
                raise self._missing_error() from None
            return False
        except (MissingError, RefusedError):
            return False
        self._had_a_page = True
        return True

    def _missing_error(self) -> MissingError:
        return MissingError(f"fetch's root, {self}, was not found. Check the path.")

    def _without_root(self, path: str) -> str:
        if is_local(self._prefix) and path.startswith(("/", "file:///")):
            path = posixpath.normpath("/" + path.removeprefix("file://").lstrip("/"))
        for prefix in self._spellings:
            if path.startswith(prefix):
                name = path.removeprefix(prefix).lstrip("/")
                return unquote(name) if is_http(prefix) else name
        if _URL.match(path):
            return "/"
        return path


def _leads_outside(name: str) -> bool:
    """Also as a server may read it that decodes it again, or takes a backslash for a slash."""
    while True:
        loosely_read = posixpath.normpath(_SEGMENT_OPTIONS.sub("", name.replace("\\", "/")))
        for reading in (name, loosely_read):
            if reading.partition("/")[0] in ("", ".."):
                return True
        decoded = unquote(name)
        if decoded == name:
            return False
        name = decoded


def _client_cuts_short(url: str, name: str) -> bool:
    """Azure's and FTP's drop all from a ? or # on, and so would read another file."""
    if is_local(url) or not ("?" in name or "#" in name):
        return False
    return not path_in(filesystem_class(url), url).endswith(name)


def _is_too_long(name: str) -> bool:
    encoded = name.encode()
    return len(encoded) > _LONGEST_NAME or max(map(len, encoded.split(b"/"))) > _LONGEST_PART


def _is_empty(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:  # its files may be readable all the same
        return False
