"""Whether a change can alter what a program does."""

import ast
from collections.abc import Iterable
from pathlib import PurePosixPath

from pygments.lexers import find_lexer_class_for_filename
from pygments.token import Comment, String

from codescout_jax.syntax.python import parse_python

ONLY_PROSE = "it changes only comments, docstrings or formatting"
ONLY_TYPING = "it changes only typing or unused imports"

_TYPE_MAKERS = ("TypeVar", "ParamSpec", "TypeVarTuple", "NewType")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def idle_change(files: Iterable[tuple[str, bytes, bytes]]) -> str | None:
    """Why the change of these (path, before, after) alters no behaviour, or None if it may."""
    reason = ONLY_PROSE
    for path, before, after in files:
        compare = _compare_python if path.endswith(".py") else _compare_tokens
        verdict = compare(path, before, after)
        if verdict is None:
            return None
        if verdict == ONLY_TYPING:
            reason = verdict
    return reason


def _compare_tokens(path: str, before: bytes, after: bytes) -> str | None:
    return ONLY_PROSE if _tokens(path, before) == _tokens(path, after) else None


def _tokens(path: str, source: bytes) -> list[str]:
    text = source.decode(errors="replace")
    lexer = find_lexer_class_for_filename(PurePosixPath(path).name)
    if lexer is None:  # Its comments can't be told from its code, so only spacing is left out.
        return text.split()
    tokens = []
    for kind, value in lexer().get_tokens(text):
        is_directive = kind in Comment.Preproc or kind in Comment.PreprocFile
        if kind in String.Doc or (kind in Comment and not is_directive):
            continue
        tokens += [value] if kind in String else value.split()
    return tokens


def _compare_python(path: str, before: bytes, after: bytes) -> str | None:
    if _differ_at_a_glance(before, after):
        return None
    old = _WithoutProse().visit(parse_python(before))
    new = _WithoutProse().visit(parse_python(after))
    if ast.dump(old) == ast.dump(new):
        return ONLY_PROSE
    for tree in (old, new):
        _WithoutTyping().visit(tree)
        if not path.endswith("__init__.py"):  # There, an import is for other modules to use.
            _WithoutUnusedImports(tree).visit(tree)
    return ONLY_TYPING if ast.dump(old) == ast.dump(new) else None


def _differ_at_a_glance(before: bytes, after: bytes) -> bool:
    """Compare only the statements whose text changed. That settles most fixes, in far less time."""
    old = _statements(before)
    new = _statements(after)
    dumps = []
    for own, other in ((old, new), (new, old)):
        tree = ast.Module([node for text, node in own.items() if text not in other], [])
        dumps.append(ast.dump(_WithoutTyping().visit(_WithoutProse().visit(tree))))
    return dumps[0] != dumps[1]


def _statements(source: bytes) -> dict[bytes, ast.stmt]:
    """What stands at the top level or directly in a class, but for imports, by its lines."""
    lines = source.split(b"\n")
    statements = {}
    for top in parse_python(source).body:
        owner = top.name.encode() if isinstance(top, ast.ClassDef) else b""
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                statements[b"\n".join([owner, *lines[node.lineno - 1 : node.end_lineno]])] = node
    return statements


def _last_name(node: ast.AST) -> str:
    """`cast`, for both `cast` and `typing.cast`."""
    return getattr(node, "id", "") or getattr(node, "attr", "")


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(node.value)  # Without the u of u"".


class _WithoutTyping(ast.NodeTransformer):
    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: _Function) -> ast.AST | None:
        decorators = [_last_name(decorator) for decorator in node.decorator_list]
        if "overload" in decorators:
            return None
        node.returns = None
        node.decorator_list = [each for each in node.decorator_list if _last_name(each) not in ("final", "override")]
        return self.generic_visit(node)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        bases = [base.value if isinstance(base, ast.Subscript) else base for base in node.bases]
        node.bases = [base for base in bases if _last_name(base) not in ("Generic", "object")]
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if node.value is None or _last_name(node.annotation) == "TypeAlias":
            return None
        return self.generic_visit(ast.Assign([node.target], node.value))

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        if isinstance(node.value, ast.Call) and _last_name(node.value.func) in _TYPE_MAKERS:
            return None
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        # A method such as `column.cast(a, b)` is not typing's.
        if len(node.args) == 2 and ast.unparse(node.func) in ("cast", "t.cast", "typing.cast"):
            return self.visit(node.args[1])
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        return node.orelse if _last_name(node.test) == "TYPE_CHECKING" else node


class _WithoutUnusedImports(ast.NodeTransformer):
    def __init__(self, tree: ast.AST) -> None:
        self._used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {"*"}

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST | None:
        node.names = [alias for alias in node.names if (alias.asname or alias.name).partition(".")[0] in self._used]
        return node if node.names else None

    visit_ImportFrom = visit_Import
