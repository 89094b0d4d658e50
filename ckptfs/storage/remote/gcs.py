"""Google Cloud Storage by its JSON API, with gcsfs's credentials and settings.

gcsfs's own calls will not do: they retry by themselves, refusals included, and hide the headers of a failure.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from fsspec.config import apply_config
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import TransportError

from ckptfs.storage.remote import calls, store
from ckptfs.storage.remote.http import AiohttpStore, range_headers, read_range
from ckptfs.storage.remote.store import ANYTHING, DIRECTORY, MARK, Copy, Entry, Fault, Listing, Upload

_CREDENTIALS = "Check the URL and your Google credentials; for a public bucket, set FSSPEC_GS_TOKEN=anon"
# Every piece of an upload but the last is a multiple of this.
_PIECE = 256 << 10
# What one request copies, where the server has to move the bytes, before its silence is taken for a fault.
_COPIED_PIECE = 64 << 20
_UNFINISHED = 308
_CANCELLED = 499


class GcsStore(AiohttpStore):
    lists_in_pages = can_copy = True

    def __init__(self) -> None:
        super().__init__(apply_config(GCSFileSystem, {}).get("session_kwargs"))
        self._client: Any = None

    def _authorization(self) -> dict[str, str]:
        """Finding or renewing credentials blocks."""
        headers: dict[str, str] = {}
        try:
            self._client = self._client or GCSFileSystem()
            self._client.credentials.apply(headers)
        except TransportError:
            raise Fault("passing", "cannot reach the server that renews credentials") from None
        except Exception as error:  # its words may quote a token
            raise Fault("lasting", f"the credentials cannot be used ({type(error).__name__})", _CREDENTIALS) from None
        return headers

    async def call(
        self,
        method: str,
        api: str,
        name: str,
        query: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        mark: str = "",
    ) -> aiohttp.ClientResponse:
        """A successful answer. `api` is the URL's path, with {bucket} and {key} for the parts of `name`."""
        authorization = await calls.in_thread(self._authorization)
        if payer := self._client.requester_pays:
            query = {**query, "userProject": payer if isinstance(payer, str) else self._client.project}
        bucket, key = _split(name)
        path = api.format(bucket=quote(bucket, ""), key=quote(key, ""))
        url = f"{self._client.base.removesuffix('storage/v1/')}{path}?{urlencode(query, quote_via=quote)}"
        body = {"metadata": {MARK: mark}} if mark else None
        return await _checked(await self.request(method, url, headers={**authorization, **(headers or {})}, json=body))

    async def find(self, name: str) -> Entry | None:
        try:
            return _entry(await _json(await self.call("GET", "storage/v1/b/{bucket}/o/{key}", name, {})))
        except Fault as fault:
            if fault.kind != "missing":
                raise
        return None

    async def _list(self, name: str, more: str | None = None, **query: Any) -> Listing:
        key = _split(name)[1]
        prefix = key and key + "/"
        query |= {"prefix": prefix} | ({"pageToken": more} if more else {})
        page = await _json(await self.call("GET", "storage/v1/b/{bucket}/o", name, query))
        return store.listing_of(
            {item["name"][len(prefix) :]: _entry(item) for item in page.get("items", ())},
            [directory[len(prefix) : -1] for directory in page.get("prefixes", ())],
            page.get("nextPageToken"),
        )

    async def describe(self, name: str) -> Entry:
        if entry := await self.find(name):
            return entry
        if (await self._list(name, delimiter="/", maxResults=2)).entries:  # the first may be the directory's marker
            return DIRECTORY
        raise Fault("missing", "no such file")

    async def list(self, name: str, more: str | None) -> Listing:
        return await self._list(name, more, delimiter="/")

    async def list_tree(self, name: str, more: str | None) -> Listing:
        return await self._list(name, more)

    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        api, query = "download/storage/v1/b/{bucket}/o/{key}", {"alt": "media", **_condition(entry)}
        async with await self.call("GET", api, name, query, range_headers(start, stop)) as response:
            generation = response.headers.get("X-Goog-Generation", entry.token)
            return await read_range(response, generation, entry, start, stop)

    def upload(self, name: str, replaces: Entry | None) -> Upload:
        return _Resumable(self, name, replaces)

    def copy(self, source: str, entry: Entry, name: str, replaces: Entry | None, mark: str) -> Copy:
        query = {"ifSourceGenerationMatch": entry.token, "maxBytesRewrittenPerCall": _COPIED_PIECE}
        return _Rewrite(self, source, name, query | _condition(replaces), mark)

    async def remove(self, name: str, entry: Entry) -> None:
        (await self.call("DELETE", "storage/v1/b/{bucket}/o/{key}", name, _condition(entry))).release()


