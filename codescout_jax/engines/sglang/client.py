"""The HTTP routes of one server."""

import base64
import json
import math
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from codescout_jax.errors import InfrastructureError

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
WARM_UP = "warm-up-"
"""How the ids of such requests begin."""
_QUICK_SECONDS = 60.0
_WAYS_TO_SAMPLE = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
)


class ServerError(InfrastructureError):
    """A call failed in a way that another try, or another server, may not."""


class UnreachableError(ServerError):
    """Nothing listens at the address."""


class RefusedError(InfrastructureError):
    """The server understood the call and said no. It would say so again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    """What one call of /generate drew."""

    tokens: list[int]
    logprobs: list[float]
    labels: list[str | None]
    """The `weight_version` that drew each token; None from a server that has no such thing."""
    cached_tokens: int
    routes: bytes = b""
    """If they were asked for, the experts of each token that was read, as int32."""

    @classmethod
    def parse(cls, body: Any) -> "Reply":
        """Raises ValueError for a reply that can't be right.

        An abort is an ordinary reply that holds the tokens so far.
        """
        try:
            tokens = body["output_ids"]
            meta = body["meta_info"]
            scored = meta.get("output_token_logprobs") or []
            if meta["finish_reason"].get("matched") == "NaN happened":
                raise ValueError("the model's output was NaN")
            if [entry[1] for entry in scored] != tokens:
                raise ValueError("its tokens and its log-probabilities do not line up")
            logprobs = [entry[0] for entry in scored]
            if not all(value is not None and math.isfinite(value) for value in logprobs):
                raise ValueError("a log-probability is not finite")
            labels = [meta.get("weight_version")] * len(tokens)
            for span in meta.get("weight_versions") or ():
                for position in range(span["start"], min(span["end"], len(tokens))):
                    labels[position] = span["version"]
            routes = base64.b64decode(meta.get("routed_experts") or "")
            return cls(tokens, logprobs, labels, meta.get("cached_tokens") or 0, routes)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not in SGLang's form ({error!r})") from error


class Client:
    """The connection to one server.

    Closing it fails every call in flight, which is how requests leave a server that hangs.
    """

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self._is_jax = False  # Known after `describe`.
        self._admin = {"Authorization": f"Bearer {key}"} if key else {}
        # The server drops a connection that has been idle for 5 s. Closing sooner avoids a race.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector)

    async def generate(
        self,
        rid: str,
        prompt: list[int],
        sampling: dict[str, Any],
        adapter: str | None = None,
        routes_from: int | None = None,
    ) -> Reply:
        """Continue the prompt. `rid` is the request's id, by which `abort` finds it."""
        request = {
            "rid": rid,
            "input_ids": prompt,
            "sampling_params": sampling,
            "return_logprob": True,
            **_naming(adapter),
        }
        if routes_from is not None:
            request |= {"return_routed_experts": True, "routed_experts_start_len": routes_from}
        # No time limit: a long queue is no fault, and a server that hangs is found by its health.
        body = await self._call("/generate", request, seconds=None)
        try:
            return Reply.parse(body)
        except ValueError as error:
            raise ServerError(
                f"The SGLang server at {self.url} sent an unusable reply: {error}."
            ) from error

    async def warm_up(self, seconds: float) -> None:
        """Sample in each way that a run may, since the first use of each compiles a kernel."""
        for sampling in _WAYS_TO_SAMPLE:
            request = {
                "rid": f"{WARM_UP}{uuid.uuid4().hex}",
                "input_ids": [1, 2, 3],
                "sampling_params": {"max_new_tokens": 2, "ignore_eos": True, **sampling},
                "return_logprob": True,
            }
            await self._call("/generate", request, seconds=seconds)

    async def score(
        self, tokens: list[int], seconds: float, adapter: str | None = None
    ) -> list[float]:
        """The log-probability of each token after the first."""
        request = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
            **_naming(adapter),
        }
        body = await self._call("/generate", request, seconds=seconds)
        scored = body["meta_info"]["input_token_logprobs"]
        return [math.nan if entry[0] is None else entry[0] for entry in scored[1:]]

    async def abort(self, rid: str | None = None) -> None:
        """One request, or all of them."""
        await self._call("/abort_request", {"rid": rid} if rid else {"abort_all": True}, admin=True)

    async def load(self, folder: Path, label: str, seconds: float) -> None:
        """Have the server read the weights in `folder` as version `label`, and empty its cache."""
        request = {
            "model_path": str(folder),
            "weight_version": label,
            "abort_all_requests": True,
            "flush_cache": False,
        }
        await self._call("/update_weights_from_disk", request, admin=True, seconds=seconds)
        # The update's own flush fails if anything is running, even a health check.
        # This one waits for the server to be idle.
        await self._call(f"/flush_cache?timeout={_QUICK_SECONDS / 2:g}", {}, admin=True)

    async def load_adapter(self, folder: Path, name: str, seconds: float) -> None:
        """Requests that name it then use it. They share no cached prefix with any others."""
        request = {"lora_name": name, "lora_path": str(folder)}
        await self._call("/load_lora_adapter", request, admin=True, seconds=seconds)

    async def unload_adapter(self, name: str) -> None:
        """Free its memory."""
        await self._call("/unload_lora_adapter", {"lora_name": name}, admin=True)

    async def weight_version(self) -> str | None:
        """The label of the weights that it holds."""
        return (await self._call("/model_info")).get("weight_version")

    async def resume(self) -> None:
        """End a pause, if the server is in one."""
        await self._call("/continue_generation", {}, admin=True)

    async def check_health(self, seconds: float) -> None:
        """Returns once the server has made a token for anyone.

        For sglang-jax, it returns once the scheduler answers.
        """
        # sglang-jax dies when its own health request shares a batch with one that asks for
        # log-probabilities.
        route = "/get_server_info" if self._is_jax else "/health_generate"
        await self._call(route, seconds=seconds)

    async def describe(self) -> dict[str, Any]:
        """The server's flags and limits, and under `model` what it holds now."""
        try:
            model = await self._call("/model_info")
            server = await self._call("/server_info")
        except RefusedError as error:
            if error.status != 404:
                raise
            model = await self._call("/get_model_info")
            server = await self._call("/get_server_info")
            self._is_jax = True
        are_objects = isinstance(model, dict) and isinstance(server, dict)
        if not are_objects or "max_req_input_len" not in server:
            raise RefusedError(
                f"{self.url} is not an SGLang server. Name each server itself, not a router.", 200
            )
        return {**server, "model": model}

    async def close(self) -> None:
        await self._session.close()

    async def _call(
        self,
        route: str,
        request: Any = None,
        *,
        admin: bool = False,
        seconds: float | None = _QUICK_SECONDS,
    ) -> Any:
        where = f"The SGLang server at {self.url}"
        if self._session.closed:
            raise ServerError(f"{where} was taken out of service.")
        try:
            async with self._session.request(
                "GET" if request is None else "POST",
                self.url + route,
                json=request,
                headers=self._admin if admin else None,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_QUICK_SECONDS),
                allow_redirects=False,
            ) as response:
                status = response.status
                text = await response.text(errors="replace")
        except aiohttp.ClientConnectorError as error:
            reason = error.strerror or error
            raise UnreachableError(f"{where} can't be reached: {reason}.") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "timed out"
            raise ServerError(f"{where} did not answer {route}: {reason}.") from error
        if status in (401, 403):
            raise RefusedError(
                f"{where} refused {route} ({status}). "
                f"Set {KEY_VARIABLE} to the same key for it and for this command.",
                status,
            )
        if status != 200:
            message = f"{where} answered {route} with {status}: {text[:500] or 'no reason given'}"
            if status >= 500 or status == 429:
                raise ServerError(message)
            raise RefusedError(message, status)
        try:
            return json.loads(text)
        except ValueError:
            return text


def _naming(adapter: str | None) -> dict[str, str]:
    return {"lora_path": adapter} if adapter else {}
