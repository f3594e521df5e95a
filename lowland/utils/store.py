"""The one cache: scans, decoded pixels and features, each under the hash of what it was made from."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from shutil import disk_usage

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

MOST_BYTES = 32 * 2**30  # of all stores together
KEYS_AT_ONCE = 500
SECONDS_TO_WAIT = 2  # for another process that is writing


class Store:
    """Bytes by 64-bit key, shared by all runs and processes. Any fault in it only costs making an entry again."""

    def __init__(self, kind: str, *made_with: object, new_bytes: int = 0) -> None:
        """`made_with` is all else that the entries depend on. A store that would not fit `new_bytes` stays empty."""
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowland"
        self.path = folder / f"{kind}-{xxh3_128_hexdigest(repr(made_with).encode())}.sqlite"
        self._fits = False
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            self._fits = self.path.exists() or new_bytes <= disk_usage(folder).free // 2
            self._fits &= new_bytes <= MOST_BYTES
            if self._fits:
                self.path.touch(0o600)  # the images may be private
                self._make_room(new_bytes)

    def read(self, keys: Sequence[int]) -> dict[int, bytes]:
        """Returns the entries of these keys that are there, and whole."""
        found = {}
        with suppress(sqlite3.Error, OSError), self._connected() as database:
            for start in range(0, len(keys), KEYS_AT_ONCE):
                some = keys[start : start + KEYS_AT_ONCE]
                query = f"SELECT key, checksum, value FROM entries WHERE key IN ({','.join('?' * len(some))})"
                for key, checksum, value in database.execute(query, some):
                    if isinstance(value, bytes) and checksum == _checksum(key, value):
                        found[key] = value
        return found

    def write(self, entries: Mapping[int, bytes]) -> None:
        if entries and self._fits:
            rows = [(key, _checksum(key, value), value) for key, value in entries.items()]
            with suppress(sqlite3.Error, OSError), self._connected() as database:
                database.execute("CREATE TABLE IF NOT EXISTS entries (key INTEGER PRIMARY KEY, checksum, value)")
                database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
                database.commit()

    def clear(self) -> None:
        with suppress(OSError):
            self.path.unlink()
            self.path.touch(0o600)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """Opens a connection for one call, so that none crosses a fork. A damaged file is emptied."""
        try:
            with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=rw", SECONDS_TO_WAIT, uri=True)) as own:
                own.execute("PRAGMA synchronous = OFF")
                own.execute(f"PRAGMA mmap_size = {MOST_BYTES}")
                yield own
        except sqlite3.DatabaseError as error:
            if not isinstance(error, sqlite3.OperationalError):  # which says that it is busy, absent or full
                self.clear()
            raise

    def _make_room(self, new_bytes: int) -> None:
        """Deletes the stores that were used longest ago, until all fit."""
        size = max(new_bytes, self.path.stat().st_size)
        if size > MOST_BYTES:
            self.clear()
        others = [(other.stat(), other) for other in self.path.parent.glob("*.sqlite") if other != self.path]
        for status, other in sorted(others, key=lambda pair: -pair[0].st_mtime):
            size += status.st_size
            if size > MOST_BYTES:
                other.unlink()


def _checksum(key: int, value: bytes) -> bytes:
    return xxh3_64_digest(value, seed=key % 2**64)
