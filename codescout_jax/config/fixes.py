"""What counts as a fix in a git history. Not in `data.py`, so that `--help` needs no pydantic."""

FIX_PATTERN = (
    r"\b((bug|hot)?fix(e[sd]|ing)?|bugs?|crash(es)?|regression|no longer"
    r"|(close|resolve)[sd]?(?=:? \S*(#|gh-|/issues/)\d))\b"
)
MIN_WORDS = 10
