import pytest

from codescout_jax.syntax.languages import is_source_file, is_test_file, parsed_language

TESTS = """
    a_test.go testdata/a.go a.test.ts a.spec.jsx __tests__/a.js src/test/java/A.java ATest.java
    src/tests.rs tests/a.rs a_unittest.cc a-test.cc test_a.c a_spec.rb App.Tests/A.cs
    tests/a.py conftest.py a_test.py
"""
NOT_TESTS = """
    latest.go contest.ts Latest.java attest.rs spec.go src/inspect.js
    e2e/a.py testdata/a.py a-test.py a.spec.py
"""


@pytest.mark.parametrize("path", TESTS.split() + NOT_TESTS.split())
def test_which_paths_are_tests(path):
    assert is_test_file(path) == (path in TESTS.split())


@pytest.mark.parametrize(
    ("path", "parsed", "source"),
    [
        ("a.py", "Python", True),
        ("a.mts", "TypeScript", True),
        ("a.h", "C/C++", True),
        ("a.rb", None, True),
        ("a.pyx", None, True),
        ("a.min.js", "JavaScript", False),
        ("a.pyi", None, False),
        ("a.json", None, False),
        ("go.mod", None, False),
        ("README", None, False),
    ],
)
def test_which_paths_are_code(path, parsed, source):
    assert (parsed_language(path), is_source_file(path)) == (parsed, source)
