"""The name of a URL: what is left once its secrets are taken out.

Only names travel through ckptfs, so no message, log or stage can hold a secret. The secrets stay here, in memory,
and are put back for each request.
"""

import hashlib
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from ckptfs.errors import UsageError
from ckptfs.regexes import lazy_regex
from ckptfs.text import without_secrets

WEB_SCHEMES = ("http", "https")

_PARTS = lazy_regex(
    r"(?P<scheme>[^:]+)://(?:(?P<login>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?]*)\??(?P<query>.*)", re.S
)
# Parameters that grant access or dress the answer, and so may change while the file stays the same.
_INCIDENTAL = lazy_regex(
    r"x-(amz|goog)-.*|response-.*|.*(token|signature|secret|password)|(aws|google)access(key)?id|api[-_]?key|auth"
    r"|expires|policy|key-pair-id|download|sig|s[eiprtv]|s(pr|ip|rt|dd|s)|sk(oid|tid|[estv])",
    re.IGNORECASE,
)
# On the Hugging Face Hub, a repository is what a host or a bucket is elsewhere.
HUB_REPOSITORY = lazy_regex(
    r"hf://(?:(?P<kind>model|dataset|space|kernel|bucket)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
)
_TAG = lazy_regex(r"query-[0-9a-f]{12}")


class _Secrets(NamedTuple):
    login: str = ""
    query: str = ""


# By the name that they came with, and by its directory for the files beside and below it.
_secrets: dict[str, _Secrets] = {}
_roots: set[str] = set()


def name_of(url: str) -> str:
    """A query that may choose the file, as in `download?id=7`, leaves a digest in the name: query-DIGEST@host."""
    scheme, login, host, path, query = _split(url)
    if scheme == "file":
        return _local_path(host, path)
    if scheme in WEB_SCHEMES:
        path, query = path.partition("#")[0], "" if "#" in path else query.partition("#")[0]
        path, query = _quoted(posixpath.normpath("/" + path.lstrip("/")), ""), _quoted(query, "?[]")
        shown = login if _TAG.fullmatch(login) else _tag(query)
    else:
        shown = login.partition(":")[0]  # it can be a user, a container or a repository
    _check(url, scheme, login, host, query)
    root = f"{scheme}://{shown}{'@' if shown else ''}{host}"
    name = root + path.rstrip("/")
    _roots.add(repository[0] if (repository := HUB_REPOSITORY.match(name)) else root)
    if query or login != shown:
        _secrets[name] = _secrets[name if name == root else posixpath.dirname(name)] = _Secrets(login, query)
    elif _TAG.fullmatch(shown) and not _secrets_of(name).query:
        raise UsageError(name, "stands for a URL with a query, which is not kept", "Give the whole URL again")
    return name


def _split(url: str) -> tuple[str, str, str, str, str]:
    parts = _PARTS.fullmatch(url)
    assert parts, "not a URL"
    return parts["scheme"].lower(), parts["login"] or "", parts["host"], parts["path"], parts["query"]


def _local_path(host: str, path: str) -> str:
    if host not in ("", "localhost") or not path:
        raise UsageError(
            f"file://{host}{path}", "does not name a path on this machine", "Write it like file:///runs/bert"
        )
    return unquote(path, errors="surrogateescape")


def _tag(query: str) -> str:
    choosing = sorted(part for part in query.split("&") if part and not _INCIDENTAL.fullmatch(part.partition("=")[0]))
    return "query-" + hashlib.sha256(ascii(choosing).encode()).hexdigest()[:12] if choosing else ""


def _check(url: str, scheme: str, login: str, host: str, query: str) -> None:
    # A slash in a password ends the host early, and leaves the password where the port should be.
    if not re.fullmatch(r"(\[.*\]|[^:]*)(:[0-9]*)?|arn:aws.*", host):
        raise UsageError(f"{scheme}://...", "its host or port is not valid", "In a password, write / as %2F")
    if scheme in ("s3", "s3a", "gs", "gcs") and login:
        raise UsageError(f"{scheme}://{host}", "keys do not go in the URL", "Give them as for that store's own tools")
    if scheme in ("s3", "s3a", "gs", "gcs", *WEB_SCHEMES) and not host:
        raise UsageError(f"{scheme}://", "names no host or bucket")
    if query and scheme not in WEB_SCHEMES:
        raise UsageError(without_secrets(url), "only an http or https URL can have a query", "Leave it out")


def _secrets_of(name: str) -> _Secrets:
    while name not in _secrets and not is_root(name):
        name = name.rpartition("/")[0]
    return _secrets.get(name, _Secrets())


def is_root(name: str) -> bool:
    if name.startswith("hf://"):
        return not (repository := HUB_REPOSITORY.match(name)) or repository[0] == name
    return name.count("/") <= 2


def is_known_root(name: str) -> bool:
    """Formats try suffixes on a name. On a bare host, bucket or repository, that gives someone else's."""
    return name in _roots


def scheme_of(name: str) -> str:
    return name.partition(":")[0]


def with_secrets(name: str) -> str:
    """The URL to ask for."""
    (login, query), (scheme, _, rest) = _secrets_of(name), name.partition("://")
    authority, slash, path = rest.partition("/")
    if login or query:
        authority = f"{login}{'@' if login else ''}{authority.rpartition('@')[2]}"
    if scheme in WEB_SCHEMES:
        path = _quoted(path, "")  # an index names its shards unescaped
    return f"{scheme}://{authority}{slash}{path}{'?' if query else ''}{query}"


def _quoted(text: str, also_safe: str) -> str:
    """What is already escaped stays exactly so, or a signature would no longer match."""
    return quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", text), "%/:@!$&'()*+,;=" + also_safe, errors="surrogateescape")
