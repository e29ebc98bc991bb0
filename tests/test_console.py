import logging

from codescout_jax.console import format_table, log_handler


def test_log_lines_and_tables_spell_out_what_a_terminal_would_obey():
    record = logging.makeLogRecord({"msg": "é\n%s", "args": ("\x1b[2J\u202e\ud800",)})
    assert log_handler().format(record) == "é\n" + r"\x1b[2J\u202e\ud800"
    assert format_table([["\x1b[2J"]]) == r"\x1b[2J"
