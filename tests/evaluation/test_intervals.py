import numpy as np
import pytest
from scipy import stats

from codescout_jax.evaluation.intervals import bootstrap
from codescout_jax.evaluation.published import published_figures


@pytest.mark.parametrize("size", [30, 300])
@pytest.mark.parametrize("kind", ["f1", "skewed"])
def test_agrees_with_scipy(kind, size):
    random = np.random.default_rng(size)
    values = (
        random.choice([0, 0, 0.4, 2 / 3, 1], size) if kind == "f1" else random.lognormal(size=size)
    )
    theirs = stats.bootstrap(
        (values,), np.mean, method="percentile", n_resamples=20_000, rng=random
    )
    ours = bootstrap(values)
    # A 90% interval would be off by 0.31 standard errors.
    assert (ours["low"], ours["high"]) == pytest.approx(
        theirs.confidence_interval, abs=0.12 * theirs.standard_error
    )
    assert ours == bootstrap(values[::-1])


def test_a_rate_gets_the_binomial_quantiles():
    low, high = stats.binom.ppf([0.025, 0.975], 200, 0.3) / 200
    assert bootstrap([1] * 60 + [0] * 140) == pytest.approx(
        {"mean": 0.3, "low": low, "high": high}, abs=0.0051
    )


def test_one_task_gives_no_interval():
    assert bootstrap([0.5]) == {"mean": 0.5, "low": None, "high": None}


@pytest.mark.parametrize(
    ("source", "tasks"),
    [
        ("OpenHands/SWE-bench_Verified-locagent:test", 500),
        ("data/swe_bench_lite.jsonl", 274),
        ("OpenHands/SWE-bench_Pro-locagent:test", None),
        ("runs/swe_bench_lite/mine.jsonl", None),
    ],
)
def test_published_figures_go_with_their_benchmark(source, tasks):
    assert (published_figures(source) or {}).get("tasks") == tasks
