"""Run in .venv-clients: call the proxy with `openai` and LiteLLM, and print what each one saw."""

import json
import os

import litellm
import openai

litellm.telemetry, litellm.suppress_debug_info = False, True
URL = os.environ["OPENAI_BASE_URL"]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "bash", "parameters": {"properties": {"command": {}}}},
    }
]
ASK = {"messages": [{"role": "user", "content": "List the files."}], "tools": TOOLS}
HUGE = [{"role": "user", "content": "word " * 50_000}]


def described(completion):
    message = completion.choices[0].message
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return {"id": completion.id, "calls": calls, "tokens": completion.usage.completion_tokens}


seen = {}
client = openai.OpenAI(max_retries=0)
ask = ASK | {"model": client.models.list().data[0].id, "extra_body": {"tags": {"client": "openai"}}}
chunks = list(
    client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
)
seen["openai"] = [
    described(client.chat.completions.create(**ask)),
    described(litellm.stream_chunk_builder([chunk.model_dump() for chunk in chunks])),
]
try:
    client.chat.completions.create(model="policy", messages=HUGE)
except openai.BadRequestError as error:
    seen["openai refused"] = error.code

ask = ASK | {
    "model": "openai/policy",
    "api_base": URL,
    "extra_headers": {"X-CodeScout-Tags": "client=litellm"},
}
chunks = list(litellm.completion(**ask, stream=True, stream_options={"include_usage": True}))
seen["litellm"] = [
    described(litellm.completion(**ask)),
    described(litellm.stream_chunk_builder(chunks)),
]
try:
    litellm.completion(model="openai/policy", api_base=URL, messages=HUGE)
except litellm.ContextWindowExceededError:
    seen["litellm refused"] = "context_length_exceeded"
print(json.dumps(seen))
