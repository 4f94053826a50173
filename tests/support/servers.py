"""Real object stores on loopback, with dummy credentials.

with Moto() as server:
    url = server.upload(folder)
    Shards(url, storage_options=server.options)
"""

import base64
import os
import shutil
import socket
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from urllib.parse import quote
from urllib.request import Request, urlopen

import pytest

KEY, SECRET = "dummy-key", "dummy-secret"
_START_SECONDS = 60


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


class _Server:
    ready_path, ready_status = "/", 200

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self.command(), env=os.environ | self.environment, **quiet)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return urlopen(self.endpoint + self.ready_path, timeout=_START_SECONDS).close()
            except OSError as error:
                if getattr(error, "code", None) == self.ready_status:
                    return None
                time.sleep(0.05)
        self.kill()
        raise RuntimeError(f"{self.command()} did not start.")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def upload(self, folder):
        """Copy a folder into a bucket of its name, and return the bucket's URL."""
        folder = Path(folder)
        self.make_bucket(folder.name)
        for path in sorted(folder.rglob("*")):
            if path.is_file():
                self.put(folder.name, path.relative_to(folder).as_posix(), path.read_bytes())
        return f"{self.protocol}://{folder.name}"


class _S3(_Server):
    protocol = "s3"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @cached_property
    def client(self):
        import boto3

        credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, **credentials)

    def make_bucket(self, bucket):
        self.client.create_bucket(Bucket=bucket)

    def put(self, bucket, name, data):
        self.client.put_object(Bucket=bucket, Key=name, Body=data)

    def presigned(self, bucket, name):
        return self.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": name})


class Moto(_S3):
    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]


class Minio(_S3):
    """Keeps its data in `folder`, so it can be killed and started again."""

    ready_path = "/minio/health/cluster"

    def __init__(self, folder):
        require(shutil.which("minio"), "`minio` on PATH (conda-forge: minio-server)")
        super().__init__()
        self._folder = Path(folder)
        self.environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        self.environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}

    def command(self):
        data, certificates = self._folder / "data", self._folder / "certificates"
        return ["minio", "server", data, "--certs-dir", certificates, "--address", f"127.0.0.1:{self.port}"]


class GcsEmulator(_Server):
    protocol = "gs"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "token": "anon", "project": "dummy"}

    def command(self):
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        return [sys.executable, "-m", "gcp_storage_emulator", "start", *address, "--in-memory"]

    def _post(self, path, data, kind):
        urlopen(Request(self.endpoint + path, data, {"Content-Type": kind})).close()

    def make_bucket(self, bucket):
        self._post("/storage/v1/b?project=dummy", b'{"name": "%s"}' % bucket.encode(), "application/json")

    def put(self, bucket, name, data):
        path = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(name)}"
        self._post(path, data, "application/octet-stream")


class Azurite(_Server):
    protocol, ready_status = "az", 400
    account, key = "dummy", base64.b64encode(SECRET.encode()).decode()

    def __init__(self):
        require(shutil.which("azurite-blob"), "`azurite-blob` on PATH (npm: azurite)")
        super().__init__()
        self.environment = {"AZURITE_ACCOUNTS": f"{self.account}:{self.key}"}

    @property
    def options(self):
        address = f"BlobEndpoint={self.endpoint}/{self.account}"
        return {"connection_string": f"AccountName={self.account};AccountKey={self.key};{address}"}

    @cached_property
    def client(self):
        from azure.storage.blob import BlobServiceClient

        return BlobServiceClient.from_connection_string(self.options["connection_string"])

    def command(self):
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        return ["azurite-blob", *address, "--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]

    def make_bucket(self, bucket):
        self.client.create_container(bucket)

    def put(self, bucket, name, data, **options):
        self.client.get_blob_client(bucket, name).upload_blob(data, overwrite=True, **options)


class Ftp(_Server):
    """Serves `folder`, as `url`, to a user with a password."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.endpoint = self.url = f"ftp://{KEY}:{SECRET}@127.0.0.1:{self.port}"

    def command(self):
        address = ["-i", "127.0.0.1", "-p", str(self.port)]
        return [sys.executable, "-m", "pyftpdlib", *address, "-d", self._folder, "-u", KEY, "-P", SECRET]
