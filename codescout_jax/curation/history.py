"""Tasks from a repository's own bug-fix commits."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from codescout_jax.curation.drops import Drops
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.git import read_file
from codescout_jax.tasks.labels import is_test_file, label_patch
from codescout_jax.tasks.patches import UnusablePatchError
from sandboxes.git import git

MAX_FILES = 5
MAX_PATCH_CHARS = 100_000
MIN_WORDS = 4

_TRAILER = re.compile(r"^([\w-]+-(by|to)|Change-Id|Cc):.*$|^\(cherry picked from commit \w+\)$", re.I | re.M)


@dataclass(frozen=True)
class _Commit:
    id: str
    parent: str
    """Empty for the first commit, and at the edge of a shallow clone."""
    date: datetime
    author: str
    message: str


def name_folder(folder: Path, out: Path) -> tuple[str, str]:
    """(repos.source, owner/name) for a repository on disk. If its path can't serve as a name, a link in `out` does."""
    folder = Path(os.path.normpath(folder.absolute()))
    repo = f"{folder.parent.name}/{folder.name}"
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        return str(folder.parent.parent), repo
    source, repo = out.absolute() / "repos", "linked/" + re.sub(r"[^A-Za-z0-9]+", "_", folder.name)
    (source / repo).parent.mkdir(parents=True, exist_ok=True)
    (source / repo).unlink(missing_ok=True)
    (source / repo).symlink_to(folder)
    return str(source), repo


def fix_rows(git_dir: Path, repo: str, head: str, fix: re.Pattern[str], drops: Drops) -> Iterator[dict[str, Any]]:
    """A labelled row for each usable commit whose subject matches `fix`, newest first."""
    seen = set()
    for commit in _commits(git_dir, head):
        try:
            if not fix.search(commit.message.partition("\n")[0]):
                raise UnusablePatchError("the subject does not match the pattern of a fix")
            row = _row(git_dir, repo, commit)
            change = tuple(re.findall(r"^[+-].*", row["patch"], re.M))
            if change in seen:  # A backport could put one fix on both sides of the split.
                raise UnusablePatchError("another commit makes the same change")
            seen.add(change)
            yield row
        except UnusablePatchError as error:
            drops.add(error.reason, f"{commit.id[:12]} {error.detail}".strip())


def split_by_date(
    rows: list[dict[str, Any]], start: datetime | None, share: float = 0.1
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """(train, validation), oldest first. Validation is all from `start` on, or else the newest `share`."""
    rows = sorted(rows, key=lambda row: row["created_at"])
    dates = [datetime.fromisoformat(row["created_at"]) for row in rows]
    start = start.replace(tzinfo=UTC) if start else dates[-max(1, round(share * len(rows)))]
    cut = sum(date < start for date in dates)
    if cut in (0, len(rows)):
        raise CodeScoutError(
            f"All {len(rows)} usable fixes, from {dates[0]:%F} to {dates[-1]:%F}, fall on one side of {start:%F}. "
            "Choose a --validation-from between them, or a wider --pattern."
        )
    return rows[:cut], rows[cut:]


def _commits(git_dir: Path, head: str) -> Iterator[_Commit]:
    options = ("-z", "--no-merges", "--no-show-signature", "--encoding=UTF-8", "--format=%H%n%P%n%ct%n%an%n%B")
    for record in filter(None, git("--git-dir", git_dir, "log", *options, head, "--").split("\0")):
        commit, parent, seconds, author, message = record.split("\n", 4)
        message = message.encode(errors="surrogateescape").decode(errors="replace")
        yield _Commit(commit, parent, datetime.fromtimestamp(int(seconds), UTC), author, message)


def _row(git_dir: Path, repo: str, commit: _Commit) -> dict[str, Any]:
    issue = _TRAILER.sub("", commit.message).strip()
    if not commit.parent:
        raise UnusablePatchError("the commit has no parent")
    if commit.author.endswith("[bot]"):
        raise UnusablePatchError("a bot wrote it")
    if len(issue.split()) < MIN_WORDS:
        raise UnusablePatchError(f"the message has under {MIN_WORDS} words")
    diff = partial(git, "--git-dir", git_dir, "--literal-pathspecs", "diff-tree", "-r", "--no-renames")
    changed = diff("--name-only", "-z", commit.parent, commit.id).split("\0")
    paths = [path for path in changed if path.endswith(".py") and not is_test_file(path)]
    if not paths:
        raise UnusablePatchError("it changes no Python file but tests")
    if len(paths) > MAX_FILES:
        raise UnusablePatchError(f"it changes over {MAX_FILES} Python files")
    if any(re.search(rf"(?<!\w){re.escape(PurePosixPath(path).name)}\b", issue) for path in paths):
        raise UnusablePatchError("the message names a changed file")
    patch = diff("--patch", commit.parent, commit.id, "--", *paths) + "\n"
    if len(patch) > MAX_PATCH_CHARS:
        raise UnusablePatchError(f"the patch has over {MAX_PATCH_CHARS:,} characters")
    if re.search("[\udc80-\udcff]", patch):
        raise UnusablePatchError("the patch is not UTF-8")
    return {
        "instance_id": f"{repo.replace('/', '__')}-{commit.id[:12]}",
        "repo": repo,
        "base_commit": commit.parent,
        "created_at": commit.date.isoformat(),
        "problem_statement": issue,
        "patch": patch,
        "use_patch": False,
        "file_changes": label_patch(patch, partial(read_file, git_dir, commit.parent)),
    }
