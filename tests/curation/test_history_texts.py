import json

import pytest

from codescout_jax.curation.history.cleaning import clean_message, clean_report
from codescout_jax.curation.history.issues import Tracker
from tests.curation.histories import Repo, cart, from_git, report, rows_in
from tests.sandboxes.helpers import git

BODY = "With two coupons the cart shows a negative sum, and paying then fails with an error."
WRAPPED = BODY.replace(", ", ",\n    ")
ISSUE = {"number": 7, "title": "Négative sum", "body": BODY}


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "team" / "app", cart(0) | {"CHANGES.rst": "Changes\n=======\n"}).fixes(2)


def newest(tmp_path, *args):
    result = from_git(tmp_path / "out", *args)
    assert result.exit_code == 0, result.output
    row = rows_in(tmp_path / "out")[-1]
    return row["text_source"], row["problem_statement"]


@pytest.mark.parametrize(
    "message",
    [
        f"Merge pull request #9 from ann/topic\n\nFix the sum\n\n{BODY}",
        f"Fix the sum (#9)\n\n{BODY}",
        f"Merge branch 'a' into 'main'\n\nFix the sum\n\n{BODY}\n\nSee merge request team/app!9",
    ],
)
def test_a_pull_request_is_one_task(repo, tmp_path, message):
    base = git(repo.folder, "rev-parse", "HEAD")
    repo.merge(message, [(report(3), cart(3)), (report(4), cart(4))])
    assert newest(tmp_path, repo.folder) == ("pull_request", f"Fix the sum\n\n{BODY}")
    rows = rows_in(tmp_path / "out")
    assert (len(rows), rows[-1]["base_commit"]) == (3, base)
    assert "-    return 2\n+    return 4\n" in rows[-1]["patch"]


def test_the_commits_of_a_plain_merge_are_read_one_by_one(repo, tmp_path):
    repo.merge("Merge branch 'fix'", [(report(3), cart(3)), (report(4), cart(4))])
    assert newest(tmp_path, repo.folder) == ("commit", report(4))
    assert len(rows_in(tmp_path / "out")) == 4


@pytest.mark.parametrize(
    ("subject", "files"),
    [
        ("fix it", {"CHANGES.rst": f"Changes\n=======\n\n1.2\n---\n\n-   {WRAPPED} :issue:`7`\n"}),
        (
            "fix it",
            {"CHANGELOG.md": f"## Unreleased\n\n### Fixed\n\n* {BODY} ([#7](https://a.test/7))\n"},
        ),
        ("Clamp", {"newsfragments/7.bugfix.rst": f"{BODY}\n-- by :user:`ann`.\n"}),
        ("Clamp", {"docs/unreleased/7.rst": f".. change::\n    :tags: bug\n\n    {BODY}\n"}),
        ("fix it", {".changeset/blue-dog.md": f'---\n"app": patch\n---\n\n{BODY}\n'}),
    ],
)
def test_the_changelog_entry_beats_a_poor_message(repo, tmp_path, subject, files):
    repo.commit(subject, cart(3) | files)
    assert newest(tmp_path, repo.folder) == ("changelog", BODY)


def test_a_reworded_entry_belongs_to_another_commit(repo, tmp_path):
    repo.commit("Log", {"CHANGES.rst": f"- {BODY} Old.\n"})
    repo.commit(
        report(3),
        cart(3) | {"CHANGES.rst": f"- {BODY} And now much longer than it was before.\n"},
    )
    assert newest(tmp_path, repo.folder) == ("commit", report(3))


@pytest.mark.parametrize(
    ("message", "cleaned"),
    [
        ("fix(pricing): bad sum (#9)\n\nFixes #7, #8.\n\nCo-authored-by: A <a@a.test>", "bad sum"),
        ("pricing: bad sum\n\nCloses: https://a.test/o/n/issues/7\nChange-Id: I1", "bad sum"),
        ("Windows: bad sum since #5 in `f()`", "Windows: bad sum since #5 in `f()`"),
        (
            "Bad sum (#9)\n\n* try\n\nIt is -1.\n\n* address review\n\n* lint",
            "Bad sum\n\nIt is -1.",
        ),
        (
            "Bad\n\n<!-- Say why -->\n## Problem\n\nIt is -1.\n\n## Fix\n\nClamp.\n\n- [x] Tests",
            "Bad\n\nIt is -1.",
        ),
        (
            "Bad\n\n```\n# fixes #1\nf([])\n```\n\nAdded a regression test.",
            "Bad\n\n```\n# fixes #1\nf([])\n```",
        ),
        ("Fixes #12 which is caused by a loop", "Fixes #12 which is caused by a loop"),
        ("Bad sum - by :user:`ann`.", "Bad sum."),
        ("Bad {meth}`Till.pay` (#1_). {issue}`7` {pr}`9`", "Bad `Till.pay`."),
        ("``a`` breaks :class:`~shop.Till`. Thanks, Ann.", "`a` breaks `Till`."),
    ],
)
def test_noise_is_removed(message, cleaned):
    assert clean_message(message, ["shop/pricing.py"]) == cleaned


