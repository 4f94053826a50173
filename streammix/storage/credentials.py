"""Tell when a cloud's credentials have been replaced.

The clouds' clients renew a token that expires. But they read their files and the environment only once, so a key that
another program writes there during a run would never reach them.
"""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

_VARIABLE_PREFIXES = {"s3": ("AWS_",), "gcs": ("GOOGLE_", "CLOUDSDK_"), "azure": ("AZURE_",)}


def credentials_version(family: str, options: Mapping[str, Any]) -> str:
    """A digest that changes with the variables and files from which this family's client takes its credentials."""
    if family not in _VARIABLE_PREFIXES:
        return ""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES[family])}
    # Variables such as GOOGLE_APPLICATION_CREDENTIALS name a file, and so may gcsfs's option `token`.
    paths = [*_usual_files(family), *variables.values()]
    if isinstance(options.get("token"), str):
        paths.append(options["token"])
    state = sorted(variables.items()), [_contents(path) for path in sorted(paths)]
    return hashlib.blake2b(ascii(state).encode(), digest_size=16).hexdigest()


def _usual_files(family: str) -> list[str]:
    if family == "s3":
        return ["~/.aws/credentials", "~/.aws/config", "~/.boto"]
    if family == "gcs":
        folder = os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")
        return [f"{folder}/application_default_credentials.json"]
    return []  # Azure's client asks the `az` command for each new token


def _contents(path: str) -> bytes:
    """Empty if it names no file."""
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(1 << 20)
    except OSError:
        return b""
