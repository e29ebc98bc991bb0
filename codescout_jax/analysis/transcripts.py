"""The episodes that a report shows: a sample of a run's, cut to a size that a browser opens at once."""

import json
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from codescout_jax.analysis.runs import Run, episode_files
from codescout_jax.episodes.forest import common_prefix
from codescout_jax.episodes.records import Episode
from codescout_jax.episodes.store import read_groups, read_table

_STEPS = {"rl": 12, "eval": 4}
_EPISODES_A_STEP = 8
_SHORTEST_TEXT, _LONGEST_TEXT = 200, 20_000


def sample_episodes(
    run: Run, characters: int, marked: Collection[int] = (), whole: Collection[int] = ()
) -> list[dict[str, Any]]:
    """A few episodes of evenly spaced steps and of the `marked` ones, and all those of the steps in `whole`.

    The longest texts lose their middles until the sample has about `characters` in all.
    """
    files, skipped = episode_files(run), run.curve("train/skipped")
    chosen = {key for key in files if key[1] in marked or key[1] in whole}
    for stage, count in _STEPS.items():
        if keys := [key for key in files if key[0] == stage]:
            chosen |= {keys[round(place)] for place in np.linspace(0, len(keys) - 1, count)}
    shown = []
    for (stage, step), path in files.items():
        if (stage, step) in chosen:
            unused = (
                "validation"
                if stage == "eval"
                else "nonfinite_gradient"
                if skipped.get(step)
                else None
            )
            groups = read_groups(path, None if step in whole else _telling_groups(path))
            episodes = [episode for group in groups for episode in group.episodes]
            for episode in episodes if step in whole else episodes[: 2 * _EPISODES_A_STEP]:
                shown.append(
                    {
                        "stage": stage,
                        "step": step,
                        **_describe(episode, episode.untrained or unused),
                    }
                )
    _shorten([block for episode in shown for block in episode["blocks"]], characters)
    return shown


def _telling_groups(path: Path) -> list[int]:
    """Whole groups, those whose rewards differ most first."""
    groups = read_table(path, ["group", "reward"]).to_pandas().groupby("group")["reward"]
    sizes = groups.size()[groups.std().sort_values(ascending=False, kind="stable").index]
    return sizes.index[sizes.cumsum() - sizes < _EPISODES_A_STEP].tolist()


def _describe(episode: Episode, untrained: str | None) -> dict[str, Any]:
    return {
        "task": episode.task_id,
        "ending": episode.ending.value,
        "reward": episode.reward,
        "parts": episode.reward_parts,
        "advantage": episode.info.get("advantage"),
        "turns": len(episode.calls),
        "tokens": episode.sampled_tokens,
        "untrained": untrained,
        "blocks": list(_blocks(episode)),
    }


def _blocks(episode: Episode) -> Iterator[dict[str, Any]]:
    """Only a call's own text is marked as sampled. It stands in for its message when the two are sure to match."""
    calls = [
        {"role": "assistant", "text": call.text, "sampled": len(call.sampled)}
        for call in episode.calls
    ]
    replies = [
        message.get("content") for message in episode.messages if message.get("role") == "assistant"
    ]
    one_chain = len(calls) - len(replies) in (0, 1) and all(
        common_prefix(before.prompt, after.prompt) == len(before.prompt)
        for before, after in pairwise(episode.calls)
    )
    paired = one_chain or replies == [call.text for call in episode.calls]
    for message in episode.messages:
        if paired and message.get("role") == "assistant":
            yield calls.pop(0)
        else:
            parts = (message.get(key) for key in ("reasoning_content", "content", "tool_calls"))
            text = "\n".join(
                part if isinstance(part, str) else json.dumps(part) for part in parts if part
            )
            yield {"role": str(message.get("role")), "text": text}
    yield from calls  # one that the context cut short, or those of an agent that rewrote its history
    if info := {key: value for key, value in episode.info.items() if key != "advantage"}:
        yield {"role": "outcome", "text": json.dumps(info, ensure_ascii=False)}


def _shorten(blocks: list[dict[str, Any]], characters: int) -> None:
    lengths, limit = np.array([len(block["text"]) for block in blocks]), _LONGEST_TEXT
    while limit > _SHORTEST_TEXT and np.minimum(lengths, limit).sum() > characters:
        limit = limit * 4 // 5
    for block in blocks:
        if len(text := block["text"]) > limit:
            half = limit // 2
            block |= {"text": text[:half], "omitted": len(text) - 2 * half, "tail": text[-half:]}
