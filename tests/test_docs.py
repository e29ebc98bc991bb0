import re
import subprocess
import sys
from pathlib import Path

import pytest

from codescout_jax.cli.main import COMMANDS
from codescout_jax.config.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference() + "\n", "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()


def test_help_imports_no_jax():
    script = "import sys; from codescout_jax.cli.main import main\n"
    script += "main(['-h'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert set(COMMANDS) <= set(printed)
    assert not {"jax", "transformers", "pandas"} & set(printed)
