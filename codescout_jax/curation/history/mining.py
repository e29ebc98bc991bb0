"""From a history to task rows. Cheap filters come first, so that few commits need a patch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from codescout_jax.curation.drops import Drops
from codescout_jax.curation.history import commits as log
from codescout_jax.curation.history.behaviour import idle_change
from codescout_jax.curation.history.changelog import Entry, added_entry, is_changelog
from codescout_jax.curation.history.cleaning import clean_message
from codescout_jax.curation.history.commits import Commit
from codescout_jax.curation.history.issues import CLOSING, Tracker
from codescout_jax.curation.history.leaks import Answer
from codescout_jax.curation.history.texts import Text, best_text, fault, usable_texts
from codescout_jax.curation.history.wording import REVERT, chore
from codescout_jax.errors import CodeScoutError
from codescout_jax.syntax.languages import is_source_file, is_test_file
from codescout_jax.tasks.git import read_file
from codescout_jax.tasks.labels import label_patch
from codescout_jax.tasks.patches import UnusablePatchError
from sandboxes.git import GitError

MAX_FILES = 5
MAX_FUNCTIONS = 8
MAX_PATCH_CHARS = 100_000

_BATCH = 200
_NOT_THE_PRODUCT = re.compile(
    r"^(docs?|examples?|demos?|samples|bench(es|marks?)?|ci|\.\w+)/|(^|/)testsuite/"
    r"|^(setup|noxfile|versioneer)\.py$|^[\w.-]*\.config\.[cm]?[jt]s$|\.d\.[cm]?ts$",
)


@dataclass(frozen=True)
class History:
    """A repository at one commit."""

    repo: str
    """Its `owner/name` under `repos.source`."""
    git_dir: Path
    head: str
    issues: Tracker | None = None


@dataclass(frozen=True)
class Rules:
    """What the user may choose about the filters."""

    fix: re.Pattern[str]
    min_words: int
    will_rewrite: bool = False
    """A model will write the text from the patch, so a vague or telling message is no obstacle."""
    repair: bool = False
    """Rows get a `test_patch`. A text may then name the code, since finding it is not the task."""


@dataclass(frozen=True)
class _Change:
    """A commit or a pull request that looks like a fix, before its patch is read."""

    commit: Commit
    merged: Sequence[Commit]
    paths: list[str]
    changed: list[str]
    """All its files, of which `paths` are the product's source."""
    texts: list[Text]


def fix_rows(history: History, rules: Rules, drops: Drops) -> Iterator[dict[str, Any]]:
    """A labelled row for each usable fix, newest first. Other commits are counted in `drops`."""
    taken: set[str] = set()
    changes_seen = set()
    texts_seen = set()
    for commit, changed, changelog_diff in _read(history):
        try:
            if commit.id in taken:
                raise UnusablePatchError("it is part of a pull request that is a task")
            entry = added_entry(changelog_diff) if changelog_diff else None
            change = _change(history, rules, commit, changed, entry)
            row = (_repair_row if rules.repair else _row)(history, rules, change)
            lines = tuple(re.findall(r"^[+-].*", row["patch"], re.MULTILINE))
            if lines in changes_seen:  # A backport could put one fix on both sides of the split.
                raise UnusablePatchError("another commit makes the same change")
            is_ambiguous = row["problem_statement"] in texts_seen and row["text_source"] != "notes"
            if is_ambiguous and not rules.repair:
                raise UnusablePatchError("another task has the same text")
        except UnusablePatchError as error:
            drops.add(error.reason, f"{history.repo}@{commit.id[:12]} {error.detail}".strip())
            continue
        except GitError as error:
            raise _unreadable(history, error) from error
        changes_seen.add(lines)
        texts_seen.add(row["problem_statement"])
        taken.update(merged.id for merged in change.merged)
        yield row


def _read(history: History) -> Iterator[tuple[Commit, list[str], str]]:
    """Each commit, the files that it changes, and its diff of the changelog."""
    try:
        commits = log.read_commits(history.git_dir, history.head)
        for start in range(0, len(commits), _BATCH):
            batch = commits[start : start + _BATCH]
            changed = log.changed_paths(history.git_dir, [each for each in batch if each.parents])
            diffs = _changelog_diffs(history, batch, changed)
            for commit in batch:
                yield commit, changed.get(commit.id, []), diffs.get(commit.id, "")
    except GitError as error:
        raise _unreadable(history, error) from error


def _changelog_diffs(
    history: History,
    batch: Sequence[Commit],
    changed: Mapping[str, list[str]],
) -> dict[str, str]:
    wanted = []
    changelogs: set[str] = set()
    for commit in batch:
        paths = changed.get(commit.id, [])
        own = list(filter(is_changelog, paths))
        # A release touches every fragment, and adds no entry of its own.
        if 1 <= len(own) <= MAX_FILES and any(map(_is_product, paths)):
            wanted.append(commit)
            changelogs.update(own)
    return log.bare_diffs(history.git_dir, wanted, changelogs)


def _unreadable(history: History, error: GitError) -> CodeScoutError:
    return CodeScoutError(f"Can't read the history of {history.repo} ({error}). Clone it in full.")


