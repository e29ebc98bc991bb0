"""Run in SGLang's environment: print the messages that it would hand to each given template."""

import json
import sys

from sglang.srt.entrypoints.openai.serving_chat import normalize_tool_content
from sglang.srt.parser import jinja_template_utils as utils

cases = json.load(sys.stdin)
for case in cases:
    form = utils.detect_jinja_template_content_format(case["template"])
    for place, message in enumerate(case["messages"]):
        message = utils.process_content_for_template_format(message, form, [], [], [], [])
        message["content"] = normalize_tool_content(message["role"], message["content"])
        case["messages"][place] = message
print(json.dumps([case["messages"] for case in cases]))
