"""What clients send, checked; and the refusal that they get when it is wrong."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MAX_TAGS = 32
MAX_NAME_CHARS = 512
MAX_SCORE = 1e15
_IGNORED_FIELDS = (
    "top_k",
    "min_p",
    "seed",
    "logprobs",
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "response_format",
    "reasoning_effort",
    "chat_template_kwargs",
    "top_logprobs",
    "verbosity",
    "prediction",
    "audio",
    "web_search_options",
)

Model = TypeVar("Model", bound=BaseModel)


class RefusalError(Exception):
    """A request that the proxy turns down, with the status and OpenAI-style body to send."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class TooLongError(RefusalError):
    """A prompt of `tokens`, or more, leaves no room in the context."""

    def __init__(self, context: int, tokens: int, *, at_least: bool = False) -> None:
        # Agents and gateways look for this wording, as well as the code, before they compact.
        message = (
            f"This model's maximum context length is {context} tokens. However, your messages "
            f"resulted in {'over ' if at_least else ''}{tokens} tokens. Shorten them."
        )
        super().__init__(400, "context_length_exceeded", message, "messages")
        self.context = context
        self.tokens = tokens


def _number_as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


def _tags(value: Any) -> Any:
    """`"a=1,b"`, `["a=1", "b"]` and `{"a": 1, "b": true}` are the same tags."""
    if isinstance(value, dict):
        if any(isinstance(item, dict | list) for item in value.values()):
            raise ValueError("a tag's value must be text, a number or a boolean")
        given = {key: item for key, item in value.items() if item is not None and item is not False}
        value = [
            key if item is True else f"{key}={_number_as_text(item)}" for key, item in given.items()
        ]
    elif isinstance(value, str):
        value = [tag for tag in value.split(",") if tag.strip()]
    if isinstance(value, list):
        return [tag.strip() if isinstance(tag, str) else tag for tag in value]
    return [] if value is None else value


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _stops(value: Any) -> Any:
    """An empty string stops nothing."""
    stops = _as_list(value)
    return [stop for stop in stops if stop not in ("", None)] if isinstance(stops, list) else stops


Name = Annotated[
    str, Field(min_length=1, max_length=MAX_NAME_CHARS), BeforeValidator(_number_as_text)
]
Tags = Annotated[list[Name], Field(max_length=MAX_TAGS), BeforeValidator(_tags)]
Count = Annotated[int, Field(strict=True, gt=0)]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The body of `POST /v1/chat/completions`. Fields that we don't know are allowed."""

    model_config = ConfigDict(extra="allow")

    model: Name = "policy"
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: Literal["none", "auto"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    stream: Annotated[bool, Field(strict=True)] | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Annotated[list[Name], Field(max_length=16), BeforeValidator(_stops)] = []
    n: Literal[1] | None = None
    temperature: float | None = None
    top_p: float | None = None
    tags: Tags = []
    _left_out: tuple[str, ...] = ()

    def leaving_out(self, names: Iterable[str]) -> Self:
        """Note what another API's request had, and this one has no place for."""
        self._left_out = tuple(dict.fromkeys(names))
        return self

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.tools and self.functions:
            raise ValueError("give either `tools` or the older `functions`")
        return self

    @property
    def is_older_form(self) -> bool:
        """Whether it gives `functions`, and so reads a reply's `function_call`."""
        return bool(self.functions)

    @property
    def choice(self) -> str | dict[str, Any] | None:
        """`tool_choice`, or its older name."""
        return self.tool_choice or self.function_call

    @property
    def ignored(self) -> list[str]:
        """What it asks for and does not get: training needs plain samples from the policy."""
        names = [name for name in ("temperature", "top_p") if getattr(self, name) is not None]
        names += [name for name in _IGNORED_FIELDS if getattr(self, name, None)]
        if self.choice not in (None, "auto", "none"):
            names.append("tool_choice" if self.tool_choice else "function_call")
        if self.parallel_tool_calls is False:
            names.append("parallel_tool_calls")
        return [*names, *self._left_out]


class _Tagged(BaseModel):
    tags: Tags


class Report(BaseModel):
    """The body of `POST /v1/reports`: one attempt's score, and which calls it made."""

    model_config = ConfigDict(extra="forbid")

    id: Name
    score: Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-MAX_SCORE, le=MAX_SCORE)]
    group: Name | None = None
    receipts: Annotated[list[Name], Field(max_length=10_000), BeforeValidator(_as_list)] = []
    tags: Tags = []
    task: Name | None = None
    parent: Name | None = None
    agent: Name | None = None

    @model_validator(mode="after")
    def _names_its_calls(self) -> Self:
        if bool(self.receipts) == bool(self.tags):
            raise ValueError("a report names its calls with either `receipts` or `tags`")
        self.receipts = sorted(set(self.receipts))
        self.tags = sorted(set(self.tags))
        return self


def read_json(body: bytes) -> dict[str, Any]:
    """A request's body, which must be a JSON object."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        message = f"The body is not valid JSON: {error!s:.200}"
        raise RefusalError(400, "invalid_json", message) from error
    if not isinstance(value, dict):
        raise RefusalError(400, "invalid_json", "The body must be a JSON object.")
    return value


def checked(model: type[Model], value: Any) -> Model:
    """`value` as a `model`, or a refusal that names its first wrong field."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        path = ".".join(map(str, problem["loc"]))
        place = ascii(path)[1:-1][:100]  # The client chose these keys, so escape and shorten them.
        reason = problem["msg"].removeprefix("Value error, ")
        message = f"{place}: {reason}.".removeprefix(": ")
        raise RefusalError(400, "invalid_value", message, place or None) from error


def read_tags(texts: Iterable[str]) -> list[str]:
    """The tags in comma-separated texts, as a URL or a header gives them."""
    return checked(_Tagged, {"tags": ",".join(texts)}).tags
