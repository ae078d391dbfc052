"""Features that have been extracted before, so that a refit sends no old image through a backbone."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from leafnet.cache import seal, unseal
from leafnet.files import cache_folder

FILE_NAME = "features.sqlite"
# Damage can also show as a message that is not UTF-8, or as a row too long to allocate.
FAILURES = (sqlite3.Error, OSError, UnicodeError, MemoryError)
PASSING_FAILURES = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_IOERR")


class FeatureCache:
    """float32 rows by key, in one SQLite file that any number of processes share. The least recently used go first.

    A cache that is locked, damaged or on a full disk only loses its benefit: nothing here raises. SQLite does
    not notice damage inside a row, so each has a checksum.

    Args:
        limit_bytes: The most that the rows may take. At 0 nothing is read or written.
    """

    def __init__(self, limit_bytes: float) -> None:
        self.file, self.limit_bytes = cache_folder() / FILE_NAME, limit_bytes

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.file, timeout=10)) as database, database:
                database.execute("PRAGMA auto_vacuum = FULL")  # The file shrinks when rows go.
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, row BLOB)")
                # Apart from the rows, so that marking one as used does not write it again.
                database.execute("CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, used REAL)")
                yield database
        except FAILURES as error:
            if not getattr(error, "sqlite_errorname", "").startswith(PASSING_FAILURES):
                self.file.unlink(missing_ok=True)
            raise

    def read(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        found = {}
        if self.limit_bytes and self.file.exists():
            with suppress(*FAILURES), self._transaction() as database:
                for key in keys:
                    row = database.execute("SELECT row FROM features WHERE key = ?", [key]).fetchone()
                    if row and isinstance(row[0], bytes) and (contents := unseal(row[0], key)):
                        found[key] = np.frombuffer(contents, np.float32)
                database.executemany("REPLACE INTO uses VALUES (?, ?)", [(key, time.time()) for key in found])
        return found

    def write(self, rows: Mapping[bytes, np.ndarray]) -> None:
        if not (self.limit_bytes and rows):
            return
        with suppress(*FAILURES), self._transaction() as database:
            sealed = [(key, seal(row.tobytes(), key)) for key, row in rows.items()]
            database.executemany("REPLACE INTO features VALUES (?, ?)", sealed)
            database.executemany("REPLACE INTO uses VALUES (?, ?)", [(key, time.time()) for key in rows])
            (size,) = database.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()
            if size > self.limit_bytes:
                (count,) = database.execute("SELECT count(*) FROM uses").fetchone()
                surplus = count - int(0.8 * count * self.limit_bytes / size)
                oldest = "SELECT key FROM uses ORDER BY used, key LIMIT ?"
                for table in ("features", "uses"):
                    database.execute(f"DELETE FROM {table} WHERE key IN ({oldest})", [surplus])
