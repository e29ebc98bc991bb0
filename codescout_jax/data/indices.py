"""A file of row indices, as scripts and spreadsheets write it: JSON or CSV."""

import csv
import json
import logging
import re
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

MAX_BYTES = 64 * 2**20
_NAMES = re.compile(r"(row[ _-]?)?(index|indices|indexes|idx)|rows?|row[ _-]?ids?", re.IGNORECASE)
_GROUP = re.compile(r"groups?|group[ _-]?(id|name|index|idx|number)", re.IGNORECASE)
_WHOLE = re.compile(r"\+?(\d{1,15})(\.0*)?", re.ASCII)
_COMMENT_OR_EXCEL_HINT = re.compile(r"#( .*)?|sep=.")
_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 10
_SAMPLE_CHARS = 4096


class _Entry(NamedTuple):
    place: str
    value: Any
    group: Any = None
    """None in a file without groups."""


def read_indices(path: Path, group: str | float | None = None) -> list[int]:
    """The indices, in the file's order: of one group, or of all.

    The file is a JSON list, or an object that holds one; or CSV with one column, one line, or a
    column named `index` or `row`. Groups are a `group` column, or the lists of a JSON object.
    """
    text = _read_text(path.expanduser())
    is_json = text.lstrip().startswith(("[", "{"))
    entries = _from_json(text, path, group is not None) if is_json else _from_csv(text, path)
    if not entries:
        raise CodeScoutError(f"{path} lists no row indices.")
    indices = []
    for place, value, _ in _of_group(entries, group, path):
        whole = _WHOLE.fullmatch(str(value).strip())
        if not whole:
            raise CodeScoutError(
                f"{path}, {place}: {value!r:.40} is not a row index. Give whole numbers, from 0."
            )
        indices.append(int(whole[1]))
    return indices


def _of_group(entries: list[_Entry], group: str | float | None, path: Path) -> list[_Entry]:
    names = list(dict.fromkeys(_name(entry.group) for entry in entries if entry.group is not None))
    listed = f"{str(names)[1:-1]:.200}"
    if group is None:
        if len(names) > 1:
            logger.warning(
                "%s has %d groups, and all are trained on. Set sft.group to choose one of: %s.",
                path,
                len(names),
                listed,
            )
        return entries
    if not names:
        raise CodeScoutError(f"sft.group is set, but {path} has no column named `group`.")
    if _name(group) not in names:
        raise CodeScoutError(f"{path} has no group {group!r}. Set sft.group to one of: {listed}.")
    unnamed = next((entry for entry in entries if not _name(entry.group)), None)
    if unnamed:  # A spreadsheet saves merged cells so.
        raise CodeScoutError(f"{path}, {unnamed.place}: the group is empty. Fill it in.")
    return [entry for entry in entries if _name(entry.group) == _name(group)]


def _name(group: Any) -> str:
    """A group is the same whether it is written 3, "3" or 3.0."""
    text = "" if group is None else str(group).strip()
    whole = _WHOLE.fullmatch(text)
    return str(int(whole[1])) if whole else text


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CodeScoutError(
                f"{path} is over {MAX_BYTES // 2**20} MiB, too big to be a list of row indices."
            )
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CodeScoutError(
            f"Can't read the row indices in {path}: {error}. Give JSON or CSV, in UTF-8."
        ) from error


def _from_json(text: str, path: Path, wants_group: bool) -> list[_Entry]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CodeScoutError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(value, dict):
        return _from_lists(value, path, wants_group)
    if not value or not all(isinstance(item, dict) for item in value):
        return [_Entry(f"item {number}", item) for number, item in enumerate(value, 1)]
    header = list(dict.fromkeys(name for item in value for name in item))
    rows = [[item.get(name) for name in header] for item in value]
    return _from_table(header, [(f"item {n}", row) for n, row in enumerate(rows, 1)], path)


