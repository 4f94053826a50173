"""The README's example on the Pythons and libraries that users have. `make environments` installs them."""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.environments.lowest import pins
from tests.storage.hub import Hub
from tests.support.bucket import Bucket
from tests.support.servers import Azurite, GcsEmulator, Moto, require

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
# Runs the example on the disk and then at each place, and prints those that gave the same last batch and state.
AT_EACH_PLACE = """
import sys, streammix, torch
shards, ends = streammix.Shards, []
for base, options in [("shards", {{}}), *{places!r}]:
    streammix.Shards = lambda path, **given: shards(path.replace("shards", base, 1), **given, **options)
    exec({example!r}, names := {{}})
    ends.append(names)
    assert len(names["images"]) == 126 and names["state"] == ends[0]["state"]
    assert torch.equal(names["images"], ends[0]["images"]) and torch.equal(names["labels"], ends[0]["labels"])
    print(base, flush=True)
"""


def run(environment, *arguments):
    python = ROOT / "build" / environment / "bin/python"
    require((ROOT / "build" / environment / ".made").exists(), "`make environments`")
    variables = os.environ | {"HF_HUB_OFFLINE": "0"}  # the only Hub that is named is ours
    done = subprocess.run([python, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_example_runs(environment, places):
    ran = run(environment, "-c", AT_EACH_PLACE.format(places=places, example=EXAMPLE))
    assert ran.split() == ["shards", *(base for base, _ in places)]


@pytest.mark.parametrize("environment", ["conda", "lowest"])
def test_the_example_runs_from_a_disk_a_bucket_and_the_cache(environment, tmp_path):
    with Bucket(ROOT / "shards") as bucket:
        assert_example_runs(environment, [(bucket.url, {}), (bucket.url, {"cache": str(tmp_path)})])
    assert any(tmp_path.rglob("*.0"))


def test_the_example_runs_from_each_store_on_the_lowest_clients():
    files = {path.relative_to(ROOT / "shards").as_posix(): path.read_bytes() for path in ROOT.glob("shards/*/*.tar")}
    with ExitStack() as stack:
        servers = [stack.enter_context(kind()) for kind in (Moto, GcsEmulator, Azurite)]
        places = [(server.upload(ROOT / "shards"), {"storage_options": server.options}) for server in servers]
        places.append(("hf://datasets/owner/set", {"storage_options": stack.enter_context(Hub(files)).options}))
        assert_example_runs("lowest", places)


def test_the_docstrings_and_the_commands_run_on_the_lower_bounds():
    doctests = "--doctest-modules", "streammix", "--ignore=streammix/integrations"  # users bring their own trainer
    assert " passed" in run("lowest", "-m", "pytest", "-q", "-p", "no:cacheprovider", *doctests)
    assert "handwritten" in run("lowest", "-m", "streammix", "plan", "shards/mix.toml")


def test_what_is_installed_is_what_pyproject_names_now():
    run("lowest", "-m", "pip", "install", "--dry-run", "--no-index", "--no-deps", "--isolated", *pins())
