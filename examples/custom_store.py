"""A store backend of your own: all blocks in one SQLite file. It never evicts.

From the repository's root:

    paddock serve MODEL --kvcache-storage-backend examples.custom_store:SqliteStore --kvcache-storage-url blocks.db

Paddock adds the checksums, the deadlines, the write queue and the health checks.
"""

import sqlite3
import threading

from cache_manager.stores.protocol import Block, Bytes, StoreContext


class SqliteStore:
    def __init__(self, context: StoreContext) -> None:
        self._lock = threading.Lock()  # Calls come from several threads.
        self._database = sqlite3.connect(context.url, isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("PRAGMA synchronous = NORMAL")
        self._database.execute("CREATE TABLE IF NOT EXISTS blocks (key BLOB PRIMARY KEY, entry BLOB)")

    @staticmethod
    def check_url(url: str) -> None:
        """Optional. A ValueError makes `paddock serve` refuse to start."""
        if not url:
            raise ValueError("it must be the path of a database")

    def get(self, block: Block, entry: Bytes) -> bool:
        with self._lock:
            row = self._database.execute("SELECT entry FROM blocks WHERE key = ?", [block.key]).fetchone()
        if row is None or len(row[0]) != entry.size:
            return False
        entry.data[:] = row[0]
        return True

    def put(self, block: Block, entry: Bytes) -> None:
        with self._lock:
            self._database.execute("REPLACE INTO blocks VALUES (?, ?)", [block.key, entry.data])

    def close(self) -> None:
        with self._lock:
            self._database.close()
