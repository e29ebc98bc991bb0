"""A model's own chat template, probed to learn how a turn ends and how tools are written."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from codescout_jax.chat import call_formats, tool_calls
from codescout_jax.chat.encoding import Encoder
from codescout_jax.chat.messages import Message, Reply, Tool, ToolCall
from codescout_jax.chat.model_files import declared_stop_ids, load_tokenizer
from codescout_jax.chat.reasoning import ends_inside_thinking, join_reasoning, opens_thinking
from codescout_jax.errors import CodeScoutError

logger = logging.getLogger(__name__)

_MARK = "PROBE7f3a91"
_ASK: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
_LLAMA_END = "<|eot_id|>"
_LLAMA_CALL_END = "<|eom_id|>"
_HEADER_TOKENS = 32  # Enough of a prompt's end to hold a think tag, even spelled byte by byte.


class Chat:
    """Turns messages into a model's prompts, and its sampled ids into replies."""

    def __init__(
        self,
        tokenizer: Any,
        template_args: dict[str, Any] | None = None,
        stop_ids: Sequence[int] = (),
    ) -> None:
        if not tokenizer.chat_template:
            raise CodeScoutError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model."
            )
        self._tokenizer = tokenizer
        self._template_args = template_args or {}
        self.encoder = Encoder(tokenizer.backend_tokenizer)

        conversation = self._apply([_ASK, _ANSWER, _ASK])
        self._before_turn, _, self._after_turn = conversation.partition(_MARK)
        end = self.encoder.special.match(self._after_turn)
        if not end:
            raise CodeScoutError(
                f"The chat template of {tokenizer.name_or_path} ends a turn with no special token."
            )
        self.end_token = end[0]
        has_newline = self._after_turn.startswith("\n", end.end())
        self.turn_closing = self.end_token + ("\n" if has_newline else "")
        """The end token, with the newline after it where the template has one."""
        self.end_id = self.encoder.token_id(self.end_token)
        self.stop_ids = tuple(sorted({self.end_id, tokenizer.eos_token_id, *stop_ids} - {None}))

        function = {
            "name": "probe",
            "description": _MARK,
            "parameters": {"type": "object", "properties": {}},
        }
        called = Reply(tool_calls=(ToolCall("called", {}),)).message()
        probe = self._apply([_ASK, called], [{"type": "function", "function": function}])
        self.has_tool_support = _MARK in probe and call_formats.OPEN in probe
        """Without it, tools are listed in the system message and calls are written Hermes-style."""
        self._call_format: call_formats.CallFormat = call_formats.hermes
        if self.has_tool_support and "<function=called>" in probe:
            self._call_format = call_formats.qwen3_coder
        elif not self.has_tool_support and (self.end_token == _LLAMA_END or '"called"' in probe):
            self._call_format = call_formats.llama

    @classmethod
    def load(cls, folder: Path, template_args: dict[str, Any] | None = None) -> "Chat":
        """From the tokenizer files in a model's folder."""
        tokenizer = load_tokenizer(folder)
        chat = cls(tokenizer, template_args, declared_stop_ids(folder, tokenizer))
        if not chat.has_tool_support:
            logger.info(
                "This chat template has no <tool_call> format; "
                "any tools are listed in the system message."
            )
        return chat

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt for the next assistant turn, as shielded text."""
        prepared = [self._prepare(message) for message in messages]
        tools = self._shield(list(tools))
        if tools and not self.has_tool_support:
            prepared = _with_tool_list(prepared, tools)
            tools = ()
        if not all(map(_has_properties, tools)) and self._needs_properties:
            tools = [_with_properties(tool) for tool in tools]
        return self._apply(prepared, tools, add_generation_prompt=True)

    def render_after_turn(self, messages: Sequence[Message]) -> str:
        """What follows an assistant's end token: these messages, then its next turn's header."""
        text = self.render([_ASK, _ANSWER, *messages])
        return text.partition(_MARK + self.end_token)[2]

    def render_turn(self, message: Message) -> str:
        """An assistant turn as the model would write it: with thinking, no header or end token."""
        content = self._shield(message.get("content") or "")
        if message.get("tool_calls"):
            stand_in = {
                "role": "assistant",
                "content": content and _MARK,
                "tool_calls": message["tool_calls"],
            }
            text = self._apply([_ASK, self._prepare(stand_in), _ASK])
            turn = text[len(self._before_turn) : -len(self._after_turn)]
            content = turn.replace(_MARK, content, 1)
        reasoning = message.get("reasoning_content")
        if reasoning is None or opens_thinking(content):
            return content
        return join_reasoning(self._shield(reasoning), content)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> NDArray[np.int32]:
        """The prompt for the next assistant turn, as ids."""
        return self.encoder.encode(self.render(messages, tools))

    def extend(
        self, prompt: NDArray[np.int32], sampled: NDArray[np.int32], messages: Sequence[Message]
    ) -> NDArray[np.int32]:
        """The next prompt. Earlier ids are kept as they are; only the new messages are encoded."""
        is_closed = self.encoder.decode(sampled[-1:]) in (self.end_token, _LLAMA_CALL_END)
        closing = "" if is_closed else self.end_token
        new = self.encoder.encode(closing + self.render_after_turn(messages))
        return np.concatenate([prompt, sampled, new])

    def without_stop(self, sampled: NDArray[np.int32]) -> NDArray[np.int32]:
        """The sampled ids without the stop token that ended them, if one did."""
        has_stopped = len(sampled) and sampled[-1] in self.stop_ids
        return sampled[:-1] if has_stopped else sampled

    def parse(
        self,
        sampled: NDArray[np.int32],
        tools: Sequence[Tool] = (),
        prompt: NDArray[np.int32] | None = None,
    ) -> Reply:
        """The reply that the sampled ids spell. `tools` gives the types of arguments.

        `prompt` tells whether the reply begins inside a think block. Without it, that is guessed.
        """
        thinking = None
        if prompt is not None:
            thinking = ends_inside_thinking(self.encoder.decode(prompt[-_HEADER_TOKENS:]))
        text = self.encoder.decode(self.without_stop(sampled))
        return tool_calls.parse_reply(text, self._call_format, tools, thinking)

    def parse_text(self, text: str, tools: Sequence[Tool] = ()) -> Reply:
        """The content and calls of an answer: a text without its reasoning and its end token."""
        return tool_calls.parse_answer(text, self._call_format, tools)

    def digest(self) -> bytes:
        """Of all that decides a conversation's ids: the tokenizer, the template, and our code."""
        facts = [
            self._tokenizer.chat_template,
            self._tokenizer.special_tokens_map,
            self._template_args,
            self.render([_ASK]),  # Some templates print the date.
            [version(name) for name in ("transformers", "tokenizers", "jinja2")],
        ]
        digest = hashlib.sha256(ascii(facts).encode())
        digest.update(self.encoder.tokenizer.to_str().encode())
        for source in sorted(Path(__file__).parent.glob("*.py")):
            digest.update(source.read_bytes())
        return digest.digest()

    @cached_property
    def _needs_properties(self) -> bool:
        """Whether the template fails on a function that declares no parameters."""
        try:
            self._apply([_ASK], [{"type": "function", "function": {"name": "probe"}}])
        except (CodeScoutError, TypeError):
            return True
        return False

    def _prepare(self, message: Message) -> Message:
        message = message | {"content": message.get("content") or ""}
        message = self._shield(message, tags=message["role"] == "tool")
        if self.has_tool_support or not message.get("tool_calls"):
            return message
        calls = [call_formats.write_hermes_call(call["function"]) for call in message["tool_calls"]]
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


def _has_properties(tool: Tool) -> bool:
    parameters = tool["function"].get("parameters") or {}
    return parameters.get("properties") is not None


def _with_properties(tool: Tool) -> Tool:
    parameters = tool["function"].get("parameters") or {"type": "object"}
    parameters = parameters | {"properties": parameters.get("properties") or {}}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _with_tool_list(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    lines = [f"Tools (call as JSON in {call_formats.OPEN} tags):"]
    for tool in tools:
        function = tool["function"]
        arguments = ", ".join((function.get("parameters") or {}).get("properties") or {})
        lines.append(f"{function['name']}({arguments}): {function.get('description', '')}")
    if messages[0]["role"] == "system":
        lines.insert(0, messages[0]["content"])
        messages = messages[1:]
    return [{"role": "system", "content": "\n".join(lines)}, *messages]
