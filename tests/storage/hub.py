"""A loopback server with the Hugging Face Hub's listings, commits, redirects, expiring addresses and rate limits."""

import hashlib
import posixpath
import re
from collections import Counter
from contextlib import ExitStack
from urllib.parse import quote, unquote

from tests.storage.scripted import Scripted

TOKEN = "hf_dummy"
_PAGE = 2
_ROUTE = re.compile(r"(/api)?/datasets/owner/set/(tree|revision|resolve)/([^/?]+)/?([^?]*).*")


def _hash(kind, data):
    return hashlib.new(kind, data).hexdigest()


class Hub(ExitStack):
    """Holds hf://datasets/owner/set. `calls` counts by kind, and `hook(kind, asked)` may answer instead."""

    def __init__(self, files):
        super().__init__()
        self.commits, self.branches, self.calls, self.generation = {}, {}, Counter(), 0
        self.hook = lambda kind, asked: False
        self.commit(files)
        self.hub, self.cdn = self.enter_context(Scripted(self._hub)), self.enter_context(Scripted(self._cdn))
        self.options = {"endpoint": self.hub.url, "token": TOKEN}

    def commit(self, files, branch="main"):
        self.branches[quote(branch, safe="")] = commit = _hash("sha1", repr(files).encode())
        self.commits[commit] = files

    def expire_addresses(self):
        self.generation += 1

    def _hub(self, asked):
        if asked.headers.get("Authorization") != f"Bearer {TOKEN}":
            return asked.send(401)
        if "/owner/renamed/" in asked.path:
            return asked.send(307, Location=asked.path.replace("/renamed/", "/set/"))
        if not (route := _ROUTE.fullmatch(asked.path)):
            return asked.send(404)
        api, action, revision, path = route.groups()
        self.calls[kind := "api" if api else "resolve"] += 1
        if self.hook(kind, asked):
            return None
        commit, path = self.branches.get(revision, revision), unquote(path)
        if (files := self.commits.get(commit)) is None:
            return asked.send(404, X_Error_Code="RevisionNotFound")
        if action == "revision":
            return asked.send(200, {"sha": commit})
        if action == "tree":
            return self._tree(asked, files, path)
        if path not in files:
            return asked.send(404, X_Error_Code="EntryNotFound")
        contents = _hash("sha256", files[path])
        address = f"{self.cdn.url}/{commit}/{quote(path)}?Expires={self.generation}&Policy=a%2Fb%3D~"
        if "Range" in asked.headers:  # the Hub signs it into the address
            address = address.replace("?", f"?Range={quote(asked.headers['Range'])}&")
        return asked.send(302, Location=address, X_Linked_ETag=f'"{contents}"', X_Repo_Commit=commit)

    def _tree(self, asked, files, folder):
        entries = {}
        for path, data in files.items():
            if posixpath.dirname(path) == folder:
                lfs = {"oid": _hash("sha256", data), "size": len(data)}
                entries[path] = {"type": "file", "size": len(data), "oid": _hash("sha1", data), "lfs": lfs}
            elif path.startswith(f"{folder}/".lstrip("/")):
                entries[path[: path.index("/", len(folder) + 1)]] = {"type": "directory", "size": 0, "oid": "0"}
        if not entries:
            return asked.send(404, X_Error_Code="EntryNotFound")
        at, listed = int(asked.query.get("cursor", 0)), [{"path": path} | entry for path, entry in entries.items()]
        link = f'<{self.hub.url}{asked.path.partition("?")[0]}?cursor={at + _PAGE}>; rel="next"'
        return asked.send(200, listed[at : at + _PAGE], **{"Link": link} if listed[at + _PAGE :] else {})

    def _cdn(self, asked):
        self.calls["cdn"] += 1
        is_other_range = asked.query.get("Range") not in (None, asked.headers["Range"])
        is_signed = asked.path.endswith(f"Expires={self.generation}&Policy=a%2Fb%3D~") and not is_other_range
        if "Authorization" in asked.headers or not is_signed:
            return asked.send(403)
        _, commit, path = asked.name.split("/", 2)
        data = self.commits[commit][path]
        return self.hook("cdn", asked) or asked.send_file(data, ETag=f'"{_hash("sha3_256", data)}"')
