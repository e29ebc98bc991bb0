"""Describe the public surface as plain values, to be stored as JSON and compared."""

import dataclasses
import enum
import inspect
import json
import pkgutil
import shutil

import click
import yaml

from codescout_jax import analysis
from codescout_jax.cli.main import main
from tests.release.helpers import CHAT, CHECKOUT, FIRST_REPORT


def flatten(value, prefix=""):
    """`{"a": {"b": [{"c": 1}]}}` gives `{"a.b.0.c": 1}`. Other lists are values."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {prefix: value}
    flat = {}
    for key, inner in value.items():
        flat |= flatten(inner, f"{prefix}.{key}" if prefix else str(key))
    return flat


def lost(recorded, today):
    """What was recorded and is now missing or different. Whatever is new is no loss."""
    now = flatten(today)
    return {
        key: {"release": value, "today": now.get(key, "(missing)")}
        for key, value in flatten(recorded).items()
        if value != {} and now.get(key, "(missing)") != value
    }


def describe_commands(command=main, name="codescout"):
    """Each command's options by spelling, and its arguments by position."""
    context = click.Context(command, **command.context_settings)
    parameters = {}
    position = 0
    for parameter in command.get_params(context):
        described = _describe_parameter(parameter)
        if isinstance(parameter, click.Argument):
            position += 1
            parameters[f"argument {position}"] = described
        else:
            parameters |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], described)
    commands = {name: parameters}
    if isinstance(command, click.Group):
        for inner in command.list_commands(context):
            commands |= describe_commands(command.get_command(context, inner), f"{name} {inner}")
    return commands


def _describe_parameter(parameter):
    info = parameter.to_info_dict()
    return {
        "required": info["required"],
        "values": 0 if info.get("is_flag") else info["nargs"],
        "repeatable": info["multiple"],
        "default": json.loads(json.dumps(info["default"], default=str)),
        "choices": dict.fromkeys(info["type"].get("choices", ()), True),
    }


def load_config(folder, settings):
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return analysis.load_run(folder).config


def resolve(folder, settings):
    """The settings with every default filled in."""
    return load_config(folder, settings).model_dump(mode="json")


def resolve_recipe(folder, name):
    shutil.copytree(CHECKOUT / "configs", folder / name, copy_function=shutil.copyfile)
    (folder / name).chmod(0o755)
    shutil.copyfile(folder / name / f"{name}.yaml", folder / name / "config.yaml")
    return analysis.load_run(folder / name).config.model_dump(mode="json")


def describe_name(name):
    """A function's parameters, or a class's with its fields, members and exception bases."""
    thing = pkgutil.resolve_name(name)
    if isinstance(thing, enum.EnumType):
        return {"members": {member.name: member.value for member in thing}}
    if isinstance(thing, type) and issubclass(thing, Exception):
        return {"bases": {base.__name__: True for base in thing.__mro__}}
    if isinstance(thing, click.Command) or not callable(thing):
        return {"exists": True}
    described = {"async": inspect.iscoroutinefunction(thing)}
    if dataclasses.is_dataclass(thing):
        described["fields"] = {field.name: True for field in dataclasses.fields(thing)}
    if getattr(thing, "_is_protocol", False):
        described["fields"] = dict.fromkeys(inspect.get_annotations(thing), True)
    else:
        described["parameters"] = _describe_signature(thing)
    return described


def _describe_signature(function):
    parameters = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        required = parameter.default is parameter.empty
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        described = {"required": required and not variadic}
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            described["position"] = position
        if not required:
            described["default"] = repr(parameter.default)
        parameters[parameter.name] = described
    return parameters


def describe_routes(proxy):
    """Send a request to each route of the stored run's proxy, and describe each answer."""
    answers = {}
    for prefix in ("/v1", "/tags/helper/v1"):
        for route in ("status", "models", "models/policy"):
            answers[f"GET {prefix}/{route}"] = proxy.request(f"{prefix}/{route}")
        chat = f"{prefix}/chat/completions"
        answers[f"POST {chat}"] = proxy.request(chat, CHAT)
        answers[f"POST {chat}, streamed"] = proxy.request(chat, CHAT | {"stream": True})
        answers[f"POST {prefix}/reports"] = proxy.request(f"{prefix}/reports", FIRST_REPORT)
    answers["a wrong key"] = proxy.request("/v1/status", key="wrong")
    answers["an unknown route"] = proxy.request("/v1/nothing")
    answers["two choices"] = proxy.request("/v1/chat/completions", CHAT | {"n": 2})
    answers["a changed report"] = proxy.request("/v1/reports", FIRST_REPORT | {"score": 5})
    unmatched = FIRST_REPORT | {"id": "r9", "tags": "attempt=9"}
    answers["a report without calls"] = proxy.request("/v1/reports", unmatched)
    return {name: _describe_answer(*answer) for name, answer in answers.items()}


def _describe_answer(status, headers, text):
    if headers.get_content_type() == "text/event-stream":
        events = [line for line in text.splitlines() if line.startswith("data: ")]
        assert events[-1] == "data: [DONE]"
        text = events[0].removeprefix("data: ")
    body = json.loads(text)
    return {
        "status": status,
        "type": headers.get_content_type(),
        "has a receipt": "X-CodeScout-Receipt" in headers,
        "error": body.get("error", {}).get("code"),
        "fields": dict.fromkeys(body, True),
    }
