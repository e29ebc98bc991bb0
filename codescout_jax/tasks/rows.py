"""Users' row files, read as a stream: parquet, JSON Lines or JSON."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from codescout_jax.console import printable
from codescout_jax.errors import CodeScoutError
from codescout_jax.files import replacing
from codescout_jax.tasks.shards import find_files

MAX_JSON_CHARS = 256 * 2**20
"""The longest JSON text that is held at once: a line, or a file that is not one row a line."""


@dataclass(frozen=True)
class Row:
    """One record of a user's file."""

    values: dict[str, Any]
    place: str
    """Where it stands, for messages: `tasks.jsonl, line 3`."""

    def error(self, problem: str) -> CodeScoutError:
        """An error to raise, whose message begins with the row's place."""
        return CodeScoutError(printable(f"{self.place}: {problem}"))


def read_rows(source: str | Path) -> Iterator[Row]:
    """The rows of a file, of `FOLDER[:SPLIT]`, or of a hub's `OWNER/NAME[@REVISION][:SPLIT]`.

    A file's format is told from its content, not from its name.
    """
    for path in find_files(str(source)):
        try:
            yield from _read_file(path)
        except UnicodeError as error:
            raise CodeScoutError(
                f"{path} is not parquet or UTF-8 text ({error}). Save it as UTF-8."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise CodeScoutError(f"Can't read {path}: {error}") from error


def write_rows(rows: Iterable[dict[str, Any]], path: Path) -> int:
    """Write JSON Lines and return the count. The file appears only when it is whole."""
    if path.suffix not in (".jsonl", ".ndjson"):
        raise CodeScoutError(
            f"The output is JSON Lines: name it {path.stem}.jsonl, not {path.name}."
        )
    count = 0
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        for row in rows:
            file.write(json.dumps(row, default=str) + "\n")  # Parquet columns may hold dates.
            count += 1
    return count


def _read_file(path: Path) -> Iterator[Row]:
    with path.open("rb") as raw:
        if raw.peek(4).startswith(b"PAR1"):
            yield from _read_parquet(path)
            return
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        head = stream.peek(64)
        if head.startswith(b"version https://git-lfs"):
            raise CodeScoutError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        encoding = "utf-16" if head.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        with io.TextIOWrapper(stream, encoding=encoding) as text:
            yield from _read_json(text, path)


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # With pyarrow's default buffering, whole row groups would be held in memory.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                yield Row(values, f"{path}, row {number}")
    except pa.ArrowException as error:
        raise CodeScoutError(
            f"{path} is a damaged parquet file ({error}). Copy or download it again."
        ) from error


def _read_json(text: TextIO, path: Path) -> Iterator[Row]:
    first = True
    for number, line in enumerate(iter(lambda: text.readline(MAX_JSON_CHARS + 1), ""), 1):
        _check_size(line, f"{path}, line {number}")
        line = line.lstrip("\ufeff")  # Files joined with `cat` keep a byte-order mark each.
        if not line.strip():
            continue
        try:
            value = json.loads(line.rstrip())
        except (ValueError, RecursionError) as error:
            if not first:
                raise _not_json(path, number, error) from error
            skipped = "\n" * (number - 1)  # Keeps the line numbers in messages right.
            yield from _read_documents(skipped + line + text.read(MAX_JSON_CHARS + 1), path)
            return
        yield from _rows_in(value, f"{path}, line {number}", may_be_list=first)
        first = False


def _read_documents(text: str, path: Path) -> Iterator[Row]:
    """JSON that spans lines: an indented list, or a series of objects as `jq` prints them."""
    _check_size(text, str(path))
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", line), error) from error
        yield from _rows_in(value, f"{path}, line {line}", may_be_list=True)
        line += text.count("\n", start, position)


def _rows_in(value: Any, place: str, may_be_list: bool) -> Iterator[Row]:
    if isinstance(value, dict):
        yield Row(value, place)
    elif isinstance(value, list) and may_be_list:
        for number, item in enumerate(value, 1):
            yield from _rows_in(item, f"{place}, item {number}", may_be_list=False)
    else:
        raise CodeScoutError(
            f"{place}: a row must be a JSON object with named fields, not {json.dumps(value)[:40]}."
        )


def _check_size(text: str, place: str) -> None:
    if len(text) > MAX_JSON_CHARS:
        raise CodeScoutError(
            f"{place}: over {MAX_JSON_CHARS:,} characters of JSON in one piece. "
            "Write one row a line."
        )


def _not_json(path: Path, line: int, error: Exception) -> CodeScoutError:
    detail = str(error)
    if isinstance(error, json.JSONDecodeError):
        detail = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return CodeScoutError(
        f"{path}, line {line}: not valid JSON ({detail}). Give parquet, JSON Lines or a JSON list."
    )
