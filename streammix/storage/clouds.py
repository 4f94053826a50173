"""S3, Google's and Azure's stores. A read is one request for the stored bytes, which tells their identity too."""

from typing import Any

from streammix.internals import clients
from streammix.storage.backends import Backend, check_unchanged, copy_into, identity_of, stream_into
from streammix.storage.faults import CredentialsError, StatusError, names_of, status_of
from streammix.storage.files import File
from streammix.storage.filesystems import forget
from streammix.storage.hedging import report_progress
from streammix.storage.responses import ContentRange, RangeReader, first_bytes, request_range, skip_bytes

_EMPTY_FILE = 416  # the status for any range of one


class S3(Backend):
    async def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        try:
            response = await self._get(url, 0, most)
        except Exception as error:
            if status_of(error) != _EMPTY_FILE:
                raise
            return await self.stat(url), b""
        body, status = response["Body"], response["ResponseMetadata"]["HTTPStatusCode"]
        try:
            report_progress(body.tell)
            content = ContentRange.parse(status, response.get("ContentRange"), response.get("ContentLength"))
            if content.file_size is None:
                return await self.stat(url), b""
            return File(url, content.file_size, identity_of(response)), await first_bytes(body, content, most)
        finally:
            body.close()

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        response = await self._get(file.url, start, start + len(target))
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

    async def _get(self, url: str, start: int, stop: int) -> Any:
        bucket, key, version = self.fs.split_path(url)
        arguments = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        if version:
            arguments["VersionId"] = version
        try:
            return await clients.get_s3_object(self.fs, **arguments)
        except Exception as error:
            if "NoCredentialsError" in names_of(error):  # a client looks for them only when it is made
                forget(self.fs)
            raise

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

    async def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        async with await self._get(url, 0, most) as response:
            content = ContentRange.of(response)
            generation = response.headers.get("X-Goog-Generation")
            if generation and content.file_size is not None:
                return File(url, content.file_size, generation), await first_bytes(response.content, content, most)
        return await self.stat(url), b""

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        generations: list[str] = []  # of the new responses. One that was kept open has been checked

        async def request() -> Any:
            response = await self._get(file.url, start, start + len(target))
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

    async def _get(self, url: str, start: int, stop: int) -> Any:
        session, options = await clients.gcs_request(self.fs)
        # Otherwise an object that is stored with Content-Encoding: gzip comes expanded, and whole.
        options["headers"]["Accept-Encoding"] = "gzip"
        try:
            return await request_range(session, self.fs.url(url), start, stop, **options)
        except StatusError as error:
            if error.status == 401:
                raise CredentialsError(str(error)) from None
            raise

    async def _info(self, url: str) -> Any:
        report_progress()
        return await super()._info(url)

    async def _entries(self, folder: str) -> Any:
        report_progress()
        return await super()._entries(folder)


class Azure(Backend):
    async def stat_and_read(self, url: str, most: int) -> tuple[File | None, bytes]:
        try:
            return await self._download(url, 0, most)
        except Exception as error:
            if status_of(error) != _EMPTY_FILE:
                raise
        return await self.stat(url), b""

    async def fill(self, file: File, start: int, target: memoryview, from_front: bool) -> int:
        found, data = await self._download(file.url, start, len(target))
        check_unchanged(file, found.size, found.identity)
        return copy_into(target, data)

    async def _download(self, url: str, start: int, size: int) -> tuple[File, bytes]:
        container, blob, version = self.fs.split_path(url)

        def watch_body(response: Any) -> None:
            body = response.http_response.internal_response.content
            report_progress(lambda: getattr(body, "total_bytes", 0))

        async with self.fs.service_client.get_blob_client(container, blob) as client:
            download = await client.download_blob(
                start, size, version_id=version, decompress=False, retry_total=0, raw_response_hook=watch_body
            )
            found = download.properties
            file_size = ContentRange.parse(206, found.content_range, None).file_size
            return File(url, file_size or 0, found.etag.strip('"')), await download.readall()
