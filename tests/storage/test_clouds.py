"""Credentials, policies, versions and encodings, as the clouds' stores have them."""

import gzip
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from streammix import Limits, Shards
from streammix.errors import StorageError
from tests.storage.scripted import KEYS, S3, SHARD, Gcs, is_read, keys, times


def refuse(status, code):
    return lambda asked: asked.send(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("InvalidObjectState", "is archived. Restore"),
        ("RequestTimeTooSkewed", "Set the clock"),
        ("AccessDenied", "credentials"),
    ],
)
@pytest.mark.parametrize("when", [is_read, lambda asked: True], ids=["read", "look-up"])
def test_each_of_s3s_403s_gets_its_own_advice(code, advice, when):
    with S3(lambda asked: when(asked) and refuse(403, code)(asked)) as server:
        for url, options in ("s3://bucket/data/0.tar", server.options), (f"{server.url}/0.tar?Signature=a", None):
            with pytest.raises(StorageError, match=advice) as caught:
                keys(url, storage_options=options)
            assert ("credentials" in str(caught.value)) == (code == "AccessDenied")


@pytest.mark.parametrize("code", ["ExpiredToken", "ThrottlingException", "RequestTimeout"])
def test_s3s_400s_that_pass_are_retried(code):
    with S3(times(4, refuse(400, code), is_read)) as server:
        assert keys("s3://bucket/data", storage_options=server.options) == KEYS


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """Its credentials expire so soon that each request renews them. A renewal fails for each line in `failures`."""
    soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    keys = {"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy", "SessionToken": "a", "Expiration": soon}
    (failures := tmp_path / "failures").touch()
    (tmp_path / "renew").write_text(f"[ -s {failures} ] && sed -i 1d {failures} && exit 1\necho '{json.dumps(keys)}'")
    (tmp_path / "config").write_text(f"[profile renewed]\ncredential_process = sh {tmp_path}/renew\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return failures


def test_failed_renewals_are_retried_in_a_run_but_soon_told_at_its_start(profile):
    with S3() as server:
        options = {"storage_options": {"profile": "renewed", "endpoint_url": server.url}, "index": False}
        source = Shards("s3://bucket/data/0.tar", **options)
        profile.write_text("\n" * 4)
        assert len(list(source)) == len(KEYS)
        assert not profile.read_text()
        profile.write_text("\n" * 1000)
        with pytest.raises(StorageError, match="Log in again"):
            Shards("s3://bucket/data/0.tar", limits=Limits(retry_seconds=10**6), **options)


def test_without_credentials_the_advice_leads_to_a_public_bucket(monkeypatch, tmp_path):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path / "none"))
    with S3() as server:
        with pytest.raises(StorageError, match='"anon": True'):
            Shards("s3://bucket/data", storage_options={"endpoint_url": server.url})
        assert keys("s3://bucket/data", storage_options={"endpoint_url": server.url, "anon": True}) == KEYS


@pytest.mark.parametrize("refusal", [refuse(400, "ExpiredToken"), refuse(403, "InvalidAccessKeyId")])
def test_a_credentials_file_that_is_renewed_is_read_again(monkeypatch, tmp_path, refusal):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    issued = []

    def renew():
        issued.append(f"KEY{len(issued)}")
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={issued[-1]}\naws_secret_access_key=a")

    with S3(lambda asked: f"={issued[-1]}/" not in asked.headers["Authorization"] and refusal(asked)) as server:
        options = {"storage_options": {"endpoint_url": server.url}, "index": False, "limits": Limits(retry_seconds=0)}
        renew()
        running = Shards("s3://bucket/data/0.tar", **options)
        renew()
        assert len(list(running)) == len(KEYS)
        renew()
        assert keys("s3://bucket/data/0.tar", **options) == KEYS


@pytest.mark.slow
def test_googles_key_file_is_read_again_once_the_old_key_is_revoked(tmp_path):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    private_key = rsa.generate_private_key(65537, 2048).private_bytes(*encoding).decode()
    issued = []

    def renew():
        issued.append(f"key{len(issued)}")
        account = {"client_email": "a@example.com", "token_uri": f"{server.url}/token/{issued[-1]}"}
        (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": private_key}))

    def guard(asked):
        if asked.name.startswith("/token/"):
            asked.rfile.read(int(asked.headers["Content-Length"]))
            return asked.send(200, {"access_token": asked.name.removeprefix("/token/"), "expires_in": 3600})
        return asked.headers["Authorization"] != f"Bearer {issued[-1]}" and asked.send(401)

    with Gcs(guard) as server:
        renew()
        options = server.options | {"token": str(tmp_path / "key.json")}
        source = Shards("gs://bucket/data", index=False, storage_options=options, limits=Limits(retry_seconds=0))
        renew()
        assert len(list(source)) == len(KEYS)


@pytest.mark.slow
def test_googles_failed_renewal_is_retried():
    from google.auth.credentials import Credentials
    from google.auth.exceptions import RefreshError

    class Expiring(Credentials):
        failures = 0

        def refresh(self, request):
            self.failures -= 1
            if self.failures >= 0:
                raise RefreshError("busy")
            self.token, self.expiry = "dummy", datetime.now(UTC).replace(tzinfo=None)

    with Gcs(times(1, lambda asked: asked.send(401), is_read)) as server:
        source = Shards(
            "gs://bucket/data", index=False, storage_options=server.options | {"token": (token := Expiring())}
        )
        token.failures = 4
        assert len(list(source)) == len(KEYS)
    assert token.failures < 0


@pytest.mark.slow
@pytest.mark.parametrize("store", [S3, pytest.param(Gcs, marks=pytest.mark.slow)])
def test_a_policy_may_allow_only_what_lies_under_a_prefix(store):
    def policy(asked):
        return "data/" not in asked.name + asked.query.get("prefix", "") and asked.send(403)

    with store(policy) as server:
        bucket = "s3://bucket" if store is S3 else "gs://bucket"
        for pattern in "data", "data/", "data/*.tar":
            assert keys(f"{bucket}/{pattern}", storage_options=server.options) == KEYS
        with pytest.raises(StorageError, match="other: access was denied"):
            Shards(f"{bucket}/other", storage_options=server.options)


def test_a_version_of_an_object_is_read():
    def only_the_version(asked):
        return asked.name.endswith(".tar") and asked.query.get("versionId") != "v.1" and asked.send(404)

    with S3(only_the_version) as server:
        assert keys("s3://bucket/data/0.tar?versionId=v.1", storage_options=server.options) == KEYS


@pytest.mark.slow
def test_an_object_that_google_would_expand_is_read_as_it_is_stored():
    stored = gzip.compress(SHARD)

    def transcode(asked):
        if asked.name.startswith("/download"):
            takes_gzip = "gzip" in asked.headers["Accept-Encoding"]
            return asked.send_file(stored, Content_Encoding="gzip") if takes_gzip else asked.send(200, SHARD)
        return False

    with Gcs(transcode, stored) as server:
        assert keys("gs://bucket/data", storage_options=server.options) == KEYS


GCSFS_FIRST = """
import gcsfs
from streammix.storage.store import Access, Store
assert type(Store(Access({"token": "anon", "project": "dummy"})).filesystem("gs://a/b")) is gcsfs.core.GCSFileSystem
"""


@pytest.mark.slow
def test_the_client_that_survives_a_fork_is_used_though_gcsfs_came_first():
    subprocess.run([sys.executable, "-c", GCSFS_FIRST], check=True)
