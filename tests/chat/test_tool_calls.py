import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codescout_jax.chat.call_formats import any_format, hermes, llama, qwen3_coder
from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.chat.tool_calls import parse_reply
from tests.chat.helpers import TOOLS, xml_call

CALL = '<tool_call>\n{"name": "terminal", "arguments": {"command": "ls"}}\n</tool_call>'
LS = ToolCall("terminal", {"command": "ls"})


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("Done.", Reply("Done.")),
        (f"Look.\n{CALL}\n{CALL}", Reply("Look.", (LS, LS))),
        (f"{CALL}\nand more", Reply("", (LS,), trailing="and more")),
        (f"<think>\nTry {CALL}?\n</think>\n\nNo.", Reply("No.", reasoning=f"Try {CALL}?")),
        (
            f"The prompt opened it.\n</think>\n\n{CALL}",
            Reply("", (LS,), reasoning="The prompt opened it."),
        ),
        ("<think>\nNever closed", Reply("", reasoning="Never closed")),
        (
            CALL.replace("ls", "rg '</think></tool_call>'"),
            Reply("", (ToolCall("terminal", {"command": "rg '</think></tool_call>'"}),)),
        ),
    ],
)
def test_hermes_replies(text, reply):
    assert parse_reply(text, hermes, TOOLS) == reply


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ('{"name": "terminal", "argum', "not valid JSON"),
        ('{"arguments": {}}', '"name"'),
        ('{"name": "terminal", "arguments": ["ls"]}', "must be a JSON object"),
        ('{"name": "terminal", "arguments": {"n": NaN}}', "not valid JSON"),
        ('{"name": "terminal"} {"name": "terminal"}', "one JSON object"),
        ('{"name": "terminal", "arguments": {"n": 1e999}}', "not valid JSON"),
        ('{"name": "terminal", "args": {"n": 1}}', "in one object"),
        ('{"name": "terminal", "arguments": {"n": 1}, "parameters": {"n": 2}}', "in one object"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(9),
)
def test_a_bad_call_is_an_error_for_the_agent_and_spares_the_next(body, complaint):
    bad, good = parse_reply(f"<tool_call>{body}</tool_call>{CALL}", hermes, TOOLS).tool_calls
    assert complaint in bad.error
    assert good == LS


def test_coder_values_take_their_types_from_the_schema():
    values = {"command": "42\n  indented", "lines": "[1, None]", "n": "7", "other": "true"}
    parameters = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items()
    )
    text = f"<tool_call>\n<function=terminal>\n{parameters}</function>\n</tool_call>"
    (call,) = parse_reply(text, qwen3_coder, TOOLS).tool_calls
    assert call == ToolCall(
        "terminal", {"command": "42\n  indented", "lines": [1, None], "n": 7, "other": "true"}
    )
    (cut,) = parse_reply(text[:60], qwen3_coder, TOOLS).tool_calls
    assert "</parameter>" in cut.error


XML = xml_call("terminal", command="ls")
BARE = '{"name": "terminal", "parameters": {"command": "ls"}}'
DRAFT = CALL.replace("ls", "make clean")


@pytest.mark.parametrize(
    ("text", "thinking", "reply"),
    [
        (f"{DRAFT} No.\n</think>\n\n{CALL}", True, Reply("", (LS,), f"{DRAFT} No.")),
        (f"{DRAFT} No.\n</think>\n\n{CALL}", None, Reply("", (LS,), f"{DRAFT} No.")),
        (f"A <tool_call>?</think>{CALL}", None, Reply("", (LS,), "A <tool_call>?")),
        (f"Maybe {DRAFT}", True, Reply(reasoning=f"Maybe {DRAFT}")),
        ("<think>\nAgain.</think>Yes.", True, Reply("Yes.", reasoning="Again.")),
        ("It prints </think>.", False, Reply("It prints </think>.")),
        (f"So <think>{DRAFT}</think>{CALL}", None, Reply(f"So <think>{DRAFT}</think>", (LS,))),
        (f"a</think>\n<think>{DRAFT}", True, Reply(f"<think>{DRAFT}", reasoning="a")),
        (f"It strips <think>.\n{CALL}", False, Reply("It strips <think>.", (LS,))),
    ],
)
def test_a_call_in_thinking_is_not_run(text, thinking, reply):
    assert parse_reply(text, hermes, TOOLS, thinking) == reply


def test_think_tags_in_arguments_hide_no_call():
    commands = ["rg '<think>'", "rg '</think>'"]
    text = "".join(xml_call("terminal", command=command) for command in commands)
    calls = parse_reply(text, qwen3_coder, TOOLS).tool_calls
    assert [call.arguments["command"] for call in calls] == commands


