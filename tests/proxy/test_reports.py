import asyncio
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from codescout_jax.errors import CodeScoutError
from tests.proxy.helpers import report_ids, serving, sync, user

OK = 3
"""The tokens of the default reply."""


@sync
async def test_tags_by_url_header_and_body_are_the_same(tmp_path):
    async with serving(tmp_path) as client:
        body = {"messages": user("hi")}
        await client.post("/tags/try=1,task=a%2Fb/v1/chat/completions", body)
        await client.post(
            "/v1/chat/completions", body, headers={"X-CodeScout-Tags": "try=1, task=a/b"}
        )
        await client.post(
            "/tags/try=1/v1/chat/completions", body | {"tags": {"task": "a/b", "helper": False}}
        )
        await client.chat(tags=["try=1", "task=a/b", "helper"])
        await client.chat(tags="try=1,task=other")
        code, filed = await client.report("r", group=None, tags={"try": 1, "task": "a/b"})
        assert (code, filed["calls"], filed["group"]) == (200, 4, "task=a/b")
        await client.attempt("other", group=None, task="a/b")
        [group] = await client.step(0)
        assert [(episode.task_id, len(episode.calls)) for episode in group.episodes] == [
            ("a/b", 3),
            ("a/b", 1),
        ]
        assert group.discarded == {"helper": OK}
        assert (await client.status())["calls"] == {
            "total": 6,
            "trained": 4,
            "waiting": 1,
            "dropped": {"helper": 1},
        }


@sync
async def test_a_report_counts_once_and_a_call_has_one_report(tmp_path):
    async with serving(tmp_path) as client:
        first, second = [(await client.chat(tags="t"))["id"] for _ in range(2)]
        for (code, body), expected in [
            (
                await client.report("a", receipts=[first, "chatcmpl-none"]),
                (422, "no_matching_calls"),
            ),
            (await client.report("a", tags=["t", "none"]), (422, "no_matching_calls")),
            (await client.report("a", tags="t", group=None), (422, "no_group")),
            (await client.report("a"), (400, "invalid_value")),
            (await client.report("a", True, tags="t"), (400, "invalid_value")),
        ]:
            assert (code, body["error"]["code"]) == expected
        twice = await asyncio.gather(
            *(client.report("a", 1, receipts=[first, second]) for _ in range(2))
        )
        assert sorted((code, body["duplicate"]) for code, body in twice) == [
            (200, False),
            (200, True),
        ]
        assert (await client.report("a", 1.0, receipts=[second, first]))[1]["duplicate"]
        for (code, body), name in [
            (await client.report("a", 0, receipts=[first, second]), "report_conflict"),
            (await client.report("b", receipts=[second]), "already_reported"),
            (await client.report("b", tags="t"), "already_reported"),
        ]:
            assert (code, body["error"]["code"]) == (409, name)

        late = (await client.chat(tags="t"))["id"]
        assert (await client.report("b", tags="t"))[1]["calls"] == 1
        [group] = await client.step(0)
        assert [episode.info["receipts"] for episode in group.episodes] == [[first, second], [late]]
        assert (await client.report("a", 1, receipts=[first, second]))[1]["duplicate"]


@pytest.mark.parametrize(
    ("group_by", "key"),
    [
        ("task", "task=t"),
        ("parent", "parent=p"),
        ("release", "release=3"),
        ("agent", "agent=a,release=3"),
    ],
)
@sync
async def test_grouping(tmp_path, group_by, key):
    async with serving(tmp_path, f"env.group_by={group_by}", step=3) as client:
        await client.chat(tags="x,agent=a")
        await client.publish(4)
        await client.chat(tags="x,task=t")
        assert (await client.report("r", group=None, tags="x", parent="p"))[1]["group"] == key


@sync
async def test_groups_that_never_fill_are_warned_of(tmp_path, caplog):
    async with serving(tmp_path, "env.group_by=parent") as client:
        for commit in range(4):
            assert not (await client.status())["warnings"]
            await client.attempt(f"r{commit}", group=None, parent=commit)
        status = await client.status()
        assert status["groups"]["waiting"] == 4
        assert "not filling" in status["warnings"][0]
        waiting = asyncio.create_task(client.proxy.take(0))
        while "not filling" not in caplog.text:
            await asyncio.sleep(0.02)
        await client.pair("g")
        await waiting
        assert not (await client.status())["warnings"]


