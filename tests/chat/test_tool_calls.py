import pytest
from hypothesis import given
from hypothesis import strategies as st

from codescout_jax.chat.messages import Reply, ToolCall
from codescout_jax.chat.tool_calls import parse_reply, read_hermes_call, read_qwen3_coder_call
from tests.chat.helpers import TOOLS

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
    assert parse_reply(text, read_hermes_call, TOOLS) == reply


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ('{"name": "terminal", "argum', "not valid JSON"),
        ('{"arguments": {}}', '"name"'),
        ('{"name": "terminal", "arguments": ["ls"]}', "must be a JSON object"),
        ('{"name": "terminal", "arguments": {"n": NaN}}', "not valid JSON"),
        ('{"name": "terminal"} {"name": "terminal"}', "one JSON object"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(6),
)
def test_a_bad_call_is_an_error_for_the_agent_and_spares_the_next(body, complaint):
    bad, good = parse_reply(
        f"<tool_call>{body}</tool_call>{CALL}", read_hermes_call, TOOLS
    ).tool_calls
    assert complaint in bad.error
    assert good == LS


def test_coder_values_take_their_types_from_the_schema():
    values = {"command": "42\n  indented", "lines": "[1, None]", "n": "7", "other": "true"}
    parameters = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items()
    )
    text = f"<tool_call>\n<function=terminal>\n{parameters}</function>\n</tool_call>"
    (call,) = parse_reply(text, read_qwen3_coder_call, TOOLS).tool_calls
    assert call == ToolCall(
        "terminal", {"command": "42\n  indented", "lines": [1, None], "n": 7, "other": "true"}
    )
    (cut,) = parse_reply(text[:60], read_qwen3_coder_call, TOOLS).tool_calls
    assert "</parameter>" in cut.error


PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<function=terminal>",
    "</function>",
    "<parameter=n>",
    "</parameter>",
]
PIECES += ['{"name": "terminal"', ', "arguments": ', "{", "}", "[", '"', "\n", "\0", "1e999"]


@given(
    st.lists(st.sampled_from(PIECES), max_size=12),
    st.sampled_from([read_hermes_call, read_qwen3_coder_call]),
)
def test_any_text_parses_and_no_call_goes_unnoticed(pieces, reader):
    reply = parse_reply("".join(pieces), reader, TOOLS)
    assert bool(reply.tool_calls) == ("<tool_call>" in pieces)
    assert all(call.name or call.error for call in reply.tool_calls)
