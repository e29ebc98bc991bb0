"""A checkpoint whose files were damaged after it was written."""

from contextlib import closing

import jax
import pytest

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
