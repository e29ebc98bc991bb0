"""The episodes that a report shows: a sample, cut to a size that a browser opens at once."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from codescout_jax.analysis.runs import Run, episode_files
from codescout_jax.chat.messages import Message
from codescout_jax.envs.localization.answers import Location, to_levels
from codescout_jax.episodes.forest import common_prefix
from codescout_jax.episodes.records import Call, Episode
from codescout_jax.episodes.store import episodes_in, read_table, skipping_damage
from codescout_jax.runs.folder import VALIDATION

_STEPS_SHOWN = {"rl": 12, VALIDATION: 4}
_EPISODES_A_STEP = 8
_NAMES_A_LEVEL = 100
_SHORTEST_TEXT = 200
_LONGEST_TEXT = 20_000


@dataclass(frozen=True)
class Sample:
    """Some of a run's episodes, as the page's script takes them."""

    episodes: list[dict[str, Any]]
    stored: dict[str, int]
    """How many each readable file holds, by `STAGE STEP`."""


def sample_episodes(
    run: Run, characters: int, marked: Collection[int] = (), whole: Collection[int] = ()
) -> Sample:
    """Each step's worst and best, more of evenly spaced and `marked` steps, and all of `whole`.

    The longest texts lose their middles until the sample has about `characters` in all.
    """
    files = episode_files(run)
    spaced = _evenly_spaced(files)
    skipped = run.curve("train/skipped")
    shown = []
    stored = {}
    # Each kind has a share of its own, so that a long run's extremes don't crowd out the rest.
    blocks: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for (stage, step), path in files.items():
        episodes: list[tuple[int, Episode]] = []
        with_groups = step in marked or (stage, step) in spaced
        with skipping_damage():
            table = read_table(path)
            rows = _chosen_rows(table, with_groups=with_groups, whole=step in whole)
            episodes = list(zip(rows, episodes_in(table, rows), strict=True))
            stored[f"{stage} {step}"] = len(table)
        step_untrained = None
        if stage == VALIDATION:
            step_untrained = "validation"
        elif skipped.get(step):
            step_untrained = "nonfinite_gradient"
        for row, episode in episodes:
            described = _describe(episode, episode.untrained or step_untrained)
            shown.append({"stage": stage, "step": step, "row": row, **described})
            kind = "whole" if step in whole else "groups" if with_groups else "extremes"
            for block in described["blocks"]:
                blocks["patches" if block.get("diff") else kind].append(block)
    kinds = sorted(blocks.values(), key=_length)
    for done, own in enumerate(kinds):  # What a short kind leaves of its share goes to the others.
        _shorten(own, characters // (len(kinds) - done))
        characters -= _length(own)
    return Sample(shown, stored)


def _evenly_spaced(stored: Collection[tuple[str, int]]) -> set[tuple[str, int]]:
    """Some of the stored (stage, step) pairs, from each stage's first to its last."""
    chosen = set()
    for stage, count in _STEPS_SHOWN.items():
        keys = [key for key in stored if key[0] == stage]
        if keys:
            chosen |= {keys[round(place)] for place in np.linspace(0, len(keys) - 1, count)}
    return chosen


def _chosen_rows(stored: pa.Table, *, with_groups: bool, whole: bool) -> list[int]:
    """The worst and the best, one that was lost, and perhaps the most varied groups."""
    table = stored.select(["group", "reward"]).to_pandas()
    if whole:
        return table.index.tolist()
    ranked = table["reward"].dropna().sort_values(kind="stable").index
    rows = {*ranked[:1], *ranked[-1:], *table.index[table["reward"].isna()][:1]}
    if with_groups:
        rewards = table.groupby("group")["reward"]
        order = rewards.std().sort_values(ascending=False, kind="stable").index
        sizes = rewards.size()[order]
        groups = sizes.index[sizes.cumsum() - sizes < _EPISODES_A_STEP]
        rows.update(table.index[table["group"].isin(groups)][: 2 * _EPISODES_A_STEP])
    return sorted(rows)


