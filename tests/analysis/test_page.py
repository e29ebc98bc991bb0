"""The report in a real browser.

Those of repair and outside agents are checked by the tests that train them, with `report_of`.
"""

import shlex

import pytest

from codescout_jax.analysis import load_run
from tests.analysis.browser import chromium, showing
from tests.analysis.helpers import EXAMPLE, HOSTILE, episode, group, healthy_lines, write_run
from tests.evaluation.helpers import cli

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    with showing(browser, tmp_path / "report.html") as open_report:
        yield open_report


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
    assert page.locator("#tip").inner_text().split() == [
        "step",
        "80",
        "fallen",
        "0.5",
        "smoothed",
        "1",
    ]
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
    key = plot.page.inner_text("#curves h2 >> nth=0")
    assert "Band" in key and "Rings" not in key and "dashes" not in key
    corners = plot.locator("polygon.band").get_attribute("points").split()
    heights = {float(corner.split(",")[1]) for corner in corners}
    mean = float(plot.locator("path.smooth").first.get_attribute("d").split()[-1])
    assert len(corners) == 14 and mean == pytest.approx(sum(heights) / 2, abs=0.2)


def scored(reward, task, name):
    info = {
        "locations": [{"file": "a.py", "function_name": name}],
        "gold": {"files": ["a.py"], "modules": ["a.py:f"], "functions": ["a.py:f"]},
    }
    stats = {"f1/file": 1.0, "f1/module": float(name == "f"), "f1/function": float(name == "f")}
    return episode(reward, task=task, info=info, stats=stats)


@pytest.fixture
def long_run(tmp_path):
    """Of 40 steps. In each, the worst and the best lie in groups whose rewards don't differ."""

    def groups(step):
        varied = [group(*(scored(1 + n / 4, "middle", "g") for n in range(4))) for _ in range(5)]
        return [
            *varied,
            group(scored(0.5, f"worst-{step}", "g")),
            group(scored(3, f"best-{step}", "f")),
        ]

    episodes = {("rl", step): groups(step) for step in range(1, 41)}
    return load_run(write_run(tmp_path / "it's long", healthy_lines([1.5] * 40), (), episodes))


def listed(page):
    return [text.split()[1] for text in page.locator("#episode-list button").all_inner_texts()]


def test_episodes_are_searched_sorted_and_compared_and_a_reload_keeps_all_that(show, long_run):
    page = show(long_run)
    page.get_by_label("Step", exact=True).select_option("step 2")
    assert listed(page) == ["worst-2", "best-2"]
    assert "2 of 22 episodes" in page.inner_text("#tally")
    assert "20 are left out" in page.inner_text("#tally")
    rows = page.locator("#transcript .answer tr").all_inner_texts()
    assert rows[1].split() == ["file", "✓", "a.py", "✓", "a.py", "1"]
    assert rows[3].split() == ["function", "✗", "a.py:g", "✗", "a.py:f", "0"]
    _, *arguments = shlex.split(page.inner_text("#tally code"))

    page.click("#pin")
    page.get_by_label("Search").fill("st-3")
    page.get_by_label("Order").select_option("best first")
    assert listed(page)[:2] + listed(page)[-1:] == ["best-3", "best-30", "worst-39"]
    page.locator("#episode-list button").nth(1).click()
    page.locator("#window").fill("7")
    page.get_by_role("checkbox").uncheck()
    page.get_by_text("Every other metric").click()
    page.get_by_role("link", name="Curves").click()
    page.wait_for_function("location.hash.includes('more')")
    before = page.inner_text("body")
    page.reload()
    assert page.inner_text("body") == before and not page.get_by_role("checkbox").is_checked()
    assert (page.inner_text("#pinned h3"), page.inner_text("#transcript h3")) == (
        "worst-2",
        "best-30",
    )
    left, right = (page.locator(name).bounding_box() for name in ("#pinned", "#transcript"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    assert cli(*arguments).exit_code == 0
    page.reload()
    page.get_by_label("Step", exact=True).select_option("step 2")
    assert "22 of 22 episodes" in page.inner_text("#tally")


@pytest.mark.parametrize("width", [400, 683, 1280])
def test_many_runs_with_long_names_fit_and_stay_distinct(show, tmp_path, long_run, width):
    lines = healthy_lines([2.0] * 20 + [0.123456789] * 9)
    runs = [
        load_run(write_run(tmp_path / f"{'long_name_' * 12}{n}", lines, [f"loss.kl={n + 1}"]))
        for n in range(9)
    ]
    page = show(*runs, long_run)
    page.set_viewport_size({"width": width, "height": 600})
    page.click("#pin")
    plot = page.locator('[data-metric="reward/mean"]')
    looks = plot.locator("path.smooth").evaluate_all(
        "all => all.map(own => own.getAttribute('stroke') + own.getAttribute('stroke-dasharray'))"
    )
    assert len(set(looks)) == 10
    page.wait_for_function("document.documentElement.scrollWidth <= innerWidth", timeout=2000)
    hidden = page.locator(".stacks .scrolls").evaluate_all(
        "all => all.map(own => own.scrollWidth - own.clientWidth)"
    )
    assert hidden == [0, 0, 0]  # Of the overview and both answers.

    plot.focus()
    for keys, step in ((["Home"], 1), (["End"], 40), (["PageUp", "ArrowLeft"], 29)):
        for key in keys:
            page.keyboard.press(key)
        box = page.locator("#tip").bounding_box()
        assert page.inner_text("#tip").split()[1] == str(step)
        assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= 600 - box["height"]
    exact = page.locator("#tip b").first
    assert exact.inner_text() == "0.123456789"
    assert exact.bounding_box()["x"] + exact.bounding_box()["width"] <= width
    page.keyboard.press("Escape")
    assert page.locator("#tip").is_hidden()


def test_the_headline_has_three_points_and_a_short_run_is_not_green(show, tmp_path):
    lines = [{"stage": "sft", "step": step, "train/loss": 1.0} for step in (1, 2)]
    lines += [own | {"step": own["step"] + 2} for own in healthy_lines([2.5, 1.7, 0.9, 0.5])]
    held_out = {0: 0.0, 2: 2.4, 4: 1.0, 6: 0.4}
    lines += [{"stage": "eval", "step": step, "reward/mean": own} for step, own in held_out.items()]
    page = show(load_run(write_run(tmp_path / "a", lines)))
    cells = page.locator("#runs td").all_text_contents()
    assert cells[1:3] == ["too short to judge", "reward: start 0 → after SFT 2.4 → end 0.4"]
    assert page.locator("#runs .good").count() == 0


def test_a_patchs_lines_are_not_taken_for_headers_or_markup(show, tmp_path):
    patch = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n--- old\n+<b>new</b>\n"
    episodes = {("rl", 1): [group(episode(info={"patch": patch}))]}
    page = show(load_run(write_run(tmp_path / "a", healthy_lines([0.5]), (), episodes)))
    assert page.locator(".diff .added").all_text_contents() == ["+<b>new</b>\n"]
    assert page.locator(".diff .removed").all_text_contents() == ["--- old\n"]
