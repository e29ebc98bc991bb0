"""Two versions of a Python file, compared without their prose and without their typing."""

import ast
from typing import Literal

from codescout_jax.syntax.python import parse_python

Difference = Literal["prose", "typing", "code"]

_TYPE_MAKERS = ("TypeVar", "ParamSpec", "TypeVarTuple", "NewType")
_ALIASES = ("Union", "Optional", "Callable", "Literal", "Dict", "List", "Tuple", "Mapping")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def python_difference(path: str, before: bytes, after: bytes) -> Difference:
    """The most serious way in which two versions of a Python file differ."""
    if _differ_at_a_glance(before, after):
        return "code"
    old = _WithoutProse().visit(parse_python(before))
    new = _WithoutProse().visit(parse_python(after))
    if ast.dump(old) == ast.dump(new):
        return "prose"
    for tree in (old, new):
        _WithoutTyping().visit(tree)
        if not path.endswith("__init__.py"):  # There, an import is for other modules to use.
            _WithoutUnusedImports(tree).visit(tree)
    return "typing" if ast.dump(old) == ast.dump(new) else "code"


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
        markers = ("final", "override")
        node.decorator_list = [one for one in node.decorator_list if _last_name(one) not in markers]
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
        if isinstance(node.value, ast.Subscript) and _last_name(node.value.value) in _ALIASES:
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
        node.names = list(filter(self._is_used, node.names))
        return node if node.names else None

    visit_ImportFrom = visit_Import

    def _is_used(self, alias: ast.alias) -> bool:
        return (alias.asname or alias.name).partition(".")[0] in self._used
