"""Small ways to break a function, each with what a caller could then see."""

import ast
import codecs
from collections.abc import Iterator
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef

_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.Lt: ast.GtE,
    ast.Gt: ast.LtE,
    ast.Is: ast.IsNot,
    ast.In: ast.NotIn,
}
_OPPOSITES |= {opposite: operator for operator, opposite in _OPPOSITES.items()}
_NEVER_NONE = (
    ast.BinOp,
    ast.JoinedStr,
    ast.List,
    ast.Tuple,
    ast.Dict,
    ast.Set,
    ast.ListComp,
    ast.DictComp,
)


@dataclass(frozen=True)
class Mutation:
    """One node of a function, and the text that breaks the function in its place."""

    kind: str
    node: ast.expr | ast.stmt
    replacement: str
    symptom: str
    """Completes a sentence whose subject is the function."""

    def apply(self, source: bytes) -> bytes:
        """The broken source. Only the node's own text changes, so the file shows no other trace."""
        # `ast` counts columns in bytes, and does not count a byte-order mark.
        mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""
        lines = source.removeprefix(mark).splitlines(keepends=True)
        assert self.node.end_lineno is not None
        first = self.node.lineno - 1
        last = self.node.end_lineno - 1
        before = [*lines[:first], lines[first][: self.node.col_offset]]
        after = [lines[last][self.node.end_col_offset :], *lines[last + 1 :]]
        return b"".join([mark, *before, self.replacement.encode(), *after])


def mutations_of(function: Function) -> list[Mutation]:
    """Every way to break the function.

    Nothing runs here, so a symptom is only what follows if the changed statement is reached.
    """
    inner = [node for statement in function.body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in inner):
        return []  # Calling a generator runs none of its body.
    statements = _statements(function.body)
    return [mutation for statement in statements for mutation in _mutate(statement, inner)]


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The function's own statements, except under `try` or `with`, which could hide the symptom."""
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.For | ast.While):
            yield from _statements(statement.body + statement.orelse)


def _mutate(statement: ast.stmt, inner: list[ast.AST]) -> Iterator[Mutation]:
    match statement:
        case ast.If(test=test, body=[ast.Raise(exc=raised)]) if _exception_name(raised):
            symptom = f"raises {_exception_name(raised)} on valid input"
            yield Mutation("guard", test, _negated(test), symptom)
        case ast.If(test=test):
            yield Mutation("branch", test, _negated(test), "handles some cases the wrong way round")
        case ast.Raise(exc=raised) if _exception_name(raised):
            symptom = f"fails to raise {_exception_name(raised)}"
            yield Mutation("unraised", statement, "return", symptom)
        case ast.Return(value=ast.Constant(value=bool(answer)) as value):
            symptom = f"returns {not answer} when it should be {answer}"
            yield Mutation("flipped", value, str(not answer), symptom)
        case ast.Return(value=ast.Compare() | ast.UnaryOp(op=ast.Not()) as value):
            yield Mutation("flipped", value, _negated(value), "gives the opposite answer")
        case ast.Return(value=value) if isinstance(value, _NEVER_NONE):
            yield Mutation("lost", value, "None", "returns None instead of a result")
        case ast.Return(value=ast.Name(id=name) as value) if _is_free(f"{name}_", inner):
            yield Mutation("misspelt", value, f"{name}_", "crashes with a NameError")
        case ast.Return(
            value=ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name) as value)
        ):
            yield Mutation("misspelt", value, f"self.{name}_", "crashes with an AttributeError")
        case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)]):
            if _set_once(name, inner):
                yield Mutation("unset", statement, "pass", f"does not update {name}")


def _negated(test: ast.expr) -> str:
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ast.unparse(operand)
        case ast.Compare(left=left, ops=[operator], comparators=comparators):
            return ast.unparse(ast.Compare(left, [_OPPOSITES[type(operator)]()], comparators))
    return ast.unparse(ast.UnaryOp(ast.Not(), test))


def _exception_name(raised: ast.expr | None) -> str | None:
    raised = raised.func if isinstance(raised, ast.Call) else raised
    if isinstance(raised, ast.Attribute):
        name = raised.attr
    elif isinstance(raised, ast.Name):
        name = raised.id
    else:
        return None
    is_exception = name.endswith(("Error", "Exception")) and name[0].isupper()
    return name if is_exception and name != "NotImplementedError" else None


def _is_free(name: str, inner: list[ast.AST]) -> bool:
    return not any(isinstance(node, ast.Name) and node.id == name for node in inner)


def _set_once(attribute: str, inner: list[ast.AST]) -> bool:
    """A public attribute, which a user can see, and which no other statement would set anyway."""
    uses = [node for node in inner if isinstance(node, ast.Attribute) and node.attr == attribute]
    stores = [node for node in uses if isinstance(node.ctx, ast.Store)]
    return not attribute.startswith("_") and len(stores) == 1
