"""A chat model rewrites a fix as the report of its symptom."""

import asyncio
import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from codescout_jax.chat.reasoning import without_reasoning
from codescout_jax.curation.drops import Drops
from codescout_jax.curation.history.leaks import Answer
from codescout_jax.curation.history.selection import TaskRow
from codescout_jax.curation.history.texts import Text, usable_texts
from codescout_jax.errors import CodeScoutError, InfrastructureError
from codescout_jax.files import replacing
from codescout_jax.rollout.endpoint import Endpoint
from codescout_jax.rollout.policies import ContextFullError
from codescout_jax.runtime.background import run_coroutine
from codescout_jax.tasks.patches import UnusablePatchError, patched_paths

AT_ONCE = 8
"""Requests in flight. As many failures in a row mean that the server is at fault, not a commit."""

_SECONDS = 600
_NOTES_CHARS = 4_000
_PATCH_CHARS = 12_000
_NO_REPLY = "the endpoint gave no reply"
_PROMPT = """\
A developer fixed a bug. Write the report that a user filed before the fix.

- Give a title line, then two to five sentences: what the user did, what happened, and what should \
have happened.
- The user has not read the source code, and knows neither the cause nor the fix.
- Say only what the notes and the patch support.
- Name no source file, module or private name, and none of these: {secrets}.
- Reply with the report alone.

The developer's notes:
{notes}

The patch:
{patch}"""


class Rewriter:
    """Asks a chat endpoint for each row's report.

    Each reply is kept in `out`, so the same command goes on where it stopped.
    """

    def __init__(self, url: str, model: str, out: Path, min_words: int, drops: Drops) -> None:
        self._endpoint = Endpoint(url, model, {})
        self._model = model
        self._replies = out / ".rewrites" / "v1"
        self._min_words = min_words
        self._drops = drops
        self._failures_in_a_row = 0

    def rewrite(self, rows: Iterator[TaskRow]) -> Iterator[TaskRow]:
        """The rows with the model's text, in order. A real issue is left as it is."""
        while True:
            batch = list(islice(rows, AT_ONCE))
            if not batch:
                return
            try:
                yield from filter(None, run_coroutine(self._rewrite_batch(batch)))
            except CodeScoutError as error:
                raise CodeScoutError(
                    f"{_with_our_flags(error)} The replies so far are kept in {self._replies}: "
                    "run the same command to go on.",
                ) from error

    async def _rewrite_batch(self, batch: list[TaskRow]) -> list[TaskRow | None]:
        await self._endpoint.start()
        try:
            # All are awaited before one's error is raised, so that no reply is paid for twice.
            outcomes = await asyncio.gather(*map(self._rewrite_row, batch), return_exceptions=True)
        finally:
            await self._endpoint.close()
        return [
            self._keep_or_drop(row, outcome) for row, outcome in zip(batch, outcomes, strict=True)
        ]

    def _keep_or_drop(self, row: TaskRow, outcome: TaskRow | BaseException) -> TaskRow | None:
        """The rewritten row, or None once the reason for dropping it is counted."""
        if isinstance(outcome, InfrastructureError):
            self._failures_in_a_row += 1
            if self._failures_in_a_row == AT_ONCE:
                raise outcome
            self._drops.add(_NO_REPLY, f"{row['instance_id']} ({_with_our_flags(outcome)})")
            return None
        if row["text_source"] != "issue":
            self._failures_in_a_row = 0
        if isinstance(outcome, UnusablePatchError):
            example = f"{row['instance_id']} {outcome.detail}".strip()
            self._drops.add(f"after the model's rewrite, {outcome.reason}", example)
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def _rewrite_row(self, row: TaskRow) -> TaskRow:
        if row["text_source"] == "issue":
            return row
        answer = Answer(patched_paths(row["patch"]), row["file_changes"], row["patch"])
        prompt = _PROMPT.format(
            secrets=", ".join(dict.fromkeys([*answer.paths, *answer.definitions()])),
            notes=row["problem_statement"][:_NOTES_CHARS],
            patch=row["patch"][:_PATCH_CHARS],
        )
        key = hashlib.sha256(f"{self._model}\n{prompt}".encode()).hexdigest()
        kept = self._replies / f"{key}.txt"
        if not kept.exists():
            reply = await self._ask(prompt)
            with replacing(kept) as draft:
                draft.write_text(reply, encoding="utf-8", errors="replace")
        text = Text("model", kept.read_text(encoding="utf-8"))
        usable_texts([text], self._min_words, answer)
        marks = {"text_source": text.source, "text_model": self._model}
        return row | {"problem_statement": text.body} | marks

    async def _ask(self, prompt: str) -> str:
        request = {"messages": [{"role": "user", "content": prompt}]}
        try:
            async with asyncio.timeout(_SECONDS):
                completion = await self._endpoint.complete(request)
        except ContextFullError as error:
            raise InfrastructureError("The commit does not fit the model's context.") from error
        except TimeoutError as error:
            raise InfrastructureError(f"The model did not answer in {_SECONDS} s.") from error
        choice = completion.choices[0]
        reply = without_reasoning(choice.message.content or "").strip()
        if not reply or choice.finish_reason not in (None, "stop"):
            raise InfrastructureError(
                f"The reply is empty or cut off (finish_reason: {choice.finish_reason}).",
            )
        return reply


def _with_our_flags(error: Exception) -> str:
    """The endpoint's errors name `codescout eval`'s settings. Name this command's flags."""
    return str(error).replace("eval.endpoint", "--endpoint").replace("model.path", "--model")
