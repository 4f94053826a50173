"""S3, Google's and Azure's stores. A read is one request for the stored bytes, which tells their identity too."""

from typing import Any

from streammix.internals import clients
from streammix.storage.backends import Backend, check_unchanged, copy_into, identity_of, stream_into
from streammix.storage.faults import CredentialsError, StatusError, names_of
from streammix.storage.files import File
from streammix.storage.filesystems import forget
from streammix.storage.hedging import report_progress
from streammix.storage.responses import ContentRange, RangeReader, request_range, skip_bytes


class S3(Backend):
    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        bucket, key, version = self.fs.split_path(file.url)
        arguments = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{start + len(target) - 1}"}
        if version:
            arguments["VersionId"] = version
        try:
            response = await clients.get_s3_object(self.fs, **arguments)
        except Exception as error:
            if "NoCredentialsError" in names_of(error):  # a client looks for them only when it is made
                forget(self.fs)
            raise
        body, status = response["Body"], response["ResponseMetadata"]["HTTPStatusCode"]
        try:
            report_progress(body.tell)
            content = ContentRange.parse(status, response.get("ContentRange"), response.get("ContentLength"))
            check_unchanged(file, content.file_size, identity_of(response))
            target = content.trim(start, target)
            await skip_bytes(body, start - content.start)
            return await stream_into(target, body)
        finally:
            body.close()

    async def _entries(self, folder: str) -> Any:
        """A long listing takes many pages, and each counts as progress."""
        await self.fs.set_session()
        client = await self.fs.get_s3(self.fs.split_path(folder)[0])
        client.meta.events.register("after-call.s3", lambda **_: report_progress(), unique_id="streammix-progress")
        report_progress()
        return await super()._entries(folder)


class Gcs(Backend):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._reader = RangeReader(self.loop)

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        generations: list[str] = []  # of the new responses. One that was kept open has been checked

        async def request() -> Any:
            session, options = await clients.gcs_request(self.fs)
            # Otherwise an object that is stored with Content-Encoding: gzip comes expanded, and whole.
            options["headers"]["Accept-Encoding"] = "gzip"
            try:
                response = await request_range(session, self.fs.url(file.url), start, start + len(target), **options)
            except StatusError as error:
                if error.status == 401:
                    raise CredentialsError(str(error)) from None
                raise
            generations.append(response.headers.get("X-Goog-Generation", ""))
            return response

        got = await self._reader.fill(file, start, target, from_front, request)
        for generation in generations:
            if not generation:  # emulators do not send it
                generation = identity_of(await clients.gcs_object_info(self.fs, file.url))
            check_unchanged(file, None, generation)
        return got

    def close(self) -> None:
        self._reader.close()

    async def _info(self, url: str) -> Any:
        report_progress()
        return await super()._info(url)

    async def _entries(self, folder: str) -> Any:
        report_progress()
        return await super()._entries(folder)


class Azure(Backend):
    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        container, blob, version = self.fs.split_path(file.url)

        def watch_body(response: Any) -> None:
            body = response.http_response.internal_response.content
            report_progress(lambda: getattr(body, "total_bytes", 0))

        async with self.fs.service_client.get_blob_client(container, blob) as client:
            download = await client.download_blob(
                start, len(target), version_id=version, decompress=False, retry_total=0, raw_response_hook=watch_body
            )
            found = download.properties
            check_unchanged(file, ContentRange.parse(206, found.content_range, None).file_size, found.etag.strip('"'))
            return copy_into(target, await download.readall())
