"""Plain web servers, through fsspec's session and settings.

Its own calls will not do: they take any failure for a missing file, and a whole file for the range that was asked for.
"""

import os
import string
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from fsspec.config import apply_config
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from ckptfs.storage import cache
from ckptfs.storage.remote import store, urls
from ckptfs.storage.remote.store import DIRECTORY, PAGE, Entry, Fault, Store


class _Request(aiohttp.ClientRequest):
    """Escapes only what cannot be sent as it is. aiohttp would also undo escapes, which breaks a signed redirect."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        escaped = quote(str(url), string.punctuation, errors="surrogateescape")
        super().__init__(method, URL(escaped, encoded=True), **options)


class AiohttpStore(Store):
    """The base of the stores that make their own HTTP requests."""

    def __init__(self, session_options: Mapping[str, Any] | None = None) -> None:
        own = {"trust_env": True, "requote_redirect_url": False, "request_class": _Request}
        self._filesystem = HTTPFileSystem(client_kwargs={**own, **(session_options or {})})

    async def request(self, method: str, url: str, **options: Any) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self._filesystem.set_session()
        options["timeout"] = aiohttp.ClientTimeout(sock_connect=store.SILENCE_SECONDS, sock_read=store.SILENCE_SECONDS)
        return await session.request(method, URL(url, encoded=True), **options)

    def fault_of(self, error: Exception) -> Fault:
        if isinstance(error, aiohttp.ClientSSLError):
            reason = getattr(error.__cause__, "verify_message", None) or "the TLS handshake failed"
            return Fault("lasting", f"no secure connection ({reason})", "Check the URL, or set SSL_CERT_FILE")
        if isinstance(error, aiohttp.ClientConnectorError):
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            return Fault("passing", f"cannot connect ({reason})")
        if isinstance(error, aiohttp.TooManyRedirects):
            return Fault("lasting", "the server redirects without end")
        if isinstance(error, ValueError):
            return Fault("lasting", "not a valid URL", "Check how it is written")
        if isinstance(error, aiohttp.ClientError | OSError):
            return Fault("passing", "the connection broke off")
        return Fault("lasting", f"{type(error).__name__}: {error}")


class HttpStore(AiohttpStore):
    def __init__(self) -> None:
        super().__init__(apply_config(HTTPFileSystem, {}).get("client_kwargs"))

    async def _get(self, name: str, start: int, stop: int) -> aiohttp.ClientResponse:
        options = dict(self._filesystem.kwargs)
        headers = {**options.pop("headers", {}), **range_headers(start, stop)}
        return await self.request("GET", urls.with_secrets(name), headers=headers, **options)

    async def describe(self, name: str) -> Entry:
        """By its first page, which is needed next. A signed URL would refuse HEAD."""
        async with await self._get(name, 0, PAGE) as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return _entry(response, 0)
            if response.history and response.url.path == response.history[0].url.path + "/":
                return DIRECTORY
            _check_status(response)
            first = await _body(response, PAGE + 1)
            if content_range := _content_range(response):
                total = content_range.rpartition("/")[2]
                if not total.isdecimal():
                    raise store.ignores_range()
                entry = _entry(response, int(total))
                store.check_range(content_range, entry.token, entry, 0, min(PAGE, entry.size))
            elif len(first) <= PAGE or response.content_type == "text/html":  # enough to tell that it is a web page
                entry = _entry(response, min(len(first), PAGE))
            else:
                raise store.ignores_range()
        if len(first) >= min(PAGE, entry.size):
            cache.put((entry, 0), first[:PAGE])
        return entry

    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        # No If-Match: a server that redirects would compare it with an ETag of its own.
        async with await self._get(name, start, stop) as response:
            _check_status(response)
            return await read_range(response, _token(response), entry, start, stop)


def range_headers(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


async def read_range(response: aiohttp.ClientResponse, token: str, entry: Entry, start: int, stop: int) -> bytes:
    """The body of a successful answer, if it is that range of `entry`. `token` is the version that it claims."""
    store.check_range(_content_range(response), token, entry, start, stop)
    return await _body(response, stop - start + 1)


def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
        raise store.fault_of_status(response.status, response.headers, "Check the URL; a signed one may have expired")


def _content_range(response: aiohttp.ClientResponse) -> str | None:
    return response.headers.get("Content-Range") if response.status == HTTPStatus.PARTIAL_CONTENT else None


def _token(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("ETag", "").removeprefix("W/") or response.headers.get("Last-Modified", "")


def _entry(response: aiohttp.ClientResponse, size: int) -> Entry:
    try:
        modified = int(parsedate_to_datetime(response.headers.get("Last-Modified", "")).timestamp())
    except ValueError:
        modified = 0
    return Entry(size, modified * 10**9, _token(response))


async def _body(response: aiohttp.ClientResponse, most: int) -> bytes:
    parts = []
    while most and (part := await response.content.read(most)):
        parts.append(part)
        most -= len(part)
    return b"".join(parts)
