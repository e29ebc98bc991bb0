"""Judging a text: is it about a chore, or too vague to search from?"""

import re

MAX_WORDS = 1000
MIN_TELLING_WORDS = 5
REVERT = "it is a revert"

_CHORES = {
    REVERT: r"^\W*(partial(ly)? )?(revert|back ?out|roll ?back)",
    "the subject is about typing": (
        r"\b(mypy|pyright|pytype|typing|type[- ]?(hint|check|ignore|stub|issue)\w*|typehints?)\b"
        r"|^\W*fix\w* (\w+ )?(types|(type )?annotations?)\b"
    ),
    "the subject is about lint, spelling or style": (
        r"\b(typos?|spelling|grammar|lint\w*|flake8|pyflakes|pylint|ruff|pep ?8|isort|eslint"
        r"|clippy|gofmt|rustfmt|go vet|staticcheck|pre-commit|code ?style|compiler warnings?)\b"
        r"|^\W*fix\w* syntax errors? in\b"
        r"|^\W*(style\b|fix\w* (code )?(formatting|style|whitespace|indentation)\W*(#\d+\W*)?$)"
    ),
    "the subject is about tests, docs or the build": (
        r"^\W*(docs?|tests?|tst|ci|build|bld)(\(.*\))?:"
        r"|\b(fix\w*|failing|flaky|broken) (\w+ ){,2}(tests?|ci|docs|documentation|build)\b"
        r"|\btest (failures?|fix(es)?|suite)\b|\btest_\w+"
    ),
    "the subject is about several fixes at once": (
        r"^\s*[-*] |\b(two|three|several|some|various|few|misc\w*|multiple|more|couple( of)?)"
        r"\.? (\w+ )?(fixes|bugs|issues)\b|\bfix\w*\b.*\b(and|also) fix"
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
_SYMPTOM = re.compile(
    r"\b(instead|rather than|no longer|previously|used to|cannot|\w+n't|caus\w+|result\w* in"
    r"|(is|are|was|were|do|does|did|will|would|could|should) not|not (being|working)|lead\w* to"
    r"|fail\w*|crash\w*|rais\w+|throw\w*|panic\w*|hangs?|hanging|leak\w*|deadlock\w*|infinite"
    r"|segfault\w*|overflow\w*|ignored|lost|corrupt\w*|truncated|incorrectly|wrongly"
    r"|\w+(error|exception))\b",
    re.IGNORECASE,
)
# One of these alone says too little: "Fix the wrong slice", "Two fixes for when it is used".
_HINT = re.compile(
    r"\b(when(ever)?|if|unless|after|while|should|would|could|never|not|without|even|twice|now"
    r"|ignor\w+|missing|los[ei]\w*|drop\w*|duplicat\w+|empty|incorrect|wrong|invalid"
    r"|unexpected\w*|break\w*|broken?|errors?|exceptions?|warnings?)\b",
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
    hints = {hint[0].lower() for hint in _HINT.finditer(text)}
    if len(hints) < 2 and not _SYMPTOM.search(text):
        return "the text is too vague: it does not say what goes wrong, or when"
    return None
