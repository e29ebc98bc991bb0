import ast
import gc
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from codescout_jax.envs.localization.answers import Location
from codescout_jax.evaluation.lines import find_lines
from codescout_jax.syntax.definitions import Definition, definitions
from codescout_jax.syntax.outline import outline
from tests.syntax.samples import SAMPLES


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("a.py", "@d\ndef f(a,\n b=1):\n  pass\n", (None, "f", 2, 4, "def f(a, b=1)")),
        ("a.py", "class A(B):\n  pass\n", ("A", None, 1, 2, "class A(B)")),
        ("a.go", "func (a *A) M(\n x int) {\n}\n", ("A", "M", 1, 3, "func (a *A) M( x int)")),
        ("a.go", "type A struct {\n}\n", ("A", None, 1, 2, "type A struct")),
        ("a.js", "export const f = (a) => {\n}", (None, "f", 1, 2, "export const f = (a) =>")),
        ("a.js", "function f(a: ?T): U {\n}", (None, "f", 1, 2, "function f(a: ?T): U")),
        ("a.tsx", "const F = () => <b/>", (None, "F", 1, 1, "const F = () =>")),
        ("A.java", "@X\npublic class A {\n}", ("A", None, 2, 3, "public class A")),
        ("a.rs", "#[inline]\npub fn f() -> u8 {\n}", (None, "f", 2, 3, "pub fn f() -> u8")),
        ("a.c", "static int\nf(void)\n{\n}\n", (None, "f", 1, 4, "static int f(void)")),
        ("a.cc", "int A::f() const {}", ("A", "f", 1, 1, "int A::f() const")),
    ],
)
def test_names_lines_and_signature(path, source, expected):
    assert definitions(path, source.encode()) == [Definition(*expected)]


@pytest.mark.parametrize(
    ("path", "source", "message"),
    [
        ("a.py", b"def (", "invalid syntax"),
        ("a.go", b"func {{{ (", "invalid syntax"),
        ("a.rb", b"def f; end", "no grammar"),
        ("a.ts", b"G\0\0", "binary"),
        ("a.js", b"{" * 3000 + b"}" * 3000, "too deeply"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read(path, source, message):
    with pytest.raises(ValueError, match=message):
        definitions(path, source)


def test_threads_agree():
    jobs = [(path, source.encode()) for path, source in SAMPLES.items()] * 4
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: definitions(*job), jobs))
    assert found == [definitions(*job) for job in jobs]


def test_no_grammar_is_loaded_before_it_is_needed():
    script = "import sys, codescout_jax.tasks.labels; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if name.startswith(("tree_sitter_", "jax"))] == []


HEADERS = {
    "a.go": "func {}() {{",
    "a.js": "function {}() {{",
    "a.ts": "function {}(): void {{",
    "A.java": "void {}() {{",
    "a.rs": "fn {}() {{",
    "a.c": "void {}(void) {{",
    "a.cc": "void {}() {{",
}


@pytest.mark.parametrize("path", HEADERS)
def test_garbage_in_a_function_never_gives_a_line_the_wrong_owner(path):
    rng = random.Random(0)
    tokens = ["(", ")", "[", "]", ",", ";", "=", "<", ".", "x", "if", "else", "@", "{ }", "1"]
    known = 0
    for _ in range(100):
        garbage = " ".join(rng.choices(tokens, k=rng.randint(1, 5)))
        lines = ["class A {" if path == "A.java" else ""]
        for name in "fgh":
            lines += [HEADERS[path].format(name), garbage if name == "g" else "", "run();", "}"]
        lines.append("}" if path == "A.java" else "")
        found = outline(path, "\n".join(lines).encode())
        for line, name in [(4, "f"), (8, "g"), (12, "h")]:
            if line not in found.unreadable:
                around = [d for d in found.definitions if d.start_line <= line <= d.end_line]
                assert [one.function_name for one in around][-1:] == [name], garbage
                known += 1
    assert known >= 200


@pytest.mark.parametrize(
    ("path", "names", "start", "exists", "note"),
    [
        ("a.go", ("Server", "Start"), 14, True, None),
        ("a.go", (None, "Start"), 14, True, "defined as Server.Start"),
        ("a.go", ("*Server", "Start"), 14, True, "defined as Server.Start"),
        ("a.go", ("Elsewhere", None), 24, True, "defined as Elsewhere.String"),
        ("a.go", ("Server", "Map"), None, False, "the file defines no Server.Map"),
        ("a.ts", (None, "pick"), 3, True, None),
        ("A.java", ("Outer", "add"), 14, True, "also at line 15"),
        ("A.java", ("Outer.Builder", None), 16, True, "defined as Builder"),
        ("a.cc", (None, "lib::Box::declared"), 15, True, "defined as Box.declared"),
        ("a.rs", (None, "works"), None, None, "line 41, which has it, is test code"),
        ("a.rb", (None, "f"), None, None, "Ruby is not parsed, so only the file is known"),
        ("a.rb", (None, None), None, True, None),
    ],
)
def test_locate_finds_the_lines(tmp_path, path, names, start, exists, note):
    (tmp_path / path).write_text(SAMPLES.get(path, "def f; end"))
    location = Location(file=path, class_name=names[0], function_name=names[1])
    found = find_lines(location, tmp_path, {path})
    if exists is None:
        note = f"the name was not checked: {note}"
    assert (found.start_line, found.exists, found.note) == (start, exists, note)


def test_a_parse_is_not_upset_by_another_that_the_collector_lets_in():
    def parse_another(phase, info):
        ast.parse("1")

    source = b"def f(x):\n    return [x, x + 1]\n" * 500
    gc.callbacks.append(parse_another)
    try:
        found = definitions("a.py", source)
    finally:
        gc.callbacks.remove(parse_another)
    assert len(found) == 500
    assert gc.isenabled()
