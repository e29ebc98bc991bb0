import json

from click.testing import CliRunner

from benchmarks import gpu
from codescout_jax.models.config import DecoderConfig


def test_the_gpu_benchmark_runs_at_toy_size():
    run = CliRunner().invoke(gpu.main, ["--tiny", "--json"], catch_exceptions=False)
    (result,) = json.loads(run.stdout)
    assert result["tokens"] == gpu.ROWS * 128
    assert 0 < result["kernel_error"] < 1e-4
    # A CPU has no known peak, and no published figure.
    assert "tokens/s; the xla kernels" in gpu.describe(result)


def test_it_gives_no_figure_without_a_gpu():
    run = CliRunner().invoke(gpu.main, [])
    assert run.exit_code == 1
    assert "sees no GPU" in run.output


def test_its_models_have_the_published_shapes(shared_data):
    for case in gpu.CASES:
        published = json.loads(
            (shared_data / "models" / case.name.split(",")[0] / "config.json").read_text()
        )
        assert DecoderConfig.from_hf(case.shape) == DecoderConfig.from_hf(published)
