"""An environment's prompts and tool descriptions: a folder of files that a user can replace."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from codescout_jax.chat.messages import Message, Tool
from codescout_jax.config.base import suggest
from codescout_jax.errors import CodeScoutError

_FILES = ("system.jinja", "user.jinja", "reminder.jinja", "tools.json")


class Prompts:
    """The templates and tool descriptions of one environment.

    `choice` names a set in the folder `shipped`, or a folder of the user's. Files that it lacks
    come from the set `full`. `optional_tools` says whether each such tool is on. One that is on,
    but is not described, gets its description from `full` too.
    """

    def __init__(
        self,
        shipped: Path,
        choice: str,
        tool_names: Collection[str],
        optional_tools: Mapping[str, bool] | None = None,
    ) -> None:
        sets = sorted(path.name for path in shipped.iterdir())
        folder = shipped / choice if choice in sets else Path(choice).expanduser()
        if not folder.is_dir():
            raise CodeScoutError(
                f"env.prompts: '{choice}' is neither a folder nor one of {', '.join(sets)}."
            )
        found = [path.name for path in folder.glob("[!.]*") if path.suffix in (".jinja", ".json")]
        unknown = sorted(set(found) - set(_FILES))
        if unknown:
            raise CodeScoutError(
                f"{folder / unknown[0]} would never be read: {suggest(unknown[0], list(_FILES))}"
            )
        if not found:
            raise CodeScoutError(f"env.prompts: {folder} holds none of {', '.join(_FILES)}.")
        paths = {name: (folder if name in found else shipped / "full") / name for name in _FILES}
        optional = optional_tools or {}
        described = _read_tools(paths.pop("tools.json"), tool_names, optional)
        defaults = _read_tools(shipped / "full" / "tools.json", tool_names, optional)
        for name, tool in defaults.items():
            described.setdefault(name, tool)
        self.tools = [tool for name, tool in described.items() if optional.get(name, True)]
        self._templates = {path.stem: (path, _compile(path)) for path in paths.values()}

    def opening(self, **variables: Any) -> list[Message]:
        """The system message, unless its template gives nothing, and the user's."""
        system = {"role": "system", "content": self.render("system", **variables)}
        user = {"role": "user", "content": self.render("user", **variables)}
        return [system, user] if system["content"] else [user]

    def render(self, name: str, /, **variables: Any) -> str:
        """Fill in the template `system`, `user` or `reminder`."""
        path, template = self._templates[name]
        try:
            return template.render(variables).strip()
        except jinja2.TemplateError as error:
            raise CodeScoutError(
                f"{path}: {error}. Its variables are {', '.join(variables)}."
            ) from error


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise CodeScoutError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _compile(path: Path) -> jinja2.Template:
    try:
        return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(_read(path))
    except jinja2.TemplateSyntaxError as error:
        raise CodeScoutError(f"{path}, line {error.lineno}: {error.message}") from error


def _read_tools(path: Path, names: Collection[str], optional: Collection[str]) -> dict[str, Tool]:
    try:
        functions = [tool.get("function", tool) for tool in json.loads(_read(path))]
        all_names = [function["name"] for function in functions]
        described = sorted(name for name in all_names if name not in optional)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CodeScoutError(
            f"{path} must be a JSON list of {{name, description, parameters}}: {error!r}"
        ) from error
    if described != sorted(names):
        raise CodeScoutError(
            f"{path} must describe the tools {sorted(names)}, but describes {described}."
        )
    return {function["name"]: {"type": "function", "function": function} for function in functions}