def _from_lists(value: dict[str, Any], path: Path, wants_group: bool) -> list[_Entry]:
    """The lists of an object are the columns of a table, or one of them is wanted, or groups."""
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    has_indices = any(_NAMES.fullmatch(name.strip()) for name in lists)
    if has_indices and any(_GROUP.fullmatch(name.strip()) for name in lists):
        rows = enumerate(zip_longest(*lists.values()), 1)
        return _from_table(list(lists), [(f"item {n}", list(row)) for n, row in rows], path)
    if wants_group and not has_indices:
        return [
            _Entry(f"{name!r:.40}, item {number}", item, name)
            for name, items in lists.items()
            for number, item in enumerate(items, 1)
        ]
    items = list(lists.values())[_choose(list(lists), path, "list")]
    return [_Entry(f"item {number}", item) for number, item in enumerate(items, 1)]


def _from_csv(text: str, path: Path) -> list[_Entry]:
    rows = _csv_rows(text, path)
    if not rows:
        return []
    first_place, first = rows[0]
    has_header = any(character.isalpha() for character in "".join(first))
    if has_header:
        return _named_column(first, rows[1:], path)
    if len(rows) == 1:
        return [_Entry(first_place, cell) for cell in first if cell.strip()]
    if any(_holds_text(cells[1:]) for _, cells in rows):
        raise CodeScoutError(
            f"{path} has several columns and no header. Name the one with the indices `index`."
        )
    return [_Entry(place, cells[0]) for place, cells in rows]


def _csv_rows(text: str, path: Path) -> list[tuple[str, list[str]]]:
    """The place and the cells of each row that is not blank."""
    # Comments are blanked, not removed, so that messages give the right line numbers.
    lines = ["" if _COMMENT_OR_EXCEL_HINT.fullmatch(line) else line for line in text.splitlines()]
    try:
        reader = csv.reader(lines, delimiter=_separator(lines), skipinitialspace=True)
        return [(f"line {reader.line_num}", cells) for cells in reader if _holds_text(cells)]
    except csv.Error as error:
        raise CodeScoutError(f"{path} is not valid CSV: {error}.") from error


def _separator(lines: list[str]) -> str:
    """One that the first line with any holds. In later lines, others are part of the cells."""
    for line in lines:
        found = "".join(separator for separator in _SEPARATORS if separator in line)
        if len(found) == 1:
            return found
        if found:
            sample = "\n".join(list(filter(str.strip, lines))[:_SAMPLE_LINES])
            return csv.Sniffer().sniff(sample[:_SAMPLE_CHARS], found).delimiter
    return ","  # A file of one column has no separator.


def _named_column(header: list[str], rows: list[tuple[str, list[str]]], path: Path) -> list[_Entry]:
    for place, cells in rows:
        if _holds_text(cells[len(header) :]):
            raise CodeScoutError(
                f"{path}, {place}: more cells than the header, {header!r:.80}. "
                "Remove any text above the header, and write 1000, not 1,000."
            )
    padding = [""] * len(header)
    return _from_table(header, [(place, cells + padding) for place, cells in rows], path)


def _from_table(header: list[str], rows: list[tuple[str, list[Any]]], path: Path) -> list[_Entry]:
    groups = [position for position, name in enumerate(header) if _GROUP.fullmatch(name.strip())]
    column = _choose(header, path, "column")
    group = next((position for position in groups if position != column), None)
    used = (column, group)
    others = [name for position, name in enumerate(header) if name.strip() and position not in used]
    if others:
        logger.warning("Ignored in %s: the columns %s.", path, f"{str(others)[1:-1]:.200}")
    return [
        _Entry(place, cells[column], None if group is None else _name(cells[group]))
        for place, cells in rows
    ]


def _holds_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _choose(names: list[str], path: Path, what: str) -> int:
    """The position of the only name, or of the only one that stands for row indices."""
    named = [position for position, name in enumerate(names) if _NAMES.fullmatch(name.strip())]
    if len(names) > 1 and len(named) == 1:
        return named[0]
    if len(names) != 1:
        cure = " To take one of them, set sft.group." if what == "list" and names else ""
        raise CodeScoutError(
            f"{path} must have one {what}, or just one that is named `index`. "
            f"It has {names!r:.200}.{cure}"
        )
    return 0
