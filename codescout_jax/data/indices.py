"""A file of row indices, as scripts and spreadsheets write it: JSON or CSV."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from codescout_jax.errors import CodeScoutError

MAX_BYTES = 64 * 2**20
_NAMES = re.compile(r"(row[ _-]?)?(index|indices|indexes|idx)|rows?|row[ _-]?ids?", re.IGNORECASE)
_WHOLE = re.compile(r"\+?(\d{1,15})(\.0*)?", re.ASCII)
_COMMENT_OR_EXCEL_HINT = re.compile(r"#( .*)?|sep=.")
_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 10
_SAMPLE_CHARS = 4096


def read_indices(path: Path) -> list[int]:
    """The indices, in the file's order.

    The file is a JSON list, or an object that holds one; or CSV with one column, one line, or a
    column named `index` or `row`.
    """
    text = _read_text(path.expanduser())
    is_json = text.lstrip().startswith(("[", "{"))
    entries = _from_json(text, path) if is_json else _from_csv(text, path)
    if not entries:
        raise CodeScoutError(f"{path} lists no row indices.")
    indices = []
    for place, value in entries:
        whole = _WHOLE.fullmatch(str(value).strip())
        if not whole:
            raise CodeScoutError(
                f"{path}, {place}: {value!r:.40} is not a row index. Give whole numbers, from 0."
            )
        indices.append(int(whole[1]))
    return indices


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


def _from_json(text: str, path: Path) -> list[tuple[str, Any]]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CodeScoutError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(value, dict):
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        value = list(lists.values())[_choose(list(lists), path, "list")]
    return [(f"item {number}", item) for number, item in enumerate(value, 1)]


def _from_csv(text: str, path: Path) -> list[tuple[str, Any]]:
    rows = _csv_rows(text, path)
    if not rows:
        return []
    first_place, first = rows[0]
    has_header = any(character.isalpha() for character in "".join(first))
    if has_header:
        return _named_column(first, rows[1:], path)
    if len(rows) == 1:
        return [(first_place, cell) for cell in first if cell.strip()]
    if any(_holds_text(cells[1:]) for _, cells in rows):
        raise CodeScoutError(
            f"{path} has several columns and no header. Name the one with the indices `index`."
        )
    return [(place, cells[0]) for place, cells in rows]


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


def _named_column(
    header: list[str], rows: list[tuple[str, list[str]]], path: Path
) -> list[tuple[str, Any]]:
    column = _choose(header, path, "column")
    for place, cells in rows:
        if _holds_text(cells[len(header) :]):
            raise CodeScoutError(
                f"{path}, {place}: more cells than the header, {header!r:.80}. "
                "Remove any text above the header, and write 1000, not 1,000."
            )
    return [(place, cells[column] if column < len(cells) else "") for place, cells in rows]


def _holds_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _choose(names: list[str], path: Path, what: str) -> int:
    """The position of the only name, or of the only one that stands for row indices."""
    named = [position for position, name in enumerate(names) if _NAMES.fullmatch(name.strip())]
    if len(names) > 1 and len(named) == 1:
        return named[0]
    if len(names) != 1:
        raise CodeScoutError(
            f"{path} must have one {what}, or just one that is named `index`. "
            f"It has {names!r:.200}."
        )
    return 0
