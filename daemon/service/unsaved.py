"""What a run has read since its last commit.

The store holds a document and a journal of the lines read since. A new step costs one small journal entry.
A verdict, or a journal that has grown long, costs a new document. So a restart replays little, and no verdict is
left to be reached again under different settings.
"""

from collections.abc import Callable

from rollwatch.daemon.store.chunks import FULL_ROWS, Chunk, pack
from rollwatch.daemon.store.schema import JournalPart, StoredRun
from rollwatch.daemon.store.store import Store, encode
from rollwatch.processors.history.entries import Entry
from rollwatch.processors.masking import holds_a_secret

_JOURNAL_BYTES = 256 * 2**10
_ENTRY_BYTES = 32 * 2**10  # about the size of a document


class Unsaved:
    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._needs_document = False
        self._journal: list[bytes] = []
        self._journal_bytes = 0
        self._entries: list[Entry] = []
        self._chunks: list[Chunk] = []
        self._replaces_history = False

    def __bool__(self) -> bool:
        return self._needs_document or bool(self._journal)

    def need_document(self) -> None:
        """Something has changed that replaying the journal would not bring back."""
        self._needs_document, self._journal = True, []

    def add_to_journal(self, parts: list[JournalPart]) -> None:
        size_bytes = sum(len(part.block) + len(part.cursor or b"") for part in parts)
        self._journal_bytes += size_bytes
        is_long = size_bytes > _ENTRY_BYTES or self._journal_bytes > _JOURNAL_BYTES
        # The journal holds lines as they were read, and a document only what has been masked.
        if self._needs_document or is_long or any(holds_a_secret(part.block) for part in parts):
            self.need_document()
        else:
            self._journal.append(encode(parts))

    def add_to_history(self, entries: list[Entry]) -> None:
        self._entries += entries
        # A backlog is packed as it comes, so that no one turn of the loop is long.
        if len(self._entries) >= 4 * FULL_ROWS:
            self._chunks, self._entries = self._chunks + pack(self._entries), []

    def replace_history(self, chunks: list[Chunk]) -> None:
        self._chunks, self._entries, self._replaces_history = chunks, [], True
        self.need_document()

    def stage_history(self) -> int:
        """Returns the number of rows for which there was no room."""
        if self._replaces_history:
            self._store.remove_history(self._key)
        chunks = self._chunks + pack(self._entries)
        self._chunks, self._entries, self._replaces_history = [], [], False
        return 0 if not chunks or self._store.add_history(self._key, chunks) else sum(one.rows for one in chunks)

    def stage_state(self, document: Callable[[], StoredRun]) -> None:
        # While commits fail, a journal would only grow in memory.
        if self._needs_document or (self._journal and self._store.failure):
            self._store.put("run", self._key, document())
            self._journal_bytes = 0
        elif self._journal:
            self._store.append(self._key, self._journal)
        self._needs_document, self._journal = False, []
