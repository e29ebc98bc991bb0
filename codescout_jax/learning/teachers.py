"""On-policy distillation: a frozen teacher scores the student's own tokens, in their contexts."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential
from tokenizers import Tokenizer

from codescout_jax.config.model import ModelSettings
from codescout_jax.config.training import OptimizerSettings, TrainerSettings
from codescout_jax.episodes.records import Call, Episode, Ids
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.learning.learner import Scorer
from codescout_jax.learning.packing import Packed, for_each_target
from codescout_jax.learning.step import Compute, Method
from codescout_jax.models.load import load_model
from codescout_jax.models.sharding import check_divisible
from codescout_jax.models.source import ModelSource
from codescout_jax.runtime import hosts
from codescout_jax.runtime.background import run_coroutine

_REQUESTS_AT_ONCE = 64
_PROBE = "def größe(x):\n    return x**2  # 大小 1234"


class LocalTeacher:
    """A model on the trainer's devices. It reads the very rows that the student does."""

    def __init__(self, name: str, student: ModelSource, context: int) -> None:
        settings = ModelSettings(path=name, compute_dtype=student.settings.compute_dtype)
        self._source = ModelSource.open(settings, weights=False)
        self._source.config.check_context(context)
        theirs = _tokenizer(self._source.folder).get_vocab()
        ours = _tokenizer(student.folder).get_vocab()
        differing = sorted(ours.items() - theirs.items(), key=lambda entry: entry[1])
        if differing:
            raise _other_vocabulary(name, f"it lacks {differing[0][0]!r} as id {differing[0][1]}")
        if self._source.config.vocab_size < student.config.vocab_size:
            raise _other_vocabulary(name, "it has fewer outputs")

    def load(self, student: Compute, trainer: TrainerSettings, context: int) -> None:
        """Every host calls it."""
        source = ModelSource.open(self._source.settings)
        check_divisible(source.config, student.mesh)
        compute = Compute.choose(student.mesh, source.config, source.settings, trainer, context)
        compute = replace(compute, layout=student.layout).tried(source.config)
        if any(budget.tokens % compute.kernels.tile for budget in student.layout.budgets):
            raise CodeScoutError(
                "The teacher's kernels don't fit the student's rows. Set trainer.kernels=xla."
            )
        if source.config.recurrence and student.layout.budgets[0].leaves is None:
            raise CodeScoutError(
                "distill.teacher has recurrent layers and the student has none, so it can't read "
                "the student's rows. Serve it with SGLang, and give its URL."
            )
        model = load_model(source, student.mesh, frozen=True)
        self._scorer = Scorer(compute, model, Method.sft(OptimizerSettings()))

    def __call__(self, packed: Packed) -> np.ndarray:
        """[rows, targets]"""
        return self._scorer.logprobs(packed.forest._replace(routes=None))


class ServerTeacher:
    """An SGLang server."""

    def __init__(self, url: str, student: ModelSource) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        tokenizer = _tokenizer(student.folder)
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        text = _PROBE + "".join(added)
        ours = tokenizer.encode(text).ids
        [scored] = hosts.from_leader(lambda: run_coroutine(self._score([{"text": text}])))
        if [entry[1] for entry in scored] != ours:
            raise _other_vocabulary(url, "it gives a sample of text other ids")

    def load(self, student: Compute, trainer: TrainerSettings, context: int) -> None:
        """The server has its weights."""

    def __call__(self, packed: Packed) -> np.ndarray:
        """[rows, targets]"""
        logprobs = hosts.from_leader(lambda: self._logprobs(packed.update.episodes))
        return for_each_target(packed.forest, logprobs)

    def _logprobs(self, episodes: list[Episode]) -> list[np.ndarray]:
        sequences: list[Ids] = []
        places = []
        for episode in episodes:
            own: list[tuple[int, Call]] = []
            # A call that the next one goes on from is scored within that one.
            for call in reversed(episode.calls):
                ids = np.concatenate([call.prompt, call.sampled])
                if not own or not np.array_equal(sequences[-1][: len(ids)], ids):
                    sequences.append(ids)
                own.append((len(sequences) - 1, call))
            places.append(own[::-1])
        scored = run_coroutine(self._score([{"input_ids": ids.tolist()} for ids in sequences]))

        def of_call(index: int, call: Call) -> list[float]:
            entries = scored[index][len(call.prompt) :][: len(call.sampled)]
            if [entry[1] for entry in entries] != call.sampled.tolist():
                raise CodeScoutError(f"The teacher at {self._url} scored other tokens than it got.")
            return [entry[0] for entry in entries]

        return [np.concatenate([of_call(*place) for place in own]) for own in places]

    async def _score(self, inputs: list[dict[str, Any]]) -> list[list[Any]]:
        """For each input, each token's log-probability and id."""
        fields = {"return_logprob": True, "logprob_start_len": 0}
        fields_and_limit = fields | {"sampling_params": {"max_new_tokens": 0}}
        connector = aiohttp.TCPConnector(limit=_REQUESTS_AT_ONCE)
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=1800)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

            async def post(body: dict[str, Any]) -> list[Any]:
                try:
                    async with session.post(f"{self._url}/generate", json=body) as response:
                        if 400 <= response.status < 500:
                            said = (await response.text(errors="replace"))[:300]
                            raise CodeScoutError(f"The teacher at {self._url} refuses: {said}")
                        response.raise_for_status()
                        return (await response.json())["meta_info"]["input_token_logprobs"]
                except (aiohttp.ClientError, TimeoutError, KeyError) as error:
                    raise InfrastructureError(
                        f"distill.teacher: no SGLang server answers at {self._url} ({error})."
                    ) from error

            def retrying() -> AsyncRetrying:
                return AsyncRetrying(
                    retry=retry_if_exception_type(InfrastructureError),
                    stop=stop_after_attempt(4),
                    wait=wait_exponential(0.5),
                    reraise=True,
                )

            bodies = (own | fields_and_limit for own in inputs)
            return await asyncio.gather(*(retrying()(post, body) for body in bodies))


Teacher = LocalTeacher | ServerTeacher


def find_teacher(name: str, student: ModelSource, context: int) -> Teacher:
    """Checked against the student, with no weights loaded yet."""
    if name.startswith(("http://", "https://")):
        return ServerTeacher(name, student)
    return LocalTeacher(name, student, context)


def _tokenizer(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder).backend_tokenizer


def _other_vocabulary(name: str, sign: str) -> CodeScoutError:
    return CodeScoutError(
        f"distill.teacher: {name} has another vocabulary than the student ({sign}). "
        "Use a teacher of the same family."
    )
