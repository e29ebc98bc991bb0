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
    kind: str
    node: ast.expr | ast.stmt
    replacement: str
    symptom: str
    """Completes a sentence whose subject is the function."""

    def apply(self, source: bytes) -> bytes:
        """Only the node's own text changes, so the file shows no other trace. `ast` counts columns in bytes."""
        mark = codecs.BOM_UTF8 if source.startswith(codecs.BOM_UTF8) else b""  # It has no column.
        lines = source.removeprefix(mark).splitlines(keepends=True)
        assert self.node.end_lineno is not None
        before = [
            *lines[: self.node.lineno - 1],
            lines[self.node.lineno - 1][: self.node.col_offset],
        ]
        after = [
            lines[self.node.end_lineno - 1][self.node.end_col_offset :],
            *lines[self.node.end_lineno :],
        ]
        return b"".join([mark, *before, self.replacement.encode(), *after])


def mutations_of(function: Function) -> list[Mutation]:
    """Nothing runs here, so a symptom is only what follows from the changed statement being reached."""
    inner = [node for statement in function.body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in inner):
        return []  # Calling a generator runs none of its body.
    return [
        mutation
        for statement in _statements(function.body)
        for mutation in _mutate(statement, inner)
    ]


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The function's own statements, but for those under `try` or `with`, which could swallow the symptom."""
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.For | ast.While):
            yield from _statements(statement.body + statement.orelse)


def _mutate(statement: ast.stmt, inner: list[ast.AST]) -> Iterator[Mutation]:
    match statement:
        case ast.If(test=test, body=[ast.Raise(exc=raised)]) if error := _exception_name(raised):
            yield Mutation("guard", test, _negated(test), f"raises {error} on valid input")
        case ast.If(test=test):
            yield Mutation("branch", test, _negated(test), "handles some cases the wrong way round")
        case ast.Raise(exc=raised) if error := _exception_name(raised):
            yield Mutation("unraised", statement, "return", f"fails to raise {error}")
        case ast.Return(value=ast.Constant(value=bool(answer)) as value):
            yield Mutation(
                "flipped",
                value,
                str(not answer),
                f"returns {not answer} when it should be {answer}",
            )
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
        case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)]) if _set_once(
            name, inner
        ):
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
    name = (
        raised.attr
        if isinstance(raised, ast.Attribute)
        else raised.id
        if isinstance(raised, ast.Name)
        else ""
    )
    return (
        name
        if name.endswith(("Error", "Exception"))
        and name[0].isupper()
        and name != "NotImplementedError"
        else None
    )


def _is_free(name: str, inner: list[ast.AST]) -> bool:
    return not any(isinstance(node, ast.Name) and node.id == name for node in inner)


def _set_once(attribute: str, inner: list[ast.AST]) -> bool:
    """A public attribute, which a user can see, and which no other statement would set anyway."""
    stores = [
        n
        for n in inner
        if isinstance(n, ast.Attribute) and n.attr == attribute and isinstance(n.ctx, ast.Store)
    ]
    return not attribute.startswith("_") and len(stores) == 1