@sync
async def test_straddling_attempts_are_kept_and_older_ones_are_counted(tmp_path):
    async with serving(tmp_path, "rollout.max_staleness=1", "rollout.group_size=3") as client:

        async def fill(group, count):
            for number in range(count):
                await client.attempt(f"{group}{number}", number, group)

        for tag in ("straddles", "slow", "forgotten", "late"):
            await client.chat(tags=tag)
        await fill("never", 1)
        await fill("a", 3)
        await client.step(0)

        await client.chat(tags="straddles")
        await client.report("straddles", group="b", tags="straddles")
        await fill("b", 2)
        [group] = await client.step(1)
        assert [call.versions[0] for call in group.episodes[0].calls] == [0, 1]

        await client.chat(tags="slow")
        await client.report("slow", group="c", tags="slow")
        await fill("c", 2)
        [group] = await client.step(2)
        assert report_ids([group]) == ["c0", "c1"]
        assert group.discarded == {"stale": 2 * OK, "unreported": 2 * OK, "group_unfilled": OK}

        code, body = await client.report("late", tags="late")
        assert (code, body["dropped"]) == (200, "stale")
        assert (await client.status())["reports"]["dropped"] == {"stale": 2, "group_unfilled": 1}


@pytest.mark.parametrize("seed", range(4))
@sync
async def test_whatever_the_crashes_each_call_is_accounted_for_once(tmp_path, seed):
    """Random traffic, checkpoints and restarts. `history` is what a run's metrics would hold."""
    random, history, saved, made = np.random.default_rng(seed), {}, 0, 0
    for _ in range(5):
        async with serving(tmp_path, "rollout.max_staleness=1", step=saved) as client:
            status = await client.status()
            assert status["calls"]["total"] == made
            assert status["calls"]["trained"] == 2 * saved
            for batch in range(saved, saved + random.integers(1, 4)):
                for _ in range(random.integers(3)):
                    await client.attempt(f"r{made}", group=str(random.integers(3)))
                    made += 1
                await client.pair(f"r{made}-")
                made += 2
                [group] = await client.step(batch)
                assert all(
                    batch - 1 <= episode.calls[0].versions[0] <= batch for episode in group.episodes
                )
                taken = report_ids([group]), group.discarded
                assert history.setdefault(batch, taken) == taken
                if random.random() < 0.3:
                    saved = batch + 1
                    (tmp_path / "checkpoints" / str(saved)).mkdir(parents=True)
                else:
                    (tmp_path / "checkpoints" / f"{batch + 1}.orbax-checkpoint-tmp").mkdir(
                        parents=True, exist_ok=True
                    )
            status = await client.status()
    assert max(Counter(name for names, _ in history.values() for name in names).values()) == 1
    assert sum((lost for _, lost in history.values()), Counter()) <= Counter(
        status["tokens"]["dropped"]
    )


@sync
async def test_going_back_past_a_freed_checkpoint_drops_what_its_weights_drew(tmp_path):
    async with serving(tmp_path) as client:
        await client.pair("a")
        await client.step(0)
        (tmp_path / "checkpoints" / "1").mkdir(parents=True)
        await client.pair("b")
        await client.step(1)
    shutil.rmtree(tmp_path / "checkpoints")
    async with serving(tmp_path) as client:
        await client.pair("c")
        [group] = await client.step(0)
        assert (report_ids([group]), group.discarded) == (["c0", "c1"], {"rolled_back": 4 * OK})


@sync
async def test_storage_grows_with_distinct_tokens_and_has_a_cap(tmp_path):
    random = np.random.default_rng(0)
    async with serving(tmp_path, f"proxy.max_storage_gb={300 / 2**20}") as client:
        empty, messages, prompts = (await client.status())["storage_bytes"], [], []
        for _ in range(30):
            messages += user(random.bytes(400).hex())
            answer = await client.chat(messages, tags="long")
            messages.append(answer["choices"][0]["message"])
            prompts.append(answer["usage"]["prompt_tokens"])
        assert (await client.status())["storage_bytes"] - empty < 7 * prompts[-1] < sum(prompts)

        other = await client.chat(random.bytes(16000).hex())
        code, body = await client.post("/v1/chat/completions", {"messages": user("hi")})
        assert (code, body["error"]["code"]) == (507, "storage_full")
        await client.report("a", tags="long")
        await client.report("b", receipts=[other["id"]])
        [group] = await client.step(0)
        for call, request in zip(group.episodes[0].calls, client.engine.requests[:30], strict=True):
            np.testing.assert_array_equal(call.prompt, request.prompt)

        (tmp_path / "checkpoints" / "1").mkdir(parents=True)
        waiting = asyncio.create_task(client.proxy.take(1))
        while (await client.status())["storage_bytes"] > 2 * empty:
            await asyncio.sleep(0.02)
        await client.pair("c")
        assert report_ids(await waiting) == ["c0", "c1"]


@sync
async def test_a_store_from_other_settings_or_a_newer_release_is_refused(tmp_path):
    async def refused(why, *overrides):
        with pytest.raises(CodeScoutError, match=why):
            async with serving(tmp_path, *overrides):
                pass

    async with serving(tmp_path) as client:
        await client.chat()
    await refused("another rollout.temperature", "rollout.temperature=0.5")
    path = tmp_path / "proxy" / "calls.sqlite"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    await refused("Upgrade")
    path.write_text("not a database" * 100)
    await refused("Can't read")
