"""pytest, from version 3, on the tests that the task lists."""

import importlib
import os
from pathlib import Path
from typing import Any


def run_tests(run: Any) -> None:
    """`run` is a `run_tests.Run`."""
    pytest = importlib.import_module("pytest")
    # Unlike Path.is_file, os.path.isfile never raises.
    files = [name for name in run.targets if os.path.isfile(name)]  # noqa: PTH113
    files = [name for name in files if name not in run.done]
    if run.targets and not files:
        return
    options = ["--continue-on-collection-errors", "--maxfail=0", "--tb=line", "-q"]
    if not pytest.__version__.startswith(("2.", "3.0", "3.1.", "3.2", "3.3", "3.4")):
        options += ["--rootdir", str(Path.cwd())]
    paths = ["./" + name for name in files]
    pytest.main([*options, *run.command, *paths], plugins=[make_plugin(pytest, run)])


def make_plugin(pytest: Any, run: Any) -> Any:
    """A plugin that runs the wanted tests between two canaries, and reports each."""
    canaries = set()  # type: set
    marked_xfail = set()  # type: set
    outcomes = {}  # type: dict

    def must_fail() -> None:
        raise AssertionError

    def canary(neighbour: Any) -> Any:
        parent = neighbour.getparent(pytest.Module) or neighbour.session
        make_item = getattr(pytest.Function, "from_parent", pytest.Function)
        item = make_item(parent=parent, name=run.canary_name(), callobj=must_fail)
        canaries.add(item.nodeid)
        return item

    def outcome_of(report: Any, call: Any) -> str:
        if report.failed or not report.skipped:
            return "failed" if report.failed else "passed"
        is_xfail = hasattr(report, "wasxfail")
        was_called_for = call.excinfo and call.excinfo.typename == "XFailed"
        if is_xfail and report.nodeid in marked_xfail and not was_called_for:
            return "xfailed"
        if call.excinfo and run.is_the_patchs_doing(call.excinfo.tb):
            return "failed"
        # A mark that was added while the test ran could be anyone's.
        return "xfailed" if is_xfail and was_called_for else "skipped"

    class Plugin:
        @pytest.hookimpl(hookwrapper=True)
        def pytest_cmdline_main(self, config: Any) -> Any:
            # xdist is turned off, because its workers would run without this plugin.
            if hasattr(config.option, "numprocesses"):
                config.option.numprocesses = 0
                config.option.dist = "no"
            yield

        def pytest_collectstart(self, collector: Any) -> None:
            if isinstance(collector, pytest.Module):
                run.say("loading", collector.nodeid)

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list) -> None:
            chosen = [item for item in items if run.wants(item.nodeid)]
            marked_xfail.update(item.nodeid for item in chosen if "xfail" in item.keywords)
            run.say("collected", [item.nodeid for item in chosen])
            items[:] = [canary(chosen[0]), *chosen, canary(chosen[-1])] if chosen else []

        def pytest_runtest_logstart(self, nodeid: str) -> None:
            if nodeid not in canaries:
                run.say("started", nodeid)

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtest_makereport(self, call: Any) -> Any:
            report = (yield).get_result()
            report.codescout_outcome = outcome_of(report, call)

        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid
            # A plugin may make reports of its own, for subtests say.
            outcome = "failed" if report.failed else getattr(report, "codescout_outcome", None)
            is_news = outcome and (outcome != "passed" or report.when == "call")
            if is_news and outcomes.get(name) != "failed":
                outcomes[name] = outcome
            if report.when == "teardown":
                outcome = outcomes.pop(name, "failed")
                if name in canaries:
                    run.say("canary", outcome)
                else:
                    run.say(outcome, name)

    return Plugin()
