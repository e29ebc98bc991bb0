"""Long sessions that fork in every known way. `pytest -s` prints the figures in docs/proxy.md."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from codescout_jax.chat.conversations import normalize_messages
from codescout_jax.chat.template import Chat
from codescout_jax.episodes.forest import RowBudget, pack
from codescout_jax.learning.updates import policy_update
from codescout_jax.models.save import hf_tensors
from tests.chat.helpers import qwen_tokenizer
from tests.models.helpers import save_reference
from tests.proxy.helpers import serving, user
from tests.training.helpers import TEMPERATURE, make_learner, packed_for

CALLS = 25
BASH = [
    {
        "type": "function",
        "function": {"name": "bash", "parameters": {"properties": {"command": {}}}},
    }
]


def recorded_runs(shared_data, keep):
    """Each run's opening, and the turns of all the runs from its first on.

    Texts keep `keep` characters.
    """
    runs = []
    path = shared_data / "conversations" / "mini_swe_agent_qwen3.jsonl"
    for line in path.read_text().splitlines():
        messages, turns = normalize_messages(json.loads(line)["messages"]), []
        for message in messages:
            thought, closing, said = message["content"].rpartition("\n</think>\n\n")
            message["content"] = said[:keep].removesuffix("\n")
            if closing:
                message["reasoning_content"] = thought.removeprefix("<think>\n")[:keep]
            if message["role"] == "assistant":
                turns.append((message, []))
            elif turns:
                turns[-1][1].append(message)
        for reply, results in turns if keep else ():
            del reply.get("tool_calls", [])[1:], results[1:]
            for call in reply.get("tool_calls", []):
                call["function"]["arguments"] = {
                    "command": call["function"]["arguments"]["command"][:keep]
                }
        runs.append((messages[:2], [turn for turn in turns if turn[1]]))
    return [
        (runs[first][0], [turn for _, own in runs[first:] + runs for turn in own])
        for first in range(len(runs))
    ]


async def play_sessions(folder, shared_data, count, keep=None):
    """The proxy's group, and each call's prompt as transformers renders it, with its reply."""
    tokenizer = qwen_tokenizer(shared_data, "Qwen3-4B")
    chat, expected = Chat(tokenizer), []
    overrides = (
        f"rollout.group_size={count}",
        "rollout.context=131072",
        "rollout.max_new_tokens=32768",
    )
    async with serving(
        folder, *overrides, chat=chat, script=lambda _: expected[-1][1][:-1]
    ) as client:

        async def call(messages, tools, written, tag):
            text = tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True
            )
            expected.append((tokenizer.encode(text), tokenizer.encode(written + "<|im_end|>")))
            return (await client.chat(messages, tools=tools, tags=tag))["choices"][0]["message"]

        for number, (messages, turns) in enumerate(recorded_runs(shared_data, keep)[:count]):
            title, system, question, compaction = np.random.default_rng(number).choice(
                range(2, CALLS - 1), 4, False
            )
            for index, (reply, results) in enumerate(turns[: CALLS - 1]):
                if index == title:
                    await call(user("Give this session a title."), None, "A bug fix", f"s{number}")
                if index == system:
                    messages[0] = messages[0] | {
                        "content": messages[0]["content"] + "\nA day has passed."
                    }
                if index == question:  # the template now drops every earlier think block
                    messages += user("Is that all?")
                if index == compaction:
                    messages[2:] = user(
                        "In short: the code has been read, and the fix is under way."
                    )
                messages += [
                    await call(messages, BASH, chat.render_turn(reply), f"s{number}"),
                    *results,
                ]
            await client.report(f"s{number}", number, tags=f"s{number}")
        [group] = await client.step(0)
    return group, expected


@pytest.mark.integration
def test_every_sampled_token_is_a_target_in_its_own_context(tmp_path, shared_data):
    group, expected = asyncio.run(play_sessions(tmp_path, shared_data, 5))
    assert [len(episode.calls) for episode in group.episodes] == [CALLS] * 5
    assert all(episode.stats["proxy/forks"] >= 4 for episode in group.episodes)

    forest, computed = pack(group.episodes, [RowBudget(131072, 131072)])
    found = {}
    for row, ends in enumerate(forest.ends):
        place, token, episode, turn, _ = (array[row] for array in forest.targets)
        for index in np.unique((episode * CALLS + turn)[place >= 0]):
            own = (episode * CALLS + turn == index) & (place >= 0)
            last = place[own][-1]
            seen = np.flatnonzero(ends[: last + 1] > last)
            np.testing.assert_array_equal(place[own], seen[-own.sum() :])
            assert index not in found
            found[index] = forest.tokens[row, seen].tolist(), token[own].tolist()
    assert found == {
        index: (prompt + sampled[:-1], sampled) for index, (prompt, sampled) in enumerate(expected)
    }

    last_call = suffix = suffix_calls = 0
    for start in range(0, len(expected), CALLS):
        later, *earlier = reversed(expected[start : start + CALLS])
        last_call += len(later[1])
        for prompt, sampled in [(later[0], later[1]), *earlier]:
            if (later[0] + later[1])[: len(prompt + sampled)] != prompt + sampled:
                break
            suffix, suffix_calls = suffix + len(sampled), suffix_calls + 1
    total = sum(len(sampled) for _, sampled in expected)
    apart = sum(len(prompt + sampled) - 1 for prompt, sampled in expected)
    print(
        f"\n{total} sampled; last call {last_call / total:.1%}; "
        f"suffix {suffix / total:.1%} in {suffix_calls} calls"
    )
    print(f"{computed} tokens computed, against {apart} with a row for each call")
    assert last_call < suffix < total / 2
    assert computed < apart / 2


def test_the_gradient_is_that_of_one_row_a_call(tmp_path, shared_data):
    """Texts are cut short, and ids renumbered without gaps, so that a tiny model takes seconds."""
    group, expected = asyncio.run(play_sessions(tmp_path, shared_data, 2, keep=24))
    vocabulary = np.unique(np.concatenate([prompt + sampled for prompt, sampled in expected]))

    def small(ids):
        return np.searchsorted(vocabulary, ids).astype(np.int32)

    for episode in group.episodes:
        episode.calls = [
            replace(call, prompt=small(call.prompt), sampled=small(call.sampled))
            for call in episode.calls
        ]
    reference = save_reference(tmp_path / "model", vocab_size=len(vocabulary))
    learner, config = make_learner(
        tmp_path / "model", rollout={"context": 2048}, loss={"kind": "grpo"}
    )
    packed = packed_for(learner, policy_update([group], config.loss, 1))
    gradient, totals = learner.gradient(packed)
    assert totals["targets"] == sum(len(sampled) for _, sampled in expected)
    assert len(packed.forest.tokens) < len(expected) / 4

    for advantage, calls in ((-0.5, expected[:CALLS]), (0.5, expected[CALLS:])):
        for prompt, sampled in calls:
            ids = torch.tensor(small(prompt + sampled)).long()
            logits = reference(ids[None, :-1], logits_to_keep=len(sampled)).logits[0] / TEMPERATURE
            surprise = torch.nn.functional.cross_entropy(
                logits, ids[len(prompt) :], reduction="sum"
            )
            (advantage * surprise / (2 * sum(len(own) for _, own in calls))).backward()
    ours = dict(hf_tensors(learner.model.with_weights(gradient), np.float32))
    for name, weight in reference.named_parameters():
        np.testing.assert_allclose(
            ours[name], weight.grad, atol=1e-4 * weight.grad.abs().max().item(), err_msg=name
        )
