"""S3 and its like, through s3fs's client and settings.

Single calls are used because its `cat_file` sends no If-Match, and its files upload one part at a time.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import aiohttp
from botocore import exceptions
from fsspec.config import apply_config
from s3fs import S3FileSystem

from ckptfs.storage.remote import store
from ckptfs.storage.remote.store import DIRECTORY, MARK, Copy, Entry, Fault, FaultKind, Listing, Store, Upload

_CREDENTIALS = "Set AWS_PROFILE or the AWS keys; for a public bucket, FSSPEC_S3_ANON=true"
_REQUESTER_PAYS = "set FSSPEC_S3_REQUESTER_PAYS=true"
# While it joins the parts of an upload, a server sends a space only now and then.
_JOINING_SILENCE_SECONDS = 120.0
_SLOW_METHODS = ("complete_multipart_upload", "upload_part_copy")
_COPIED_PART, _MOST_PARTS, _COPIES_AT_ONCE = 128 << 20, 10_000, 8
_PASSING_CODES = ("RequestTimeout", "InternalError", "SlowDown", "BadDigest", "IncompleteBody")
_BROKEN_OFF = (
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    aiohttp.ClientError,
    ConnectionError,
)


class S3Store(Store):
    lists_in_pages = can_copy = True

    def __init__(self) -> None:
        self._filesystem = _connect(store.SILENCE_SECONDS)
        self._patient = _connect(_JOINING_SILENCE_SECONDS)

    def _split(self, name: str) -> tuple[str, str]:
        bucket, key, _ = self._filesystem.split_path(name)
        return bucket, key

    async def call(self, method: str, name: str, **arguments: Any) -> Any:
        """With those of `arguments` and of the user's settings that botocore knows for `method`."""
        filesystem = self._patient if method in _SLOW_METHODS else self._filesystem
        bucket, key = self._split(name)
        await filesystem.set_session()
        client = await filesystem.get_s3(bucket)
        known = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method]).input_shape.members
        given = {**filesystem.s3_additional_kwargs, **filesystem.req_kw, "Bucket": bucket, "Key": key, **arguments}
        if "Metadata" in arguments:
            given["Metadata"] = filesystem.s3_additional_kwargs.get("Metadata", {}) | arguments["Metadata"]
        return await getattr(client, method)(**{field: value for field, value in given.items() if field in known})

    async def call_if(self, expected: Entry | None, method: str, name: str, **arguments: Any) -> Any:
        """On the condition that `expected` has the name, or for None nothing, where the server takes conditions."""
        condition = {"IfNoneMatch": "*"} if expected is None else _if_match(expected)
        try:
            return await self.call(method, name, **condition, **arguments)
        except exceptions.ClientError as error:
            if condition and _code(error.response) in ("NoSuchKey", "ConditionalRequestConflict"):
                raise Fault("changed", "changed") from None
            if not condition or _code(error.response) not in ("NotImplemented", "501"):
                raise
        return await self.call(method, name, **arguments)

    async def head(self, name: str) -> Any:
        """None if there is no such file."""
        try:
            return await self.call("head_object", name)
        except exceptions.ClientError as error:
            if _fault_of_answer(error.response).kind != "missing":
                raise
        return None

    async def _list(self, name: str, more: str | None = None, **arguments: Any) -> Listing:
        key = self._split(name)[1]
        prefix = key and key + "/"
        arguments |= {"ContinuationToken": more} if more else {}
        page = await self.call("list_objects_v2", name, Prefix=prefix, **arguments)
        return store.listing_of(
            {item["Key"][len(prefix) :]: _entry(item, item["Size"]) for item in page.get("Contents", ())},
            [item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())],
            page["NextContinuationToken"] if page.get("IsTruncated") else None,
        )

    async def describe(self, name: str) -> Entry:
        if answer := await self.head(name):
            return _entry(answer, answer["ContentLength"])
        if (await self._list(name, Delimiter="/", MaxKeys=2)).entries:  # the first may be the directory's own marker
            return DIRECTORY
        raise Fault("missing", "no such file")

    async def list(self, name: str, more: str | None) -> Listing:
        return await self._list(name, more, Delimiter="/")

    async def list_tree(self, name: str, more: str | None) -> Listing:
        return await self._list(name, more)

    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        answer = await self.call("get_object", name, Range=f"bytes={start}-{stop - 1}", **_if_match(entry))
        try:
            store.check_range(answer.get("ContentRange"), entry.token and _token(answer), entry, start, stop)
            data: bytes = await answer["Body"].read()
        finally:
            answer["Body"].close()
        return data

    def upload(self, name: str, replaces: Entry | None) -> Upload:
        return _Multipart(self, name, replaces)

    def copy(self, source: str, entry: Entry, name: str, replaces: Entry | None, mark: str) -> Copy:
        upload = _Multipart(self, name, replaces)
        upload.mark = mark
        bucket, key = self._split(source)
        return _PartsCopied({"Bucket": bucket, "Key": key}, entry, upload)

    async def abandon(self, name: str, identity: str) -> None:
        try:
            await self.call("abort_multipart_upload", name, UploadId=identity)
        except exceptions.ClientError as error:
            if _code(error.response) != "NoSuchUpload":
                raise

    async def remove(self, name: str, entry: Entry) -> None:
        await self.call_if(entry, "delete_object", name)

    def fault_of(self, error: Exception) -> Fault:
        if isinstance(error, exceptions.ClientError):
            return _fault_of_answer(error.response)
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