TAGGED_VALUES = [
    "grep '<parameter=n>.*</parameter>' log",
    "grep '</parameter>' log",
    "grep '<parameter=n>' log",
    "</parameter>",
    "a\n</parameter>\nb",
    "a\n<parameter=other>\nb",
    "echo '</parameter></function></tool_call>'",
    "echo '</parameter><parameter=n>'",
    "<parameter=n>1</parameter>\n<parameter=lines>2</parameter>",
    f"cat > a.md <<EOF\n{xml_call('terminal', n=1, command='ls')}\nEOF",
    XML,
    "\n\n  spaced \n",
    "",
]


@pytest.mark.parametrize("value", TAGGED_VALUES)
@pytest.mark.parametrize("order", [("command",), ("command", "n"), ("n", "command")])
def test_a_value_that_holds_tags_is_read_whole(value, order):
    arguments = {key: {"command": value, "n": 3}[key] for key in order}
    text = xml_call("terminal", **arguments)
    expected = ToolCall("terminal", arguments)
    reply = parse_reply(f"{text}\n{XML}\n{text}", qwen3_coder, TOOLS)
    assert reply == Reply("", (expected, LS, expected))


@pytest.mark.parametrize(
    "text",
    [
        XML.removeprefix("<tool_call>\n"),
        XML.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"),
        XML.removesuffix("\n</tool_call>"),
        XML.replace("\n", ""),
        XML.replace("ls\n", "ls"),
    ],
)
def test_xml_calls_as_models_misspell_them(text):
    assert parse_reply(f"Look.\n\n{text}\n{text}", qwen3_coder, TOOLS) == Reply("Look.", (LS, LS))


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=terminal> first.",
        "<function=unknown>\n</function>",
        "As in `<function=terminal></function>`.",
        "```\n<function=terminal>\n</function>\n```",
    ],
)
def test_a_mention_of_a_function_stays_text(text):
    assert parse_reply(text, qwen3_coder, TOOLS) == Reply(text)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (xml_call("terminal", command="ls", n=1).replace("</parameter>\n", "", 1), "Close each"),
        (XML.replace("</parameter>\n", ""), "Close each"),
        (XML.replace("</function>\n", ""), "Close each"),
        (xml_call("terminal", n=1, m=2).replace("=m", "=n"), "n is given twice"),
    ],
)
def test_a_broken_xml_call_swallows_neither_a_parameter_nor_the_next_call(text, complaint):
    bad, good = parse_reply(f"{text}\n{XML}", qwen3_coder, TOOLS).tool_calls
    assert complaint in bad.error
    assert good == LS


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (BARE, Reply("", (LS,))),
        (f"Look.<|python_tag|>{BARE}; {BARE}\nMore", Reply("Look.", (LS, LS), trailing="More")),
        ('{"type": "function", ' + BARE[1:], Reply("", (LS,))),
        (f"<|python_tag|>{CALL}", Reply("", (LS,))),
        (f"Look.\n{CALL}", Reply("Look.", (LS,))),
        ('{"name": "Ada", "born": 1815}', Reply('{"name": "Ada", "born": 1815}')),
        ("{1, 2} is a set.", Reply("{1, 2} is a set.")),
        (f"One writes {BARE}", Reply(f"One writes {BARE}")),
    ],
)
def test_llama_replies(text, reply):
    assert parse_reply(text, llama, TOOLS) == reply


@pytest.mark.parametrize("text", [BARE[:-3], BARE.replace('"', "'"), "<|python_tag|>print(1)"])
def test_a_broken_llama_call_is_an_error_for_the_agent(text):
    (call,) = parse_reply(text, llama, TOOLS).tool_calls
    assert "not valid JSON" in call.error


@pytest.mark.parametrize("text", [CALL, XML, BARE, XML.removeprefix("<tool_call>")])
def test_an_unknown_model_may_write_any_format(text):
    assert parse_reply(text, any_format, TOOLS) == Reply("", (LS,))


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<function=terminal>",
    "</function>",
    "<parameter=n>",
    "</parameter>",
    "<|python_tag|>",
]
PIECES += ['{"name": "terminal"', ', "arguments": ', "{", "}", "[", '"', "\n", "\0", "1e999"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES), max_size=12),
    st.sampled_from([hermes, qwen3_coder, llama, any_format]),
)
def test_any_text_parses_and_no_call_goes_unnoticed(pieces, call_format):
    text = "".join(pieces)
    reply = parse_reply(text, call_format, TOOLS)
    assert reply.tool_calls or (reply.content == text and "<tool_call>" not in pieces)
    assert all(call.name or call.error for call in reply.tool_calls)
    json.dumps(reply.message(), allow_nan=False)
