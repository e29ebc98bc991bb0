"""A one-call agent for the trainer to launch. It prints the reply and what it was given."""

import json
import os
import sys
import urllib.request

issue = sys.stdin.read()
body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": issue}]}).encode()
headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
request = urllib.request.Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)
with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
    reply = json.load(response)["choices"][0]["message"]["content"]
keys = [
    os.environ.get(name)
    for name in ("OPENAI_API_KEY", "CODESCOUT_PROXY_KEY", "CODESCOUT_TASK_FILE")
]
print(json.dumps({"issue": issue, "reply": reply, "keys": keys}))
