"""A report claims its calls and joins a group. A call belongs to one report at most."""

import hashlib
import json
import sqlite3
import time
from typing import Any

from codescout_jax.proxy.store import Db, scalar
from codescout_jax.proxy.wire import RefusalError, Report


def file_report(
    db: Db, report: Report, group_by: str, group_size: int, info: dict[str, Any]
) -> dict[str, Any]:
    """Give the report its calls and a group, and return the client's acknowledgement.

    The same report may be sent again, and is then acknowledged as a duplicate.
    """
    digest = hashlib.sha256(report.model_dump_json(exclude_defaults=True).encode()).hexdigest()
    known = db.execute("SELECT seq, digest FROM reports WHERE id = ?", [report.id]).fetchone()
    if known:
        if known["digest"] != digest:
            message = (
                f"The report {report.id!r} was made before, with other content. "
                "The first one stands."
            )
            raise RefusalError(409, "report_conflict", message, "id")
        return _acknowledgement(db, known["seq"]) | {"duplicate": True}

    claimed = _by_receipts(db, report.receipts) if report.receipts else _by_tags(db, report.tags)
    sampled = [call for call in claimed if call["oldest"] is not None]
    if not sampled:
        reasons = ", ".join(sorted({call["dropped"] for call in claimed}))
        message = f"Every call of this report is left out of training: {reasons}."
        raise RefusalError(422, "no_trainable_calls", message)
    oldest = min(call["oldest"] for call in sampled)
    key = report.group or _group_key(report, sampled, group_by, oldest)
    task = _label(report, sampled, "task") or key
    seq = _insert(db, report.id, digest, report.score, task, info, oldest, key, group_size)
    db.executemany(
        "UPDATE calls SET report = ? WHERE seq = ?", [(seq, call["seq"]) for call in claimed]
    )
    if any(call["dropped"] for call in sampled):  # They expired before the report came.
        drop(db, seq, "stale")
    return _acknowledgement(db, seq) | {"duplicate": False}


def file_failure(
    db: Db, report_id: str, task: str, key: str, version: int, group_size: int, error: str
) -> None:
    """File an attempt that has no score, so that the rest of its group need not wait for it."""
    seq = _insert(db, report_id, None, None, task, {"error": error}, version, key, group_size)
    drop(db, seq, "infrastructure")


def is_filed(db: Db, report_id: str) -> bool:
    """Whether a report or a failure has this id."""
    return scalar(db, "SELECT 1 FROM reports WHERE id = ?", report_id) is not None


def drop(db: Db, report: int, reason: str) -> None:
    """Leave a report and its calls out of training. An earlier reason stands."""
    db.execute("UPDATE reports SET dropped = ? WHERE seq = ? AND dropped IS NULL", (reason, report))
    db.execute(
        "UPDATE calls SET dropped = ? WHERE report = ? AND dropped IS NULL", (reason, report)
    )


def _by_receipts(db: Db, receipts: list[str]) -> list[sqlite3.Row]:
    calls = [
        db.execute("SELECT * FROM calls WHERE receipt = ?", [receipt]).fetchone()
        for receipt in receipts
    ]
    unknown = [receipt for receipt, call in zip(receipts, calls, strict=True) if call is None]
    if unknown:
        message = (
            f"{len(unknown)} of {len(receipts)} receipts match no finished call "
            f"(first: {unknown[0]!r}). A receipt is a completion's `id`."
        )
        raise RefusalError(422, "no_matching_calls", message, "receipts")
    taken = [call for call in calls if call["report"]]
    if taken:
        raise _already_reported(db, taken[0])
    return calls


def _by_tags(db: Db, tags: list[str]) -> list[sqlite3.Row]:
    """The calls that carry all of the tags, and that no earlier report has claimed."""
    matching = " INTERSECT ".join(["SELECT call FROM tags WHERE tag = ?"] * len(tags))
    calls = db.execute(f"SELECT * FROM calls WHERE seq IN ({matching})", tags).fetchall()
    if not calls:
        message = f"No finished call carries all of the tags {tags}."
        raise RefusalError(422, "no_matching_calls", message, "tags")
    free = [call for call in calls if not call["report"]]
    if free:
        return free
    raise _already_reported(db, calls[-1])


def _already_reported(db: Db, call: sqlite3.Row) -> RefusalError:
    owner = scalar(db, "SELECT id FROM reports WHERE seq = ?", call["report"])
    message = f"The call {call['receipt']} belongs to the report {owner!r}."
    return RefusalError(409, "already_reported", message)


def _label(report: Report, calls: list[sqlite3.Row], name: str) -> str | None:
    """The report's own field, or else the one value that its calls' tags give."""
    tags = {tag for call in calls for tag in json.loads(call["tags"]) if tag.startswith(f"{name}=")}
    from_tags = tags.pop().partition("=")[2] if len(tags) == 1 else None
    return getattr(report, name) or from_tags


def _group_key(report: Report, calls: list[sqlite3.Row], group_by: str, release: int) -> str:
    if group_by == "release":
        return f"release={release}"
    label = _label(report, calls, group_by)
    if not label:
        message = (
            f"This run compares reports by {group_by}. Give the report a `group` or `{group_by}`, "
            f"or tag its calls with one {group_by}=NAME."
        )
        raise RefusalError(422, "no_group", message, "group")
    return f"agent={label},release={release}" if group_by == "agent" else f"{group_by}={label}"


def _insert(
    db: Db,
    report_id: str,
    digest: str | None,
    score: float | None,
    task: str,
    info: dict[str, Any],
    oldest: int,
    key: str,
    group_size: int,
) -> int:
    cohort = scalar(db, "SELECT seq FROM cohorts WHERE state = 'filling' AND key = ?", key)
    if cohort is None:
        opening = "INSERT INTO cohorts (key, opened, state) VALUES (?, ?, 'filling')"
        cohort = db.execute(opening, (key, time.time())).lastrowid
    query = """INSERT INTO reports (id, digest, score, task, info, oldest, cohort)
        VALUES (?, ?, ?, ?, ?, ?, ?)"""
    row = (report_id, digest, score, task, json.dumps(info), oldest, cohort)
    seq = db.execute(query, row).lastrowid
    if scalar(db, "SELECT count(*) FROM reports WHERE cohort = ?", cohort) >= group_size:
        db.execute("UPDATE cohorts SET state = 'ready' WHERE seq = ?", [cohort])
    assert seq is not None
    return seq


def _acknowledgement(db: Db, report: int) -> dict[str, Any]:
    query = """SELECT id, key AS "group", count(*) AS calls, sum(tokens) AS tokens, reports.dropped
        FROM reports JOIN cohorts ON cohorts.seq = cohort JOIN calls ON report = reports.seq
        WHERE reports.seq = ?"""
    return dict(db.execute(query, [report]).fetchone())
