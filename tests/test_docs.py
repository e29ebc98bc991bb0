"""The manual: its links lead somewhere, and its commands and configs pass the real parsers."""

import ast
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import click
import pytest
import yaml

from codescout_jax.cli.main import COMMANDS, main
from codescout_jax.config.base import all_fields
from codescout_jax.config.load import load_config, recipes
from codescout_jax.config.reference import reference
from codescout_jax.config.root import Config
from codescout_jax.errors import CodeScoutError
from codescout_jax.training.sweeps import grid

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PROGRAM = re.compile(r"(?<![\w=-])(?:codescout|launch/(train)\.(?:py|sbatch)) +")
# Stands in for a config that the reader has, such as a run's own.
ANY_CONFIG = {"run_dir": "run", "model": {"path": "tiny-random"}}


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text())


def code_spans(page):
    return re.findall(r"`([^`\n]+)`", prose(page))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(lines):
    """The arguments of `codescout` in each line that calls it. `[--a | --b]` gives both."""
    for line in lines:
        found = PROGRAM.search(line)
        if not found:
            continue
        text = re.sub(
            r"\[(--[^]]*)]", lambda optional: optional[1].replace("|", ""), line[found.end() :]
        )
        words = takewhile(
            lambda word: word not in ("&", "&&", "|"), shlex.split(text, comments=True)
        )
        yield [*filter(None, [found[1]]), *words]


def check_command(words, *, whole=True):
    """Raise unless the options exist and the config loads. Only a `whole` one has all it needs."""
    command = main
    while isinstance(command, click.Group) and (words or whole):
        name, *words = words
        command = command.get_command(click.Context(command), name)
        assert command, f"There is no command '{name}'."
    context = click.Context(command)
    given, extra, _ = command.make_parser(context).parse_args(list(words))
    assert extra == []
    given = {key: value for key, value in given.items() if isinstance(value, str | tuple | list)}
    for parameter in command.params:
        value = given.get(parameter.name)
        assert value or not (whole and parameter.required), f"{parameter.name} is required."
        if value and not isinstance(parameter.type, click.File | click.Path):
            parameter.type_cast_value(context, value)

    config = given.get("name", "")
    if config.startswith("configs/"):
        config = ROOT / config
    elif not config or config.endswith(".yaml"):
        config = ANY_CONFIG
    if "axes" in given:
        grid(config, given["axes"])
    else:
        load_config(config, given.get("overrides", ()))


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference() + "\n", "Run `make docs`."


@each_page
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()


def test_pages_that_the_source_names_exist():
    folders = ("codescout_jax", "sandboxes", "configs", "launch", "notebooks")
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.*"))
    texts = (file.read_text() for file in files if file.suffix in (".py", ".yaml", ".ipynb", ".sh"))
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_commands_have_real_options_configs_and_overrides(page):
    script = "".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ")
    for words in commands(script.splitlines()):
        check_command(words)
    for words in commands(code_spans(page)):
        check_command(words, whole=False)
    targets = re.findall(r"^make ([\w./-]+)", "\n".join([script, *code_spans(page)]), re.MULTILINE)
    makefile = (ROOT / "Makefile").read_text()
    assert [target for target in targets if f"\n{target}:" not in makefile] == []


@pytest.mark.parametrize(
    "line",
    [
        "codescout trian --config smoke",
        "codescout tasks inject json",
        "codescout export run --out model --dtype int4",
        "codescout eval --config smoke [--jsno]",
        "python launch/train.py --config smok",
        "A=1 codescout train --config smoke rollout.size=2 &",
        "codescout sweep --config smoke seed=0,one",
    ],
)
def test_a_wrong_command_would_be_caught(line):
    (words,) = commands([line])
    with pytest.raises((AssertionError, click.UsageError, CodeScoutError)):
        check_command(words)


@each_page
def test_configs_load_and_python_parses(page):
    for text in blocks(page, "yaml"):
        load_config({"extends": "smoke", "sft": None} | yaml.safe_load(text))
    for code in blocks(page, "python"):
        ast.parse(code)


@each_page
def test_keys_in_the_text_exist(page):
    keys = set(dict(all_fields(Config)))
    named = (re.fullmatch(r"([a-z]+(?:\.[a-z_]+)+)(?:[=:].*)?", span) for span in code_spans(page))
    settings = {own[1] for own in named if own and own[1].partition(".")[0] in keys}
    files_and_tensors = (".jsonl", ".safetensors", ".json", ".weight")
    assert [name for name in settings - keys if not name.endswith(files_and_tensors)] == []


def test_every_command_and_recipe_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if f"codescout {name} " not in text] == []
    assert [name for name in recipes() if f"`{name}`" not in text] == []


def test_help_imports_no_jax():
    script = "import sys; from codescout_jax.cli.main import main\n"
    script += "main(['-h'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert set(COMMANDS) <= set(printed)
    assert not {"jax", "transformers", "pandas"} & set(printed)
