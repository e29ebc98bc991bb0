"""JavaScript's and TypeScript's definitions. A function is named after what it is assigned to."""

from collections.abc import Iterator

from tree_sitter import Node

from codescout_jax.syntax.nodes import Found, Named, children, field, text

_FUNCTION_VALUES = {"function_expression", "generator_function", "arrow_function"}
_FUNCTIONS = {"function_declaration", "generator_function_declaration", "function_signature"}
_CLASSES = {
    "class_declaration",
    "abstract_class_declaration",
    "interface_declaration",
    "enum_declaration",
}
_METHODS = {"method_definition", "method_signature", "abstract_method_signature"}
_PROPERTIES = {"pair", "field_definition", "public_field_definition"}
_BLOCKS = {
    "statement_block",
    "if_statement",
    "else_clause",
    "try_statement",
    "catch_clause",
    "module",
    "internal_module",
    "ERROR",
}
# These leave the value inside them as it is: `(f)`, `f as T`, `f!`.
_WRAPPERS = {"parenthesized_expression", "as_expression", "satisfies_expression"}
_MODULE_OBJECTS = {"module", "exports", "this", "window", "global", "globalThis"}


def walk(parent: Node | None) -> Iterator[Found]:
    """The classes, functions and methods of a file or block."""
    for node in children(parent):
        yield from _statement(node, node)


def _statement(node: Node, whole: Node) -> Iterator[Found]:
    """`whole` is the node with the `export` or `declare` around it."""
    name = text(field(node, "name"))
    if node.type in _FUNCTIONS:
        yield Named(None, name, whole, field(node, "body"))
    elif node.type in _CLASSES:
        yield from _class(name, whole, field(node, "body"))
    elif node.type == "type_alias_declaration":
        yield Named(name, None, whole, field(node, "value"))
    elif node.type in ("lexical_declaration", "variable_declaration"):
        yield from _variables(node, whole)
    elif node.type == "assignment_expression":
        yield from _bound(_path(field(node, "left")), field(node, "right"), whole)
    elif node.type == "return_statement":  # Of a wrapper: what the module exports.
        yield from _bound([], next(iter(children(node)), None), whole)
    elif node.type == "export_statement" and field(node, "value"):
        yield from _bound([], field(node, "value"), whole)
    elif node.type in ("export_statement", "ambient_declaration", "expression_statement"):
        for child in children(node):
            yield from _statement(child, whole)
    elif node.type in ("unary_expression", "parenthesized_expression", "sequence_expression"):
        yield from walk(node)
    elif node.type == "call_expression":
        yield from _call(node)
    elif node.type in _BLOCKS:
        yield from walk(node)


def _variables(node: Node, whole: Node) -> Iterator[Found]:
    variables = children(node)
    for variable in variables:
        name = field(variable, "name")
        if name and name.type == "identifier":
            extent = whole if len(variables) == 1 else variable
            yield from _bound([text(name)], field(variable, "value"), extent)


def _path(target: Node | None) -> list[str]:
    """`A.prototype.m` is [A, m]; `module.exports.f` is [f]; `module.exports` is []."""
    target = _unwrapped(target)
    if target and target.type == "member_expression":
        parts = [*_path(field(target, "object")), text(field(target, "property"))]
    elif target and target.type == "subscript_expression":
        parts = [*_path(field(target, "object")), _key(field(target, "index"))]
    else:
        parts = [text(target)]
    if parts[0] in _MODULE_OBJECTS:
        del parts[0]
    return [part for part in parts if part != "prototype"]


def _bound(path: list[str], value: Node | None, whole: Node) -> Iterator[Found]:
    """What `path = value` defines. The empty path is the module's export."""
    value = _unwrapped(value)
    if value is None:
        return
    name = path[-1] if path else text(field(value, "name")) or "default"
    function = _function(value)
    if function:
        owner = path[-2] if len(path) > 1 else None
        yield Named(owner, name, whole, field(function, "body"))
    elif value.type == "assignment_expression":
        yield from _bound(path or _path(field(value, "left")), field(value, "right"), whole)
    elif value.type == "class":
        yield from _class(name, whole, field(value, "body"))
    elif value.type == "object" and not path:
        yield from _members(None, value)
    elif value.type == "object" and any(_members(name, value)):
        yield from _class(name, whole, value)
    elif value.type == "call_expression" and _is_wrapper(value):
        yield from _call(value)
    elif value.type == "call_expression":  # `A = Base.extend({…})`, `Object.freeze({…})`
        for argument in children(field(value, "arguments")):
            if argument.type in ("object", "class"):
                yield from _bound(path, argument, whole)


def _call(call: Node) -> Iterator[Found]:
    """What a call at the top level defines."""
    arguments = children(field(call, "arguments"))
    if _is_wrapper(call):
        for part in (_callee(call), *map(_unwrapped, arguments)):
            if part and part.type in _FUNCTION_VALUES:
                yield from walk(field(part, "body"))
    elif arguments and text(field(call, "function")) == "Object.assign":
        for argument in arguments[1:]:
            yield from _bound(_path(arguments[0]), argument, call)
    else:  # `defineGetter(request, "ip", function ip() {…})`
        for argument in arguments:
            if argument.type in _FUNCTION_VALUES and field(argument, "name"):
                yield from _bound([], argument, argument)


def _is_wrapper(call: Node) -> bool:
    """A function that is called at once, or AMD's `define`: its body is the top level."""
    callee = _callee(call)
    return callee is not None and (callee.type in _FUNCTION_VALUES or text(callee) == "define")


def _callee(call: Node) -> Node | None:
    callee = _unwrapped(field(call, "function"))
    if text(field(callee, "property")) in ("call", "apply"):
        return _unwrapped(field(callee, "object"))
    return callee


def _class(name: str, whole: Node, body: Node | None) -> Iterator[Found]:
    yield Named(name, None, whole, body)
    yield from _members(name, body)


def _members(owner: str | None, body: Node | None) -> Iterator[Found]:
    for member in children(body):
        name = _key(field(member, "name") or field(member, "key") or field(member, "property"))
        if member.type in _METHODS:
            yield Named(owner, name, member, field(member, "body"))
        elif member.type in _PROPERTIES:
            value = _unwrapped(field(member, "value"))
            function = _function(value)
            if function:
                yield Named(owner, name, member, field(function, "body"))
            elif value and value.type == "object" and any(_members(name, value)):
                yield from _class(name, member, value)


def _function(value: Node | None) -> Node | None:
    """The function that the value is, or that it decorates, as in `memo((props) => {…})`."""
    if value is None or value.type in _FUNCTION_VALUES:
        return value
    if value.type != "call_expression" or _is_wrapper(value):
        return None
    for argument in children(field(value, "arguments")):
        function = _function(argument)
        body = field(function, "body")
        # A bare expression, as in `names = users.map(user => user.name)`, only computes a value.
        if body and body.type in ("statement_block", "parenthesized_expression", "jsx_element"):
            return function
    return None


def _unwrapped(node: Node | None) -> Node | None:
    while node and node.type in _WRAPPERS:
        node = next(iter(children(node)), None)
    return node


def _key(node: Node | None) -> str:
    return text(node).strip("'\"")
