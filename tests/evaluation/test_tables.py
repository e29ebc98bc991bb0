"""The table that every command prints."""

from codescout_jax.console import format_table


def test_a_piped_table_is_plain_and_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "[bold]:smile: [0.1, 0.2]" + " word" * 100
    assert format_table([["a", long], ["bcd", "e"]]) == f"a     {long}\nbcd   e"


def test_numbers_are_aligned_on_the_right():
    rows = [["", "F1", "n"], ["file", "0.500", "10"]]
    assert format_table(rows, align_right=True) == "          F1    n\nfile   0.500   10"


def test_a_narrow_terminal_wraps_only_prose(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    rows = [["function", "0.512 [0.471, 0.553]"]]
    assert format_table(rows) == "function   0.512 [0.471, 0.553]"
    assert max(map(len, format_table(rows, wrap=True).splitlines())) <= 20
