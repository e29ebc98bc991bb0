"""Commits and their diffs, read many to a git process."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sandboxes.git import git

# How GitHub, Bitbucket and Azure begin the merge of a pull request. The title comes after it.
_MERGE_HEADER = re.compile(
    r"Merge pull request #\d+ .*|Merged in \S+ \(pull request #\d+\)|Merged PR \d+:",
)
_GITLAB_FOOTER = re.compile(r"^See merge request \S*!\d+$", re.MULTILINE)
_NUMBERED_TITLE = re.compile(r"\(#\d+\)$")


@dataclass(frozen=True)
class Commit:
    """One commit. Its change is its diff against its first parent."""

    id: str
    parents: tuple[str, ...]
    """Empty for the first commit, and at the edge of a shallow clone."""
    date: datetime
    author: str
    message: str

    @property
    def is_merge(self) -> bool:
        """Whether it has several parents."""
        return len(self.parents) > 1


def read_commits(git_dir: Path, revisions: str) -> list[Commit]:
    """The commits of a revision or a range: newest first, and a merge before what it merges."""
    options = ("-z", "--date-order", "--no-show-signature", "--encoding=UTF-8")
    layout = "--format=%H%n%P%n%ct%n%an%n%B"
    log = git("--git-dir", git_dir, "log", *options, layout, revisions, "--")
    commits = []
    for record in filter(None, readable(log).split("\0")):
        commit, parents, seconds, author, message = record.split("\n", 4)
        date = datetime.fromtimestamp(int(seconds), UTC)
        message = message.replace("\r\n", "\n").strip()
        commits.append(Commit(commit, tuple(parents.split()), date, author, message))
    return commits


def pull_request_text(merge: Commit) -> str | None:
    """The title and body of the pull request that was merged. None if it is a plain merge."""
    subject, _, body = merge.message.partition("\n")
    header = _MERGE_HEADER.match(subject)
    if header:
        return merge.message[header.end() :].strip()
    if _GITLAB_FOOTER.search(body):
        return _GITLAB_FOOTER.sub("", body).strip()
    if _NUMBERED_TITLE.search(subject):
        return merge.message
    return None


def changed_paths(git_dir: Path, commits: Sequence[Commit]) -> dict[str, list[str]]:
    """The files that each commit changes, by commit id."""
    fields = iter(_diff_tree(git_dir, commits, "--raw", "-z").split("\0"))
    paths: dict[str, list[str]] = {commit.id: [] for commit in commits}
    current = ""
    for field in fields:
        if field.startswith(":"):  # Modes and blobs; the path is the next field.
            paths[current].append(next(fields))
        else:
            current = field
    return paths


def bare_diffs(git_dir: Path, commits: Sequence[Commit], paths: Iterable[str]) -> dict[str, str]:
    """What each commit changes in these files, without context lines, by commit id."""
    if not commits:
        return {}
    output = _diff_tree(git_dir, commits, "--patch", "--unified=0", "--", *sorted(paths))
    pieces = re.split(r"^([0-9a-f]{40,64})\n", readable(output), flags=re.MULTILINE)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def read_patch(git_dir: Path, commit: Commit, paths: Sequence[str]) -> str:
    """The commit's change to these files, as `git apply` takes it."""
    return _diff_tree(git_dir, [commit], "--patch", "--no-commit-id", "--", *paths) + "\n"


def readable(output: str) -> str:
    """Git's output, with U+FFFD for bytes that are not UTF-8."""
    return output.encode(errors="surrogateescape").decode(errors="replace")


def _diff_tree(git_dir: Path, commits: Sequence[Commit], *options: str) -> str:
    pairs = "".join(f"{commit.id} {commit.parents[0]}\n" for commit in commits)
    command = ("--literal-pathspecs", "diff-tree", "--stdin", "-r", "--no-renames")
    return git("--git-dir", git_dir, *command, *options, stdin=pairs.encode())