def _describe(episode: Episode, untrained: str | None) -> dict[str, Any]:
    return {
        "task": episode.task_id,
        "report": episode.info.get("report"),
        "ending": episode.ending.value,
        "reward": episode.reward,
        "parts": episode.reward_parts,
        "advantage": episode.info.get("advantage"),
        "turns": len(episode.calls),
        "tokens": episode.sampled_tokens,
        "untrained": untrained,
        "levels": _levels(episode),
        "blocks": list(_blocks(episode)),
    }


def _levels(episode: Episode) -> list[dict[str, Any]]:
    """For localization: at each level, what was named, what was right, and the F1."""
    if "f1/file" not in episode.stats or "locations" not in episode.info:
        return []
    named = episode.info.get("void", episode.info)["locations"]
    given = to_levels([Location(**entry) for entry in named])
    gold = episode.info.get("gold", {})  # Episodes of the first release lack it.
    return [
        {
            "level": level,
            "given": sorted(getattr(given, f"{level}s"))[:_NAMES_A_LEVEL],
            "right": gold.get(f"{level}s"),
            "f1": episode.stats.get(f"f1/{level}"),
        }
        for level in ("file", "module", "function")
    ]


def _blocks(episode: Episode) -> Iterator[dict[str, Any]]:
    """The transcript, the patch and the outcome. Only a call's own text is marked as sampled."""
    yield from _proxy_turns(episode) if "proxy/forks" in episode.stats else _turns(episode)
    outcome = {
        key: value for key, value in episode.info.items() if key not in ("advantage", "gold")
    }
    if isinstance(outcome.get("patch"), str):
        yield {
            "role": "patch",
            "text": outcome.pop("patch") or "(nothing was changed)",
            "diff": True,
        }
    if outcome:
        yield {"role": "outcome", "text": json.dumps(outcome, ensure_ascii=False)}


def _sampled_block(call: Call) -> dict[str, Any]:
    return {"role": "assistant", "text": call.text, "sampled": len(call.sampled)}


def _proxy_turns(episode: Episode) -> Iterator[dict[str, Any]]:
    """The proxy stores two messages a call: what is new in its prompt, and its reply."""
    before = np.zeros(0, np.int32)
    for call, new in zip(episode.calls, episode.messages[::2], strict=True):
        kept = common_prefix(before, call.prompt)
        role = "prompt"
        if kept < len(before):
            role = f"prompt, rewritten: it keeps the first {kept:,} of {len(before):,} tokens"
        elif kept:
            role = "prompt, continued"
        yield {"role": role, "text": new["content"] or "(nothing was added)"}
        yield _sampled_block(call)
        before = np.concatenate([call.prompt, call.sampled])


def _turns(episode: Episode) -> Iterator[dict[str, Any]]:
    """A call's text is shown in place of its message when the two are sure to match."""
    calls = [_sampled_block(call) for call in episode.calls]
    is_paired = _calls_match_replies(episode)
    for message in episode.messages:
        if is_paired and message.get("role") == "assistant":
            yield calls.pop(0)
        else:
            yield {"role": str(message.get("role")), "text": _message_text(message)}
    # What is left is a call that the context cut short, or all, if they can't be paired.
    yield from calls


def _calls_match_replies(episode: Episode) -> bool:
    replies = sum(message.get("role") == "assistant" for message in episode.messages)
    if len(episode.calls) - replies not in (0, 1):
        return False
    return all(
        common_prefix(before.prompt, after.prompt) == len(before.prompt)
        for before, after in pairwise(episode.calls)
    )


def _message_text(message: Message) -> str:
    parts = (message.get(key) for key in ("reasoning_content", "content", "tool_calls"))
    return "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part)


def _length(blocks: list[dict[str, Any]]) -> int:
    return sum(len(block["text"]) + len(block.get("tail", "")) for block in blocks)


def _shorten(blocks: list[dict[str, Any]], characters: int) -> None:
    """Cut the middles out of the longest texts, in place."""
    lengths = np.array([len(block["text"]) for block in blocks])
    limit = _LONGEST_TEXT
    while limit > _SHORTEST_TEXT and np.minimum(lengths, limit).sum() > characters:
        limit = limit * 4 // 5
    half = limit // 2
    for block in blocks:
        text = block["text"]
        if len(text) > limit:
            block |= {"text": text[:half], "omitted": len(text) - 2 * half, "tail": text[-half:]}
