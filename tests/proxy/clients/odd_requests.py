"""Run in .venv-clients: send what OpenAI's API takes but few agents write, and print the calls."""

import json

import openai

FUNCTION = {"name": "bash", "parameters": {"type": "object", "properties": None}}
BROKEN = {"name": "bash", "arguments": '{"command": "cut off'}
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {
        "role": "user",
        "content": [{"type": "text", "text": text} for text in ("List", "the files.")],
    },
    {"role": "assistant"},
    {"role": "user", "content": "Well?"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "I can't."}]},
    {"role": "user", "content": "Try."},
    {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": BROKEN}]},
    {"role": "tool", "tool_call_id": "a", "content": "Not JSON."},
]

create = openai.OpenAI(max_retries=0).chat.completions.create
tools = [{"type": "function", "function": FUNCTION}]
newer = create(model="policy", messages=HISTORY, tools=tools, stop="").choices[0].message

ask = {"model": "policy", "functions": [FUNCTION], "function_call": "auto"}
older = create(**ask, messages=HISTORY).choices[0].message
result = {"role": "function", "name": "bash", "content": None}
chunks = create(**ask, messages=[*HISTORY, older.model_dump(), result], stream=True)
(streamed,) = filter(None, (chunk.choices[0].delta.function_call for chunk in chunks))

seen = {"tools": newer.tool_calls[0].function, "functions": older.function_call}
print(
    json.dumps({name: call.model_dump() for name, call in (seen | {"streamed": streamed}).items()})
)
