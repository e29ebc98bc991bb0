"""Whether a text gives the answer away."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

_PRIVATE_NAME = re.compile(r"(?<!\w)_[A-Za-z]\w{2,}[^\W_](?!\w)")
_RARE_WORD_LETTERS = 6


@dataclass(frozen=True)
class Answer:
    """What a text must not give away. At first only the paths are known."""

    paths: Sequence[str]
    file_changes: Sequence[dict[str, Any]] = ()
    patch: str = ""

    def names(self, level: str) -> Iterator[str]:
        """The bare names in the labels `edited_entities` or `edited_modules`."""
        for file in self.file_changes:
            for label in file["changes"].get(level) or ():
                yield label.removeprefix(f"{file['file']}:").rpartition(".")[2]

    def definitions(self) -> list[str]:
        """The edited functions and classes. Any other public name is fair, as in a real issue."""
        return [*self.names("edited_entities"), *self.names("edited_modules")]


def names_file(text: str, paths: Sequence[str]) -> str | None:
    """The changed file that the text names: by file name, by module path, or as code."""
    for path in map(PurePosixPath, paths):
        module = path.with_suffix("").parts
        if path.stem in ("__init__", "index", "mod"):
            module = module[:-1]
        spellings = [re.escape(path.name)]
        if len(module) > 1:
            spellings.append(rf"{re.escape(module[-2])}(\.|/|\\|::){re.escape(module[-1])}")
        if re.search(rf"(?<!\w)({'|'.join(spellings)})(?!\w)", text):
            return str(path)
        if _written_as_code(path.stem, text) and path.stem != "__init__":
            return str(path)
    return None


def names_definition(text: str, answer: Answer) -> str | None:
    """The edited function or class that the text names, if one search for it finds the answer."""
    for name in answer.definitions():
        if _written_as_code(name, text):
            return name
    title_words = re.findall(r"\w+", text.partition("\n")[0].lower())
    for name in answer.names("edited_entities"):
        # `sendfile` is a name even as a plain word. `get` and `close` are in any sentence.
        if len(name) >= _RARE_WORD_LETTERS and name.lower() in title_words:
            return name
    return None


def quotes_patch(text: str, answer: Answer) -> str | None:
    """The private name that the text shares with a changed line. No user could have known it."""
    changed = "\n".join(re.findall(r"^(?!--- |\+\+\+ )[-+].*", answer.patch, re.MULTILINE))
    shared = set(_PRIVATE_NAME.findall(text)) & set(_PRIVATE_NAME.findall(changed))
    return min(shared, default=None)


def _written_as_code(name: str, text: str) -> bool:
    """`parse_args` and `parseArgs` are code anywhere. `parse` is an English word unless marked."""
    if re.search(r"_|[a-z0-9][A-Z]|[A-Z]{2}[a-z]", name):
        bare = name.strip("_")
        if "_" in bare:  # `_parse_args` is found by a search for `parse_args`.
            return bool(re.search(rf"(?<!\w)_*{re.escape(bare)}_*(?!\w)", text))
        return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
    word = re.escape(name)
    # A capital marks a name inside a sentence, or before one of its members.
    if name.istitle() and re.search(rf"(?<=[a-z,] ){word}\b|\b{word}(\.|::)\w", text):
        return True
    marked = (
        rf"`{word}`|(?<!\w){word}\(|(\w\.|`\.|::|\w#){word}\b"
        rf"|\b{word}['\"]? (function|method|class|module)\b|, in {word}$"
    )
    return bool(re.search(marked, text, re.MULTILINE))