def _connect(silence_seconds: float) -> Any:
    """No request is made until the first call."""
    config = {
        "connect_timeout": store.SILENCE_SECONDS,
        "read_timeout": silence_seconds,
        "max_pool_connections": 32,
        # Or botocore's tries and ours would multiply.
        "retries": {"total_max_attempts": 1},
        **apply_config(S3FileSystem, {}).get("config_kwargs", {}),
    }
    return S3FileSystem(config_kwargs=config, skip_instance_cache=True)


def _if_match(entry: Entry) -> dict[str, str]:
    return {"IfMatch": f'"{entry.token}"'} if entry.token else {}


def _code(answer: Mapping[str, Any]) -> str:
    return answer.get("Error", {}).get("Code") or ""


def _fault_of_answer(answer: Mapping[str, Any]) -> Fault:
    """Only the code is shown: a server's message may quote the request."""
    metadata, code = answer.get("ResponseMetadata", {}), _code(answer)
    status = metadata.get("HTTPStatusCode", 0)
    said = f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status} {code}"
    kind: FaultKind = "passing" if code in _PASSING_CODES else store.kind_of_status(status)
    if code == "NoSuchBucket":
        return Fault("lasting", "no such bucket", "Check its name, and AWS_ENDPOINT_URL")
    if code == "NoSuchUpload":
        return Fault("lasting", "the server has dropped the upload", "Try again")
    if code == "InvalidObjectState":
        return Fault("lasting", "is archived, and cannot be read", "Restore it first, as with aws s3api restore-object")
    if "requester pays" in str(answer.get("Error", {}).get("Message")).lower():
        return Fault("lasting", "the bucket bills whoever reads it", f"To pay, give credentials and {_REQUESTER_PAYS}")
    if kind == "denied" and code not in ("AccessDenied", "403"):  # the keys are wrong, whatever is asked for
        return Fault("lasting", said, "Check your AWS credentials and settings")
    if kind == "denied":  # to someone with credentials, S3 does not say that payment is what it lacks
        return Fault(kind, said, f"Check the URL and your credentials. For a requester-pays bucket, {_REQUESTER_PAYS}")
    return Fault(kind, said, pause=store.pause_asked(metadata.get("HTTPHeaders", {})))


def _token(answer: Mapping[str, Any]) -> str:
    return str(answer.get("ETag", "")).strip('"')


def _entry(answer: Mapping[str, Any], size: int) -> Entry:
    modified = answer.get("LastModified")
    mark = {name.lower(): value for name, value in answer.get("Metadata", {}).items()}.get(MARK, "")
    return Entry(size, int(modified.timestamp()) * 10**9 if modified else 0, _token(answer), mark=mark)


class _Multipart(Upload):
    lanes, can_retry = 3, True

    def __init__(self, owner: S3Store, name: str, replaces: Entry | None) -> None:
        self._owner, self._name, self._replaces = owner, name, replaces
        self._finishes = 0
        self._tags: dict[int, str] = {}

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._owner.call(method, self._name, UploadId=self.identity, **arguments)

    async def begin(self) -> None:
        answer = await self._owner.call("create_multipart_upload", self._name, Metadata={MARK: self.mark})
        self.identity = answer["UploadId"]

    async def send(self, number: int, part: bytearray) -> None:
        self._tags[number] = (await self._call("upload_part", PartNumber=number, Body=part))["ETag"]

    async def copy(self, number: int, **source: Any) -> None:
        answer = await self._call("upload_part_copy", PartNumber=number, **source)
        if not (tag := answer.get("CopyPartResult", {}).get("ETag")):
            raise Fault("passing", "the connection broke off")
        self._tags[number] = tag

    async def finish(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        arguments = {"UploadId": self.identity, "MultipartUpload": {"Parts": parts}}
        self._finishes += 1
        try:
            answer = await self._owner.call_if(self._replaces, "complete_multipart_upload", self._name, **arguments)
            if not answer.get("ETag"):  # the status is sent before the parts are joined, so 200 alone says nothing
                raise Fault("passing", "the connection broke off")
        except exceptions.ClientError as error:
            if _code(error.response) != "NoSuchUpload" or self._finishes == 1:
                raise
            if not await self.arrived():  # an earlier try, whose answer was lost, may still be joining the parts
                raise Fault("passing", "the server has dropped the upload, or has yet to finish it") from None

    async def arrived(self) -> Entry | None:
        answer = await self._owner.head(self._name)
        entry = _entry(answer, answer["ContentLength"]) if answer else None
        return entry if entry and entry.mark == self.mark else None

    async def abort(self) -> None:
        if self.identity:
            await self._owner.abandon(self._name, self.identity)


class _PartsCopied(Copy):
    """CopyObject would stop at 5 GB."""

    def __init__(self, source: dict[str, str], entry: Entry, upload: _Multipart) -> None:
        self._source = {"CopySource": source} | {f"CopySource{key}": tag for key, tag in _if_match(entry).items()}
        self._size, self._upload, self._done = entry.size, upload, 0
        self._part_size = max(_COPIED_PART, -(-entry.size // _MOST_PARTS))

    async def step(self) -> int | None:
        if not self._upload.identity:
            await self._upload.begin()
        if starts := range(self._done, self._size, self._part_size)[:_COPIES_AT_ONCE]:
            await asyncio.gather(*map(self._copy_part, starts))
            self._done = min(starts[-1] + self._part_size, self._size)
            return self._done
        if not self._size:
            await self._upload.send(1, bytearray())
        await self._upload.finish()
        return None

    async def _copy_part(self, start: int) -> None:
        last = min(start + self._part_size, self._size) - 1
        # S3 takes no range of a small file.
        span = {"CopySourceRange": f"bytes={start}-{last}"} if self._size > self._part_size else {}
        await self._upload.copy(start // self._part_size + 1, **self._source, **span)

    async def abort(self) -> None:
        await self._upload.abort()
