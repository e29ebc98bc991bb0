"""Judging a text: is it about a chore, is it too vague, does it give the answer away?"""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

MAX_WORDS = 1000
MIN_TELLING_WORDS = 5

_CHORES = {
    "it is a revert": r"^\W*(partial(ly)? )?(revert|back ?out|roll ?back)",
    "the subject is about typing": (
        r"\b(mypy|pyright|pytype|typing|type[- ]?(hint|check|ignore|stub|issue)\w*|typehints?)\b"
        r"|^\W*fix\w* (\w+ )?(types|(type )?annotations?)\b"
    ),
    "the subject is about lint, spelling or style": (
        r"\b(typos?|spelling|grammar|lint\w*|flake8|pyflakes|pylint|ruff|pep ?8|isort|eslint"
        r"|clippy|gofmt|rustfmt|go vet|staticcheck|pre-commit|code ?style|compiler warnings?)\b"
        r"|^\W*(style\b|fix\w* (code )?(formatting|style|whitespace|indentation)\W*(#\d+\W*)?$)"
    ),
    "the subject is about tests, docs or the build": (
        r"^\W*(docs?|tests?|tst|ci|build|bld)(\(.*\))?:"
        r"|\b(fix\w*|failing|flaky|broken) (\w+ ){,2}(tests?|ci|docs|documentation|build)\b"
        r"|\btest (failures?|suite)\b"
    ),
    "the subject is about a refactoring, a release or a review": (
        r"^\W*(refactor|clean ?up|rename|simplify|move|chore|bump|release|merge|wip|fixup"
        r"|deprecate|(remove|drop) (\w+ )?(unused|deprecated|dead|support))"
        r"|\b(prep\w*|designate|tag)\b.*\brelease\b|^\W*(\w+ ){,2}v?\d+\.\d+\S*( release)?$"
        r"|\b(review(er)?s?|feedback|(previous|last) commit|(merge|rebase) conflicts?)\b"
    ),
}
_WORD = re.compile(r"[^\W\d_][\w']*")
_EMPTY_WORDS = frozenset(
    _WORD.findall("""
    a about after all also an and another any are as at be been before being both but by can could
    did do does for from had has have if in into is isn't it it's its more no not now of on one only
    or other our should so some such than that the their them then there these they this those to
    too two up us use used using various was we were when where which while will with would
    add added behavior behaviour better broken bug bugfix bugs case cases change changed changes
    check code commit corner correct correctly couple crash edge error errors few fix fixed fixes
    fixing function handle handling improve incorrect introduced issue issues little logic make
    method minor patch possible potential problem problems proper properly regression related
    reported small sometimes stuff test tests thing things update way work working works wrong
    """),
)
# A report says what happens, or when. "Fix the cookie parser's handling of dates" says neither.
_BEHAVIOUR = re.compile(
    r"\b(when(ever)?|if|unless|after|while|instead|rather than|no longer|previously|used to"
    r"|should|would|could|cannot|never|not|without|even|twice|caus\w+|result\w* in|lead\w* to"
    r"|fail\w*|crash\w*|rais\w+|throw\w*|panic\w*|hangs?|hanging|leak\w*|deadlock\w*|infinite"
    r"|segfault\w*|overflow\w*|ignor\w+|missing|lost|los[ei]\w*|drop\w*|duplicat\w+|empty"
    r"|incorrect\w*|wrong\w*|invalid|unexpected\w*|break\w*|broke|corrupt\w*|truncat\w+"
    r"|\w+n't|\w*(error|exception|warning)s?)\b",
    re.IGNORECASE,
)


def chore(subject: str) -> str | None:
    """Why this subject is not that of a fix to the product, if it is not."""
    for reason, pattern in _CHORES.items():
        if re.search(pattern, subject, re.IGNORECASE):
            return reason
    return None


def unfit(text: str, min_words: int) -> str | None:
    """Why nobody could look for the code from this text, if that is so."""
    text = re.sub(r"https?://\S+", "", text)  # The agent can't follow a link.
    words = len(text.split())
    if words < min_words:
        return f"the text is too vague: it has under {min_words} words"
    if words > MAX_WORDS:
        return f"the text has over {MAX_WORDS:,} words"
    telling = set(_WORD.findall(text.lower())) - _EMPTY_WORDS
    if len(telling) < min(MIN_TELLING_WORDS, min_words // 2):
        return "the text is too vague: its words would fit any fix"
    if not _BEHAVIOUR.search(text):
        return "the text is too vague: it does not say what goes wrong, or when"
    return None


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


def names_definition(text: str, file_changes: Sequence[dict[str, Any]]) -> str | None:
    """The edited function or class that the text names, if one search for it finds the answer."""
    for name in secret_names(file_changes):
        if _written_as_code(name, text):
            return name
    return None


def secret_names(file_changes: Sequence[dict[str, Any]]) -> Iterator[str]:
    """The names of the edited classes and functions. Any other name is fair, as in a real issue."""
    for file in file_changes:
        for level in ("edited_entities", "edited_modules"):
            for label in file["changes"].get(level) or ():
                yield label.removeprefix(f"{file['file']}:").rpartition(".")[2]


def _written_as_code(name: str, text: str) -> bool:
    """`parse_args` and `parseArgs` are code anywhere. `parse` is an English word unless marked."""
    if re.search(r"_|[a-z0-9][A-Z]|[A-Z]{2}[a-z]", name):
        bare = name.strip("_")
        if "_" in bare:  # `_parse_args` is found by a search for `parse_args`.
            return bool(re.search(rf"(?<!\w)_*{re.escape(bare)}_*(?!\w)", text))
        return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
    word = re.escape(name)
    if name.istitle() and re.search(rf"(?<=[a-z,] ){word}\b", text):  # Inside a sentence.
        return True
    marked = (
        rf"`{word}`|(?<!\w){word}\(|(\w\.|`\.|::|\w#){word}\b"
        rf"|\b{word}['\"]? (function|method|class|module)\b|, in {word}$"
    )
    return bool(re.search(marked, text, re.MULTILINE))
