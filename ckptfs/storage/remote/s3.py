"""S3 and its like, through s3fs's client and settings.

Single calls are used because its `cat_file` sends no If-Match, and its files upload one part at a time.
"""

from collections.abc import Mapping
from typing import Any

import aiohttp
from botocore import exceptions
from fsspec.config import apply_config
from s3fs import S3FileSystem

from ckptfs.storage.remote import store
from ckptfs.storage.remote.store import DIRECTORY, Entry, Fault, FaultKind, Listing, Store, Upload

_CREDENTIALS = "Set AWS_PROFILE or the AWS keys; for a public bucket, FSSPEC_S3_ANON=true"
_PASSING_CODES = ("RequestTimeout", "InternalError", "SlowDown", "BadDigest", "IncompleteBody")
_BROKEN_OFF = (
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    aiohttp.ClientError,
    ConnectionError,
)


class S3Store(Store):
    lists_in_pages = True

    def __init__(self) -> None:
        config = {
            "connect_timeout": store.SILENCE_SECONDS,
            "read_timeout": store.SILENCE_SECONDS,
            "max_pool_connections": 32,
            # Or botocore's tries, s3fs's and ours would multiply.
            "retries": {"total_max_attempts": 1},
            **apply_config(S3FileSystem, {}).get("config_kwargs", {}),
        }
        self._filesystem = S3FileSystem(config_kwargs=config, skip_instance_cache=True)
        self._filesystem.retries = 1

    def _split(self, name: str) -> tuple[str, str]:
        bucket, key, _ = self._filesystem.split_path(name)
        return bucket, key

    async def call(self, method: str, name: str, **arguments: Any) -> Any:
        bucket, key = self._split(name)
        return await self._filesystem._call_s3(method, Bucket=bucket, Key=key, **arguments)

    async def _list(self, name: str, **arguments: Any) -> tuple[str, Any]:
        bucket, key = self._split(name)
        prefix = key and key + "/"
        arguments |= {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        return prefix, await self._filesystem._call_s3("list_objects_v2", **arguments)

    async def describe(self, name: str) -> Entry:
        try:
            answer = await self.call("head_object", name)
        except FileNotFoundError:
            _, page = await self._list(name, MaxKeys=1)
            if page.get("Contents") or page.get("CommonPrefixes"):
                return DIRECTORY
            raise
        return _entry(answer, answer["ContentLength"])

    async def list(self, name: str, more: str | None) -> Listing:
        prefix, page = await self._list(name, **({"ContinuationToken": more} if more else {}))
        entries = {item["Key"][len(prefix) :]: _entry(item, item["Size"]) for item in page.get("Contents", ())}
        for item in page.get("CommonPrefixes", ()):
            child = item["Prefix"][len(prefix) : -1]
            if not entries.get(child, DIRECTORY).size:  # some tools mark a directory with an empty file
                entries[child] = DIRECTORY
        entries.pop("", None)
        return Listing(entries, page["NextContinuationToken"] if page.get("IsTruncated") else None)

    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        pin = {"IfMatch": f'"{entry.token}"'} if entry.token else {}
        answer = await self.call("get_object", name, Range=f"bytes={start}-{stop - 1}", **pin)
        try:
            store.check_range(answer.get("ContentRange"), entry.token and _token(answer), entry, start, stop)
            data: bytes = await answer["Body"].read()
        finally:
            answer["Body"].close()
        return data

    def upload(self, name: str) -> Upload:
        return _Multipart(self, name)

    async def remove(self, name: str) -> None:
        await self.call("delete_object", name)

    def fault_of(self, error: Exception) -> Fault:
        if isinstance(error.__cause__, exceptions.ClientError):  # s3fs has made an OSError of it
            return _fault_of_answer(error.__cause__.response)
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return Fault("lasting", "no credentials were found", _CREDENTIALS)
        if isinstance(error, exceptions.SSLError):
            return Fault("lasting", "no secure connection", "Check the endpoint, or set AWS_CA_BUNDLE")
        if isinstance(error, exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError):
            return Fault("passing", "the server did not answer in time")
        if isinstance(error, exceptions.ConnectionError):
            return Fault("passing", str(error))
        if isinstance(error, _BROKEN_OFF) or type(error).__name__ == "ResponseParserError":
            return Fault("passing", "the connection broke off")
        return Fault("lasting", str(error) or type(error).__name__, "Check the URL and your AWS settings")


def _fault_of_answer(answer: Mapping[str, Any]) -> Fault:
    """Only the code is shown: a server's message may quote the request."""
    status, code = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), answer["Error"].get("Code") or ""
    said = f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status} {code}"
    kind: FaultKind = "passing" if code in _PASSING_CODES else store.kind_of_status(status)
    if code == "NoSuchBucket":
        return Fault("lasting", "no such bucket", "Check its name, and AWS_ENDPOINT_URL")
    if code == "NoSuchUpload":
        return Fault("lasting", "the server has dropped the upload", "Try again")
    if kind == "denied" and code not in ("AccessDenied", "403"):  # the keys are wrong, whatever is asked for
        return Fault("lasting", said, "Check your AWS credentials and settings")
    return Fault(kind, said)


def _token(answer: Mapping[str, Any]) -> str:
    return str(answer.get("ETag", "")).strip('"')


def _entry(answer: Mapping[str, Any], size: int) -> Entry:
    modified = answer.get("LastModified")
    return Entry(size, int(modified.timestamp()) * 10**9 if modified else 0, _token(answer))


class _Multipart(Upload):
    lanes, can_retry, is_hidden = 3, True, True

    def __init__(self, owner: S3Store, name: str) -> None:
        self._owner, self._name = owner, name
        self._identity = ""
        self._tags: dict[int, str] = {}

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._owner.call(method, self._name, UploadId=self._identity, **arguments)

    async def begin(self) -> None:
        self._identity = (await self._owner.call("create_multipart_upload", self._name))["UploadId"]

    async def send(self, number: int, part: bytearray) -> None:
        self._tags[number] = (await self._call("upload_part", PartNumber=number, Body=part))["ETag"]

    async def finish(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        await self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    async def abort(self) -> None:
        if self._identity:
            await self._call("abort_multipart_upload")
