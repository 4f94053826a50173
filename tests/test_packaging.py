"""The package as a user installs it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import cache
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.docs.pages import ROOT, blocks_of

pytestmark = pytest.mark.slow

EXTRAS = {
    "s3": "import s3fs",
    "gcs": "import gcsfs",
    "azure": "import adlfs",
    "hf": "import huggingface_hub.hf_file_system, streammix.storage.hub",
    "parquet": "import pyarrow.parquet, streammix.formats.parquet.groups",
    "audio": "import av",
    "video": "import av",
    "serve": "import prometheus_client, streammix.service.server",
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """Built from the source distribution, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, cwd=folder)
    (path,) = (folder / "dist").glob("*.whl")
    return path


@cache
def top_names(name):
    """What a distribution put into site-packages. torch lists over ten thousand files."""
    return {file.parts[0] for file in distribution(name).files} - {"..", "__pycache__"}


def needed_by(package, extra="", seen=None):
    """The installed distributions that it requires, directly or not."""
    seen = set() if seen is None else seen
    for need in map(Requirement, package.requires or ()):
        for wanted in {"", *need.extras} if not need.marker or need.marker.evaluate({"extra": extra}) else ():
            if (need.name, wanted) not in seen:
                seen.add((need.name, wanted))
                yield (needed := distribution(need.name))
                yield from needed_by(needed, wanted, seen)


class Installed:
    """In a new environment. It borrows torch and the rest from this one, but only what its own metadata requires."""

    def __init__(self, folder, requirement):
        self.folder, self.programs = folder, folder / "venv/bin"
        venv.create(folder / "venv", symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", self.programs / "python"]
        run(*pip, "install", "--no-deps", requirement, cwd=folder)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        [self.package] = distributions(name="streammix", path=[str(self.packages)])

    def run(self, code, extra=""):
        (borrowed := self.folder / f"borrowed-{extra}").mkdir(exist_ok=True)
        for needed in needed_by(self.package, extra):
            for top in top_names(needed.name):
                if not (borrowed / top).is_symlink():
                    (borrowed / top).symlink_to(needed.locate_file(top))
        (self.packages / "borrowed.pth").write_text(str(borrowed))
        return run(self.programs / "python", "-I", "-c", code, cwd=self.folder)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shutil.copytree(ROOT / "shards", tmp_path / "shards")
    return tmp_path


def assert_runs_the_readmes_example_and_its_command_and_is_typed(installed):
    example = blocks_of(ROOT / "README.md")[0].code
    report = "from streammix import *\nimport streammix\nprint(streammix.__file__, *images.shape, state['step'])"

    location, *numbers = installed.run(example + report).split()

    assert Path(location).parent == installed.packages / "streammix"
    assert numbers == ["126", "8", "8", "100"]
    assert (installed.packages / "streammix/py.typed").exists()
    assert "handwritten" in run(installed.programs / "streammix", "plan", "shards/mix.toml", cwd=installed.folder)


def test_the_wheel_works_with_no_extra_and_each_extra_brings_what_it_needs(folder):
    installed = Installed(folder, wheel(folder))

    assert_runs_the_readmes_example_and_its_command_and_is_typed(installed)
    assert set(installed.package.metadata.get_all("Provides-Extra")) == {*EXTRAS, "test", "dev", "benchmarks"}
    for extra, imports in EXTRAS.items():
        installed.run(imports, extra)
        with pytest.raises(AssertionError, match="ModuleNotFoundError"):
            installed.run(imports)


def test_it_installs_from_git(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")

    assert_runs_the_readmes_example_and_its_command_and_is_typed(Installed(folder, f"git+{ROOT.as_uri()}"))
