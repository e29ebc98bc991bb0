import json

import pytest
from click.testing import CliRunner

from codescout_jax.cli.main import main
from codescout_jax.envs.localization.answers import Location, to_levels
from codescout_jax.syntax.definitions import definitions
from codescout_jax.tasks.labels import file_level_note, files_left_out, label_patch
from codescout_jax.tasks.patches import UnusablePatchError
from tests.sandboxes.helpers import commit
from tests.syntax.samples import SAMPLES, marks
from tests.tasks.test_labels import diff


def labels(path, before, after, use_patch=False):
    (item,) = label_patch(diff(before, after, path), {path: before.encode()}.get, use_patch)
    filled = {key: names for key, names in item["changes"].items() if names}
    return {key: [name.partition(":")[2] for name in names] for key, names in filled.items()}


def credited(path, source, line):
    """The mark that a change to this line earns."""
    lines = source.split("\n")
    lines[line - 1] = lines[line - 1].replace("// @", "//  @")
    try:
        found = labels(path, source, "\n".join(lines))
    except UnusablePatchError as error:
        return "none" if error.reason == "the patch changes no code" else str(error)
    if "edited_entities" in found:
        return " ".join(found["edited_entities"])
    return " ".join(found["edited_modules"]) + "." if found else "file"


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("path", SAMPLES)
def test_each_line_is_credited_to_its_owner(path, newline):
    source = SAMPLES[path].replace("\n", newline)
    expected = marks(source)
    assert {line: credited(path, source, line) for line in expected} == expected


@pytest.mark.parametrize("path", SAMPLES)
def test_an_answer_copied_from_a_definition_matches_the_labels(path):
    source = SAMPLES[path]
    for one in definitions(path, source.encode()):
        lines = source.split("\n")
        lines[one.start_line - 1] += " "
        found = labels(path, source, "\n".join(lines))
        location = Location(file=path, class_name=one.class_name, function_name=one.function_name)
        answer = to_levels([location])
        assert answer.modules == {f"{path}:{name}" for name in found["edited_modules"]}
        assert answer.functions == {f"{path}:{name}" for name in found.get("edited_entities", [])}


def test_what_is_new_is_added_and_what_is_deleted_is_edited():
    small = "type A int\n"
    large = small + "\nfunc (a A) M() {}\nfunc F() {}\n"
    added = {"edited_modules": ["A"], "added_modules": ["F"], "added_entities": ["A.M", "F"]}
    assert labels("a.go", small, large) == added
    assert labels("a.go", large, small, use_patch=True) == added
    deleted = {"edited_modules": ["A", "F"], "edited_entities": ["A.M", "F"]}
    assert labels("a.go", large, small) == deleted


def test_a_blank_line_is_code_only_in_a_string():
    source = "function f() {\n  return `a\n`;\n}\n"
    assert labels("a.js", source, source.replace("a\n", "a\n\n"))["edited_entities"] == ["f"]
    with pytest.raises(UnusablePatchError, match="no code"):
        labels("a.js", source, source.replace("{\n", "{\n\n"))


def test_a_comment_after_a_byte_order_mark_is_a_comment():
    with pytest.raises(UnusablePatchError, match="no code"):
        labels("A.java", "\ufeff// a\nclass A {}\n", "\ufeff// b\nclass A {}\n")


def test_an_error_costs_only_the_lines_around_it():
    source = "int f() {\n  return 1;\n}\nMAIN_LOOP\n{\n  run(2);\n}\n"
    assert labels("a.c", source, source.replace("1", "0"))["edited_entities"] == ["f"]
    with pytest.raises(UnusablePatchError, match=r"does not parse \(a.c: line 6"):
        labels("a.c", source, source.replace("2", "0"))


FILES = {
    "a.py": "# 1\ndef f():\n    return 2\n",
    "a.c": "int g() { return 2; }\n",
    "a.rb": "def h = 2\n",
    "a.md": "2\n",
}


def patch_of(*paths):
    return "".join(diff(FILES[path], FILES[path].replace("2", "3"), path) for path in paths)


def read(path):
    return FILES[path].encode()


def test_a_patch_that_changes_python_is_labelled_in_python_alone():
    new_file = "--- /dev/null\n+++ b/new.go\n@@ -0,0 +1 @@\n+package a\n"
    patch = patch_of(*FILES) + new_file
    found = label_patch(patch, read)
    assert found == label_patch(patch_of("a.py"), read)
    assert files_left_out(patch, found) == ["a.c", "a.rb", "new.go"]
    with pytest.raises(UnusablePatchError, match="adds, deletes"):
        label_patch(patch_of("a.c") + new_file, read)


def test_other_languages_mix_and_unparsed_ones_get_file_labels():
    comment = diff(FILES["a.py"], FILES["a.py"].replace("1", "0"), "a.py")
    patch = comment + patch_of("a.c", "a.rb", "a.md")
    in_c, in_ruby = label_patch(patch, read)
    assert in_c["changes"]["edited_entities"] == ["a.c:g"]
    assert in_ruby == {"file": "a.rb", "changes": dict.fromkeys(in_c["changes"])}
    assert files_left_out(patch, [in_c, in_ruby]) == []
    assert file_level_note(["a.c", "a.py"]) is None
    assert file_level_note(["a.rb", "a.kt", "a.c"]).startswith("Files in Kotlin, Ruby get file")


def test_the_command_says_what_it_could_not_label(tmp_path):
    (tmp_path / "o/r").mkdir(parents=True)
    commit(tmp_path / "o/r", {path: read(path) for path in FILES})
    patches = {"ruby": patch_of("a.rb"), "mixed": patch_of("a.py", "a.c")}
    rows = [{"instance_id": name, "repo": "o/r", "patch": text} for name, text in patches.items()]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    files = [f"--tasks={tmp_path}/in.json", f"--out={tmp_path}/out.jsonl", f"--repos={tmp_path}"]
    result = CliRunner().invoke(main, ["tasks", "label", *files])
    assert "Wrote 2 labelled tasks" in result.stdout
    assert "Files in Ruby get file labels only" in result.stderr
    assert "1 of the patches, which also change another language. First: mixed" in result.stderr
