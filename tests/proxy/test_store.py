import sqlite3
from contextlib import closing

import pytest

from codescout_jax.errors import CodeScoutError
from tests.proxy.helpers import report_ids, serving, sync, user

PAGE = 4096


async def recorded(folder):
    async with serving(folder) as client:
        await client.pair("a long name " * 20)
    return folder / "proxy" / "calls.sqlite"


async def refused(folder, why):
    with pytest.raises(CodeScoutError, match=why):
        async with serving(folder):
            pass


@sync
async def test_a_store_with_any_page_zeroed_or_cut_off_is_named_with_its_cure(tmp_path):
    path = await recorded(tmp_path)
    whole = path.read_bytes()
    damaged = [bytes(len(whole)), whole[:50], whole[: len(whole) // 2], whole[:-PAGE]]
    for start in range(0, len(whole), PAGE):
        damaged.append(whole[:start] + bytes(PAGE) + whole[start + PAGE :])
    for content in damaged:
        path.write_bytes(content)
        await refused(tmp_path, r"Can't read .*calls\.sqlite.*Restore it")


@sync
async def test_an_emptied_store_or_log_is_not_taken_for_a_new_one(tmp_path):
    path = await recorded(tmp_path)
    log = path.with_name("calls.sqlite-wal")
    log.write_bytes(bytes(PAGE))
    await refused(tmp_path, "calls.sqlite-wal is damaged")
    log.unlink()
    (tmp_path / "checkpoints" / "1").mkdir(parents=True)
    path.write_bytes(b"")
    await refused(tmp_path, "it is empty")

    path.unlink()  # The cure that the message gives.
    async with serving(tmp_path, step=1) as client:
        await client.pair("b")
        assert report_ids(await client.step(1)) == ["b0", "b1"]


@sync
async def test_changed_tokens_are_never_trained(tmp_path):
    with closing(sqlite3.connect(await recorded(tmp_path))) as db, db:
        assert db.execute("UPDATE blocks SET tokens = zeroblob(length(tokens))").rowcount
    async with serving(tmp_path) as client:
        with pytest.raises(CodeScoutError, match=r"calls\.sqlite.*not those that were stored"):
            await client.step(0)
        code, body = await client.post("/v1/chat/completions", {"messages": user("hi")})
        assert (code, body["error"]["code"]) == (503, "unavailable")
