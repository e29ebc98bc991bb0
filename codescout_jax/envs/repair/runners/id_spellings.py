"""The ids under which the published task sets may list a test."""

import re


def spellings(test: str) -> set:
    """`test` is pytest's id, or the lines of all the names that another runner has for it."""
    if "\n" in test:
        return set(test.split("\n")) - {""}
    names = {test, test.replace("::()::", "::"), "../dev/" + test}
    names |= {
        name.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3") for name in names
    }
    # The sets were made from logs, in which an id was split at its spaces.
    names |= {" ".join(name.split()) for name in names} | {name.split()[0] for name in names}
    # For requests, pylint and pydicom, a parameter that is a path keeps only its last part.
    paths = (re.match(r"(.*?)\[(/(?!/)[^*]*)\]", name) for name in names)
    return names | {
        path.group(1) + "[/" + path.group(2).split("/")[-1] + "]" for path in paths if path
    }
