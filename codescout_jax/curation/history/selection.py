"""Which rows are kept: a count shared among repositories, and the split by date."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from statistics import median
from typing import Any

from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.labels import file_level_note, files_left_out

TaskRow = dict[str, Any]


def in_turn(streams: Iterable[Iterator[TaskRow]]) -> Iterator[TaskRow]:
    """A row from each stream in turn. When one runs out, the others go on."""
    waiting = deque(streams)
    while waiting:
        stream = waiting.popleft()
        row = next(stream, None)
        if row is not None:
            yield row
            waiting.append(stream)


def describe(rows: Sequence[TaskRow], repos: Sequence[str]) -> list[str]:
    """Lines on where the rows and their texts came from, and on what their labels lack."""
    sources = Counter(row["text_source"] for row in rows)
    counts = ", ".join(f"{count} {source}" for source, count in sources.most_common())
    words = median(len(row["problem_statement"].split()) for row in rows)
    lines = [f"Texts: {counts}. The median has {words:g} words."]
    if len(repos) > 1:
        made = Counter(row["repo"] for row in rows)
        lines.append(f"Tasks: {', '.join(f'{made[repo]} {repo}' for repo in repos)}.")
    note = file_level_note(file["file"] for row in rows for file in row["file_changes"])
    if note:
        lines.append(note)
    mixed = sum(bool(files_left_out(row["patch"], row["file_changes"])) for row in rows)
    if mixed:
        lines.append(f"Only the Python files are labelled in {mixed} that change other code too.")
    return lines


def split_by_date(
    rows: Sequence[TaskRow],
    start: datetime | None,
    share: float = 0.1,
) -> tuple[list[TaskRow], list[TaskRow]]:
    """(train, validation), oldest first. Validation is from `start` on, or the newest `share`."""
    rows = sorted(rows, key=lambda row: row["created_at"])
    dates = [datetime.fromisoformat(row["created_at"]) for row in rows]
    start = start.replace(tzinfo=UTC) if start else dates[-max(1, round(share * len(rows)))]
    cut = sum(date < start for date in dates)
    if cut in (0, len(rows)):
        raise CodeScoutError(
            f"All {len(rows)} usable fixes, from {dates[0]:%F} to {dates[-1]:%F}, fall on one side "
            f"of {start:%F}. Choose a --validation-from between them, or a wider --pattern.",
        )
    return rows[:cut], rows[cut:]
