"""Where every call, token and report stands. In each account, the parts add up to the total."""

import time
from collections import Counter
from typing import Any

from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.proxy.store import Db, scalar, used_bytes

_SHOWN_GROUPS = 100


def status(db: Db, settings: RolloutSettings) -> dict[str, Any]:
    """The store's part of the answer to `GET /v1/status`."""
    query = """SELECT coalesce(dropped, outcome, 'waiting'), count(*), sum(tokens), sum(overrun)
        FROM calls GROUP BY 1"""
    calls: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for fate, count, sampled, overrun in db.execute(query):
        calls[fate] = count
        tokens[fate] = sampled
        tokens["after_stop"] += overrun
    reports = db.execute(
        "SELECT coalesce(dropped, outcome, 'waiting'), count(*) FROM reports GROUP BY 1"
    ).fetchall()
    filling = db.execute(
        """SELECT key, count(*) AS reports FROM cohorts JOIN reports ON cohort = cohorts.seq
        WHERE state = 'filling' GROUP BY cohort ORDER BY cohort"""
    ).fetchall()
    unreported = scalar(db, "SELECT count(*) FROM calls WHERE report IS NULL AND dropped IS NULL")
    return {
        "calls": _account(calls),
        "tokens": _account(tokens),
        "reports": _account(Counter(dict(reports))),
        "unreported_calls": unreported,
        "groups": {
            "size": settings.group_size,
            "per_step": settings.groups_per_step,
            "ready": scalar(db, "SELECT count(*) FROM cohorts WHERE state = 'ready'"),
            "waiting": len(filling),
            "oldest_waiting": [dict(row) for row in filling[:_SHOWN_GROUPS]],
        },
        "storage_bytes": used_bytes(db),
        "warnings": warnings(db, settings),
    }


def warnings(db: Db, settings: RolloutSettings) -> list[str]:
    """A warning if groups seem never to fill.

    That is when twice a step's reports have filled none, or one has waited an episode's time.
    """
    last_filled = """SELECT max(reports.seq) FROM reports JOIN cohorts ON cohorts.seq = cohort
        WHERE state IN ('ready', 'taken')"""
    reports_since, first_opened = db.execute(
        f"""SELECT total(reports.seq > coalesce(({last_filled}), 0)), min(opened)
        FROM cohorts JOIN reports ON cohort = cohorts.seq WHERE state = 'filling'"""
    ).fetchone()
    too_many = reports_since >= 2 * settings.group_size * settings.groups_per_step
    timeout = settings.episode_timeout_seconds
    too_long = first_opened is not None and time.time() - first_opened >= timeout
    if not too_many and not too_long:
        return []
    return [
        f"Groups are not filling: a group needs {settings.group_size} reports with the same key "
        "(rollout.group_size). Keys that change with each attempt, as a lone agent's parent does, "
        "never fill. Send the same `group`, or set env.group_by=release."
    ]


def _account(fates: Counter[str]) -> dict[str, Any]:
    dropped = {
        fate: count
        for fate, count in sorted(fates.items())
        if count and fate not in ("trained", "waiting")
    }
    return {
        "total": fates.total(),
        "trained": fates["trained"],
        "waiting": fates["waiting"],
        "dropped": dropped,
    }
