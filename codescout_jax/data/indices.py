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
_SEPARATORS = ",;\t|"


def read_indices(path: Path) -> list[int]:
    """A JSON list; an object that holds one; one CSV column or line; or the CSV column named `index` or `row`."""
    text = _read_text(path.expanduser())
    entries = (
        _from_json(text, path) if text.lstrip().startswith(("[", "{")) else _from_csv(text, path)
    )
    if not entries:
        raise CodeScoutError(f"{path} lists no row indices.")
    indices = []
    for place, value in entries:
        if not (whole := _WHOLE.fullmatch(str(value).strip())):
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
    text = re.sub(
        r"^(#( .*)?|sep=.)$", "", "\n".join(text.splitlines()), flags=re.MULTILINE
    )  # comments; Excel's hint
    reader = csv.reader(
        text.splitlines(), delimiter=max(_SEPARATORS, key=text.count), skipinitialspace=True
    )
    try:
        lines = [(f"line {reader.line_num}", cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise CodeScoutError(f"{path} is not valid CSV: {error}.") from error
    if not lines:
        return []
    place, first = lines[0]
    if any(character.isalpha() for character in "".join(first)):  # a header
        column = _choose(first, path, "column")
        if wide := [where for where, cells in lines if "".join(cells[len(first) :]).strip()]:
            raise CodeScoutError(
                f"{path}, {wide[0]}: more cells than the header, {first!r:.80}. "
                "Remove any text above the header, and write 1000, not 1,000."
            )
        return [(place, cells[column] if column < len(cells) else "") for place, cells in lines[1:]]
    if len(lines) == 1:
        return [(place, cell) for cell in first if cell.strip()]
    if any("".join(cells[1:]).strip() for _, cells in lines):
        raise CodeScoutError(
            f"{path} has several columns and no header. Name the one with the indices `index`."
        )
    return [(place, cells[0]) for place, cells in lines]


def _choose(names: list[str], path: Path, what: str) -> int:
    named = [position for position, name in enumerate(names) if _NAMES.fullmatch(name.strip())]
    if len(names) > 1 and len(named) == 1:
        return named[0]
    if len(names) != 1:
        raise CodeScoutError(
            f"{path} must have one {what}, or just one that is named `index`. It has {names!r:.200}."
        )
    return 0