def _change(
    history: History,
    rules: Rules,
    commit: Commit,
    changed: list[str],
    entry: Entry | None,
) -> _Change:
    if not commit.parents:
        raise UnusablePatchError("the commit has no parent")
    if commit.author.endswith("[bot]") and not commit.is_merge:  # Bots merge people's work.
        raise UnusablePatchError("a bot wrote it")
    message = log.pull_request_text(commit) if commit.is_merge else commit.message
    if message is None:
        raise UnusablePatchError("it merges no pull request")
    paths = _product_files(changed)
    if rules.repair and not any(map(is_test_file, changed)):
        raise UnusablePatchError("it changes no test")
    merged = []
    if commit.is_merge:
        merged = log.read_commits(history.git_dir, f"{commit.parents[0]}..{commit.parents[1]}")
    own = [each.message for each in merged if not each.is_merge]

    subject = (message or "".join(own[-1:])).partition("\n")[0]
    closings = [match[0] for text in (message, *own) for match in CLOSING.finditer(text)]
    signs = [subject, *closings, entry.labelled_text if entry else ""]
    if not any(map(rules.fix.search, filter(None, signs))):
        raise UnusablePatchError("nothing in it matches the pattern of a fix")
    issues = history.issues.closed_by([message, *own]) if history.issues else []
    reason = chore(subject)
    # A real issue says more than the subject's wording. A revert may only quote the reference.
    if reason and (not (issues or rules.repair) or reason == REVERT):
        raise UnusablePatchError(reason)

    texts = [Text("issue", issue) for issue in issues]
    if commit.is_merge:
        texts.append(Text("pull_request", clean_message(message, paths)))
    if entry:
        texts.append(Text("changelog", clean_message(entry.text, paths)))
    if not commit.is_merge:
        texts.append(Text("commit", clean_message(message, paths)))
    elif len(own) == 1:  # One of several commits would describe only a part of the change.
        texts.append(Text("commit", clean_message(own[0], paths)))
    return _Change(commit, merged, paths, changed, texts)


def _is_product(path: str) -> bool:
    return is_source_file(path) and not is_test_file(path) and not _NOT_THE_PRODUCT.search(path)


def _product_files(changed: list[str]) -> list[str]:
    paths = list(filter(_is_product, changed))
    if len(paths) > MAX_FILES:
        raise UnusablePatchError(f"it changes over {MAX_FILES} source files")
    if paths:
        return paths
    if any(map(is_test_file, changed)):
        raise UnusablePatchError("it changes no source file but tests")
    raise UnusablePatchError("it changes only docs, examples, stubs, settings or build scripts")


def _row(history: History, rules: Rules, change: _Change) -> dict[str, Any]:
    commit = change.commit
    if not rules.will_rewrite:
        # This raises for most commits, which spares reading their patches.
        usable_texts(change.texts, rules.min_words, Answer(change.paths))
    patch = log.read_patch(history.git_dir, commit, change.paths)
    if len(patch) > MAX_PATCH_CHARS:
        raise UnusablePatchError(f"the patch has over {MAX_PATCH_CHARS:,} characters")
    if log.readable(patch) != patch:
        raise UnusablePatchError("the patch is not UTF-8")
    before = cache(partial(read_file, history.git_dir, commit.parents[0]))
    after = partial(read_file, history.git_dir, commit.id)
    file_changes = label_patch(patch, before)
    functions = sum(len(file["changes"]["edited_entities"] or ()) for file in file_changes)
    if functions > MAX_FUNCTIONS:  # A sweep, of which a report could point to only a part.
        raise UnusablePatchError(f"it edits over {MAX_FUNCTIONS} functions")
    text = _text(rules, change.texts, Answer(change.paths, file_changes, patch))
    labelled = [file["file"] for file in file_changes]
    reason = idle_change((path, before(path) or b"", after(path) or b"") for path in labelled)
    if reason:
        raise UnusablePatchError(reason)
    return _named_row(history, commit, text, patch, file_changes)


def _named_row(
    history: History, commit: Commit, text: Text, patch: str, file_changes: list[Any]
) -> dict[str, Any]:
    return {
        "instance_id": f"{history.repo.replace('/', '__')}-{commit.id[:12]}",
        "repo": history.repo,
        "base_commit": commit.parents[0],
        "created_at": commit.date.isoformat(),
        "problem_statement": text.body,
        "text_source": text.source,
        "patch": patch,
        "use_patch": False,
        "file_changes": file_changes,
    }


def _repair_row(history: History, rules: Rules, change: _Change) -> dict[str, Any]:
    commit = change.commit
    texts = [text for text in change.texts if len(text.body.split()) >= rules.min_words]
    if not texts and not rules.will_rewrite:
        raise UnusablePatchError("the text is too short")
    text = best_text(texts) if texts else None
    if rules.will_rewrite and (text is None or text.source != "issue"):
        text = Text("notes", "\n\n".join(own.body for own in change.texts))
    assert text is not None
    tests = list(filter(is_test_file, change.changed))
    # The fix may need data files too.
    others = [path for path in change.changed if not is_test_file(path) and not is_changelog(path)]
    fix = [path for path in others if not _NOT_THE_PRODUCT.search(path)]
    patches = [log.read_patch(history.git_dir, commit, paths) for paths in (fix, tests)]
    if any(len(patch) > MAX_PATCH_CHARS for patch in patches):
        raise UnusablePatchError(f"the patch has over {MAX_PATCH_CHARS:,} characters")
    if any(log.readable(patch) != patch for patch in patches):
        raise UnusablePatchError("the patch is not UTF-8")
    before = cache(partial(read_file, history.git_dir, commit.parents[0]))
    try:
        file_changes = label_patch(log.read_patch(history.git_dir, commit, change.paths), before)
    except UnusablePatchError:  # It adds a file, say. Repair has no need of labels.
        file_changes = []
    row = _named_row(history, commit, text, patches[0], file_changes)
    return row | {"test_patch": patches[1]}


def _text(rules: Rules, texts: list[Text], answer: Answer) -> Text:
    if not rules.will_rewrite:
        return best_text(usable_texts(texts, rules.min_words, answer))
    for text in texts:
        if text.source == "issue" and not fault(text, rules.min_words, answer):
            return text
    return Text("notes", "\n\n".join(text.body for text in texts))
