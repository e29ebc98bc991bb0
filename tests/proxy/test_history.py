import copy
import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from codescout_jax.chat.template import Chat
from codescout_jax.proxy import sessions, turns
from codescout_jax.proxy.calls import chain_keys
from codescout_jax.proxy.prompts import Renderer
from codescout_jax.proxy.wire import ChatRequest, RefusalError
from tests.chat.helpers import TOOLS, qwen_tokenizer, tiny_chat
from tests.engines.sglang.helpers import sglang_python
from tests.proxy.helpers import events, serving, sync, user

CODER = "Qwen3-Coder-30B-A3B-Instruct"
TEMPLATES = ["Qwen3-4B", CODER, "qwen3_5_think.jinja"]
CALL = '<tool_call>\n{"name": "terminal", "arguments": {"command": "ls"}}\n</tool_call>'
NUMBERED = (
    "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
)
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.content if m.role != 'tool' or loop.revindex < 20 }}"
    "<|im_end|>{% endfor %}"
)


def tokenizer_with(shared_data, name):
    """Qwen's tokenizer, with a model's template, a file's, or the one given."""
    tokenizer = copy.copy(qwen_tokenizer(shared_data, "Qwen3-4B"))
    models = shared_data / "models"
    if name.startswith("Qwen"):
        name = json.loads((models / name / "tokenizer_config.json").read_text())["chat_template"]
    elif name.endswith(".jinja"):
        name = (models / "templates" / name).read_text()
    tokenizer.chat_template = name
    return tokenizer


def ids(rendering):
    return np.concatenate([*rendering.turns, rendering.header]).tolist()


def shown(chat, messages, **fields):
    request = ChatRequest(messages=messages, **fields)
    return chat.encoder.decode(ids(Renderer(chat, 10**6).render(request)))


def called(arguments):
    function = {"name": "terminal", "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_openai_takes_reaches_the_model(shared_data, name):
    chat = Chat(tokenizer_with(shared_data, name))

    def with_turn(**fields):
        return shown(chat, [*user("hi"), {"role": "assistant", **fields}, *user("more")])

    for broken in ('{"command": "ls', "[1, 2]", "ls -l"):
        assert broken in with_turn(**called(broken))
        assert broken in with_turn(function_call={"name": "terminal", "arguments": broken})
    assert ("unparsed_arguments" in with_turn(**called("ls"))) == (name != "Qwen3-4B")
    assert with_turn() == with_turn(content="") == with_turn(content=[], tool_calls=None)
    assert with_turn(content=[{"type": "refusal", "refusal": "No."}]) == with_turn(content="No.")
    assert with_turn(content=None, refusal="No.") == with_turn(content="No.")

    def tool(properties):
        return {"name": "f", "parameters": {"type": "object", "properties": properties}}

    wanted = shown(chat, user("hi"), tools=[{"type": "function", "function": tool({})}])
    assert shown(chat, user("hi"), tools=[{"type": "function", "function": tool(None)}]) == wanted
    assert shown(chat, user("hi"), functions=[tool(None)]) == wanted


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_parts_are_joined_as_in_sglang(shared_data, name):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages = [*user(parts), called("{}"), {"role": "tool", "content": parts[::-1]}]
    text = shown(Chat(tokenizer_with(shared_data, name)), messages)
    assert ("onetwo" if name.endswith(".jinja") else "one two") in text
    assert "two one" in text


@pytest.mark.integration
def test_sglang_gives_the_same_prompts_for_parts(shared_data):
    rng = random.Random(0)

    def message(role):
        texts = rng.choices(["a", " b ", "", "c\n", "\né"], k=rng.randint(1, 3))
        return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}

    names = [*TEMPLATES, "Qwen3-4B-Instruct-2507", "qwen2_5.jinja", "qwen3_6.jinja"]
    tokenizers = [tokenizer_with(shared_data, name) for name in names] * 10
    roles = ("system", "user", "assistant", "tool", "assistant", "user")
    cases = [
        {"template": tokenizer.chat_template, "messages": list(map(message, roles))}
        for tokenizer in tokenizers
    ]
    command = [sglang_python(), Path(__file__).with_name("sglang_parts.py")]
    output = subprocess.check_output(command, input=json.dumps(cases), text=True)
    prepared = json.loads(output.splitlines()[-1])
    for tokenizer, case, theirs in zip(tokenizers, cases, prepared, strict=True):
        wanted = tokenizer.apply_chat_template(theirs, add_generation_prompt=True, tokenize=False)
        assert shown(Chat(tokenizer), case["messages"]) == wanted


