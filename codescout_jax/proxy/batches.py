"""From filled groups to batches, each trained once.

The store remembers which batch took each group. After a crash, the steps since the last checkpoint
are given the very same groups, so they rebuild the weights that were lost. Calls that those weights
sampled stay valid, and no call is trained at a step before the one whose weights drew it.
"""

import json
import logging
from collections import Counter
from collections.abc import Mapping

from codescout_jax.episodes.records import Ending, Episode, Group
from codescout_jax.proxy import calls, reports
from codescout_jax.proxy.store import Db, scalar

logger = logging.getLogger(__name__)


def resume(db: Db, step: int) -> None:
    """The weights are those of `step`, so nothing after it has been trained."""
    db.execute("UPDATE calls SET outcome = NULL WHERE step > ?", [step])
    db.execute(
        "UPDATE reports SET outcome = NULL "
        "WHERE cohort IN (SELECT seq FROM cohorts WHERE step > ?)",
        [step],
    )
    if scalar(db, "SELECT purged_step FROM run") <= step:
        return
    logger.warning(
        "A checkpoint later than step %d is gone. The calls since then are dropped as rolled_back.",
        step,
    )
    db.execute(
        "UPDATE cohorts SET state = 'dropped', step = NULL WHERE step IS NULL OR step > ?", [step]
    )
    db.execute("UPDATE calls SET step = NULL WHERE step > ?", [step])
    db.execute("UPDATE calls SET dropped = 'rolled_back' WHERE dropped IS NULL AND step IS NULL")
    db.execute(
        "UPDATE reports SET dropped = 'rolled_back' WHERE dropped IS NULL AND outcome IS NULL"
    )
    db.execute("UPDATE run SET purged_step = ?", [step])


def expire(db: Db, oldest_allowed: int) -> None:
    """Drop what has a token from a policy version before `oldest_allowed`.

    A report that this leaves with nothing to be compared with is dropped too.
    """
    db.execute(
        "UPDATE calls SET dropped = 'unreported' "
        "WHERE report IS NULL AND dropped IS NULL AND oldest < ?",
        [oldest_allowed],
    )
    cohorts_query = "SELECT seq, state FROM cohorts WHERE state IN ('filling', 'ready')"
    members_query = "SELECT seq, oldest, dropped FROM reports WHERE cohort = ?"
    for cohort, state in db.execute(cohorts_query).fetchall():
        members = db.execute(members_query, [cohort]).fetchall()
        stale = [member["seq"] for member in members if member["oldest"] < oldest_allowed]
        usable = [
            member["seq"]
            for member in members
            if member["seq"] not in stale and not member["dropped"]
        ]
        for report in stale:
            reports.drop(db, report, "stale" if state == "ready" else "group_unfilled")
        has_too_few = state == "ready" and len(usable) < min(2, len(members))
        if len(stale) == len(members) or has_too_few:
            db.execute("UPDATE cohorts SET state = 'dropped' WHERE seq = ?", [cohort])
            for report in usable:
                reports.drop(db, report, "alone_in_group")


def supply(db: Db, step: int) -> int:
    """The groups that are at hand for the batch that ends at `step`, and for later ones."""
    return scalar(db, "SELECT count(*) FROM cohorts WHERE state = 'ready' OR step >= ?", step)


def take(db: Db, step: int, size: int, oldest_allowed: int) -> list[Group] | None:
    """The batch that ends at `step`, or None while too few groups are ready."""
    taken_query = "SELECT seq, key FROM cohorts WHERE step = ? ORDER BY seq"
    if scalar(db, taken_query, step) is None:
        expire(db, oldest_allowed)
        ready_query = "SELECT ?, seq FROM cohorts WHERE state = 'ready' ORDER BY seq LIMIT ?"
        chosen = db.execute(ready_query, (step, size)).fetchall()
        if len(chosen) < size:
            return None
        db.executemany("UPDATE cohorts SET state = 'taken', step = ? WHERE seq = ?", chosen)
        db.execute(
            """UPDATE calls SET step = :step
            WHERE step IS NULL AND (dropped IS NOT NULL OR report IN (
                SELECT reports.seq FROM reports JOIN cohorts ON cohorts.seq = cohort
                WHERE step = :step
            ))""",
            {"step": step},
        )
    taken = db.execute(taken_query, [step]).fetchall()
    groups = [Group(key, _episodes(db, cohort)) for cohort, key in taken]
    groups[0].discarded = _discarded_tokens(db, step)
    return groups


def record_outcomes(db: Db, outcomes: Mapping[str, str]) -> None:
    """Note what became of each report, by id, in the update that took it."""
    for report_id, outcome in outcomes.items():
        report = scalar(db, "SELECT seq FROM reports WHERE id = ?", report_id)
        db.execute(
            "UPDATE reports SET outcome = ? WHERE seq = ? AND dropped IS NULL", (outcome, report)
        )
        db.execute(
            "UPDATE calls SET outcome = ? WHERE report = ? AND dropped IS NULL", (outcome, report)
        )


def _discarded_tokens(db: Db, step: int) -> Counter[str]:
    """The tokens that the batch accounts for but does not hold, by reason."""
    query = """SELECT dropped, sum(tokens) FROM calls
        WHERE step = ? AND dropped IS NOT NULL GROUP BY dropped"""
    dropped = dict(db.execute(query, [step]).fetchall())
    overrun = scalar(db, "SELECT sum(overrun) FROM calls WHERE step = ?", step)
    return Counter(dropped) + Counter(after_stop=overrun)


def _episodes(db: Db, cohort: int) -> list[Episode]:
    members_query = """SELECT * FROM reports
        WHERE cohort = ? AND (dropped IS NULL OR score IS NULL) ORDER BY seq"""
    calls_query = "SELECT seq, receipt FROM calls WHERE report = ? AND dropped IS NULL ORDER BY seq"
    episodes = []
    for report in db.execute(members_query, [cohort]).fetchall():
        rows = db.execute(calls_query, [report["seq"]]).fetchall()
        info = {"report": report["id"], "receipts": [row["receipt"] for row in rows]}
        episode = Episode(
            report["task"],
            [calls.load(db, row["seq"]) for row in rows],
            ending=Ending.FAILED if report["score"] is None else Ending.FINISHED,
            reward=report["score"],
            info=info | json.loads(report["info"]),
        )
        episodes.append(episode)
    return episodes
