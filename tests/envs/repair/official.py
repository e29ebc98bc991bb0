"""Ask SWE-bench's own harness, in its own environment: JSON in, JSON out."""

import json
import os
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = Path(__file__).parents[3] / ".venv-swebench"


def ask(question, given):
    version_five = {} if question == "commands" else {"PYTHONPATH": str(ENVIRONMENT / "five")}
    done = subprocess.run(
        [ENVIRONMENT / "bin/python", "-P", __file__, question],
        input=json.dumps(given),
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | version_five,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def commands(rows):
    from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS
    from swebench.harness.test_spec.python import get_test_directives
    from swebench.harness.test_spec.test_spec import TestSpec

    def image(row):
        # Making a whole spec would fetch requirements from GitHub.
        spec = TestSpec.__new__(TestSpec)
        vars(spec).update(instance_id=row["instance_id"], arch="x86_64", namespace="swebench")
        return spec.instance_image_key

    return [
        {
            "image": image(row),
            "command": MAP_REPO_VERSION_TO_SPECS[row["repo"]][row["version"]]["test_cmd"],
            "targets": get_test_directives(row),
        }
        for row in rows
    ]


def verdicts(runs):
    """For each run's log: the ids that it shows, and the listed tests that count against it."""
    from swebench.harness.grading import get_eval_tests_report
    from swebench.harness.log_parsers.python import MAP_REPO_TO_PARSER_PY

    answers = []
    for run in runs:
        shown = MAP_REPO_TO_PARSER_PY[run["repo"]](run["log"], None)
        lists = {name: run.get(name, list(shown)) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
        report = get_eval_tests_report(shown, lists)
        answers.append({"ids": list(shown), **{name: report[name]["failure"] for name in lists}})
    return answers


def predictions(path):
    from swebench.harness.utils import get_predictions_from_file

    return get_predictions_from_file(path, "unused", "test")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](json.load(sys.stdin))))
