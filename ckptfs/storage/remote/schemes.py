"""Which store serves a URL."""

import os
from functools import cache

from ckptfs.errors import Unavailable, UsageError, import_extra
from ckptfs.storage.remote import urls
from ckptfs.storage.remote.store import Store

# Scheme -> the library that it needs besides fsspec, and the extra that brings both.
_NEEDS = {
    **dict.fromkeys(urls.WEB_SCHEMES, ("aiohttp", "http")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    "hf": ("huggingface_hub", "hf"),
}


def store_for(name: str) -> Store:
    return _store(urls.scheme_of(name), name.startswith("hf://buckets/"))


@cache
def _store(scheme: str, is_hub_bucket: bool) -> Store:
    library, extra = _NEEDS.get(scheme, ("fsspec", "http"))
    import_extra(library, extra, f"{scheme}://")
    fsspec = import_extra("fsspec", extra, f"{scheme}://")
    if library == "aiohttp":
        from ckptfs.storage.remote.http import HttpStore

        return HttpStore()
    if library == "s3fs":
        from ckptfs.storage.remote.s3 import S3Store

        return S3Store()
    if library == "gcsfs":
        from ckptfs.storage.remote.gcs import GcsStore

        return GcsStore()
    if library == "huggingface_hub" and not is_hub_bucket:
        import_extra("aiohttp", extra, f"{scheme}://")
        from ckptfs.storage.remote.hub import HubStore

        return HubStore()
    from ckptfs.storage.remote.fsspec_store import FsspecStore

    try:
        return FsspecStore(fsspec.get_filesystem_class(scheme))
    except ValueError:
        raise UsageError(
            f"{scheme}://", "is no kind of URL that fsspec knows", "Use s3://, gs:// or https://"
        ) from None
    except ImportError as error:
        raise Unavailable(f"{scheme}://", "its library is missing", str(error)) from None


def disconnect() -> None:
    """The next request makes a new client, from the settings as they then are."""
    _store.cache_clear()


os.register_at_fork(after_in_child=disconnect)
