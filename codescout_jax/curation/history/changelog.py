"""The changelog entry or news fragment that a commit adds."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import PurePosixPath

from codescout_jax.tasks.patches import UnusablePatchError, file_path, parse_patch

MAX_ENTRIES = 2
"""A commit that adds more is catching up on other commits' entries."""

_NAMES = r"change(s|logs?|sets?)|history|news|releases?|release[-_]?notes|whats[-_]?new"
_FILE = re.compile(rf"(^|/)({_NAMES})(\.(md|rst|txt|adoc))?$", re.IGNORECASE)
_FRAGMENT = re.compile(
    rf"(^|/)\.?({_NAMES}|newsfragments|unreleased|upcoming_changes)(\.d)?/(.*/)?"
    r"[^/]*\.(md|rst|txt|adoc|bugfix|bug|fix|fixed|feature|misc)$",
    re.IGNORECASE,
)
_RELEASE = re.compile(r"^\W*release date: *\w*\W*\d", re.IGNORECASE | re.MULTILINE)
_BULLET = re.compile(r"^ {0,2}[-*+] +", re.MULTILINE)
_HEADING = re.compile(
    r"""
    \A---\n(.*\n)*?---\n                          # front matter
    | ^(.+\n)?[ ]*([-=~^*+#.`'"])\3{2,}[ ]*$      # an underlined title
    | ^[ ]*(\#+[ ]|\.\.[ ]|:\w+:[ ]|\[.+\]:[ ]).*  # a title, directive, field or link target
    | ^\W*(unreleased|released[ ].*|v?\d+\.\d+\S*([ ]\W*[\d-]+)?)\W*$
    | ^\w[\w ]{,25}:$                             # Bug fixes:
    """,
    re.MULTILINE | re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Entry:
    """What a commit adds to the changelog."""

    text: str
    labelled_text: str
    """With the file's name, headings and tags, which may be all that says it is a fix."""


def is_changelog(path: str) -> bool:
    """Whether the file is a changelog, or a fragment that a release will put into one."""
    return bool(_FILE.search(path) or _FRAGMENT.search(path))


def added_entry(diff: str) -> Entry | None:
    """The entry in a diff of changelog files that has no context lines."""
    try:
        files = parse_patch(diff) if diff.strip() else []
    except UnusablePatchError as error:
        raise UnusablePatchError("its changelog's diff can't be read", str(error)) from error
    texts: list[str] = []
    labelled = []
    for file in files:
        for hunk in file:
            removed = "".join(line.value for line in hunk.source_lines())
            if len(_HEADING.sub("", removed).split()) > 3:  # More than "Nothing yet."
                continue  # It rewords an entry that another commit added.
            added = "".join(line.value for line in hunk.target_lines()).replace("\r\n", "\n")
            if _RELEASE.search(added):
                return None
            texts += _entries(added, whole_file=file.is_added_file)
            labelled.append(f"{PurePosixPath(file_path(file)).name}\n{added}")
    texts = list(dict.fromkeys(texts))  # A fragment is often copied for each of its issues.
    if not 1 <= len(texts) <= MAX_ENTRIES:
        return None
    return Entry("\n\n".join(texts), "\n".join(labelled))


def _entries(added: str, whole_file: bool) -> list[str]:
    text = textwrap.dedent(_HEADING.sub("", added)).strip("\n")
    lead, *bullets = _BULLET.split(text)
    if whole_file and lead.strip():
        entries = [text]
    elif bullets:
        entries = bullets  # What stands before them ends an older entry.
    else:
        entries = [lead] if lead[:1].isupper() and not added.startswith(" ") else []
    unwrapped = [re.sub(r"(?<=\S) *\n *(?=\S)", " ", entry).strip() for entry in entries]
    return [entry for entry in unwrapped if entry]
