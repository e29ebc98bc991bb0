"""Calls in the store. Their tokens form a tree of blocks, so a shared prefix is stored once."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from codescout_jax.episodes.records import Call, Ids
from codescout_jax.proxy.store import DamageError, Db

BLOCK = 128
_KEYS_PER_QUERY = 900  # Older SQLite takes 999 values.


def chain_keys(pieces: Sequence[Ids], after: bytes = b"") -> list[bytes]:
    """For each piece, a hash of it and all those before it. `after` continues an earlier chain."""
    keys = [after]
    for piece in pieces:
        keys.append(_key(keys[-1], _bytes(piece)))
    return keys[1:]


def record(
    db: Db,
    receipt: str,
    tags: list[str],
    call: Call,
    overrun: int,
    turn_key: bytes,
    turn: Ids | None,
) -> None:
    """Store a call that can be trained, with its tokens.

    `overrun` counts the tokens drawn past a stop string. `turn_key` names the conversation through
    this reply. `turn` is the reply's ids, if encoding its text gives others.
    """
    oldest = int(call.versions.min())
    seq = _insert_call(db, receipt, tags, len(call.sampled), overrun, oldest, dropped=None)
    tokens = np.concatenate([call.prompt, call.sampled])
    *blocks, tail = (tokens[start : start + BLOCK] for start in range(0, len(tokens), BLOCK))
    keys = [None, *chain_keys(blocks)]
    for index in reversed(range(len(blocks))):
        row = keys[index + 1], keys[index], _bytes(blocks[index])
        if not db.execute("INSERT OR IGNORE INTO blocks VALUES (?, ?, ?)", row).rowcount:
            break  # This block is stored already, and so are all before it.
    logprobs = call.logprobs.astype("<f4").tobytes()
    spelling = None if turn is None else _bytes(turn)
    db.execute(
        "INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)",
        (seq, keys[-1], _bytes(tail), logprobs, _bytes(call.versions), turn_key, spelling),
    )


def record_dropped(db: Db, receipt: str, tags: list[str], tokens: int, reason: str) -> None:
    """Count a call that will not be trained. Its tokens are not stored."""
    _insert_call(db, receipt, tags, tokens, overrun=0, oldest=None, dropped=reason)


def drop_tagged(db: Db, tag: str, reason: str) -> None:
    """Leave every call with this tag out of training. An earlier reason stands."""
    db.execute(
        "UPDATE calls SET dropped = ? "
        "WHERE dropped IS NULL AND seq IN (SELECT call FROM tags WHERE tag = ?)",
        (reason, tag),
    )


def load(db: Db, seq: int) -> Call:
    """Put a stored call together again from its blocks."""
    row = db.execute("SELECT * FROM samples WHERE call = ?", [seq]).fetchone()
    if row is None:
        raise DamageError(f"the tokens of call {seq} are missing")
    pieces = [row["tail"]]
    key = row["block"]
    while key:
        block = db.execute("SELECT parent, tokens FROM blocks WHERE key = ?", [key]).fetchone()
        if block is None or _key(block["parent"] or b"", block["tokens"]) != key:
            raise DamageError(f"the tokens of call {seq} are not those that were stored")
        pieces.append(block["tokens"])
        key = block["parent"]
    tokens = _ids(b"".join(reversed(pieces)))
    logprobs = np.frombuffer(row["logprobs"], "<f4")
    prompt = tokens[: -len(logprobs)]
    sampled = tokens[-len(logprobs) :]
    return Call(prompt, sampled, logprobs, _ids(row["versions"]))


def spellings(db: Db, turn_keys: list[bytes], tags: list[str]) -> list[Ids | None]:
    """For each turn, the ids that were sampled for it, or None if encoding gives the same.

    Where several calls wrote the turn, one with the caller's own tags is preferred.
    """
    found: dict[bytes, bytes | None] = {}
    for start in range(0, len(turn_keys), _KEYS_PER_QUERY):
        keys = turn_keys[start : start + _KEYS_PER_QUERY]
        query = f"""SELECT turn_key, turn FROM samples JOIN calls ON seq = call
            WHERE turn_key IN ({", ".join("?" * len(keys))}) ORDER BY tags = ? DESC, seq"""
        for key, turn in db.execute(query, [*keys, json.dumps(tags)]):
            found.setdefault(key, turn)
    return [None if turn is None else _ids(turn) for turn in map(found.get, turn_keys)]


def purge(db: Db, saved_step: int) -> None:
    """Free the tokens of what was dropped, and of what a checkpoint has learnt."""
    db.execute("UPDATE run SET purged_step = max(purged_step, ?)", [saved_step])
    done = "SELECT 1 FROM calls WHERE seq = call AND (dropped IS NOT NULL OR step <= ?)"
    if db.execute(f"DELETE FROM samples WHERE EXISTS ({done})", [saved_step]).rowcount:
        db.execute(
            """WITH RECURSIVE live (key) AS (
                SELECT block FROM samples UNION SELECT parent FROM blocks JOIN live USING (key)
            ) DELETE FROM blocks WHERE key NOT IN (SELECT key FROM live WHERE key IS NOT NULL)"""
        )


def _insert_call(
    db: Db,
    receipt: str,
    tags: list[str],
    tokens: int,
    overrun: int,
    oldest: int | None,
    dropped: str | None,
) -> int | None:
    seq = db.execute(
        "INSERT INTO calls (receipt, tags, tokens, overrun, oldest, dropped) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        (receipt, json.dumps(tags), tokens, overrun, oldest, dropped),
    ).lastrowid
    db.executemany("INSERT INTO tags VALUES (?, ?)", [(tag, seq) for tag in tags])
    return seq


def _key(before: bytes, tokens: bytes) -> bytes:
    return hashlib.blake2b(before + tokens, digest_size=16).digest()


def _bytes(ids: Ids) -> bytes:
    return ids.astype("<i4", copy=False).tobytes()


def _ids(data: bytes) -> Ids:
    return np.frombuffer(data, "<i4")
