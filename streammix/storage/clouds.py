"""S3, Google's and Azure's stores. A read is one request for the stored bytes, which tells their identity too."""

from typing import Any

from streammix.internals import clients
from streammix.storage.answers import Answers, Extent, get, pass_over
from streammix.storage.backends import Backend, check, copy_into, identity_of, stream_into
from streammix.storage.faults import CredentialsError, StatusError, kinds_of
from streammix.storage.files import File
from streammix.storage.filesystems import forget
from streammix.storage.races import progress


class S3(Backend):
    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        bucket, key, version = self.fs.split_path(file.url)
        asked = {"Range": f"bytes={start}-{start + len(target) - 1}"} | ({"VersionId": version} if version else {})
        try:
            answer = await clients.get_s3_object(self.fs, Bucket=bucket, Key=key, **asked)
        except Exception as error:
            if "NoCredentialsError" in kinds_of(error):  # a client looks for them only when it is made
                forget(self.fs)
            raise
        body, status = answer["Body"], answer["ResponseMetadata"]["HTTPStatusCode"]
        try:
            progress(body.tell)
            extent = Extent.of(status, answer.get("ContentRange"), answer.get("ContentLength"))
            check(file, extent.size, identity_of(answer))
            target = extent.serves(start, target)
            await pass_over(body, start - extent.start)
            return await stream_into(target, body)
        finally:
            body.close()

    async def _entries(self, folder: str) -> Any:
        await self.fs.set_session()
        client = await self.fs.get_s3(self.fs.split_path(folder)[0])
        client.meta.events.register("after-call.s3", lambda **_: progress(), unique_id="streammix-progress")
        progress()
        return await super()._entries(folder)


class Gcs(Backend):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._answers = Answers(self.loop)

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        async def ask() -> Any:
            session, options = await clients.gcs_request(self.fs)
            # Or an object that is stored with Content-Encoding: gzip comes expanded, and whole.
            options["headers"]["Accept-Encoding"] = "gzip"
            try:
                response = await get(session, self.fs.url(file.url), start, start + len(target), **options)
            except StatusError as error:
                raise CredentialsError(str(error)) if error.status == 401 else error from None
            generations.append(response.headers.get("X-Goog-Generation", ""))
            return response

        generations: list[str] = []
        got = await self._answers.fill(file, start, target, from_front, ask)
        for generation in generations:  # emulators do not send it
            check(file, None, generation or identity_of(await clients.gcs_object_info(self.fs, file.url)))
        return got

    def close(self) -> None:
        self._answers.close()

    async def _info(self, url: str) -> Any:
        progress()
        return await super()._info(url)

    async def _entries(self, folder: str) -> Any:
        progress()
        return await super()._entries(folder)


class Azure(Backend):
    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        container, blob, version = self.fs.split_path(file.url)

        def follow(answer: Any) -> None:
            body = answer.http_response.internal_response.content
            progress(lambda: getattr(body, "total_bytes", 0))

        async with self.fs.service_client.get_blob_client(container, blob) as client:
            download = await client.download_blob(
                start, len(target), version_id=version, decompress=False, retry_total=0, raw_response_hook=follow
            )
            found = download.properties
            check(file, Extent.of(206, found.content_range, None).size, found.etag.strip('"'))
            return copy_into(target, await download.readall())
