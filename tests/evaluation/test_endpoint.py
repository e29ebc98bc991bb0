import asyncio
import time

import pytest

from codescout_jax.chat.messages import ToolCall
from codescout_jax.config.evaluation import ENDPOINT_KEY
from codescout_jax.config.rollout import Sampling
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.rollout import endpoint as module
from codescout_jax.rollout.policies import ContextFullError, EpisodeKey
from tests.evaluation.helpers import completion, stand_in

TOO_LONG = 400, {"error": {"code": "context_length_exceeded"}}
TOO_MANY = 400, {"message": "max_completion_tokens is too large: 4096."}


@pytest.fixture
def talk(monkeypatch):
    """Plays `turns` against these responses, of which the last repeats."""
    monkeypatch.setattr(module, "_FIRST_WAIT_SECONDS", 0)

    async def converse(url, turns, fields):
        endpoint = module.Endpoint(url, "m", fields)
        await endpoint.start()
        sampling = Sampling(temperature=0.7, top_k=20)
        policy = module.EndpointPolicy(
            EpisodeKey("g", (1,)),
            endpoint=endpoint,
            sampling=sampling,
            context=200,
            max_new_tokens=50,
        )
        run.policy = policy
        messages, replies = [{"role": "user", "content": "hi"}], []
        try:
            for _ in range(turns):
                replies.append(await policy.reply(messages, []))
                messages += [
                    replies[-1].message(),
                    *({"role": "tool", "content": "out"} for _ in replies[-1].tool_calls),
                ]
        finally:
            await endpoint.close()
        return replies

    def run(*responses, turns=1, **fields):
        pending = list(responses)
        with stand_in(lambda _: pending.pop(0) if pending[1:] else pending[0]) as run.server:
            return asyncio.run(converse(run.server.url, turns, fields))

    return run


def test_results_go_back_under_their_ids_and_broken_arguments_do_not(talk):
    reply, _ = talk(
        completion("Look.", [("a", {"x": 1}), ("b", "{oops"), ("c", "[1]")]),
        turns=2,
        top_k=None,
        extra=3,
    )
    assert (reply.content, reply.tool_calls[0]) == ("Look.", ToolCall("a", {"x": 1}))
    assert "not valid JSON" in reply.tool_calls[1].error and "object" in reply.tool_calls[2].error
    first, second = talk.server.requests
    _, said, *results = second["messages"]
    assert [call["function"]["arguments"] for call in said["tool_calls"]] == [
        '{"x": 1}',
        "{}",
        "{}",
    ]
    assert [result["tool_call_id"] for result in results] == ["id0", "id1", "id2"]
    assert first.pop("seed") != second["seed"]
    del first["messages"]
    assert first == {"model": "m", "temperature": 0.7, "top_p": 1.0, "max_tokens": 50, "extra": 3}


def test_calls_left_in_the_text_are_read(talk):
    text = '<tool_call>{"name": "a", "arguments": {}}</tool_call> more'
    reply, _ = talk(completion(text), turns=2)
    assert (reply.tool_calls, reply.trailing) == ((ToolCall("a", {}),), "more")
    assert talk.server.requests[1]["messages"][1] == {"role": "assistant", "content": text}


def test_reasoning_is_no_answer_and_a_cut_reply_is_counted(talk):
    draft = "<tool_call>\n<function=a>\n</function>\n</tool_call>"
    split = {"choices": [{"message": {"reasoning": "Hm"}, "finish_reason": "length"}]}
    first, second = talk(completion(f"{draft}</think>{draft}"), (200, split), turns=2)
    assert (first.reasoning, first.tool_calls) == (draft, (ToolCall("a", {}),))
    assert (second.reasoning, second.content) == ("Hm", "")
    assert talk.policy.cut_replies == 1


def test_passing_faults_are_waited_out(talk):
    began = time.monotonic()
    (reply,) = talk(
        None,
        (503, ""),
        (429, "", {"Retry-After": 1}),
        (200, {"choices": []}),
        completion("at last"),
    )
    assert reply.content == "at last" and time.monotonic() - began >= 1


@pytest.mark.parametrize("refusal", [TOO_LONG, TOO_MANY])
def test_a_prompt_that_fits_is_answered_though_max_tokens_does_not_fit(talk, refusal):
    assert talk(refusal, completion("short"))[0].content == "short"
    assert ["max_tokens" in request for request in talk.server.requests] == [True, False]


@pytest.mark.parametrize(
    ("response", "error", "requests"),
    [
        (TOO_LONG, ContextFullError, 2),
        (TOO_MANY, InfrastructureError, 2),
        (completion("x", usage=(190, 11)), ContextFullError, 1),
        (completion("x", finish="abort"), InfrastructureError, 1),
        ((500, "down"), InfrastructureError, 5),
        ((400, "filtered"), InfrastructureError, 1),
        ((401, "bad key s3cret"), CodeScoutError, 1),
        ((404, "no such model"), CodeScoutError, 1),
        ((307, "", {"Location": "/v1/chat/completions"}), CodeScoutError, 1),
    ],
)
def test_each_failure_has_its_kind(talk, monkeypatch, response, error, requests):
    monkeypatch.setenv(ENDPOINT_KEY, "s3cret\n")
    with pytest.raises(error) as raised:
        talk(response)
    assert isinstance(raised.value, InfrastructureError) == (error is InfrastructureError)
    assert "s3cret" not in str(raised.value)
    assert talk.server.keys == ["Bearer s3cret"] * requests
