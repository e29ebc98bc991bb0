"""Small git histories, made commit by commit."""

import os
from unittest import mock

from click.testing import CliRunner

from codescout_jax.cli.main import main
from tests.sandboxes.helpers import git, write
from tests.tasks.helpers import read_jsonl


def report(number):
    return f"Fix the total that is negative when coupon {number} is applied to an empty cart"


def cart(value):
    return {"shop/pricing.py": f"def add_up(items):\n    return {value}\n"}


class Repo:
    """Each commit is a day after the last."""

    def __init__(self, folder, files=None):
        self.folder = write(folder, files or cart(0))
        self.day = 0
        git(folder, "init", "-q", "-b", "main")
        self.commit("Start", {})

    def commit(self, message, files):
        git(write(self.folder, files), "add", "-A")
        return self._dated("commit", "-qm", message, "--cleanup=verbatim")

    def fixes(self, count):
        for number in range(1, count + 1):
            self.commit(report(number), cart(number))
        return self

    def merge(self, message, commits):
        git(self.folder, "checkout", "-qB", "topic")
        for commit in commits:
            self.commit(*commit)
        git(self.folder, "checkout", "-q", "main")
        return self._dated("merge", "-q", "--no-ff", "-m", message, "topic")

    def _dated(self, *command):
        self.day += 1
        with mock.patch.dict(
            os.environ,
            GIT_COMMITTER_DATE=f"{1704110400 + 86400 * self.day} +0000",
        ):
            git(self.folder, *command)
        return git(self.folder, "rev-parse", "HEAD")


def from_git(out, *args):
    return CliRunner().invoke(main, ["tasks", "from-git", *map(str, args), "--out", str(out)])


def rows_in(out):
    """Oldest first."""
    return read_jsonl(out / "train.jsonl") + read_jsonl(out / "validation.jsonl")
