import signal

import pytest
from jax._src.lru_cache import LRUCache

from codescout_jax.config.load import load_config
from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime.devices import mend_compilation_cache, trainer_environment
from codescout_jax.runtime.signals import StopRequest


def variables(environment, *overrides):
    return trainer_environment(environment, load_config("codescout_4b", overrides).server_gpus)


def test_the_trainer_gets_the_gpus_that_the_servers_leave():
    assert variables({})["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
    assert variables({"CUDA_VISIBLE_DEVICES": "1,2,4,5,6,7"})["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert "CUDA_VISIBLE_DEVICES" not in variables({}, "engine.urls=[http://127.0.0.1:1]")
    assert (
        variables({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, "engine.servers=2")[
            "CUDA_VISIBLE_DEVICES"
        ]
        == "0,1,2,3"
    )
    for visible in ("0,1,2,3", "GPU-1f,GPU-2e"):
        with pytest.raises(CodeScoutError, match="by number"):
            variables({"CUDA_VISIBLE_DEVICES": visible})
    with pytest.raises(CodeScoutError, match="leaves the trainer none"):
        variables({}, "engine.first_gpu=0")


def test_the_users_own_settings_are_kept():
    assert {"XLA_CLIENT_MEM_FRACTION", "JAX_COMPILATION_CACHE_DIR"} <= variables({}).keys()
    own = variables(
        {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5", "JAX_COMPILATION_CACHE_DIR": "elsewhere"}
    )
    assert not {"XLA_CLIENT_MEM_FRACTION", "JAX_COMPILATION_CACHE_DIR"} & own.keys()


def test_the_compilation_cache_takes_entries_again_after_half_a_write(tmp_path):
    cache = LRUCache(str(tmp_path), max_size=1000)
    cache.put("first", b"program")
    (tmp_path / "first-atime").unlink()
    mend_compilation_cache(tmp_path)
    cache.put("second", b"another")
    assert (cache.get("first"), cache.get("second")) == (b"program", b"another")


def test_a_signal_ends_a_run_that_is_still_loading_and_is_only_noted_later():
    with StopRequest() as stop:
        with pytest.raises(SystemExit, match="130"):
            signal.raise_signal(signal.SIGINT)
        assert not stop()
        signal.raise_signal(signal.SIGTERM)
        assert stop()
