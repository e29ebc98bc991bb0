"""Run by SGLang's interpreter: parse each case of one file, as its server does, into another."""

import json
import logging
import sys
from pathlib import Path

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser


def parse(case):
    splitter = ReasoningParser("qwen3", stream_reasoning=False, force_reasoning=case["thinking"])
    reasoning, answer = splitter.parse_non_stream(case["text"])
    tools = [Tool(**tool) for tool in case["tools"]]
    content, calls = FunctionCallParser(tools, case["parser"]).parse_non_stream(answer)
    return {
        "reasoning": (reasoning or "").strip(),
        "content": content.strip(),
        "calls": [[call.name, json.loads(call.parameters)] for call in calls],
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # One for each value in Python's spelling.
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([parse(case) for case in cases]))
