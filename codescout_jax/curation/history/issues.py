"""Issues as `gh issue list --json` writes them, and the commits that close them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, PositiveInt, ValidationError

from codescout_jax.curation.drops import Drops
from codescout_jax.curation.history.cleaning import clean_report
from codescout_jax.errors import CodeScoutError
from codescout_jax.tasks.rows import Row, read_rows

_HOW = "Write it with `gh issue list --state all --limit 10000 --json number,title,body,url`."
_URL = r"https?://[^/\s]+/(?P<in_url>[\w./-]+?)(?:/-)?/issues/"
CLOSING = re.compile(
    r"\b(?:fix(?:e[sd])?|close[sd]?|resolve[sd]?)\b:?\s+(?:(?:issue|bug) )?"
    rf"(?:{_URL}|(?P<repo>[\w.-]+/[\w.-]+)?#|gh-)(?P<number>\d{{1,9}})\b",
    re.IGNORECASE,
)


class _Issue(BaseModel):
    number: PositiveInt
    title: str
    body: str | None
    url: str | None = None


@dataclass
class Tracker:
    """The issues of one repository."""

    names: set[str]
    """What it goes by, in lower case: a clone's folder is seldom named as its forge names it."""
    texts: dict[int, str] = field(default_factory=dict)

    def closed_by(self, messages: Iterable[str]) -> list[str]:
        """The text of each issue that these messages close."""
        texts = []
        for message in messages:
            for match in CLOSING.finditer(message):
                repo = match["in_url"] or match["repo"]
                number = int(match["number"])
                if number in self.texts and (repo is None or repo.lower() in self.names):
                    texts.append(self.texts[number])
        return list(dict.fromkeys(texts))


def read_issues(options: Sequence[str], trackers: Mapping[str, Tracker], drops: Drops) -> None:
    """Fill the trackers, which are by repository, from each `FILE` or `OWNER/NAME=FILE`."""
    for option in options:
        chosen, path = _split_option(option, trackers)
        kept = 0
        for row, issue in _issues_in(path):
            in_url = re.match(_URL, issue.url or "")
            origin = in_url["in_url"].lower() if in_url else None
            tracker = chosen or _tracker_of(row, origin, trackers)
            if tracker is None or "/pull/" in (issue.url or ""):
                drops.add("a row of --issues is no issue of these repositories", row.place)
                continue
            text = clean_report(f"{issue.title.strip()}\n\n{issue.body or ''}")
            if tracker.texts.setdefault(issue.number, text) != text:
                raise row.error(
                    f"issue {issue.number} came before, with another text. If they are of two "
                    "repositories, add `url` to --json.",
                )
            if origin:
                tracker.names.add(origin)
            kept += 1
        if not kept:
            raise CodeScoutError(
                f"{path} holds no issue of {', '.join(trackers)}. {_HOW} If the repository has "
                "another name there, give --issues OWNER/NAME=FILE.",
            )


def _split_option(option: str, trackers: Mapping[str, Tracker]) -> tuple[Tracker | None, Path]:
    name, equals, file = option.partition("=")
    if not equals or Path(option).exists():
        return None, Path(option)
    for tracker in trackers.values():
        if name.lower() in tracker.names:
            return tracker, Path(file).expanduser()
    raise CodeScoutError(f"--issues names {name}, but the repositories are {', '.join(trackers)}.")


def _issues_in(path: Path) -> Iterator[tuple[Row, _Issue]]:
    if not path.exists():  # Otherwise the reader would take it for a data set on the hub.
        raise CodeScoutError(f"{path} does not exist. {_HOW}")
    for row in read_rows(path):
        try:
            # GitHub's REST API has the page's address in `html_url`.
            url = row.values.get("html_url") or row.values.get("url")
            yield row, _Issue.model_validate(row.values | {"url": url})
        except ValidationError as error:
            first = error.errors()[0]
            raise row.error(f"`{first['loc'][0]}`: {first['msg'].lower()}. {_HOW}") from error


def _tracker_of(row: Row, origin: str | None, trackers: Mapping[str, Tracker]) -> Tracker | None:
    if origin is None:
        if len(trackers) > 1:
            raise row.error(
                "nothing says which repository this issue belongs to. Add `url` to gh's --json, "
                "or give --issues OWNER/NAME=FILE for each.",
            )
        return next(iter(trackers.values()))
    return next((tracker for tracker in trackers.values() if origin in tracker.names), None)
