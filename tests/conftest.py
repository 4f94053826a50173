import gc
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")

# No test may reach past loopback, or be taken for a rank of the job that runs it.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ["no_proxy"] = f"127.0.0.1,localhost,{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
for name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)

# Tests run side by side, and OpenMP's idle threads would spin on the other test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

_LONGEST_TESTS = ("tests/examples/", "tests/test_packaging.py", "tests/environments/")


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no core waits for one of them at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST_TESTS))


def pytest_collection_finish():
    """Spare each garbage collection, also those in forked workers, a walk over all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_token_file(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def loopback_only():
    """A command prefix. Ray asks cloud metadata addresses where it runs, even with its usage statistics off."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Ray runs in a network namespace: needs unshare and ip")
    return prefix


@pytest.fixture
def ray_env():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, since it holds Unix sockets
        # With a cluster file, Ray does not try to detect the cloud.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",  # never join a cluster that is already running
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0, "TPU": 0}',
        }
