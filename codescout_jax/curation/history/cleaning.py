"""Texts without what no reporter would have written: trailers, templates, credits and markup."""

import re

_FLAGS = re.MULTILINE | re.IGNORECASE
_FENCED = re.compile(r"(^```.*?^```[ ]*$)", re.MULTILINE | re.DOTALL)
_TEMPLATE = re.compile(
    r"(?P<code>^```(?s:.*?)^```|`[^`\n]+`)"  # Matched first, so that nothing inside it is.
    r"|<!--(?s:(?!<!--).)*?-->|^ *[-*] \[[ x]\].*(\n +\S.*)*\n?",
    _FLAGS,
)
_HEADING = re.compile(r"#+ +.+|\*\*.{,60}\*\*:?|(Solution|Changes|Test\w*( plan)?):", _FLAGS)
_ABOUT_THE_FIX = re.compile(
    r"\W*(the |proposed )?(fix|solution|(root )?cause|changes|approach|implementation|test"
    r"|how (has|was|did)|verif|validation|checklist|to ?do|related|notes?\b|are there|is it a)",
    re.IGNORECASE,
)
_REFERENCE = r"(?:(?:[\w.-]+/[\w.-]+)?#\d+\b|\bgh-\d+|<?https?://[^\s)>]*[^\s)>.,]>?)"
_NOUN = r"\b(issue|bug|pr|pull request)s? ?"
_REFERENCES = rf"({_NOUN})?{_REFERENCE}((,|\s+and|,\s+and)?\s*{_REFERENCE})*"
_POINTER = r"\b(this\s+)?((fix|close|resolve|address)(e?[sd])?|closing|refs?|see( also)?)\b:?\s*"
_REWRITES = [
    (re.compile(pattern, _FLAGS), replacement)
    for pattern, replacement in (
        # Trailers.
        (r"^([\w-]+-(by|to|id|on|sha|url|request|session)|cc|resolves|refs?|references): .*", ""),
        (r"^\(cherry picked from commit \w+\)$|^\W*Generated with .*|^[-=_]{3,}$", ""),
        (r"^#? ?Conflicts:\n(#?\s+\S+\n?)+", ""),
        (r"^--HG--(\n.+)*|^git-svn-id: .*", ""),
        # Markup.
        (r"\{([\w:]+)\}(?=`\S)", r":\1:"),  # MyST's roles, as those of reStructuredText.
        (r"`(#\d+)`|(#\d+)_\b", r"\1\2"),
        (r":(?:issue|pr|pull|bug|ticket|gh\w*):`#?(\d+)[^`]*`", r"#\1"),
        (r"`(?:issue|pull|pull request|pr) #?(\d+)( <[^>]*>)?`_+", r"#\1"),
        (r":(?:gh)?user:`([^`]*)`", r"@\1"),
        (r"`([^`<]+?)(\s<[^>]*>)?`_+(?!\w)", r"\1"),
        (r":[\w:]+:`([^`<]+?)\s?<[^>]*>`", r"`\1`"),
        (r":[\w:]+:`~[\w.]*\.(\w+)`", r"`\1`"),
        (r":[\w:]+:`[.!~]?([^`]+)`", r"`\1`"),
        (r"(?<!`)``(?!`)", "`"),
        (r"!?\[([^\]\n]*)\]\(https?://[^)\s]*\)", r"\1"),
        # Credits, and references that the agent can't follow.
        (
            r"(^thanks |\bthanks(,| to| @)|\b(patch|pull request) (by|courtesy)\b).*?(\.(?=\s)|$)",
            "",
        ),
        (r"\s*--\s+by\s+@.*|\bby @[\w-]+", ""),
        (rf"{_POINTER}(?>{_REFERENCES})(?!,? (which|that|where)\b)", ""),
        (rf"(^|(?<=[.(\[])) *{_REFERENCES}(?=[ .]*$|[)\]])", ""),
        # What those leave behind.
        (r"(?<![\w`)\]])[(\[][\s,;]*[)\]](?=[.,]?(\s|$))", ""),
        (r"(?<=[.,:]) +[.,](?=\s|$)|^[ .,:*-]+$", ""),
        (r"(?<=[\w`]) +(?=[.,](\s|$))| +$", ""),
        (r"(,| -+ ?\.?)\Z", "."),
        (r"\A *[:,.] +", ""),
    )
]
_ABOUT_THE_WORK = re.compile(
    r"\W*(also,? |this (also )?|I( have|'ve)? )?(add|includ|updat)\w* .{,40}\b(tests?|changelog)\b"
    r"|\W*(changelog|(regression |unit )?tests?) (entry )?(added|updated|included)",
    re.IGNORECASE,
)
_KIND = re.compile(
    r"^(\[[\w ./+-]+\]:? *|(bug|(bug|hot)?fix(e[sd])?)(\(.*?\)| #\d+)?!?: *)+",
    _FLAGS,
)
_SCOPE = re.compile(r"^([\w./`-]+(?:, ?[\w./`-]+)*): +")


def clean_report(text: str) -> str:
    """An issue as its author wrote it, without the comments and check boxes of its template."""
    return _tidy(_TEMPLATE.sub(r"\g<code>", text.replace("\r\n", "\n")))


def clean_message(message: str, paths: list[str]) -> str:
    """A commit message, pull request or changelog entry. `paths` are the files that it changes."""
    subject, newline, body = message.partition("\n")
    if re.search(r"\(#\d+\)$", subject) and body.lstrip().startswith("* "):
        # A squashed pull request lists its commits. The later ones answer the review.
        body = "\n" + re.split(r"\n\n\* ", body.strip())[0].partition("\n")[2]
    text = clean_report(_without_labels(subject, paths) + newline + body)
    pieces = []
    skipping = False
    for piece in _FENCED.split(text):
        if piece.startswith("```"):
            pieces += [] if skipping else [piece]
            continue
        for paragraph in piece.split("\n\n"):
            paragraph = paragraph.strip("\n")
            heading = _HEADING.match(paragraph)
            if heading:
                skipping = bool(_ABOUT_THE_FIX.match(heading[0]))
                paragraph = paragraph[heading.end() :].lstrip("\n")
            if not skipping and not (pieces and _ABOUT_THE_WORK.match(paragraph)):
                pieces.append(_without_noise(paragraph))
    return _tidy("\n\n".join(pieces))


def _without_labels(subject: str, paths: list[str]) -> str:
    """`fix(parser): ` and `parser: ` are the author's note of where the change is."""
    subject = _KIND.sub("", subject)
    scope = _SCOPE.match(subject)
    if not scope:
        return subject
    in_paths = set(re.findall(r"[a-z0-9]+", " ".join(paths).lower()))
    if in_paths.isdisjoint(re.findall(r"[a-z0-9]+", scope[1].lower())):
        return subject
    return subject[scope.end() :]


def _without_noise(paragraph: str) -> str:
    for pattern, replacement in _REWRITES:
        paragraph = pattern.sub(replacement, paragraph)
    return paragraph


def _tidy(text: str) -> str:
    return re.sub(r"\n\s*\n", "\n\n", text).strip()
