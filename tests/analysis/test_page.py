"""The report in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from codescout_jax.analysis import load_run, write_report
from tests.analysis.helpers import EXAMPLE, HOSTILE, episode, group, healthy_lines, write_run

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def browser():
    program = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    assert program, "These tests need Chromium on PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs. The page must raise no error, and ask for nothing."""
    page, path, errors, requests = browser.new_page(), tmp_path / "report.html", [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(*runs):
        page.goto(write_report(runs, path).as_uri())
        return page

    yield open_report
    page.close()
    assert (errors, set(requests)) == ([], {path.as_uri()})


def test_hostile_text_is_shown_as_text(show, tmp_path):
    hostile = episode(
        2.0, [HOSTILE, "answer"], HOSTILE, HOSTILE, reward_parts={HOSTILE: 1.0}, info={"x": HOSTILE}
    )
    lines = [line | {f"reward/{HOSTILE}": 1.0} for line in healthy_lines([1.0, 2.0])]
    episodes = {
        ("rl", 2): [group(hostile, episode(0.0, ["cut \U0001f600"], untrained="turn_limit"))]
    }
    folder = write_run(tmp_path / "a", lines, ["model.path='<b>bold</b>'"], episodes)
    page = show(load_run(folder, name=HOSTILE), load_run(EXAMPLE))
    assert page.locator("pre.trained").all_text_contents() == [HOSTILE, "answer"]
    assert page.locator("pre.context").all_text_contents()[:2] == ["the issue", HOSTILE]
    assert page.locator("#transcript h3").text_content() == HOSTILE
    assert '"<b>bold</b>"' in page.locator("td").all_text_contents()
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.evaluate("window.hacked") is None

    page.get_by_label("Search").fill("turn 99")
    assert page.locator("#transcript").text_content() == "No episode matches."
    page.get_by_label("Search").fill("CUT")
    assert page.locator("pre.trained").count() == 0
    assert page.locator("pre.untrained").all_text_contents() == ["cut \U0001f600"]


def test_curves_findings_and_smoothing(show, tmp_path):
    fallen = load_run(write_run(tmp_path / "fallen", healthy_lines([2.0] * 60 + [0.5] * 20)))
    page = show(fallen, load_run(EXAMPLE))
    assert "last near its best at step 60" in page.locator(".finding").text_content()
    for metric in (
        "f1/file",
        "turns/mean",
        "tools/timeout",
        "policy/entropy",
        "train/grad_norm",
        "policy/logprob_gap",
    ):
        assert page.locator(f'[data-metric="{metric}"] path.smooth').count()
    assert "update" in page.locator(".split").first.text_content()

    page.locator("#window").fill("30")
    plot = page.locator('[data-metric="reward/mean"]')
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 50})
    assert page.locator("#tip").inner_text().split() == ["step", "80", "fallen", "1", "raw", "0.5"]
    page.get_by_role("checkbox", name="fallen").uncheck()
    assert plot.locator("path.smooth").count() == 1
    page.get_by_text("Every other metric").click()
    page.locator('[data-metric="tokens/trained"] svg').wait_for()


def test_a_run_with_only_sft_and_one_that_has_only_begun(show, tmp_path):
    lines = [
        {"stage": "sft", "step": step, "train/loss": 1 / step, "train/grad_norm": None}
        for step in (1, 2, 3)
    ]
    page = show(load_run(write_run(tmp_path / "sft", lines)))
    assert page.locator('.large [data-metric="train/loss"] path.smooth').count() == 1
    assert "No episodes" in page.locator("#episodes").text_content()
    assert "Nothing has been logged" in show(
        load_run(write_run(tmp_path / "new", []))
    ).text_content("#curves")


def test_bm25_stands_beside_the_validation_scores(show, tmp_path):
    scores = {"file": (0.25, 0.5), "module": (0.2, 0.4), "function": (0.1, 0.3)}
    validation = {"stage": "eval", "step": 2, "reward/mean": 0.55}
    for level, (own, baseline) in scores.items():
        validation |= {f"f1/{level}": own, f"bm25/f1/{level}": baseline}
    page = show(load_run(write_run(tmp_path / "a", [*healthy_lines([1.0, 2.0]), validation])))
    cells = page.locator("#runs td").all_text_contents()
    assert cells[cells.index("0.25 / 0.20 / 0.10") + 1] == "0.50 / 0.40 / 0.30"
    assert page.locator('[data-metric="f1/function"] line.baseline').count() == 1
    assert page.locator('[data-metric="turns/mean"] line.baseline').count() == 0


def test_runs_that_differ_only_in_seed_are_one_line_in_a_band(show, tmp_path):
    def run(name, rewards, *overrides):
        return load_run(write_run(tmp_path / name, healthy_lines(rewards), overrides))

    seeds = run("a", [1.0] * 9, "seed=0"), run("b", [2.0] * 7, "seed=1")
    plot = show(*seeds, run("other", [3.0] * 9, "loss.kl=1")).locator('[data-metric="reward/mean"]')
    assert plot.locator("path.smooth").count() == 2
    corners = plot.locator("polygon.band").get_attribute("points").split()
    heights = {float(corner.split(",")[1]) for corner in corners}
    mean = float(plot.locator("path.smooth").first.get_attribute("d").split()[-1])
    assert len(corners) == 14 and mean == pytest.approx(sum(heights) / 2, abs=0.2)
