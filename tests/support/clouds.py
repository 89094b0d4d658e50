"""Small stand-ins on loopback for Google Cloud Storage and the Hugging Face Hub, after their published APIs."""

import hashlib
import json
import re
from itertools import count
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tests.support.servers import Bucket, Server

TOKEN = "dummy-token"


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _range(exchange, data, headers=()):
    first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", exchange.headers["Range"]).groups())
    part = data[first : last + 1]
    return 206, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}", **dict(headers)}, part


def gcs_error(status, message):
    return _json({"error": {"code": status, "message": message}}, status)


class Gcs:
    """One bucket, with the methods of `servers.Bucket`."""

    url, page_size = "gs://models", 1000
    download = Bucket.download

    def __init__(self):
        self.server, self._objects, self._sessions, self._numbers = Server(self._answer), {}, {}, count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.__exit__()

    def put(self, name, data, settings=b""):
        self._objects[name] = bytes(data), str(next(self._numbers)), json.loads(settings or "{}")
        return f"{self.url}/{name}"

    def get(self, name):
        return self._objects[name][0]

    def delete(self, name):
        del self._objects[name]

    def names(self):
        return sorted(self._objects)

    def unfinished_uploads(self):
        return [session for session in self._sessions.values() if "made" not in session]

    def _item(self, name):
        data, generation, settings = self._objects[name]
        facts = {"name": name, "size": str(len(data)), "generation": generation, "updated": "2026-01-02T03:04:05.678Z"}
        return settings | facts

    def _fails(self, name, query):
        return query.get("ifGenerationMatch") not in (None, self._objects.get(name, (b"", "0"))[1])

    def _answer(self, exchange, body):
        url = urlsplit(exchange.target)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/session/"):
            return self._continue(exchange, url.path, body)
        if exchange.headers.get("authorization", exchange.headers.get("Authorization")) != f"Bearer {TOKEN}":
            return gcs_error(401, "Anonymous caller does not have access")
        path, _, copy = url.path.partition("/rewriteTo/b/models/o/")
        api, bucket, name = re.fullmatch(r"/(?:(\w+)/)?storage/v1/b/([^/]+)/o/?([^/]*)", path).groups()
        name = query.get("name", unquote(name))
        if bucket != "models":
            return gcs_error(404, "The specified bucket does not exist.")
        if not name:
            return self._list(query)
        if api != "upload" and name not in self._objects:
            return gcs_error(404, "No such object")
        if self._fails(unquote(copy) or name, query) or (
            copy and query["ifSourceGenerationMatch"] != self._objects[name][1]
        ):
            return gcs_error(412, "At least one of the pre-conditions you specified did not hold.")
        if copy and "rewriteToken" not in query:
            return _json({"done": False, "rewriteToken": "more", "totalBytesRewritten": "0"})
        if copy:
            self.put(unquote(copy), self.get(name), body)
            return _json({"done": True, "resource": self._item(unquote(copy))})
        if api == "upload":
            path = f"/session/{next(self._numbers)}/{quote(name)}"
            self._sessions[path] = {"query": query, "data": bytearray(), "settings": body}
            return 200, {"Location": self.server.url + path}, b""
        if api == "download":
            return _range(exchange, self.get(name), {"X-Goog-Generation": self._objects[name][1]})
        if exchange.method == "DELETE":
            self.delete(name)
            return 204, {}, b""
        return _json(self._item(name))

    def _list(self, query):
        prefix = query.get("prefix", "")
        found = [name for name in self.names() if name.startswith(prefix)]
        if "delimiter" in query:
            found = sorted({prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in found})
        start = int(query.get("pageToken", 0))
        page = found[start : (stop := start + int(query.get("maxResults", self.page_size)))]
        items = [self._item(name) for name in page if name in self._objects]
        more = {"nextPageToken": str(stop)} if stop < len(found) else {}
        return _json({"items": items, "prefixes": [name for name in page if name not in self._objects], **more})

    def _continue(self, exchange, path, body):
        if (session := self._sessions.get(path)) is None:
            return gcs_error(404, "No such upload")
        if "made" in session:
            return _json(session["made"])
        if exchange.method == "DELETE":
            del self._sessions[path]
            return 499, {}, b""
        first, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", exchange.headers["Content-Range"]).groups()
        data, name = session["data"], session["query"]["name"]
        if first and (int(first) > len(data) or (total == "*" and len(body) % (256 << 10))):
            return gcs_error(400, "Invalid request")
        data += body[len(data) - int(first or 0) :]
        if total != str(len(data)):
            return 308, {"Range": f"bytes=0-{len(data) - 1}"} if data else {}, b""
        if self._fails(name, session["query"]):
            return gcs_error(412, "At least one of the pre-conditions you specified did not hold.")
        self.put(name, data, session["settings"])
        session["made"] = self._item(name)
        return _json(session["made"])


class Hub:
    """One repository, in which each `put` is a commit. Its bytes come from another server, by signed URLs."""

    url = "hf://org/name"

    def __init__(self):
        self.server, self.cdn = Server(self._answer), Server(self._serve)
        self.signature = "a%2Fb%27c"
        self._head, self._commits = "0" * 40, {"0" * 40: {}}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.__exit__()
        self.cdn.__exit__()

    def put(self, name, data):
        files, self._head = self._commits[self._head] | {name: data}, f"{len(self._commits):040}"
        self._commits[self._head] = files
        return f"{self.url}/{name}"

    def _answer(self, exchange, _body):
        pattern = r"/(?:api/)?(?:models/|datasets/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        repository, action, revision, path = map(
            unquote, re.fullmatch(pattern, urlsplit(exchange.target).path).groups()
        )
        if repository != "org/name":
            return 401, {}, b""
        commit = self._head if revision in ("main", "refs/pr/1") else revision
        if commit not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "revision":
            return _json({"id": repository, "sha": commit})
        if action == "resolve":
            return 302, {"Location": f"{self.cdn.url}/{commit}/{quote(path)}?Signature={self.signature}"}, b""
        prefix, items = path and path + "/", {}
        for name, data in self._commits[commit].items():
            if name.startswith(prefix):
                child, slash, _ = name[len(prefix) :].partition("/")
                facts = {"size": len(data), "oid": hashlib.sha1(data).hexdigest(), "path": prefix + child}
                items[child] = {"type": "directory" if slash else "file", **facts}
                if slash and "recursive=true" in exchange.target.lower():
                    items[name] = {"type": "file", **facts, "path": name}
        return _json(list(items.values())) if items else (404, {"X-Error-Code": "EntryNotFound"}, b"")

    def _serve(self, exchange, _body):
        url = urlsplit(exchange.target)
        if url.query != f"Signature={self.signature}":
            return 403, {}, b""
        _, commit, name = url.path.split("/", 2)
        return _range(exchange, self._commits[commit][unquote(name)])
