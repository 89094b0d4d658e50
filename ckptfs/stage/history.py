"""Earlier states of the staged tensors: undo steps and snapshots. They refer to staged bytes and copy none."""

import time
from collections.abc import Iterable, Iterator

from ckptfs.errors import NotFound
from ckptfs.messages import phrase
from ckptfs.stage.blobs import Blob, BlobStore
from ckptfs.stage.content import Content
from ckptfs.stage.journal import DamagedStage, Journal
from ckptfs.stage.nodes import Node, Nodes, contents_of, decode_node
from ckptfs.stage.rows import nodes_in, rows_of
from ckptfs.stage.table import NodeTable
from ckptfs.tensors.paths import decode, encode

# Beyond this many bytes of replaced values, the oldest steps are forgotten. The newest never is.
MOST_UNDO_BYTES = 8_000_000_000


def blobs_of(contents: Iterable[Content]) -> set[Blob]:
    return {blob for content in contents for blob in content.blobs}


def _read(journal: Journal, blobs: BlobStore, query: str, key: object) -> NodeTable:
    try:
        return nodes_in(journal.rows(query, key), blobs)
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedStage.of(error, journal.path) from None


class History:
    """Each step holds what stood, before it, at the names that it changed."""

    def __init__(self, journal: Journal, blobs: BlobStore) -> None:
        self._journal, self._blobs = journal, blobs
        self.newest: int = journal.rows("SELECT coalesce(max(step), 0) FROM history")[0][0]
        # Holding the contents keeps their blobs on disk.
        self._held: dict[int, list[Content]] = {}
        self._held_bytes = 0
        for step, text in journal.rows("SELECT step, node FROM history WHERE node LIKE '[{%' ORDER BY step"):
            self._hold(step, [decode_node(text, blobs)])

    def write_step(self, before: Nodes) -> None:
        """The journal's part of a new step. Call `stepped` once its transaction has succeeded."""
        step = self.newest + 1
        self._journal.change("INSERT INTO history VALUES (?, ?, ?)", ((step, *row) for row in rows_of(before)))

    def stepped(self, before: NodeTable) -> None:
        self.newest += 1
        self._hold(self.newest, before.others.values())
        while self._held_bytes > MOST_UNDO_BYTES and (oldest := next(iter(self._held))) < self.newest:
            self._journal.change("DELETE FROM history WHERE step <= ?", [(oldest,)])
            self._release(oldest)

    def before(self, step: int) -> NodeTable:
        """Empty if that step is forgotten."""
        return _read(self._journal, self._blobs, "SELECT name, node FROM history WHERE step = ?", step)

    def steps(self) -> Iterator[Nodes]:
        """What stood before each step that is remembered, oldest first."""
        for (step,) in self._journal.rows("SELECT DISTINCT step FROM history ORDER BY step"):
            yield self.before(step)

    def blobs(self) -> set[Blob]:
        return blobs_of(content for contents in self._held.values() for content in contents)

    def write_rewind(self, step: int) -> None:
        """The journal's part of dropping all after `step`. Call `rewound` once its transaction has succeeded."""
        self._journal.change("DELETE FROM history WHERE step > ?", [(step,)])

    def rewound(self, step: int) -> None:
        self.newest = step
        while self._held and (last := next(reversed(self._held))) > step:
            self._release(last)

    def _hold(self, step: int, nodes: Iterable[Node | None]) -> None:
        if contents := contents_of(nodes):
            self._held.setdefault(step, []).extend(contents)
            self._held_bytes += sum(content.size for content in contents)

    def _release(self, step: int) -> None:
        self._held_bytes -= sum(content.size for content in self._held.pop(step))


class Snapshots:
    def __init__(self, journal: Journal, blobs: BlobStore) -> None:
        self._journal, self._blobs = journal, blobs
        rows = journal.rows("SELECT snapshot, created FROM snapshots ORDER BY created")
        # When each was taken, in seconds since the epoch.
        self.created: dict[str, float] = {decode(name): created for name, created in rows}
        self._held: dict[str, list[Content]] = {}
        for name, text in journal.rows("SELECT snapshot, node FROM snapshot_tensors WHERE node LIKE '[{%'"):
            self._held.setdefault(decode(name), []).extend(contents_of([decode_node(text, blobs)]))

    def save(self, snapshot: str, overlay: NodeTable) -> None:
        key, created = encode(snapshot), time.time()
        with self._journal.transaction():
            self._delete(key)
            self._journal.change("INSERT INTO snapshots VALUES (?, ?)", [(key, created)])
            rows = ((key, *row) for row in rows_of(overlay))
            self._journal.change("INSERT INTO snapshot_tensors VALUES (?, ?, ?)", rows)
        self.created[snapshot], self._held[snapshot] = created, contents_of(overlay.others.values())

    def load(self, snapshot: str) -> Nodes:
        self._require(snapshot)
        query = "SELECT name, node FROM snapshot_tensors WHERE snapshot = ?"
        return _read(self._journal, self._blobs, query, encode(snapshot))

    def drop(self, snapshot: str) -> None:
        self._require(snapshot)
        with self._journal.transaction():
            self._delete(encode(snapshot))
        del self.created[snapshot]
        self._held.pop(snapshot, None)

    def blobs(self) -> set[Blob]:
        return blobs_of(content for contents in self._held.values() for content in contents)

    def _delete(self, key: bytes) -> None:
        for table in ("snapshots", "snapshot_tensors"):
            self._journal.change(f"DELETE FROM {table} WHERE snapshot = ?", [(key,)])

    def _require(self, snapshot: str) -> None:
        if snapshot not in self.created:
            raise NotFound(snapshot, "no such snapshot", phrase("List them with: `snapshots`", python=""))
