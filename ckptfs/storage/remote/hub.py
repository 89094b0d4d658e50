"""Repositories on the Hugging Face Hub, with huggingface_hub's settings.

A branch is resolved to a commit when a checkpoint is opened. Nothing in a commit changes, so each directory is listed
once, and a read is one request for a range. That matters: the Hub allows only some hundred API calls in five minutes.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from itertools import islice
from urllib.parse import quote, unquote

from cachetools import LRUCache
from fsspec.config import apply_config
from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers

from ckptfs.errors import Refused
from ckptfs.storage.remote import calls, store, urls
from ckptfs.storage.remote.http import AiohttpStore, range_headers, read_range
from ckptfs.storage.remote.store import DIRECTORY, Entry, Fault, Listing, Upload

_LOG_IN = "log in with hf auth login, or set HF_TOKEN"
# The library fetches all the pages of a tree within one of our tries.
_LARGEST_TREE = 20_000


@dataclass(frozen=True, eq=False, slots=True)
class _File(Entry):
    # It names the commit.
    url: str = ""


class HubStore(AiohttpStore):
    def __init__(self) -> None:
        super().__init__()
        settings = apply_config(HfFileSystem, {})
        self._api = HfApi(endpoint=settings.get("endpoint"), token=settings.get("token"))
        self._lock = threading.Lock()
        self._commits: dict[str, str] = {}
        self._listings: LRUCache[str, dict[str, Entry]] = LRUCache(4096)
        # Where the Hub has sent us for a file's bytes: a signed URL, which is good for a while.
        self._redirects: LRUCache[str, str] = LRUCache(4096)

    def look_afresh(self) -> None:
        self._commits = {}

    def _directory(self, name: str, is_recursive: bool = False) -> dict[str, Entry]:
        """With `is_recursive`, the files at any depth, by their relative paths."""
        parts = urls.HUB_REPOSITORY.match(name)
        if parts is None:
            raise Fault("lasting", "names no repository", "Write it like hf://OWNER/NAME")
        path, repository, kind = name[parts.end() + 1 :], parts["repository"], parts["kind"] or "model"
        if path and not self._find(name).is_directory:
            return {}
        with self._lock:
            commits = self._commits
            if parts[0] not in commits:
                revision = unquote(parts["revision"] or "main")
                info = self._api.repo_info(repository, repo_type=kind, revision=revision, timeout=store.SILENCE_SECONDS)
                commits[parts[0]] = info.sha
            commit = commits[parts[0]]
        base = f"{self._api.endpoint}/{'' if kind == 'model' else kind + 's/'}{repository}/resolve/{commit}/"
        key = base + path + ("/**" if is_recursive else "")
        with self._lock:
            listing = self._listings.get(key)
        if listing is None:
            items = self._api.list_repo_tree(
                repository, path or None, recursive=is_recursive, repo_type=kind, revision=commit
            )
            if is_recursive:
                items = [*islice(items, _LARGEST_TREE)]
                if len(items) == _LARGEST_TREE:
                    raise Fault("denied", "too many files to list at once")
            listing = {
                item.path.removeprefix(path and path + "/"): _File(
                    item.size, token=item.blob_id, url=base + quote(item.path)
                )
                if isinstance(item, RepoFile)
                else DIRECTORY
                for item in items
                if isinstance(item, RepoFile) or not is_recursive
            }
            with self._lock:
                self._listings[key] = listing
        return listing

    def _find(self, name: str) -> Entry:
        parent, _, leaf = name.rpartition("/")
        if entry := self._directory(parent).get(leaf):
            return entry
        raise Fault("missing", "no such file")

    async def describe(self, name: str) -> Entry:
        return await calls.in_thread(partial(self._find, name))

    async def list(self, name: str, more: str | None) -> Listing:
        return Listing(await calls.in_thread(partial(self._directory, name)))

    async def list_tree(self, name: str, more: str | None) -> Listing:
        return Listing(await calls.in_thread(partial(self._directory, name, is_recursive=True)))

    async def read(self, name: str, entry: Entry, start: int, stop: int) -> bytes:
        assert isinstance(entry, _File)
        headers = range_headers(start, stop)
        if signed := self._redirects.get(entry.url):
            async with await self.request("GET", signed, headers=headers) as response:
                if response.status < HTTPStatus.BAD_REQUEST:
                    return await read_range(response, entry.token, entry, start, stop)
                if store.kind_of_status(response.status) == "passing":
                    raise _fault(response.status, response.headers)
            self._redirects.pop(entry.url, None)  # it has expired
        headers |= await calls.in_thread(partial(build_hf_headers, token=self._api.token))
        async with await self.request("GET", entry.url, headers=headers) as response:
            if response.status >= HTTPStatus.BAD_REQUEST:
                raise _fault(response.status, response.headers)
            if response.history and response.url.origin() != response.history[0].url.origin():
                self._redirects[entry.url] = str(response.url)
            return await read_range(response, entry.token, entry, start, stop)

    def upload(self, name: str, replaces: Entry | None) -> Upload:
        raise Refused(
            name, "ckptfs does not write to a Hub repository", "Write to a local directory, and send it with hf upload"
        )

    def fault_of(self, error: Exception) -> Fault:
        if (response := getattr(error, "response", None)) is not None:
            return _fault(response.status_code, response.headers)
        library = type(error).__module__.partition(".")[0]
        if library == "huggingface_hub":  # such as a name that no repository can have, or HF_HUB_OFFLINE
            return Fault("lasting", str(error), "Check the URL and your Hugging Face settings")
        if library.startswith(("httpx", "requests")):  # its versions differ in their HTTP client
            return Fault("passing", f"cannot reach the Hub ({error})")
        return super().fault_of(error)


def _fault(status: int, headers: Mapping[str, str]) -> Fault:
    code = headers.get("X-Error-Code")
    if code == "GatedRepo":
        return Fault("lasting", "the repository is gated", f"Ask for access on its page, and {_LOG_IN}")
    if code == "RevisionNotFound":
        return Fault("lasting", "no such branch, tag or commit", "Check what follows the @")
    # A stranger is not told which private repositories exist.
    if code == "RepoNotFound" or status == HTTPStatus.UNAUTHORIZED:
        return Fault("lasting", "no such repository, or you may not see it", f"Check its name; if private, {_LOG_IN}")
    if status == HTTPStatus.FORBIDDEN:
        return Fault("lasting", "HTTP 403 Forbidden", "Check that your token may read this repository")
    return store.fault_of_status(status, headers)
