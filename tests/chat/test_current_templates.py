"""The templates of Qwen2.5 to 3.8, with thinking on and off, in rollouts, SFT and the proxy.

The reference is always transformers' own rendering of the whole conversation.
"""

import json
import shutil

import numpy as np
import pytest

from codescout_jax.chat.template import Chat
from codescout_jax.data.encoding import demonstration
from codescout_jax.models import tiny
from codescout_jax.proxy.prompts import Renderer
from codescout_jax.proxy.replies import whole_reply
from codescout_jax.proxy.wire import ChatRequest
from tests.chat.helpers import TOOLS, stock_template, xml_call
from tests.proxy.test_history import ids, tokenizer_with
from tests.rollout.test_masks import HERMES, run

NAMES = ["qwen2_5", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "tagged"]
CASES = [(name, on) for name in NAMES for on in (True, False) if (name, on) != ("qwen2_5", True)]
CALL = {"type": "function", "function": {"name": "terminal", "arguments": {"command": "ls"}}}
ASK = [{"role": "system", "content": "Work."}, {"role": "user", "content": "Where?"}]
RESULT = {"role": "tool", "content": "a.py"}


def tagged(shared_data):
    """The hub's later templates mark the assistant's part, in a way that plain Jinja refuses."""
    template = stock_template(shared_data, "qwen3_8.jinja")
    end = "        {{- '<|im_end|>\\n' }}\n    {%- elif message.role == \"tool\" %}"
    assert end in template
    start = "        {%- set reasoning_content = '' %}"
    template = template.replace(start, "{%- generation %}" + start)
    return template.replace(end, end.replace("    {%- elif", "{%- endgeneration %}{%- elif"))


class Case:
    def __init__(self, shared_data, name, thinks):
        template = tagged(shared_data) if name == "tagged" else f"{name}.jinja"
        self.tokenizer = tokenizer_with(shared_data, template)
        self.thinks = thinks
        self.chat = Chat(self.tokenizer, {"enable_thinking": thinks})
        call = f"\n{HERMES}" if name == "qwen2_5" else f"\n\n{xml_call('terminal', command='ls')}"
        self.sampled = "Hmm.\n</think>\n\n" * thinks + f"Looking.{call}<|im_end|>"
        self.turn = {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]}
        self.turn |= {"reasoning_content": "Hmm."} if thinks else {}

    def rendered(self, messages, add_generation_prompt=True):
        return self.tokenizer.apply_chat_template(
            messages,
            tools=TOOLS,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=self.thinks,
            return_dict=False,
        )


@pytest.fixture(params=CASES, ids=str)
def case(request, shared_data):
    return Case(shared_data, *request.param)


def test_a_rollouts_prompts_are_what_the_template_renders(case):
    episode = run(case.chat, [case.tokenizer.encode(case.sampled)] * 3)
    for turn, call in enumerate(episode.calls):
        assert call.prompt.tolist() == case.rendered(episode.messages[: 2 + 2 * turn])
    said = episode.messages[2]
    assert said.get("reasoning_content") == case.turn.get("reasoning_content")
    assert said["tool_calls"][0]["function"] == CALL["function"]


@pytest.mark.parametrize("history", ["verbatim", "template"])
def test_sft_trains_what_the_template_renders(case, history):
    # The last turn has no reasoning, as a scripted agent's has none.
    messages = [*ASK, case.turn, RESULT, {"role": "assistant", "content": "In a.py."}]
    first, last = demonstration(case.chat, "c", messages, TOOLS, history).calls
    assert first.prompt.tolist() == case.rendered(ASK)
    assert first.text == case.sampled + "\n"
    whole = np.concatenate([last.prompt, last.sampled]).tolist()
    assert whole == case.rendered(messages, add_generation_prompt=False)


def test_a_reply_that_comes_back_through_the_proxy_extends_its_call(case):
    renderer = Renderer(case.chat, 10**6)
    first = renderer.render(ChatRequest(messages=ASK, tools=TOOLS))
    assert (ids(first), first.thinking) == (case.rendered(ASK), case.thinks)
    text = case.sampled.removesuffix("<|im_end|>")
    reply = whole_reply(text, first.thinking, lambda own: case.chat.parse_text(own, TOOLS))
    later = renderer.render(ChatRequest(messages=[*ASK, reply.message(), RESULT], tools=TOOLS))
    assert ids(later) == case.rendered([*ASK, case.turn, RESULT])
    key, _ = first.answered(case.chat, case.chat.encoder.encode(case.sampled))
    assert key in later.keys


def test_a_turn_ends_at_im_end_though_the_config_names_another_id(tmp_path, shared_data):
    folder = shutil.copytree(tiny.cached_folder(tiny.HYBRID), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 256}}))
    settings = {"eos_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(stock_template(shared_data, "qwen3_6.jinja"))
    chat = Chat.load(folder)
    assert chat.encoder.decode(chat.stop_ids) == "<|endoftext|><|im_end|>"
