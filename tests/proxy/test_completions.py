import asyncio
import copy
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codescout_jax.chat.template import Chat
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.proxy.apis import api
from codescout_jax.proxy.replies import cut_at_stop, partial_reply, whole_reply
from tests.chat.helpers import TOOLS, qwen_tokenizer, tiny_chat
from tests.proxy.helpers import KEY, events, joined, serving, sync, until, user

CHAT = "/v1/chat/completions"
CALL = '<tool_call>\n{"name": "terminal", "arguments": {"command": "ls é"}}\n</tool_call>'
LONG = "rollout.max_new_tokens=400"


@sync
async def test_a_stream_adds_up_to_the_plain_answer(tmp_path):
    async with serving(
        tmp_path, LONG, script=lambda _: f"<think>\nWhy 日本?\n</think>\n\nLook.\n{CALL}\n{CALL}"
    ) as client:
        plain = await client.chat(tools=TOOLS, temperature=0, top_p=0.1)
        message = plain["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Why 日本?", "Look.")
        assert [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]] == [
            {"command": "ls é"}
        ] * 2
        assert len({call["id"] for call in message["tool_calls"]}) == 2
        sampling = client.engine.requests[0].sampling
        assert (sampling.temperature, sampling.top_p) == (1, 1)
        assert (await client.status())["ignored_settings"] == {"temperature": 1, "top_p": 1}

        body = {
            "messages": user("hi"),
            "tools": TOOLS,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with client.session.post(CHAT, json=body) as response:
            *chunks, usage = [event async for event in events(response)]
        assert {chunk["id"] for chunk in chunks} == {response.headers["X-CodeScout-Receipt"]}
        assert joined(chunks, "reasoning_content") == "Why 日本?"
        assert joined(chunks, "content") == "Look."
        streamed = [
            call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])
        ]
        assert [call["function"] for call in streamed] == [
            call["function"] for call in message["tool_calls"]
        ]
        assert (
            chunks[-1]["choices"][0]["finish_reason"]
            == plain["choices"][0]["finish_reason"]
            == "tool_calls"
        )
        assert usage["usage"] == plain["usage"]


PARTS = ["<think>", "</think>", "<", "</th", "<tool_call>", CALL, "\n", " ", "a", "é", "ST", "STOP"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PARTS), max_size=7),
    st.booleans(),
    st.sampled_from([(), ("STOP",), ("a<", "\n ")]),
)
def test_nothing_that_was_streamed_is_taken_back(parts, thinking, stops):
    data = "".join(parts).encode()
    whole = whole_reply(cut_at_stop(data.decode(), stops)[0], thinking, tiny_chat().parse_text)
    for size in range(len(data) + 1):
        text = data[:size].decode(errors="replace")
        if not cut_at_stop(text, stops)[1]:
            early = partial_reply(text, thinking, stops, has_tools=True)
            assert whole.content.startswith(early.content)
            assert (whole.reasoning or "").startswith(early.reasoning or "")


@sync
async def test_unreadable_and_unasked_calls_stay_text(tmp_path):
    broken = '<tool_call>{"name": "terminal", "argum'
    async with serving(
        tmp_path, LONG, script=lambda prompt: broken if "break" in prompt else CALL
    ) as client:
        for answer, text in [
            (await client.chat("break", tools=TOOLS), broken),
            (await client.chat(), CALL),
            (await client.chat(tools=TOOLS, tool_choice="none"), CALL),
        ]:
            assert answer["choices"][0]["message"] == {"role": "assistant", "content": text}


@sync
async def test_only_what_the_client_saw_of_a_stopped_reply_is_trained(tmp_path):
    async with serving(
        tmp_path, script=lambda _: "one two STOP three four five six seven"
    ) as client:
        stopped, cut = await client.chat(stop="STOP"), await client.chat(max_tokens=3)
        assert stopped["choices"][0]["message"]["content"] == "one two "
        assert cut["choices"][0]["message"]["content"] == "one"
        assert cut["choices"][0]["finish_reason"] == "length"
        await client.report("a", receipts=[stopped["id"]])
        await client.report("b", receipts=[cut["id"]])
        [group] = await client.step(0)
        assert [episode.calls[0].text for episode in group.episodes] == ["one two STOP", "one"]
        assert (
            group.discarded
            == (await client.status())["tokens"]["dropped"]
            == {"after_stop": 8 + 16 - 12}
        )