@sync
async def test_the_older_form_is_answered_in_kind(tmp_path):
    def script(prompt):
        return f"{CALL}\n{CALL}" if "twice" in prompt else CALL

    function = {"name": "terminal", "arguments": '{"command": "ls"}'}
    older = {"functions": [TOOLS[0]["function"]], "stop": ""}
    async with serving(tmp_path, "rollout.max_new_tokens=400", script=script) as client:
        (choice,) = (await client.chat(**older))["choices"]
        assert choice["finish_reason"] == "function_call"
        assert choice["message"] == {
            "role": "assistant",
            "content": None,
            "function_call": function,
        }
        (choice,) = (await client.chat("twice", **older))["choices"]
        assert [call["function"] for call in choice["message"]["tool_calls"]] == [function] * 2
        (choice,) = (await client.chat(**older, function_call="none"))["choices"]
        assert choice["message"]["content"] == CALL

        body = older | {"messages": user("hi"), "stream": True, "stop": ["", "zz"]}
        async with client.session.post("/v1/chat/completions", json=body) as response:
            *_, call, last = [event["choices"][0] async for event in events(response)]
        assert call["delta"] == {"function_call": function}
        assert last["finish_reason"] == "function_call"


def random_session(seed, calls):
    """The history at each call. It mostly grows, and is sometimes edited or cut back."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": "Work."}, *user("Begin.")]
    for number in range(calls):
        answer = {"role": "assistant", "content": rng.choice(["", f"Step {number}.\n"])}
        if rng.random() < 0.15:
            answer["reasoning_content"] = "Hmm."
        count = rng.choice([0, 1, 1, 1, 1, 2])
        if count:
            answer["tool_calls"] = called({"command": f"ls {number}"})["tool_calls"] * count
        results = [{"role": "tool", "content": f" é {number}\n"}] * count
        question = rng.choice(["Why?", "<tool_response>\nx\n</tool_response>"])
        messages = [*messages, answer, *(results or user(question))]
        if rng.random() < 0.05:
            place = rng.randrange(len(messages))
            messages[place] = messages[place] | {"content": "Edited."}
        yield messages
        if rng.random() < 0.1:
            yield messages[: -max(count, 1)]


@pytest.mark.parametrize("name", [*TEMPLATES, NUMBERED, FORGETFUL], ids=range(5))
def test_a_long_session_has_the_ids_that_transformers_gives(shared_data, monkeypatch, name):
    monkeypatch.setattr(sessions, "LONG_SESSION", 8)
    monkeypatch.setattr(turns, "MAX_BYTES", 20_000)
    tokenizer = tokenizer_with(shared_data, name)
    chat = Chat(tokenizer)
    renderer = Renderer(chat, 10**6)
    for messages in random_session(len(name), calls=50):
        rendering = renderer.render(ChatRequest(messages=messages))
        if chat.has_tool_support:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        else:
            text = chat.render(messages)
        assert ids(rendering) == chat.encoder.encode(text).tolist()
        assert rendering.keys == chain_keys(rendering.turns)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_work_of_a_call_does_not_grow_with_its_session(shared_data, monkeypatch, name):
    chat = Chat(tokenizer_with(shared_data, name))
    renderer = Renderer(chat, 10**6)
    exchange = [called("{}") | {"reasoning_content": "Hmm."}, {"role": "tool", "content": "ok"}]
    renderer.render(ChatRequest(messages=user("hi") + exchange * 499))
    sizes = []
    render = chat.render
    monkeypatch.setattr(
        chat, "render", lambda *given: sizes.append(len(given[0])) or render(*given)
    )
    rendering = renderer.render(ChatRequest(messages=user("hi") + exchange * 500))
    assert len(rendering.turns) == 1001
    assert sizes == [5, 7]

    with pytest.raises(RefusalError, match="Message 1002 "):
        renderer.render(ChatRequest(messages=user("hi") + exchange * 500 + [{"role": "nobody"}]))


def test_turns_add_up_to_the_whole_text():
    chat = tiny_chat()
    encoder = turns.TurnEncoder(chat)
    rng = random.Random(0)
    words = [
        chat.end_token,
        chat.encoder.shield(chat.end_token),
        "<tool_call>",
        " ",
        "\n",
        "é",
        "<",
    ]
    for _ in range(200):
        text = "".join(rng.choices(words, k=rng.randrange(8)))
        assert np.concatenate(encoder.encode(text)).tolist() == chat.encoder.encode(text).tolist()
