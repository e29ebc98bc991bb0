"""Seeded replies, read by us and by SGLang's own parsers. docs/models.md lists the differences."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from codescout_jax.chat import call_formats
from codescout_jax.chat.tool_calls import parse_reply
from tests.chat.helpers import tool, xml_call
from tests.engines.sglang.helpers import sglang_python

FORMATS = {
    "qwen": call_formats.hermes,
    "qwen3_coder": call_formats.qwen3_coder,
    "llama3": call_formats.llama,
}
WORDS = ["ls", "a.py", "7", "true", "é漢", '"', "\\", "{x}", "[1]", "<b>", "a > b", ";", "\n", "  "]
TEXT_OR_ARRAY = {"anyOf": [{"type": "string"}, {"type": "array"}]}
DEFINITIONS = {"Count": {"type": "integer"}}


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(6)))


def parameter(rng):
    """A schema, and a value that it allows."""
    number = rng.randint(-99, 99)
    schema, value = rng.choice(
        [
            ({"type": "string"}, words(rng)),
            ({"type": "integer"}, number),
            ({"type": "number"}, rng.choice([number, number / 7, 1e-9])),
            ({"type": "boolean"}, number > 0),
            ({"type": "array"}, [words(rng), number, None][: number % 4]),
            ({"type": "object"}, {"k": words(rng), "on": True}),
            ({"enum": [1, 2]}, 2),
            ({"type": "string", "enum": ["1", "a"]}, "1"),
            ({"properties": {}}, {"k": number}),
            (TEXT_OR_ARRAY, [number]),
            ({"type": ["integer", "string"]}, rng.choice([number, "all"])),
        ]
    )
    nullable = [{rng.choice(["anyOf", "oneOf"]): [schema, {"type": "null"}]}]
    if isinstance(schema.get("type"), str) and "enum" not in schema:
        nullable.append({"type": [schema["type"], "null"]})
    if rng.random() < 0.3:
        return rng.choice(nullable), rng.choice([value, value, None])
    return schema, value


def written(rng, parser, name, arguments):
    if parser == "qwen3_coder":
        spelled = dict(arguments)
        for key, value in arguments.items():
            if value is None or (not isinstance(value, str) and rng.random() < 0.5):
                spelled[key] = json.dumps(value)
        return xml_call(name, **spelled)
    call = {"name": name, rng.choice(["arguments", "parameters"]): arguments}
    body = json.dumps(call, ensure_ascii=rng.random() < 0.5)
    return body if parser == "llama3" else f"<tool_call>\n{body}\n</tool_call>"


def generated(seed):
    """A case, and the parts that it was made of."""
    rng = random.Random(seed)
    parser = rng.choice(list(FORMATS))
    tools = [tool("unused", {})]
    calls = []
    for number in range(rng.randrange(4)):
        parameters = {f"p{index}": parameter(rng) for index in range(rng.randrange(5))}
        tools.append(tool(f"f{number}", {key: pair[0] for key, pair in parameters.items()}))
        calls.append([f"f{number}", {key: pair[1] for key, pair in parameters.items()}])
    content = rng.choice(["", f"So {words(rng)}"])
    texts = [written(rng, parser, *call) for call in calls]
    if parser == "llama3":
        tag = "<|python_tag|>" if calls and (content or rng.random() < 0.5) else ""
        text = content + tag + ";".join(texts)
    else:
        text = "\n".join([content, *texts])
    meant = {"reasoning": "", "content": content.strip(), "calls": calls}

    thinking = False
    if parser != "llama3" and rng.random() < 0.6:
        thinking = rng.random() < 0.5
        thought = f"Hm {words(rng)}"
        opening = "" if thinking else "<think>\n"
        text = f"{opening}{thought}\n</think>\n\n{text}"
        meant["reasoning"] = thought.strip()
        if rng.random() < 0.2:
            text = opening + thought
            meant |= {"content": "", "calls": []}
    return {"parser": parser, "text": text, "tools": tools, "thinking": thinking}, meant


def ours(case):
    reply = parse_reply(case["text"], FORMATS[case["parser"]], case["tools"], case["thinking"])
    return {
        "reasoning": (reply.reasoning or "").strip(),
        "content": reply.content.strip(),
        "calls": [ERROR if one.error else [one.name, one.arguments] for one in reply.tool_calls],
    }


def by_hand(parser, text, schema=None, thinking=False):
    tools = [tool("f", {"x": schema or {"type": "string"}, "y": {}}, **{"$defs": DEFINITIONS})]
    return {"parser": parser, "text": text, "tools": tools, "thinking": thinking}


def of_value(schema, text, our_value, their_value):
    case = by_hand("qwen3_coder", xml_call("f", x=text), schema)
    return case, [["f", {"x": our_value}]], [["f", {"x": their_value}]]


def tagged(body):
    return by_hand("qwen", f"<tool_call>\n{body}\n</tool_call>")


ERROR = "an error for the agent"
XML = xml_call("f", x="a")
TWO = xml_call("f", x="a", y="b")
CALLED = [["f", {"x": "a"}]]
BODY = '{"name": "f", "arguments": {"x": "a"}}'
TEXT_OR_NUMBER = {"anyOf": [{"type": "integer"}, {"type": "string"}]}
# The case, our calls, and SGLang's.
DELIBERATE = {
    "a draft": (by_hand("qwen3_coder", f"{XML}\n</think>No.", thinking=True), [], CALLED),
    "unclosed thinking": (by_hand("qwen3_coder", f"Hm.\n{XML}", thinking=True), [], CALLED),
    "no opening tag": (by_hand("qwen3_coder", XML.removeprefix("<tool_call>")), CALLED, []),
    "no newlines": (by_hand("qwen", f"<tool_call>{BODY}</tool_call>"), CALLED, []),
    "tags in a value": of_value(None, "a</parameter>b", "a</parameter>b", "a"),
    "null as text": of_value(None, "null", "null", None),
    "None": of_value({"type": ["string", "null"]}, "None", None, "None"),
    "a reference": of_value({"$ref": "#/$defs/Count"}, "7", 7, "7"),
    "a second type": of_value({"type": ["boolean", "integer"]}, "7", 7, False),
    "a number before text": of_value(TEXT_OR_NUMBER, "7", 7, "7"),
    "Python's list": of_value(TEXT_OR_ARRAY, "['a']", ["a"], "['a']"),
    "no boolean": of_value({"type": "boolean"}, "yes", "yes", False),
    "an unclosed parameter": (
        by_hand("qwen3_coder", TWO.replace("</parameter>\n", "", 1)),
        [ERROR],
        [["f", {"x": "a", "y": "b"}]],
    ),
    "twice": (by_hand("qwen3_coder", TWO.replace("=y", "=x")), [ERROR], [["f", {"x": "b"}]]),
    "cut off": (by_hand("qwen3_coder", XML.partition("</parameter>")[0]), [ERROR], CALLED),
    "bad JSON": (tagged(BODY[:-1]), [ERROR], []),
    "a list": (tagged(f"[{BODY}]"), [ERROR], CALLED),
    "another key": (tagged(BODY.replace("arguments", "args")), [ERROR], [["f", {}]]),
    "Python's quotes": (by_hand("llama3", BODY.replace('"', "'")), [ERROR], CALLED),
    "an unknown tool": (tagged(BODY.replace('"f"', '"g"')), [["g", {"x": "a"}]], []),
}


def test_generated_replies_are_read_as_they_were_meant():
    for seed in range(1000):
        case, meant = generated(seed)
        assert json.dumps(ours(case)) == json.dumps(meant), case


@pytest.mark.integration
def test_sglang_reads_the_same_but_for_the_stated_differences(tmp_path):
    cases = [generated(seed)[0] for seed in range(3000)]
    differing = [case for case, _, _ in DELIBERATE.values()]
    (tmp_path / "cases.json").write_text(json.dumps(differing + cases))
    script = Path(__file__).with_name("sglang_parsers.py")
    subprocess.run(
        [sglang_python(), script, "cases.json", "read.json"],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        check=True,
    )
    theirs = json.loads((tmp_path / "read.json").read_text())

    for name, read in zip(DELIBERATE, theirs, strict=False):
        case, our_calls, their_calls = DELIBERATE[name]
        assert (ours(case)["calls"], read["calls"]) == (our_calls, their_calls), name
    for case, read in zip(cases, theirs[len(differing) :], strict=True):
        assert json.dumps(ours(case)) == json.dumps(read), case