def _split(name: str) -> tuple[str, str]:
    bucket, _, key = name.partition("://")[2].partition("/")
    return bucket, key


def _condition(expected: Entry | None) -> dict[str, str]:
    """Generation 0 stands for no file."""
    return {} if expected is ANYTHING else {"ifGenerationMatch": expected.token if expected else "0"}


def _entry(item: Mapping[str, Any]) -> Entry:
    seconds = 0.0
    with suppress(ValueError):
        seconds = datetime.fromisoformat(item.get("updated", "").replace("Z", "+00:00")).timestamp()
    mark = item.get("metadata", {}).get(MARK, "")
    return Entry(int(item["size"]), int(seconds * 10**9), str(item["generation"]), mark=mark)


async def _json(response: aiohttp.ClientResponse) -> Any:
    async with response:
        try:
            return json.loads(await response.read())
        except ValueError:
            raise Fault("passing", "the server's answer is not JSON") from None


async def _checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    """The server's words are not shown, as they may quote the request."""
    if response.status < HTTPStatus.BAD_REQUEST:
        return response
    async with response:
        said = (await response.read()).lower()
    if b"bucket does not exist" in said:
        raise Fault("lasting", "no such bucket", "Check its name")
    if b"requester pays" in said:
        raise Fault("lasting", "the bucket bills whoever reads it", "To pay, set FSSPEC_GS_REQUESTER_PAYS=YOUR-PROJECT")
    raise store.fault_of_status(response.status, response.headers, _CREDENTIALS)


class _Rewrite(Copy):
    def __init__(self, owner: GcsStore, source: str, name: str, query: dict[str, Any], mark: str) -> None:
        self._owner, self._source, self._query, self._mark = owner, source, query, mark
        self._api = "storage/v1/b/{bucket}/o/{key}/rewriteTo/b/{bucket}/o/" + quote(_split(name)[1], "")

    async def step(self) -> int | None:
        answer = await _json(await self._owner.call("POST", self._api, self._source, self._query, mark=self._mark))
        if answer["done"]:
            return None
        self._query["rewriteToken"] = answer["rewriteToken"]
        return int(answer["totalBytesRewritten"])


class _Resumable(Upload):
    """The piece that states the size gives the file its name, so the last bytes wait here for `finish`."""

    can_retry = True

    def __init__(self, owner: GcsStore, name: str, replaces: Entry | None) -> None:
        self._owner, self._name, self._replaces = owner, name, replaces
        self._session, self._sent, self._rest = "", 0, b""
        self._made: Entry | None = None

    async def begin(self) -> None:
        query = {"uploadType": "resumable", "name": _split(self._name)[1], **_condition(self._replaces)}
        api = "upload/storage/v1/b/{bucket}/o"
        async with await self._owner.call("POST", api, self._name, query, mark=self.mark) as response:
            self._session = response.headers["Location"]

    async def _put(self, data: bytes, total: int | str) -> int:
        """Returns how many bytes the server now has. It skips those that it had. The session's URL is its key."""
        span = f"{self._sent}-{self._sent + len(data) - 1}" if data else "*"
        options = {"headers": {"Content-Range": f"bytes {span}/{total}"}, "data": data, "allow_redirects": False}
        async with await _checked(await self._owner.request("PUT", self._session, **options)) as response:
            if response.status == _UNFINISHED:
                return int(response.headers.get("Range", "").partition("-")[2] or -1) + 1
            self._made = _entry(await _json(response))
            return self._made.size

    async def send(self, number: int, part: bytearray) -> None:
        data = self._rest + part
        count = max(len(data) - 1, 0) // _PIECE * _PIECE
        if count and await self._put(data[:count], "*") != self._sent + count:
            raise Fault("passing", "the server kept only a part of what was sent")
        self._sent, self._rest = self._sent + count, data[count:]

    async def finish(self) -> None:
        await self._put(self._rest, self._sent + len(self._rest))
        if self._made is None:
            raise Fault("passing", "the server kept only a part of what was sent")

    async def arrived(self) -> Entry | None:
        if self._made is None:
            await self._put(b"", "*")  # asks how far it has come
        return self._made if self._made and store.is_same(await self._owner.find(self._name), self._made) else None

    async def abort(self) -> None:
        if self._session:
            async with await self._owner.request("DELETE", self._session) as response:
                if response.status != _CANCELLED and store.kind_of_status(response.status) == "passing":
                    raise store.fault_of_status(response.status, response.headers)
