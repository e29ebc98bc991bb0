"""Reports in headless Chromium, for any test that has a run to show."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from codescout_jax.analysis import load_run, write_report


@contextmanager
def chromium():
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


@contextmanager
def showing(browser, path):
    """Gives a function that opens the report of some runs, written to `path`.

    The page must raise no error, and ask for nothing.
    """
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url.partition("#")[0]))

    def open_report(*runs):
        page.goto("about:blank")
        page.goto(write_report(runs, path).as_uri())
        return page

    yield open_report
    page.close()
    assert (errors, set(requests)) == ([], {path.as_uri()})


@contextmanager
def report_of(run_dir):
    """The run, and its page. Playwright can't share a thread with a running event loop."""
    run = load_run(run_dir)
    with chromium() as browser, showing(browser, run_dir / "report.html") as show:
        yield run, show(run)
