"""One SQLite file holds every call, report and group of a run.

A client is answered only after the commit. The rows that account for calls and reports are small,
and stay. The tokens go once a checkpoint holds what was learnt from them.
"""

import asyncio
import json
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from codescout_jax.errors import CodeScoutError, InfrastructureError

FORMAT_VERSION = 1
_LOG_MAGIC = b"\x37\x7f\x06"

Db = sqlite3.Connection
P = ParamSpec("P")
T = TypeVar("T")

# `dropped` is why something will reach no batch.
# `outcome` is what became of it in a batch: `trained`, or why not.
_SCHEMA = f"""
BEGIN;
CREATE TABLE run (identity TEXT, purged_step INT NOT NULL);
INSERT INTO run VALUES (NULL, 0);
CREATE TABLE calls (
    seq INTEGER PRIMARY KEY, receipt TEXT UNIQUE NOT NULL, tags TEXT NOT NULL, tokens INT NOT NULL,
    overrun INT NOT NULL,  -- tokens drawn past a stop string, which the client never saw
    oldest INT,            -- the lowest policy version among its tokens
    report INT, dropped TEXT, outcome TEXT,
    step INT               -- the last step of the batch that accounts for it
);
CREATE INDEX calls_by_report ON calls (report);
CREATE INDEX calls_by_step ON calls (step);
CREATE TABLE tags (tag TEXT, call INT, PRIMARY KEY (tag, call)) WITHOUT ROWID;
CREATE TABLE blocks (key BLOB PRIMARY KEY, parent BLOB, tokens BLOB NOT NULL);
CREATE TABLE samples (
    call INTEGER PRIMARY KEY, block BLOB, tail BLOB NOT NULL, logprobs BLOB NOT NULL,
    versions BLOB NOT NULL, turn_key BLOB NOT NULL, turn BLOB
);
CREATE INDEX samples_by_turn ON samples (turn_key);
CREATE TABLE reports (
    seq INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, digest TEXT, score REAL, task TEXT NOT NULL,
    info TEXT NOT NULL, oldest INT NOT NULL, cohort INT NOT NULL, dropped TEXT, outcome TEXT
);
CREATE INDEX reports_by_cohort ON reports (cohort);
-- A cohort is one group. A key opens a new one whenever its last has filled.
CREATE TABLE cohorts (
    seq INTEGER PRIMARY KEY, key TEXT NOT NULL, opened REAL NOT NULL,
    state TEXT NOT NULL CHECK (state IN ('filling', 'ready', 'taken', 'dropped')), step INT
);
CREATE INDEX cohorts_by_state ON cohorts (state, key);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class DamageError(sqlite3.DatabaseError):
    """The file holds something that was never written to it."""


class Store:
    """The run's database. All its transactions run on one thread, in order."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """`identity` is the settings without which its contents would mean something else."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self.damage: str | None = None
        """Once it is set, every transaction fails with this message."""
        self._check_log()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="proxy-store")
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        except sqlite3.OperationalError as error:
            raise CodeScoutError(f"Can't open {path}: {error}. Check its permissions.") from error
        self._db.row_factory = sqlite3.Row
        try:
            self._open(identity)
        except BaseException:
            self.close()
            raise

    async def run(
        self, function: Callable[Concatenate[Db, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function` in one transaction, which is on disk before this returns.

        The transaction happens even if the caller is cancelled.
        """
        work = self._thread.submit(self._transact, lambda: function(self._db, *args, **kwargs))
        return await asyncio.shield(asyncio.wrap_future(work))

    def close(self) -> None:
        """Wait for the transactions that were begun, and close the file."""
        self._thread.shutdown()
        self._db.close()

    def _check_log(self) -> None:
        """SQLite takes a log with a bad header for an empty one, and forgets the latest calls."""
        log = self._path.with_name(f"{self._path.name}-wal")
        if not log.is_file():
            return
        with log.open("rb") as file:
            if file.read(len(_LOG_MAGIC)) not in (b"", _LOG_MAGIC):
                raise CodeScoutError(
                    f"{log} is damaged. Restore it, or delete it and lose the latest calls."
                )

    def _open(self, identity: dict[str, Any]) -> None:
        try:
            version = scalar(self._db, "PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise CodeScoutError(
                    f"{self._path} has format {version}. Upgrade codescout-jax to read it."
                )
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if not version:
                self._db.executescript(_SCHEMA)
            _check_whole(self._db)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise CodeScoutError(unreadable(self._path, error)) from error
        if scalar(self._db, "SELECT EXISTS (SELECT 1 FROM calls)"):
            before = json.loads(scalar(self._db, "SELECT identity FROM run"))
            changed = [key for key in before if before[key] != identity.get(key, before[key])]
            if changed:
                names = " and ".join(changed)
                raise CodeScoutError(
                    f"{self._path} holds calls that were recorded with another {names}. "
                    "Put that back to resume the run, or set another run_dir."
                )
        self._db.execute("UPDATE run SET identity = ?", [json.dumps(identity)])

    def _transact(self, work: Callable[[], T]) -> T:
        if self.damage:  # Whoever met it first, the trainer must hear of it and stop.
            raise InfrastructureError(self.damage)
        try:
            with self._db:
                self._db.execute("BEGIN")
                return work()
        except sqlite3.OperationalError as error:
            raise InfrastructureError(
                f"Can't use {self._path}: {error}. Is the disk full?"
            ) from error
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise  # These are our own mistakes.
        except sqlite3.DatabaseError as error:
            self.damage = unreadable(self._path, error)
            raise InfrastructureError(self.damage) from error


def unreadable(path: Path, cause: object) -> str:
    """What to tell the user of a store that is damaged."""
    return (
        f"Can't read {path}: {cause}. Restore it from a copy; or delete it and any -wal file "
        "beside it, to go on from the last checkpoint without the calls that were not yet trained."
    )


def _check_whole(db: Db) -> None:
    """Read every page now, so that damage is not first met hours into the run."""
    verdict = scalar(db, "PRAGMA quick_check(1)")
    if verdict != "ok":
        raise DamageError(f"it is damaged ({verdict.splitlines()[-1]})")
    if scalar(db, "SELECT count(*) FROM run WHERE json_valid(coalesce(identity, '{}'))") != 1:
        raise DamageError("it is damaged (the run's settings are not in it)")


def scalar(db: Db, query: str, *values: Any) -> Any:
    """The first value of the query's first row, or None if there is no row."""
    row = db.execute(query, values).fetchone()
    return row[0] if row else None


def used_bytes(db: Db) -> int:
    """The size of the database without its free pages, which new rows will reuse."""
    pages = scalar(db, "PRAGMA page_count") - scalar(db, "PRAGMA freelist_count")
    return pages * scalar(db, "PRAGMA page_size")
