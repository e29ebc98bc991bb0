"""A model's own chat template, and what probing it reveals: how a turn ends, and how tools are written."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from codescout_jax.chat import tool_calls
from codescout_jax.chat.encoding import Encoder
from codescout_jax.chat.messages import Message, Reply, Tool
from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

_MARK = "PROBE7f3a91"
_ASK: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}


class Chat:
    def __init__(self, tokenizer: Any, template_args: dict[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise CodeScoutError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model."
            )
        self._tokenizer, self._template_args = tokenizer, template_args or {}
        self.encoder = Encoder(tokenizer.backend_tokenizer)

        self._before_turn, _, self._after_turn = self._apply([_ASK, _ANSWER, _ASK]).partition(_MARK)
        end = self.encoder.special.match(self._after_turn)
        if not end:
            raise CodeScoutError(
                f"The chat template of {tokenizer.name_or_path} ends a turn with no special token."
            )
        self.end_token = end[0]
        self.turn_closing = end[0] + "\n" * self._after_turn.startswith("\n", end.end())
        """The end token, with the newline after it where the template has one."""
        self.end_id = self.encoder.token_id(self.end_token)
        self.stop_ids = tuple(sorted({self.end_id, tokenizer.eos_token_id} - {None}))

        function = {
            "name": "probe",
            "description": _MARK,
            "parameters": {"type": "object", "properties": {}},
        }
        called = Reply(tool_calls=(tool_calls.ToolCall("called", {}),)).message()
        probe = self._apply([_ASK, called], [{"type": "function", "function": function}])
        self.has_tool_support = _MARK in probe and tool_calls.OPEN in probe
        """Without it, tools are listed in the system message and calls are written Hermes-style."""
        is_coder = self.has_tool_support and "<function=called>" in probe
        self._read_call = (
            tool_calls.read_qwen3_coder_call if is_coder else tool_calls.read_hermes_call
        )

    @classmethod
    def load(cls, folder: Path, template_args: dict[str, Any] | None = None) -> "Chat":
        os.environ.setdefault(
            "TRANSFORMERS_NO_ADVISORY_WARNINGS", "1"
        )  # it would warn that torch is absent
        from transformers import (
            PreTrainedTokenizerFast,  # AutoTokenizer would import torch, where that is installed
        )

        if not (folder / "tokenizer.json").is_file():
            raise CodeScoutError(
                f"{folder} has no tokenizer.json. Copy the base model's tokenizer files there."
            )
        chat = cls(PreTrainedTokenizerFast.from_pretrained(folder), template_args)
        if not chat.has_tool_support:
            logger.info(
                "This chat template has no <tool_call> format; any tools are listed in the system message."
            )
        return chat

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt for the next assistant turn, as shielded text."""
        prepared = [self._prepare(message) for message in messages]
        tools = self._shield(list(tools))
        if tools and not self.has_tool_support:
            prepared, tools = _with_tool_list(prepared, tools), ()
        return self._apply(prepared, tools, add_generation_prompt=True)

    def render_after_turn(self, messages: Sequence[Message]) -> str:
        """What follows an assistant's end token: these messages, then the header of its next turn."""
        return self.render([_ASK, _ANSWER, *messages]).partition(_MARK + self.end_token)[2]

    def render_turn(self, message: Message) -> str:
        """An assistant turn as the model would write it, thinking included, without header or end token."""
        content = self._shield(message.get("content") or "")
        if message.get("tool_calls"):
            stand_in = {
                "role": "assistant",
                "content": content and _MARK,
                "tool_calls": message["tool_calls"],
            }
            text = self._apply([_ASK, self._prepare(stand_in), _ASK])
            content = text[len(self._before_turn) : -len(self._after_turn)].replace(
                _MARK, content, 1
            )
        if (reasoning := message.get("reasoning_content")) is None or content.lstrip().startswith(
            "<think>"
        ):
            return content
        return "<think>\n{}\n</think>\n\n{}".format(
            self._shield(reasoning).strip("\n"), content.lstrip("\n")
        )

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> NDArray[np.int32]:
        return self.encoder.encode(self.render(messages, tools))

    def extend(
        self, prompt: NDArray[np.int32], sampled: NDArray[np.int32], messages: Sequence[Message]
    ) -> NDArray[np.int32]:
        """The next prompt. Earlier ids are kept as they are; only the new messages are encoded."""
        unclosed = "" if len(sampled) and sampled[-1] == self.end_id else self.end_token
        return np.concatenate(
            [prompt, sampled, self.encoder.encode(unclosed + self.render_after_turn(messages))]
        )

    def parse(self, sampled: NDArray[np.int32], tools: Sequence[Tool] = ()) -> Reply:
        spoken = sampled[:-1] if len(sampled) and sampled[-1] in self.stop_ids else sampled
        return self.parse_text(self.encoder.decode(spoken), tools)

    def parse_text(self, text: str, tools: Sequence[Tool] = ()) -> Reply:
        return tool_calls.parse_reply(text, self._read_call, tools)

    def _prepare(self, message: Message) -> Message:
        message = self._shield(
            message | {"content": message.get("content") or ""}, tags=message["role"] == "tool"
        )
        if self.has_tool_support or not message.get("tool_calls"):
            return message
        calls = [tool_calls.write_hermes_call(call["function"]) for call in message["tool_calls"]]
        return {
            "role": message["role"],
            "content": "\n".join(filter(None, [message["content"], *calls])),
        }

    def _shield(self, value: Any, tags: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                self._shield(key, tags): self._shield(item, tags) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._shield(item, tags) for item in value]
        return self.encoder.shield(value, tags=tags) if isinstance(value, str) else value

    def _apply(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = False,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._template_args,
            )
        except jinja2.TemplateError as error:
            raise CodeScoutError(
                f"The model's chat template refused the conversation: {error}"
            ) from error


def _with_tool_list(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    lines = [f"Tools (call as JSON in {tool_calls.OPEN} tags):"]
    for tool in tools:
        function = tool["function"]
        arguments = ", ".join((function.get("parameters") or {}).get("properties", {}))
        lines.append(f"{function['name']}({arguments}): {function.get('description', '')}")
    if messages[0]["role"] == "system":
        lines.insert(0, messages[0]["content"])
        messages = messages[1:]
    return [{"role": "system", "content": "\n".join(lines)}, *messages]
