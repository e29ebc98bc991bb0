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
_SPECIFIERS = rb"(?:auto|void|int|bool|char|static|inline|explicit|friend|template|class|struct)"
_DECORATIONS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        rb"\b(?P<macro>__(?:attribute__|declspec)\s*" + _ARGUMENTS + rb")",
        # class EXPORT A {
        rb"\b(?:class|struct)\s+(?P<macro>" + _MACRO + rb")(?=\s+(?!final)\w+\s*(?:final|[:{]))",
        # BEGIN_NAMESPACE or Q_OBJECT, alone on its line
        rb"^[ \t]*(?P<macro>" + _MACRO + rb")[ \t\r]*$(?!\s*[{:),;])",
        # EXPORT int f(
        rb"(?P<macro>" + _MACRO + rb")(?=\s+(?:" + _SPECIFIERS + rb"\b|\w[\w:]*(?:\s+[\s*&]*\w|<)))",
        # int WINAPI f(
        rb"(?:\b[a-z]\w*|\*)\s+(?P<macro>" + _CAPITALS + rb")(?=\s+[\w:~]+\s*\()",
        # f() const NOEXCEPT {
        rb"\)(?:\s*const)?[ \t]*(?P<macro>" + _MACRO + rb")(?=\s*(?:[{;:]|->))",
        # template <class T, ENABLE_IF(…)>
        rb"(?P<macro>,\s*" + _CAPITALS + _ARGUMENTS + rb")(?=\s*>)",
    )
]


def without_macros(source: bytes) -> bytes:
    """The source without comments, directives, and macros that only decorate a declaration."""
    code = _without_directives(_COMMENT_OR_STRING.sub(_emptied, source))
    for pattern in _DECORATIONS:
        for match in pattern.finditer(bytes(code)):
            _blank(code, *match.span("macro"))
    return bytes(code)


def _emptied(match: re.Match[bytes]) -> bytes:
    """Spaces for a comment, and `""` for a string, so that nothing in them is taken for code."""
    if match[0] == b'"C"' or match[0] == b'"C++"':
        return match[0]
    spaces = _spaces(match[0])
    if match[0].startswith(b"/"):
        return spaces
    return (b"0" + spaces[1:]) if match[0].startswith(b"'") else (b'""' + spaces[2:])


def _without_directives(source: bytes) -> bytearray:
    """All branches of an `#if` stay, unless each opens or closes the same bracket: then the first."""
    code = bytearray(source)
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
                _blank(code, starts[1], match.start())
    return code


def _stands_alone(branch: bytearray) -> bool:
    balanced = branch.count(b"{") == branch.count(b"}") and branch.count(b"(") == branch.count(b")")
    return balanced and branch.rstrip()[-1:] in (b"", b";", b"}")


def _blank(code: bytearray, start: int, end: int) -> None:
    code[start:end] = _spaces(bytes(code[start:end]))


def _spaces(text: bytes) -> bytes:
    return b"\n".join(b" " * len(line) for line in text.split(b"\n"))
