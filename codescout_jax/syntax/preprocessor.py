"""C and C++ without what only the preprocessor understands, for a second try at parsing.

Text is only ever replaced by spaces, so that every line and offset stays where it was.
"""

import re

_COMMENT_OR_STRING = re.compile(
    rb"""
    //(?:\\\r?\n|[^\n])* | /\*.*?\*/
    | R"(\w*)\(.*?\)\1"
    | "(?:\\.|[^"\\\n])*" | (?<![0-9a-fA-F])'(?:\\.|[^'\\\n])*'
    """,
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(rb"^[ \t]*#[ \t]*(\w*)(?:\\\r?\n|[^\n])*", re.MULTILINE)
_ARGUMENTS = rb"\((?:[^(){};]|\((?:[^(){};]|\([^(){};]*\))*\))*\)"
_CAPITALS = rb"\b_*[A-Z][A-Z0-9_]{2,}\b"
_MACRO = _CAPITALS + rb"(?:" + _ARGUMENTS + rb")?"
_SPECIFIER = rb"(?:auto|void|int|bool|char|static|inline|explicit|friend|template|class|operator)\b"
_TYPE_AND_NAME = rb"\w[\w:]*(?:\s+[\s*&]*\w|<)"
_CONSTRUCTOR = rb"(?:~|\w+" + _ARGUMENTS + rb"\s*(?:noexcept\s*)?:)"

# Each is (what comes before, what is blanked, what comes after).
_NOISE = [
    (rb"\b", rb"__(?:attribute__|declspec)\s*" + _ARGUMENTS, rb""),
    (rb"\b", rb"extern\s+template\b[^;{}]*;", rb""),
    # class EXPORT A {
    (rb"\b(?:class|struct)\s+", _MACRO, rb"\s+(?!final)\w+\s*(?:final|[:{])"),
    # namespace a VISIBILITY(default) {
    (rb"\bnamespace\s+\w+\s+", _MACRO, rb"\s*\{"),
    # BEGIN_NAMESPACE or REGISTER(a); alone on its line
    (rb"^[ \t]*", _MACRO, rb"[ \t\r]*$(?!\s*[{:),;])"),
    (rb"[;{}]\s*", _CAPITALS + _ARGUMENTS, rb";"),
    # INLINE A(int b) : b_(b)
    (rb"", rb"(?:" + _MACRO + rb"\s+){1,4}", _CONSTRUCTOR),
    # EXPORT int f(
    (rb"", _MACRO, rb"\s+(?:" + _SPECIFIER + rb"|" + _TYPE_AND_NAME + rb")"),
    # int WINAPI f(
    (rb"(?:\b(?!static|inline|extern|const)[a-z]\w*|\*)\s+", _CAPITALS, rb"\s+[\w:~]+\s*\("),
    # f() const LOCKS(mutex) {
    (rb"\)(?:\s*const)?\s*", _MACRO, rb"\s*(?:[{;:]|->)"),
    # int a GUARDED_BY(mutex);
    (rb"\w[\s*&>]+[a-z]\w*\s+", _CAPITALS + _ARGUMENTS, rb"\s*[;=]"),
    # template <class T, ENABLE_IF(…)>
    (rb"", rb",\s*" + _CAPITALS + _ARGUMENTS, rb"\s*>"),
    # f(A a = {})
    (rb"", rb"=\s*\{\}", rb"\s*[,)]"),
]
_NOISE_PATTERNS = [re.compile(b"%s(%s)(?=%s)" % parts, re.MULTILINE) for parts in _NOISE]
_BODY_START = re.compile(rb"\)(?:\s|const|noexcept|override|final)*(?:->[^;{}()]*)?\{")
_BRACE = re.compile(rb"[{}]")


def without_macros(source: bytes) -> tuple[bytes, set[int]]:
    """The source without comments, directives, decorating macros and what is inside functions.

    Also gives the lines of the `#else` branches that had to go although they hold a block.
    """
    code, hidden = _without_directives(_COMMENT_OR_STRING.sub(_emptied, source))
    for pattern in _NOISE_PATTERNS:
        for match in pattern.finditer(bytes(code)):
            _blank(code, *match.span(1))
    _empty_functions(code)
    return bytes(code), hidden


def _empty_functions(code: bytearray) -> None:
    """An outline needs no statements, and macros among them can derail the parser."""
    source = bytes(code)
    end = 0
    for start in _BODY_START.finditer(source):
        if start.end() <= end:
            continue
        depth = 1
        for brace in _BRACE.finditer(source, start.end()):
            depth += 1 if brace[0] == b"{" else -1
            if depth == 0:
                end = brace.start()
                _blank(code, start.end(), end)
                break


def _emptied(match: re.Match[bytes]) -> bytes:
    """Spaces for a comment, and `""` for a string, so that nothing in them is taken for code."""
    if match[0] == b'"C"' or match[0] == b'"C++"':
        return match[0]
    spaces = _spaces(match[0])
    if match[0].startswith(b"/"):
        return spaces
    if match[0].startswith(b"'"):
        return b"0" + spaces[1:]
    return b'""' + spaces[2:]


def _without_directives(source: bytes) -> tuple[bytearray, set[int]]:
    """All branches of an `#if` stay if they hold whole declarations; if not, only the first."""
    code = bytearray(source)
    hidden: set[int] = set()
    open_ifs: list[list[int]] = []  # For each, where its branches start.
    for match in _DIRECTIVE.finditer(source):
        _blank(code, *match.span())
        keyword = match[1]
        if keyword.startswith(b"if"):
            open_ifs.append([match.end()])
        elif open_ifs and keyword.startswith(b"el"):
            open_ifs[-1].append(match.end())
        elif open_ifs and keyword == b"endif":
            starts = open_ifs.pop()
            if len(starts) > 1 and not _stands_alone(code[starts[0] : starts[1]]):
                branches = code[starts[1] : match.start()]
                if b"{" in branches:
                    first = source.count(b"\n", 0, starts[1]) + 2
                    hidden.update(range(first, first + branches.count(b"\n") - 1))
                _blank(code, starts[1], match.start())
    return code, hidden


def _stands_alone(branch: bytearray) -> bool:
    balanced = branch.count(b"{") == branch.count(b"}") and branch.count(b"(") == branch.count(b")")
    return balanced and branch.rstrip()[-1:] in (b"", b";", b"}")


def _blank(code: bytearray, start: int, end: int) -> None:
    code[start:end] = _spaces(bytes(code[start:end]))


def _spaces(text: bytes) -> bytes:
    return b"\n".join(b" " * len(line) for line in text.split(b"\n"))
