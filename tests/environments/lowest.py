"""Prints what users install, each at the lower bound that pyproject.toml gives it.

torch is left out: for Linux, its older releases come only as CUDA builds of several GB.
"""

import re
import tomllib
from pathlib import Path

_FOR_DEVELOPERS = {"benchmarks", "dev", "test"}


def pins():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name not in _FOR_DEVELOPERS]
    requirements = [one for group in (project["dependencies"], *extras) for one in group]
    return [one.replace(">=", "==", 1) for one in requirements if not re.match(r"(torch|streammix)(?![\w-])", one)]


if __name__ == "__main__":
    print("\n".join(pins()))
