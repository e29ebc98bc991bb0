"""From a model's folder and template to the reply that an environment is handed."""

import asyncio
import json
import shutil

import pytest

from codescout_jax.chat.messages import ToolCall
from codescout_jax.chat.template import Chat
from codescout_jax.config.rollout import Sampling
from codescout_jax.episodes.records import Group
from codescout_jax.episodes.summary import summarize
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import tiny
from codescout_jax.rollout.agent import play
from codescout_jax.rollout.policies import EpisodeKey, TokenPolicy
from codescout_jax.tasks.task import Task
from tests.chat.helpers import byte_chat, stock_template, tiny_chat, xml_call
from tests.rollout.helpers import EchoEnv, ScriptedEngine

CODER = "Qwen3-Coder-30B-A3B-Instruct"
LS = xml_call("terminal", command="ls")
ASK = [{"role": "user", "content": "?"}]


def episode_of(chat, *texts, max_new_tokens=500):
    policy = TokenPolicy(
        EpisodeKey("group", (0,)),
        engine=ScriptedEngine([chat.encoder.encode(text) for text in texts]),
        chat=chat,
        sampling=Sampling(),
        context=10_000,
        max_new_tokens=max_new_tokens,
    )
    return asyncio.run(play(EchoEnv(), Task("task", "?"), policy, max_turns=len(texts)))


def turns(episode):
    return [message for message in episode.messages if message["role"] == "assistant"]


def test_each_prompt_says_whether_the_reply_begins_as_thinking(shared_data):
    template = stock_template(shared_data, "qwen3_5_think.jinja")
    texts = [f"{LS}?</think>{LS}<|im_end|>", f"Maybe {LS}<|im_end|>"]
    first, second = turns(episode_of(byte_chat(template), *texts))
    assert (first["reasoning_content"], len(first["tool_calls"])) == (f"{LS}?", 1)
    assert second == {"role": "assistant", "content": "", "reasoning_content": f"Maybe {LS}"}

    (turn,) = turns(episode_of(byte_chat(template, enable_thinking=False), "A </think>.<|im_end|>"))
    assert turn == {"role": "assistant", "content": "A </think>."}


def test_replies_that_max_new_tokens_cuts_are_counted():
    chat = tiny_chat()
    whole = '<tool_call>{"name": "terminal"}</tool_call><|im_end|>'
    limit = len(chat.encoder.encode(whole))
    long = whole.replace("terminal", "terminal" * 9)
    episodes = [
        episode_of(chat, long, whole, long, max_new_tokens=limit),
        episode_of(chat, whole, max_new_tokens=limit),
    ]
    assert [episode.stats["turns/cut"] for episode in episodes] == [2, 0]
    assert summarize([Group("task", episodes)])["turns/cut"] == 1


@pytest.mark.parametrize("name", [CODER, "qwen3_5_nothink.jinja", "Qwen3-4B", None])
@pytest.mark.parametrize("more", [{}, {"parameters": None}, {"parameters": {"properties": None}}])
def test_a_function_needs_no_parameters(shared_data, name, more):
    chat = byte_chat(stock_template(shared_data, name)) if name else tiny_chat()
    tools = [{"type": "function", "function": {"name": "clock", "description": "Now.", **more}}]
    prompt = chat.render(ASK, tools)
    assert "clock" in prompt
    if name == "Qwen3-4B":  # A template that can show the function gets it unchanged.
        assert json.dumps(tools[0]) in prompt
    call = {"type": "function", "function": {"name": "clock", "arguments": {}}}
    text = chat.render_turn({"role": "assistant", "tool_calls": [call]})
    assert chat.parse_text(text, tools).tool_calls == (ToolCall("clock", {}),)


def test_llama_calls_in_its_own_way_and_ends_its_turn_once():
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|eot_id|>{% endfor %}"
    chat = byte_chat(template, special=["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"])
    chat.stop_ids += (chat.encoder.token_id("<|eom_id|>"),)
    call = '{"name": "terminal", "parameters": {"n": 1}}'
    episode = episode_of(chat, f"<|python_tag|>{call}<|eom_id|>", f"{call}<|eot_id|>")
    functions = [turn["tool_calls"][0]["function"] for turn in turns(episode)]
    assert functions == [{"name": "terminal", "arguments": {"n": 1}}] * 2
    assert "<|eom_id|>[tool]" in chat.encoder.decode(episode.calls[1].prompt)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.cached_folder(), tmp_path / "model")


def test_a_stop_id_that_is_no_token_is_named(folder, caplog):
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, -1, 151645]}')
    assert Chat.load(folder).stop_ids == (256, 258)
    assert "[-1, 151645]" in caplog.text


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("generation_config.json", b'{"eos_tok'),
        ("generation_config.json", b"[]"),
        ("generation_config.json", b'{"eos_token_id": "<|im_end|>"}'),
        ("tokenizer.json", b"\0" * 64),
        ("tokenizer.json", b"{}"),
        ("tokenizer_config.json", b""),
        ("tokenizer_config.json", b"\xff\xfe"),
    ],
)
def test_a_damaged_file_is_named(folder, name, contents):
    (folder / name).write_bytes(contents)
    with pytest.raises(CodeScoutError, match=f"{folder / name} .*(again|Make it)"):
        Chat.load(folder)
