"""BM25 scores of a repository's functions and files, from tantivy.

bm25s would serve too, but importing it starts JAX, which takes the machine's accelerators.
"""

import json
import math
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import tantivy
from numpy.typing import NDArray

from codescout_jax.search.entries import Entry, entries_of

FORMAT_VERSION = 1
"""Raise it when the same files would give another index, as after a change to `syntax`."""
MAX_TERMS = 2000
"""Only the first so many distinct words of a text are looked up."""

Field = Literal["body", "name", "exact_name", "exact_class", "file_body", "path"]
Scores = NDArray[np.float64]

_OF_FUNCTIONS: tuple[Field, ...] = ("body", "name", "exact_name", "exact_class")
_OF_FILES: tuple[Field, ...] = ("file_body", "path")
_WRITER_BYTES = 256_000_000
_AFTER_ACRONYM = re.compile(r"([A-Z])([A-Z][a-z])")  # tantivy's patterns can't look ahead.
_IDENTIFIER = re.compile(r"[^\W\d]\w+")


def words(text: str) -> list[str]:
    """Lower-case stems, with names split: `HTTPServer.parse_headers` is http server pars header."""
    return _analyzer().analyze(_spaced(text))


class Index:
    """An index on disk, opened. It never changes, and any thread may use it."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / "entries.json").read_text())
        self.entries = [Entry(*values) for values in stored["entries"]]
        self.skipped: dict[str, int] = stored["skipped"]
        """How many source files were not indexed in full, by reason."""
        self.files = list(dict.fromkeys(entry.file for entry in self.entries))
        rows = {file: row for row, file in enumerate(self.files)}
        self._file_of_entry = np.array([rows[entry.file] for entry in self.entries], np.int64)
        self._functions = tantivy.Index.open(str(folder / "functions"))
        self._files = tantivy.Index.open(str(folder / "files"))
        for index in (self._functions, self._files):
            index.config_reader("manual")  # Or a thread would watch the folder for changes.

    def scores(self, field: Field, text: str) -> Scores:
        """The BM25 score of `text` in one field, for each entry."""
        if field in _OF_FILES:
            return self.by_entry(_bm25(self._files, field, words(text)))
        terms = _IDENTIFIER.findall(text) if field.startswith("exact_") else words(text)
        return _bm25(self._functions, field, terms)

    def files_with(self, word: str) -> int:
        """How many files hold a word, as `words` spells it."""
        return self._files.searcher().doc_freq("file_body", word)

    def by_entry(self, of_files: Scores) -> Scores:
        """From a value for each of `files` to one for each entry."""
        return of_files[self._file_of_entry]


def write_index(folder: Path, sources: dict[str, bytes], skipped: Counter[str]) -> None:
    """Index `sources` in an empty folder. `skipped` holds what was left out of them."""
    entries: list[Entry] = []
    functions = _writer(folder / "functions", _OF_FUNCTIONS)
    files = _writer(folder / "files", _OF_FILES)
    for row, (path, source) in enumerate(sources.items()):
        text = _spaced(source.decode(errors="replace"))
        lines = text.split("\n")
        files.add_document(_document(row, file_body=text, path=_spaced(path.rpartition(".")[0])))
        for entry in entries_of(path, source, skipped):
            owner = entry.class_name or ""
            body = "\n".join([_spaced(owner), *lines[entry.start_line - 1 : entry.end_line]])
            names = {"exact_name": entry.function_name or "", "exact_class": owner}
            document = _document(len(entries), body=body, name=_spaced(entry.name), **names)
            functions.add_document(document)
            entries.append(entry)
    for writer in (functions, files):
        writer.commit()
        writer.wait_merging_threads()
    stored = {"entries": [list(vars(entry).values()) for entry in entries], "skipped": skipped}
    (folder / "entries.json").write_text(json.dumps(stored))


def _bm25(index: tantivy.Index, field: Field, terms: list[str]) -> Scores:
    searcher = index.searcher()
    scores = np.zeros(searcher.num_docs)
    clauses = []
    for term, count in list(Counter(terms).items())[:MAX_TERMS]:
        query = tantivy.Query.term_query(index.schema, field, term, "freq")
        # A traceback repeats its paths many times, and should not drown the rest.
        weighted = tantivy.Query.boost_query(query, 1 + math.log(count))
        clauses.append((tantivy.Occur.Should, weighted))
    if clauses and len(scores):
        hits = searcher.search(tantivy.Query.boolean_query(clauses), len(scores), count=False).hits
        rows = searcher.fast_field_values("row", [address for _, address in hits])
        scores[np.array(rows, np.int64)] = [score for score, _ in hits]
    return scores


def _writer(folder: Path, fields: tuple[Field, ...]) -> tantivy.IndexWriter:
    schema = tantivy.SchemaBuilder()
    schema.add_unsigned_field("row", fast=True)
    for field in fields:
        tokenizer = "raw" if field.startswith("exact_") else "code"
        schema.add_text_field(field, tokenizer_name=tokenizer, index_option="freq")
    folder.mkdir()
    index = tantivy.Index(schema.build(), str(folder))
    index.config_reader("manual")
    index.register_tokenizer("code", _analyzer())
    # One thread, so that the result is repeatable.
    return index.writer(_WRITER_BYTES, num_threads=1)


def _document(row: int, **texts: str) -> tantivy.Document:
    document = tantivy.Document()
    document.add_unsigned("row", row)
    for field, text in texts.items():
        document.add_text(field, text)
    return document


def _spaced(text: str) -> str:
    """Text that tantivy can split into words: `HTTPServer` becomes `HTTP Server`."""
    text = text.encode(errors="replace").decode()  # Lone surrogates are not UTF-8.
    return _AFTER_ACRONYM.sub(r"\1 \2", text)


@cache
def _analyzer() -> tantivy.TextAnalyzer:
    tokenizer = tantivy.Tokenizer.regex(r"\p{Lu}\p{Ll}+|\p{Ll}{2,}|\p{Lu}{2,}|\p{Lo}")
    builder = tantivy.TextAnalyzerBuilder(tokenizer)
    builder = builder.filter(tantivy.Filter.lowercase())
    return builder.filter(tantivy.Filter.stemmer("english")).build()
