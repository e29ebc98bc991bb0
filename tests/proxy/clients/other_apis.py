"""Run in .venv-clients: a tool-using exchange through `anthropic`, and through Responses.

Each is done whole and streamed. It prints the receipts, and asserts what the clients saw.
"""

import json
import os

import anthropic
import openai

URL = os.environ["OPENAI_BASE_URL"]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
HUGE = [{"role": "user", "content": "word " * 50_000}]
receipts = {}


def refusal(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"No {kind} was raised.")


claude = anthropic.Anthropic(base_url=URL[:-3], api_key=os.environ["OPENAI_API_KEY"], max_retries=0)


def streamed_message(**asked):
    with claude.messages.stream(**asked) as stream:
        return stream.get_final_message()


for name, create in (("whole", claude.messages.create), ("streamed", streamed_message)):
    messages = [{"role": "user", "content": f"List the files, {name}."}]
    asked = {"model": "policy", "system": "Work.", "messages": messages}
    asked["tools"] = [{"name": "bash", "description": "Run.", "input_schema": SCHEMA}]
    count = claude.messages.count_tokens(**asked).input_tokens
    first = create(**asked, max_tokens=500)
    anthropic.types.Message.model_validate(first.model_dump())
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, use.input) == ("Hmm é.", "Looking.", {"command": "ls"})
    assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", count)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "a.py"}
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = create(**asked, max_tokens=500)
    assert (second.content[-1].text, second.stop_reason) == ("It is a.py.", "end_turn")
    receipts[f"messages {name}"] = [first.id, second.id]

    stopped = create(**asked, max_tokens=500, stop_sequences=["zz", "a.py"])
    assert (stopped.content[-1].text, stopped.stop_sequence) == ("It is ", "a.py")
    assert create(**asked, max_tokens=2).stop_reason == "max_tokens"
    huge = {"model": "policy", "messages": HUGE, "max_tokens": 9}
    error = refusal(anthropic.BadRequestError, lambda: create(**huge))  # noqa: B023
    assert error.body["error"]["message"].startswith("prompt is too long: ")
stranger = claude.with_options(api_key="wrong")
error = refusal(anthropic.AuthenticationError, lambda: stranger.messages.create(**huge))
assert error.body["error"]["type"] == "authentication_error"

client = openai.OpenAI(max_retries=0)


def streamed_response(**asked):
    with client.responses.stream(**asked) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    said = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert (said, done) == (response.output_text, [item.id for item in response.output])
    return response


for name, create in (("whole", client.responses.create), ("streamed", streamed_response)):
    items = [{"role": "user", "content": f"Show the files, {name}."}]
    asked = {"model": "policy", "instructions": "Work.", "input": items}
    asked["tools"] = [{"type": "function", "name": "bash", "parameters": SCHEMA}]
    first = create(**asked)
    openai.types.responses.Response.model_validate(first.model_dump())
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Hmm é.", "Looking.")
    assert (call.name, json.loads(call.arguments)) == ("bash", {"command": "ls"})
    items += [
        *first.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": "a.py"},
    ]
    second = create(**asked)
    assert (second.output_text, second.status) == ("It is a.py.", "completed")
    receipts[f"responses {name}"] = [first.id, second.id]

    assert create(**asked, max_output_tokens=2).incomplete_details.reason == "max_output_tokens"
    error = refusal(openai.APIError, lambda: create(model="policy", input=HUGE))  # noqa: B023
    assert error.code == "context_length_exceeded"
print(json.dumps(receipts))
