"""Make folders for copies of data that may be private."""

import os
from pathlib import Path

OWNER_ONLY = 0o700


def make_private_folder(folder: str | os.PathLike[str], mode: int = OWNER_ONLY) -> None:
    """Make `folder` and its missing parents for their owner alone. A folder that exists keeps its mode."""
    folder = Path(folder)
    try:
        folder.mkdir(mode, exist_ok=True)
    except FileNotFoundError:
        # mkdir(parents=True) would give the parents the default mode, which lets everyone in.
        make_private_folder(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)
