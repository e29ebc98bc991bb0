import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.tasks.labels import label_patch
from codescout_jax.tasks.patches import UnusablePatchError, patch_files
from tests.sandboxes.helpers import commit, git

SOURCE = '''\
"""Module."""
import os
LIMIT = 1
\f
@top
def f():
    """Function."""
    import sys
    # comment
    def inner():
        return 2
    return """
    # text
    """

class C:
    """Class."""
    size = 3

    def __init__(self):
        self.x = 4

    @decorated
    async def m(self):
        return 5
'''


def diff(before, after, path="p.py"):
    lines = ([line + "\n" for line in text.split("\n")[:-1]] for text in (before, after))
    return "".join(difflib.unified_diff(*lines, f"a/{path}", f"b/{path}"))


def names(file_changes):
    (item,) = file_changes
    assert item["file"] == "p.py"
    return {
        key: [name.removeprefix("p.py:") for name in value]
        for key, value in item["changes"].items()
        if value
    }


F = {"edited_modules": ["f"], "edited_entities": ["f"]}
C = {"edited_modules": ["C"]}


@pytest.mark.parametrize("use_patch", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("import os", "import re", {}),
        ("import sys", "import re", {}),
        ("LIMIT = 1", "LIMIT = 0", {}),
        ("Module.", "Other.", {}),
        ("@top", "@other", {}),
        ("return 2", "return 0", F),
        ("# text", "# other", F),
        ("def f():", "def f(x):", F),
        ("size = 3", "size = 0", C),
        ("@decorated", "@other", C),
        ("self.x = 4", "self.x = 0", C | {"edited_entities": ["C.__init__"]}),
        ("return 5", "return 0", C | {"edited_entities": ["C.m"]}),
        ("return 5\n", "return 5\n    def new(self): pass\n", C | {"added_entities": ["C.new"]}),
        (
            "return 5\n",
            "return 5\ndef g(): pass\n",
            {"added_modules": ["g"], "added_entities": ["g"]},
        ),
        ("return 5\n", "return 5\nclass D: pass\n", {"added_modules": ["D"]}),
        (
            "    def __init__(self):\n        self.x = 4\n",
            "",
            C | {"edited_entities": ["C.__init__"]},
        ),
    ],
)
def test_the_published_rules(old, new, expected, use_patch):
    fixed = SOURCE.replace(old, new)
    before, after = (fixed, SOURCE) if use_patch else (SOURCE, fixed)
    file_changes = label_patch(diff(before, after), {"p.py": before.encode()}.get, use_patch)
    assert names(file_changes) == expected


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        *[
            (diff(SOURCE, SOURCE.replace(old, old + " more")), "no code")
            for old in ("Function.", "Class.", "# comment")
        ],
        (diff(SOURCE, SOURCE.replace("size = 3\n", "size = 3\n\n")), "no code"),
        (diff("a\n", "b\n", "README.md"), "no code"),
        (diff(SOURCE, SOURCE + "def (\n"), "does not parse"),
        (diff("a\n", "b\n"), "does not apply"),
        (diff("a\n", "b\n", "missing.py"), "does not apply"),
        ("--- /dev/null\n+++ b/new.py\n@@ -0,0 +1 @@\n+a\n", "adds, deletes"),
        (
            "diff --git a/new.py b/new.py\nnew file mode 100644\nindex 0000000..e69de29\n",
            "adds, deletes",
        ),
        ("--- a/p.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "adds, deletes"),
        ("--- a/p.py\n+++ b/p.py\n@@ -1,9 +1,9 @@\n-a\n", "not a unified diff"),
        ("", "empty"),
    ],
    ids=range(13),
)
def test_patches_that_make_no_task(patch, reason):
    with pytest.raises(UnusablePatchError, match=reason):
        label_patch(patch, {"p.py": SOURCE.encode()}.get)


def test_a_class_under_a_top_level_if():
    source = (
        "if new:\n    from x import C\n"
        "else:\n    class C:\n        def m(self):\n            return 5\n"
    )
    patch = diff(source, source.replace("5", "0"))
    assert names(label_patch(patch, {"p.py": source.encode()}.get)) == C | {
        "edited_entities": ["C.m"]
    }


def test_a_hunk_that_has_moved_is_credited_where_it_lands():
    patch = diff(SOURCE, SOURCE.replace("return 5", "return 0"))
    moved = "x = 1\n" * 15 + SOURCE
    assert names(label_patch(patch, {"p.py": moved.encode()}.get)) == C | {
        "edited_entities": ["C.m"]
    }


@pytest.mark.parametrize(("path", "newline"), [("é.py", "\n"), ("a b.py", "\r\n")])
def test_patches_as_git_writes_them(tmp_path, path, newline):
    before = SOURCE.rstrip().replace("\n", newline).encode()
    commit(tmp_path, {path: before})
    commit(tmp_path, {path: before.replace(b"return 5", b"return 0")})
    git(tmp_path, "diff", "HEAD~", "--output=patch")
    (item,) = label_patch((tmp_path / "patch").read_bytes().decode(), {path: before}.get)
    assert item["changes"]["edited_entities"] == [f"{path}:C.m"]


TEXTS = st.lists(
    st.sampled_from(["a\n", "b\n", "\n", "-- c\n", "++ d\n", "\f\n"]), min_size=1, max_size=30
).map("".join)


@given(TEXTS, TEXTS)
def test_applying_a_diff_gives_its_other_side(before, after):
    after += "end\n"
    old, new = patch_files(diff(before, after), {"p.py": before.encode()}.get, bool)["p.py"]
    assert new.source.decode() == after
    kept = [
        [line for n, line in enumerate(side.source.split(b"\n"), 1) if n not in side.changed]
        for side in (old, new)
    ]
    assert kept[0] == kept[1]
