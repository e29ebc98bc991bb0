"""A checkpoint whose files were damaged after it was written."""

import asyncio
import gc
from contextlib import closing

import jax
import pytest
from orbax.checkpoint._src.serialization import serialization

from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.checkpoints import Checkpoints

DAMAGES = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("which", ["largest", "all"])
def test_damaged_weights_are_named(tmp_path, damage, which):
    weights = {"w": jax.random.normal(jax.random.key(0), (256, 256))}
    with closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.save(1, {"weights": weights}, {})
    files = [path for path in (tmp_path / "1" / "weights").rglob("*") if path.is_file()]
    files.sort(key=lambda path: path.stat().st_size)
    for path in files if which == "all" else files[-1:]:
        DAMAGES[damage](path)
    with closing(Checkpoints(tmp_path, read_only=True)) as checkpoints:  # noqa: SIM117
        with pytest.raises(CodeScoutError, match=f"{tmp_path}/1 can't be read.*move it away"):
            checkpoints.restore(1, "weights", weights)


def test_asyncio_reports_a_lost_error_unless_it_is_one_more_of_orbaxs(caplog):
    async def own():
        raise ValueError("our own fault")

    async def lose(work):
        await asyncio.wait([asyncio.create_task(work)])

    asyncio.run(lose(serialization.async_serialize_from_host(None, {})))
    asyncio.run(lose(own()))
    gc.collect()
    assert "our own fault" in caplog.text
    assert "async_serialize_from_host" not in caplog.text
