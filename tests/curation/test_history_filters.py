import pytest

from codescout_jax.curation.history.behaviour import idle_change
from codescout_jax.curation.history.leaks import Answer
from codescout_jax.curation.history.texts import Text, fault
from codescout_jax.curation.history.wording import chore
from tests.curation.histories import Repo, cart, from_git, report, rows_in

PATH = "src/shop/pricing.py"
LABELS = [
    {
        "file": PATH,
        "changes": {
            "edited_modules": [f"{PATH}:Basket", f"{PATH}:_add_up"],
            "edited_entities": [f"{PATH}:Basket.total", f"{PATH}:Basket.Refund", f"{PATH}:_add_up"],
        },
    },
]
ANSWER = Answer([PATH], LABELS, "-    return self._rounded\n     _context_only\n")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("pricing.py", "file or module"),
        ("shop.pricing", "file or module"),
        ("shop/pricing", "file or module"),
        ("`pricing`", "file or module"),
        ("add_up", "function or class"),
        ("total()", "function or class"),
        ("`cart.total`", "function or class"),
        ("the total method", "function or class"),
        ("a Basket", "function or class"),
        ("`Basket.empty`", "function or class"),
        ("a refund", "function or class"),
        ("`_rounded`", "private name"),
        ("`_context_only`", None),
        ("the pricing of the total of a basket", None),
        ("`shop.checkout()`, with `subtotal()` and add_up_later,", None),
    ],
)
def test_only_the_names_in_the_labels_give_the_answer_away(words, reason):
    text = Text("commit", f"Using {words} gives a negative sum when a coupon is applied twice")
    found = fault(text, 10, ANSWER)
    assert reason in found.reason if reason else found is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            "Fix the coupon crash https://a.test/1 https://a.test/2" + " https://a.test" * 6,
            "under 10",
        ),
        ("Fix a few small bugs in the code when it is used in some cases", "any fix"),
        (
            "Fix the coupon parser and its handling of regional dates and currencies",
            "what goes wrong",
        ),
        ("Fix the wrong slice of tokens in the recursive extraction of regions", "what goes wrong"),
        ("coupon fails " * 501, "over 1,000"),
    ],
)
def test_vague_texts(text, reason):
    assert reason in fault(Text("commit", text), 10, ANSWER).reason


@pytest.mark.parametrize(
    ("subject", "reason"),
    [
        ('Revert "Fix the total"', "revert"),
        ("Fix mypy errors", "typing"),
        ("Fix a typo in the total", "spelling"),
        ("fix formatting (#12)", "style"),
        ("Fix flaky test on Windows", "tests"),
        ("Two small fixes for the cart", "several"),
        ("Fix what the review found", "review"),
        ("Fix the formatting of negative totals", None),
        ("Fix a crash when the type of a coupon is unknown", None),
    ],
)
def test_chores_are_told_by_their_subject(subject, reason):
    assert reason in chore(subject) if reason else chore(subject) is None


PLAIN = "def f(x):\n    return g(x)\n"
TYPED = """\
import typing as t
from typing import TYPE_CHECKING, overload
if TYPE_CHECKING:
    from a import B
T = t.TypeVar("T")
Either = t.Union[int, str]
@overload
def f(x: int) -> int: ...
def f(x: "B") -> T:
    return t.cast(T, g(x))
"""
GO = "package a\n\nfunc F(x int) string { return %s }\n"
TS = "export function f(x) { return g(x); }\n"


@pytest.mark.parametrize(
    ("path", "before", "after", "reason"),
    [
        (
            "a.py",
            PLAIN,
            'def f(x):\n    """Doc."""\n    return g(\n  x,\n)  # type: ignore\n',
            "formatting",
        ),
        ("a.py", PLAIN, TYPED, "typing"),
        ("a.py", "x = 1\n", "x: int = 1\n", "typing"),
        ("a.py", PLAIN, TYPED.replace("g(x)", "g(x + 1)"), None),
        ("a.py", PLAIN, "from b import g\n" + PLAIN, None),
        ("a.py", PLAIN, "@cache\n" + PLAIN, None),
        ("a.py", "a()\nb()\n", "b()\na()\n", None),
        ("a.py", "if a:\n    b()\nc()\n", "if a:\n    b()\n    c()\n", None),
        ("a/__init__.py", "", "from b import g\n", None),
        ("a.go", GO % '"a b"', GO % '/* why */\t"a b"', "formatting"),
        ("a.go", GO % '"a b"', GO % '"a  b"', None),
        (
            "a.ts",
            TS,
            "export type N = 1;\nexport function f(x: N): N { return g<N>(x!) as N; }\n",
            "typing",
        ),
        ("a.ts", TS, "export function f(x: N) { return g(-x); }\n", None),
        ("a.c", "#define N 1\n", "#define N 2\n", None),
        ("a.rb", "x = 1\n", "# Why.\nx  =  1\n", "comments"),
        ("a.rb", "x = 'a b'\n", "x = 'a  b'\n", None),
    ],
)
def test_changes_that_alter_no_behaviour(path, before, after, reason):
    found = idle_change([(path, before.encode(), after.encode())])
    assert reason in found if reason else found is None


def test_every_commit_is_a_task_or_is_counted_under_its_reason(tmp_path):
    repo = Repo(tmp_path / "team" / "app").fixes(2)
    typed = {"shop/pricing.py": "def add_up(items: list) -> int:\n    return 2\n"}
    dropped = {
        "it changes only typing": (report(3), typed),
        "the text names an edited function": (report(4) + " in add_up", cart(4)),
        "the text names a changed file": (report(5) + " in pricing.py", cart(5)),
        "it is a revert": (f'Revert "{report(6)}"', cart(6)),
        "another task has the same text": (report(1), cart(7)),
        "it changes only docs": (report(8), {"docs/conf.py": "x = 1\n"}),
        "it changes no source file but tests": (report(9), {"tests/test_a.py": "x = 1\n"}),
    }
    for commit in dropped.values():
        repo.commit(*commit)
    result = from_git(tmp_path / "out", repo.folder)
    for reason in dropped:
        assert f"Dropped 1: {reason}" in result.stderr
    assert len(rows_in(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("path", "source", "function"),
    [
        ("sum.go", "package a\n\nfunc AddUp() int {\n\treturn %d\n}\n", "AddUp"),
        ("sum.js", "function addUp() {\n  return %d;\n}\n", "addUp"),
        ("sum.ts", "function addUp(): number {\n  return %d;\n}\n", "addUp"),
        ("Sum.java", "class Sum {\n  int addUp() {\n    return %d;\n  }\n}\n", "Sum.addUp"),
        ("sum.rs", "fn add_up() -> i32 {\n    %d\n}\n", "add_up"),
        ("sum.c", "int add_up(void) {\n  return %d;\n}\n", "add_up"),
        ("sum.cpp", "int add_up() {\n  return %d;\n}\n", "add_up"),
        ("sum.rb", "def add_up\n  %d\nend\n", None),
    ],
)
def test_other_languages(tmp_path, path, source, function):
    repo = Repo(tmp_path / "team" / "app", {path: source % 0})
    for number in (1, 2):
        repo.commit(report(number), {path: source % number})
    result = from_git(tmp_path / "out", repo.folder)
    (labels,) = rows_in(tmp_path / "out")[0]["file_changes"]
    assert labels["file"] == path
    assert labels["changes"]["edited_entities"] == (function and [f"{path}:{function}"])
    assert ("Ruby get file labels only" in result.stderr) == (function is None)