@sync
async def test_text_arrives_while_it_is_drawn_and_a_disconnect_frees_the_engine(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(api, "KEEP_ALIVE_SECONDS", 0.05)
    async with serving(tmp_path, script=lambda _: "0123456789" * 4) as client:
        client.engine.permits = asyncio.Semaphore(1)
        async with client.session.post(
            CHAT, json={"messages": user("hi"), "stream": True}
        ) as response:
            async for chunk in events(response):
                if joined([chunk], "content"):
                    break
            assert joined([chunk], "content") == "01234567"
            await response.content.readuntil(b": working")
            plain = asyncio.create_task(client.chat())
            await until(lambda: asyncio.sleep(0, client.engine.running == 2))
            plain.cancel()
            response.close()

        async def both_counted():
            return (await client.status())["calls"]["dropped"] == {"disconnected": 2}

        await until(both_counted)
        status = await client.status()
        assert (client.engine.running, status["generating"], status["tokens"]["total"]) == (0, 0, 8)
        code, body = await client.report("a", receipts=[chunk["id"]])
        assert (code, body["error"]["code"]) == (422, "no_trainable_calls")


@sync
async def test_64_streams_are_neither_lost_nor_mixed_up(tmp_path):
    def script(prompt):
        return f"{re.search('agent[0-9]+', prompt)[0]} " * 5

    async with serving(tmp_path, "rollout.group_size=64", script=script) as client:
        client.engine.permits = asyncio.Semaphore(0)

        async def agent(number):
            body = {"messages": user(f"agent{number}"), "stream": True}
            async with client.session.post(
                f"/tags/n={number}/v1/chat/completions", json=body
            ) as response:
                assert (
                    joined([event async for event in events(response)], "content")
                    == f"agent{number} " * 5
                )
            assert (await client.report(str(number), number, tags={"n": number}))[0] == 200

        agents = asyncio.gather(*map(agent, range(64)))
        await until(lambda: asyncio.sleep(0, client.engine.running == 64))
        permits, client.engine.permits = client.engine.permits, None
        for _ in range(64):
            permits.release()
        await agents
        [group] = await client.step(0)
        assert sorted(episode.reward for episode in group.episodes) == list(range(64))
        for episode in group.episodes:
            [call] = episode.calls
            assert call.text == f"agent{episode.reward:.0f} " * 5 + "<|im_end|>"
            assert f"agent{episode.reward:.0f}<" in client.engine.chat.encoder.decode(call.prompt)
            np.testing.assert_array_equal(call.logprobs, -call.sampled.astype(np.float32) / 1000)


@sync
async def test_a_reply_that_comes_back_keeps_the_ids_that_were_sampled(tmp_path, shared_data):
    chat = Chat(qwen_tokenizer(shared_data, "Qwen3-4B-Instruct-2507"))
    usual = chat.encoder.encode("hello")
    unusual = np.concatenate([chat.encoder.encode(piece) for piece in ("he", "l", "lo")])
    spellings = iter([usual, unusual])
    async with serving(tmp_path, chat=chat, script=lambda _: next(spellings, usual)) as client:

        async def prompt(reply, tag):
            await client.chat(
                [*user("hi"), {"role": "assistant", "content": reply}, *user("more")], tags=tag
            )
            return client.engine.requests[-1].prompt.tolist()

        await client.chat(tags="usual")
        await client.chat(tags="unusual")
        first = client.engine.requests[0].prompt
        for tag, sampled in (("usual", usual), ("unusual", unusual)):
            assert await prompt("hello", tag) == chat.extend(first, sampled, user("more")).tolist()
        edited = chat.encoder.encode("hello there")
        assert (
            await prompt("hello there", "unusual")
            == chat.extend(first, edited, user("more")).tolist()
        )


@sync
async def test_half_a_character_and_spelled_out_markers_survive_the_round_trip(tmp_path):
    chat = tiny_chat()
    sampled = np.concatenate(
        [chat.encoder.encode("é")[:1], chat.encoder.encode(chat.encoder.shield("<|im_end|>"))]
    )
    async with serving(tmp_path, script=lambda _: sampled) as client:
        message = (await client.chat())["choices"][0]["message"]
        assert message["content"] == "\ufffd<|im_end|>"
        await client.chat([*user("hi"), message, *user("more")])
        first, second = (request.prompt for request in client.engine.requests)
        assert second.tolist() == chat.extend(first, sampled, user("more")).tolist()


@sync
async def test_refusals_have_openais_shape(tmp_path):
    overrides = "rollout.context=256", "proxy.max_request_mb=0.5", "proxy.aliases=[gpt-4o]"
    async with serving(tmp_path, *overrides) as client:

        async def chunked():
            yield b" " * 2**20

        image = [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        ]
        for options, code, name in [
            ({"json": {"messages": user("x" * 300)}}, 400, "context_length_exceeded"),
            (
                {"json": {"messages": user("x" * 400_000), "stream": True}},
                400,
                "context_length_exceeded",
            ),
            ({"json": {"messages": user("x" * 600_000)}}, 413, "request_too_large"),
            ({"data": chunked()}, 413, "request_too_large"),
            ({"json": {"messages": user("x"), "model": "other"}}, 404, "model_not_found"),
            ({"json": {"messages": user("x"), "n": 2}}, 400, "invalid_value"),
            ({"json": {"messages": []}}, 400, "invalid_messages"),
            ({"json": {"messages": image}}, 400, "invalid_messages"),
            *(
                ({"data": data}, 400, "invalid_json")
                for data in (b"", b"{", b"\xff\xfe\xfd", b"[]", b"[" * 100_000)
            ),
            ({"data": b"plain", "headers": {"Content-Encoding": "gzip"}}, 400, "invalid_body"),
            *(
                ({"headers": {"Authorization": key}}, 401, "invalid_api_key")
                for key in ("", KEY, "Bearer é", "Bearer ")
            ),
        ]:
            async with client.session.post(CHAT, **options) as response:
                error = (await response.json())["error"]
                assert (response.status, error["code"]) == (code, name)
                assert set(error) == {"message", "type", "param", "code"}
                response.close()
        assert (await client.post("/v1/embeddings", {}))[0] == 404
        assert (await client.post("/v1/status", {}))[0] == 405
        assert not client.engine.requests

        assert (await client.chat("x" * 230, model="gpt-4o", max_tokens=10**9))["model"] == "gpt-4o"
        assert (
            len(client.engine.requests[0].prompt) + client.engine.requests[0].max_new_tokens == 256
        )
        async with client.session.get("/v1/models") as response:
            assert [model["id"] for model in (await response.json())["data"]] == [
                "policy",
                "tiny-random",
                "gpt-4o",
            ]


def spoiled(value):
    """Every way to put one wrong value somewhere in this one."""
    yield from (
        None,
        True,
        -1,
        10**400,
        float("nan"),
        "",
        "\ud800\0",
        [],
        [None],
        {},
        {"\ud800": "\ud800"},
    )
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for wrong in spoiled(value[key]):
            changed = copy.copy(value)
            changed[key] = wrong
            yield changed


@pytest.mark.parametrize("model", [None, "Qwen3-Coder-30B-A3B-Instruct"])
@sync
async def test_no_malformed_request_gets_a_500(tmp_path, shared_data, model):
    chat = Chat(qwen_tokenizer(shared_data, model)) if model else None
    written = (
        "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>"
        if model
        else CALL
    )
    schema = {"properties": {"n": {"type": "integer", "anyOf": [{"type": "null"}]}}}
    call = {"function": {"name": "f", "arguments": "{}"}}
    request = {
        "messages": [
            {"role": "user", "content": [{"text": "hi"}]},
            {"role": "assistant", "tool_calls": [call]},
        ],
        "tools": [{"function": {"name": "f", "description": "d", "parameters": schema}}],
    }
    if not model:
        request |= {
            "model": "m",
            "tags": {"a": 1},
            "stop": ["zz"],
            "max_tokens": 9,
            "temperature": 1,
            "n": 1,
        }
    report = {"id": "r", "score": 1, "group": "g", "tags": ["a=1"], "task": "t"}
    async with serving(tmp_path, LONG, chat=chat, script=lambda _: written) as client:
        for route, sound in ((CHAT, request), ("/v1/reports", report)):
            for body in spoiled(sound):
                code, answer = await client.post(route, body)
                assert code == 200 or (400 <= code < 500 and answer["error"]["message"]), (
                    body,
                    answer,
                )
        await client.status()


@sync
async def test_a_passing_engine_failure_is_counted_and_a_lasting_one_stops_the_run(tmp_path):
    def script(prompt):
        raise (
            InfrastructureError("server down")
            if "passing" in prompt
            else CodeScoutError("logits are not finite")
        )

    async with serving(tmp_path, script=script) as client:
        async with client.session.post(
            CHAT, json={"messages": user("passing"), "stream": True}
        ) as response:
            received = [event async for event in events(response)]
            assert received[-1]["error"]["message"] == "server down"
        assert (await client.status())["calls"]["dropped"] == {"infrastructure": 1}
        waiting = asyncio.create_task(client.proxy.take(0))
        assert (await client.post(CHAT, {"messages": user("lasting")}))[0] == 503
        with pytest.raises(CodeScoutError, match="not finite"):
            await waiting


@sync
async def test_without_a_key_one_is_made_up_and_shown_but_not_stored(tmp_path, capsys):
    async with serving(tmp_path, key="") as client:
        key = re.search(r"the key is (\S+)", capsys.readouterr().err)[1]
        for sent, code in (("", 401), (KEY, 401), (key, 200)):
            headers = {"Authorization": f"Bearer {sent}"}
            assert (await client.post(CHAT, {"messages": user("hi")}, headers=headers))[0] == code
    assert not any(
        key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