@pytest.mark.parametrize(
    ("message", "closes"),
    [
        ("Fixes #7", True),
        ("closed: #7.", True),
        ("RESOLVE GH-7", True),
        ("fix Team/App#7", True),
        ("Fixes #1, closes https://github.com/team/app/issues/7", True),
        ("Fixes other/app#7", False),
        ("Fixes https://github.com/other/app/issues/7", False),
        ("Fixes #70, see #7", False),
        ("prefixes #7", False),
    ],
)
def test_closing_keywords(message, closes):
    assert Tracker({"team/app"}, {7: "text"}).closed_by([message]) == ["text"] * closes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_issue_is_the_best_text(repo, tmp_path, encoding):
    repo.commit(f"{report(3)}\n\n{BODY}\n\nCloses #7", cart(3))
    issues = [
        ISSUE | {"body": f"<!-- Hi -->\r\n{BODY}\r\n- [x] I searched"},
        ISSUE | {"number": 8, "body": None},
    ]
    (tmp_path / "i.json").write_text(
        json.dumps(issues, indent=2, ensure_ascii=False),
        encoding,
        newline="\r\n",
    )
    assert newest(tmp_path, repo.folder, "--issues", tmp_path / "i.json") == (
        "issue",
        f"Négative sum\n\n{BODY}",
    )


def test_an_issue_that_names_the_answer_gives_way_to_the_next_text(repo, tmp_path):
    repo.commit(f"{report(3)}\n\nCloses #7", cart(3))
    (tmp_path / "i.json").write_text(json.dumps([ISSUE | {"title": "add_up is wrong"}]))
    assert newest(tmp_path, repo.folder, "--issues", tmp_path / "i.json") == ("commit", report(3))


def test_issues_go_to_their_own_repository(repo, tmp_path):
    other = Repo(tmp_path / "team" / "clone")
    git(other.folder, "remote", "add", "origin", "git@forge.test:Acme/Till.git")
    for each in (repo, other):
        each.commit(f"{report(3)}\n\nFixes #7", cart(3))
    (tmp_path / "i.json").write_text(json.dumps([ISSUE]))
    (tmp_path / "url.json").write_text(
        json.dumps([ISSUE | {"url": "https://forge.test/acme/till/issues/7"}]),
    )
    both = [tmp_path / "out", repo.folder, other.folder]
    assert "which repository" in from_git(*both, f"--issues={tmp_path}/i.json").stderr
    for option, owner in {
        f"team/app={tmp_path}/i.json": "team/app",
        tmp_path / "url.json": "team/clone",
    }.items():
        assert from_git(*both, "--issues", option).exit_code == 0
        assert [row["repo"] for row in rows_in(both[0]) if row["text_source"] == "issue"] == [owner]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("7\tOPEN\tNegative sum", "must be a JSON object"),
        ("[]", "holds no issue"),
        (json.dumps([{"number": 7, "title": "t"}]), "item 1: `body`: field required"),
        (json.dumps([ISSUE | {"number": "seven"}]), "`number`"),
        (json.dumps([ISSUE, ISSUE | {"title": "Other"}]), "item 2: issue 7 came before"),
        (
            json.dumps([ISSUE | {"url": "https://forge.test/other/app/issues/7"}]),
            "holds no issue of team/app",
        ),
    ],
)
def test_a_bad_issue_file_is_refused_with_the_cause(repo, tmp_path, content, message):
    if content is not None:
        (tmp_path / "i.json").write_text(content)
    result = from_git(tmp_path / "out", repo.folder, "--issues", tmp_path / "i.json")
    assert result.exit_code and message in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "Input `<!--` hangs, and `-->` too.",
        "An open <!-- hangs.\n\nSteps",
        "```\n<!-- a -->\n- [x] b\n```",
    ],
)
def test_an_issue_keeps_the_markup_that_it_is_about(text):
    assert clean_report(f"<!-- Say why -->\n- [x] I searched\n  for it\n{text}") == text


def test_a_real_issue_outweighs_a_subject_that_reads_like_a_chore(repo, tmp_path):
    repo.commit("Move fails when the cart exists (fixes #7)", cart(3))
    (tmp_path / "i.json").write_text(json.dumps([ISSUE]))
    assert newest(tmp_path, repo.folder)[0] == "commit"
    assert newest(tmp_path, repo.folder, "--issues", tmp_path / "i.json")[0] == "issue"
