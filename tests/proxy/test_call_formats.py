"""An outside agent gets the calls that our own agent would, whole or streamed."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codescout_jax.chat.call_formats import hermes, llama, qwen3_coder
from codescout_jax.chat.tool_calls import parse_answer
from codescout_jax.proxy.replies import partial_reply, whole_reply
from tests.chat.helpers import TOOLS, byte_chat, stock_template, xml_call
from tests.proxy.helpers import events, joined, serving, sync, user

XML = xml_call("terminal", command="ls")
UNTAGGED = XML.removeprefix("<tool_call>\n")
BARE = '{"name": "terminal", "parameters": {"command": "ls"}}'
TAGGED = f"<tool_call>{BARE}</tool_call>"
PARTS = [XML, UNTAGGED, BARE, TAGGED, "<|python_tag|>", "<think>", "</think>", "\n", " ", "So {"]


def reader(call_format):
    return partial(parse_answer, call_format=call_format, tools=TOOLS)


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (qwen3_coder, f"Looking.\n\n{UNTAGGED}", "Looking.\n", 1),
        (qwen3_coder, f"{UNTAGGED}\n{XML}", "", 2),
        (llama, BARE, "", 1),
        (llama, f"<|python_tag|>{BARE}; {BARE}", "", 2),
        (llama, '{"answer": 4}', '{"answer": 4}', 0),
        (hermes, f"Hm.\n<think>{TAGGED}</think>No.", f"Hm.\n<think>{TAGGED}</think>No.", 0),
    ],
)
def test_each_format_is_read(call_format, text, content, calls):
    reply = whole_reply(text, False, reader(call_format))
    assert reply.content == content
    assert [call.arguments for call in reply.tool_calls] == [{"command": "ls"}] * calls


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(PARTS), max_size=5),
    st.booleans(),
    st.sampled_from([hermes, llama, qwen3_coder]),
)
def test_no_part_of_a_call_is_streamed_as_text(parts, thinking, call_format):
    text = "".join(parts)
    whole = whole_reply(text, thinking, reader(call_format))
    for size in range(len(text) + 1):
        early = partial_reply(text[:size], thinking, (), has_tools=True)
        assert whole.content.startswith(early.content)


@sync
async def test_a_call_without_its_opening_tag_reaches_the_client(tmp_path, shared_data):
    chat = byte_chat(stock_template(shared_data, "Qwen3-Coder-30B-A3B-Instruct"))
    limits = ("rollout.max_new_tokens=400", "rollout.context=4096")
    async with serving(tmp_path, *limits, chat=chat, script=lambda _: f"So.\n{UNTAGGED}") as client:
        body = {"messages": user("hi"), "tools": TOOLS, "stream": True}
        async with client.session.post("/v1/chat/completions", json=body) as response:
            chunks = [chunk async for chunk in events(response)]
    (call,) = chunks[-2]["choices"][0]["delta"]["tool_calls"]
    assert joined(chunks, "content") == "So."
    assert json.loads(call["function"]["arguments"]) == {"command": "ls"}


@sync
async def test_a_reply_that_the_run_cuts_off_is_counted(tmp_path):
    def script(prompt):
        return "x" * (20 if "long" in prompt else 7)  # With the end token, 7 just fit.

    limits = ("rollout.max_new_tokens=8", "rollout.group_size=2", "rollout.groups_per_step=1")
    async with serving(tmp_path, *limits, script=script) as client:
        await client.attempt("long")
        await client.attempt("short")
        (group,) = await client.step(0)
    assert [episode.stats["turns/cut"] for episode in group.episodes] == [1, 0]
