"""What a path says about a file: its language, and whether it is a test."""

import re
from pathlib import PurePosixPath


def _by_suffix(languages: dict[str, str]) -> dict[str, str]:
    return {suffix: name for name, suffixes in languages.items() for suffix in suffixes.split()}


_PARSED = _by_suffix(
    {
        "Python": ".py",
        "Go": ".go",
        "JavaScript": ".js .jsx .mjs .cjs",
        "TypeScript": ".ts .tsx .mts .cts",
        "Java": ".java",
        "Rust": ".rs",
        "C": ".c",
        "C++": ".cc .cpp .cxx .c++ .C .hh .hpp .hxx .h++ .inl .ipp .tpp .tcc .cppm .ixx",
        "C/C++": ".h",
    }
)
_UNPARSED = _by_suffix(
    {
        "Ada": ".adb .ads",
        "Assembly": ".asm .s .S",
        "Astro": ".astro",
        "AWK": ".awk",
        "Batch": ".bat .cmd",
        "C#": ".cs .razor",
        "Clojure": ".clj .cljc .cljs",
        "COBOL": ".cob .cbl",
        "CoffeeScript": ".coffee",
        "Crystal": ".cr",
        "CUDA": ".cu .cuh",
        "Cython": ".pyx .pxd .pxi",
        "D": ".d",
        "Dart": ".dart",
        "Elixir": ".ex .exs",
        "Elm": ".elm",
        "Erlang": ".erl .hrl",
        "F#": ".fs .fsi .fsx",
        "Fortran": ".f .f77 .f90 .f95 .f03 .f08 .F .F90",
        "GDScript": ".gd",
        "Gleam": ".gleam",
        "Groovy": ".groovy",
        "Haskell": ".hs .lhs",
        "Haxe": ".hx",
        "jq": ".jq",
        "Julia": ".jl",
        "Kotlin": ".kt .kts",
        "Lean": ".lean",
        "Lex": ".l",
        "Lisp": ".lisp .el",
        "Lua": ".lua",
        "Mojo": ".mojo",
        "Nim": ".nim",
        "Nix": ".nix",
        "Objective-C or MATLAB": ".m .mm",
        "OCaml": ".ml .mli",
        "Odin": ".odin",
        "Pascal": ".pas",
        "Perl": ".pl .pm",
        "PHP": ".php",
        "PowerShell": ".ps1 .psm1",
        "PureScript": ".purs",
        "R": ".r .R",
        "Raku": ".raku .rakumod",
        "ReScript": ".res",
        "Ruby": ".rb .rake",
        "Scala": ".scala",
        "Scheme": ".scm .rkt",
        "shader code": ".glsl .hlsl .wgsl .metal .cl",
        "shell": ".sh .bash .zsh .fish",
        "Solidity": ".sol",
        "SQL": ".sql",
        "Svelte": ".svelte",
        "Swift": ".swift",
        "Tcl": ".tcl",
        "Vala": ".vala",
        "Verilog": ".v .sv",
        "VHDL": ".vhd .vhdl",
        "Vim script": ".vim",
        "Visual Basic": ".vb",
        "Vue": ".vue",
        "Yacc": ".y .yy",
        "Zig": ".zig",
    }
)

_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|tests?\.py$|conftest\.py$)|_tests?(/|\.py$)")
_OTHER_TEST_FILE = re.compile(
    r"""
    (^|/)(__tests__|__mocks__|__fixtures__|testdata|testsuite|unittests?|e2e|cypress)/
    | [._-](tests?|unittest|test-d)\.\w+$   # a_test.go, a.test.ts, a-test.cc
    | \.spec\.\w+$ | _spec\.(rb|lua|cr)$
    | (^|/)spec/.*\.(rb|lua|cr|[jt]sx?)$
    | (^|/)(tests?\.\w+|test-[^/]*)$        # tests.rs, test-a.c
    | (^|/)(\w+\.)*(Unit|Integration)?Tests?/   # C# and Swift
    | (^|/)src/(\w+Test|testFixtures)/      # Gradle
    | \w(Tests?|TestCase)\.(java|kt|scala|groovy|cs|swift|php|cpp|cc)$
    """,
    re.VERBOSE,
)


def parsed_language(path: str) -> str | None:
    """The file's language, if `definitions` can read it."""
    return _PARSED.get(PurePosixPath(path).suffix)


def language(path: str) -> str | None:
    """The file's programming language, parsed or not."""
    return parsed_language(path) or _UNPARSED.get(PurePosixPath(path).suffix)


def is_source_file(path: str) -> bool:
    """Code in any programming language, parsed or not; not documentation, data or settings."""
    return language(path) is not None and not path.endswith(".min.js")


def is_test_file(path: str) -> bool:
    """Whether the path is that of a test, by the conventions of its language."""
    if _TEST_FILE.search(path):
        return True
    return not path.endswith(".py") and bool(_OTHER_TEST_FILE.search(path))
